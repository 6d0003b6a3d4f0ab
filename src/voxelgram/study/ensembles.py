"""The rows of a regression study, and one fold's bagged fits of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxelgram.cluster import one_blas_thread
from voxelgram.learn.embedding import fit_embedding
from voxelgram.learn.ensemble import Ensemble, Inputs, fit_ensemble
from voxelgram.learn.phenotypes import Phenotypes
from voxelgram.learn.regions import select_regions
from voxelgram.study.folds import Folds
from voxelgram.study.regions import Labels, paint
from voxelgram.study.tables import Row

GRAM_METHODS = ("pca", "lda", "isomap", "voxels")
LEARNERS = ("rvr", "svr")


@dataclass(frozen=True)
class Problem:
    """All that the fits need, but for what comes from the scans."""

    y: np.ndarray
    folds: Folds
    bags: Sequence[tuple[np.ndarray, np.ndarray]]  # each fold's members, and who they leave out
    tables: dict[str, Phenotypes]
    rows: Sequence[Row]
    weighting: str
    rfe: bool


@dataclass(frozen=True)
class FoldFit:
    predicted: np.ndarray
    sd: np.ndarray
    settings: dict[str, object]


def _fit_rows(
    problem: Problem, fold: int, method: str, images: Sequence[Inputs]
) -> tuple[dict[Row, FoldFit], dict[Row, Ensemble]]:
    """Every row of `method`, which share each bag's imaging features."""
    members, left_out = problem.bags[fold]
    test = problem.folds.test(fold)
    y = problem.y.copy()
    y[test] = np.nan  # so that any use of them would show
    fits, ensembles = {}, {}
    for row in (row for row in problem.rows if row.method == method):
        inputs = images
        if row.inputs != "imaging":
            table = problem.tables[method if row.inputs == "phenotypes" else "phenotypes"]
            features = (table.features(np.flatnonzero(bag)) for bag in members)
            inputs = [x._replace(phenotypes=own) for x, own in zip(images, features, strict=True)]
        ensemble = ensembles[row] = fit_ensemble(
            inputs, y, members, left_out, learner=row.learner, weighting=problem.weighting
        )
        chosen = ensemble.settings
        settings: dict[str, object] = {"vectors": ensemble.n_vectors, "width": chosen.width}
        if row.learner == "svr":
            settings |= {"C": chosen.C, "epsilon": chosen.epsilon}
        if row.inputs == "both":
            settings["phenotype_weight"] = chosen.phenotype_weight
        fits[row] = FoldFit(*ensemble.predict([x.take(test) for x in inputs]), settings)
    return fits, ensembles


@one_blas_thread()
def fit_method(
    problem: Problem, fold: int, method: str, distances: np.ndarray | None
) -> dict[Row, FoldFit]:
    """A method that needs only the squared distances between scans, or no scans at all."""
    members = problem.bags[fold][0]
    images = [Inputs(distances=distances)] * len(members)
    if distances is not None and method != "voxels":
        embeddings = (fit_embedding(method, distances, problem.y, bag) for bag in members)
        images = [Inputs(embedding.transform(distances)) for embedding in embeddings]
    return _fit_rows(problem, fold, method, images)[0]


@one_blas_thread()
def fit_regions(
    problem: Problem,
    fold: int,
    sums: np.ndarray,
    labels: Labels,
    positions: list[np.ndarray],
    shape: tuple[int, ...],
) -> tuple[dict[Row, FoldFit], np.ndarray]:
    """Also the fold's maps: the selection frequency, then each learner's direction."""
    selections = [
        select_regions(own[bag], problem.y[bag], rfe=problem.rfe)
        for own, bag in zip(sums, problem.bags[fold][0], strict=True)
    ]
    images = [Inputs(chosen.transform(own)) for chosen, own in zip(selections, sums, strict=True)]
    fits, ensembles = _fit_rows(problem, fold, "regions", images)
    directions = [own.directions for row, own in ensembles.items() if row.inputs == "imaging"]
    values = np.zeros((1 + len(directions), len(sums), sums.shape[2]))
    for bag, chosen in enumerate(selections):
        values[0, bag, chosen.columns] = 1
        values[1:, bag, chosen.columns] = [own[bag] for own in directions]
    return fits, paint(values, labels, positions, shape)
