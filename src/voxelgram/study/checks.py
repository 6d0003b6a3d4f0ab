"""What the distances between scans show by themselves: outliers, copies and the site."""

from typing import Any

import numpy as np
from rich.console import Console
from sklearn.utils.extmath import randomized_svd

from voxelgram.cohort.columns import as_label
from voxelgram.errors import listing
from voxelgram.learn import kernels
from voxelgram.learn.distances import rbf
from voxelgram.learn.svm import class_scores, winners
from voxelgram.study.folds import Folds, deal
from voxelgram.study.sample import Sample

OUTLYING = 6  # robust standard deviations above the usual log distance to other scans
ALSO_FURTHER = 1.5  # times that usual distance
COPY = 0.1  # of the usual distance to the nearest other subject
MOST_COPIES = 3
SITE_FOLDS, SITE_C = 5, 10.0
MOST_DRAWN = 2000


def site_labels(sample: Sample, site: str | None) -> np.ndarray:
    if not site:
        return np.full(len(sample.table), "", object)
    return sample.column(site).map(as_label, na_action="ignore").fillna("unknown").to_numpy(object)


def from_distances(
    squares: np.ndarray, sample: Sample, sites: np.ndarray | None, folds: Folds, console: Console
) -> tuple[dict[str, Any], np.ndarray]:
    """The findings for `study.json`, and two kPCA scores of the first scans, to draw."""
    names = sample.table["subject"].to_numpy()
    found: dict[str, Any] = {
        "outliers": list(names[_outliers(squares)]),
        "copies": [[names[a], names[b]] for a, b in _copies(squares, sample, folds)],
    }
    if found["outliers"]:
        console.print(f"Far from all other scans: {listing(found['outliers'])}")
    if found["copies"]:
        pairs = listing((" and ".join(pair) for pair in found["copies"]), 4, "; ")
        console.print(f"Nearly identical scans of different subjects: {pairs}")
    if sites is not None and len(set(sites[: folds.n_training])) > 1:
        found["site"] = _site_from_scans(squares, sites, folds)
        console.print(
            "The scans predict the site with {accuracy:.0%} accuracy, "
            "against {baseline:.0%} for the largest site".format(**found["site"])
        )
    drawn = np.arange(min(len(squares), MOST_DRAWN))
    among = squares[np.ix_(drawn, drawn)]
    kernel = kernels.centered(rbf(among, kernels.median_distance(among, drawn)), drawn)
    axes, variances, _ = randomized_svd(kernel, 2, random_state=0)
    return found, axes * np.sqrt(variances)


def _outliers(squares: np.ndarray) -> np.ndarray:
    remoteness = np.log(np.maximum([np.median(row) for row in squares], 1e-30)) / 2
    excess = remoteness - np.median(remoteness)
    return excess > max(OUTLYING * 1.4826 * np.median(np.abs(excess)), np.log(ALSO_FURTHER))


def _copies(squares: np.ndarray, sample: Sample, folds: Folds) -> list[tuple[int, int]]:
    """Each scan's nearest scan of another subject, where that is far nearer than is usual."""
    people = np.unique(sample.table["participant"].to_numpy(str), return_inverse=True)[1]
    nearest = np.array(
        [
            np.where(people == own, np.inf, row).argmin()
            for own, row in zip(people, squares, strict=True)
        ]
    )
    gaps = squares[np.arange(len(squares)), nearest]
    close = np.flatnonzero(gaps <= COPY**2 * np.median(gaps))
    # Maps with almost nothing in them, such as tiny lesions, are all near one another.
    crowd = np.array([np.sum(squares[i][people != people[i]] * COPY**2 <= gaps[i]) for i in close])
    close = close[crowd <= MOST_COPIES]
    return sorted({(min(pair), max(pair)) for pair in np.c_[close, nearest[close]].tolist()})


def _site_from_scans(squares: np.ndarray, sites: np.ndarray, folds: Folds) -> dict[str, float]:
    """A linear SVM, on folds of its own, since the study's may leave whole sites out."""
    rows = np.arange(folds.n_training)
    _, codes = np.unique(sites[rows], return_inverse=True)
    parts, correct = deal(folds.units[rows], codes, SITE_FOLDS, seed=0), 0
    for part in np.unique(parts):
        train, test = rows[parts != part], rows[parts == part]
        kernel = squares.take(train, axis=1) / -2
        kernel /= kernels.total_variance(kernel, train) or 1
        scores = class_scores(kernel, train, codes[train], codes.max() + 1, [SITE_C])
        correct += np.sum(winners(scores[0, test]) == codes[test])
    return {
        "accuracy": float(correct / len(rows)),
        "baseline": float(np.bincount(codes).max() / len(rows)),
    }
