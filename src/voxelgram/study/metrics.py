"""How well a row predicted, and whether one row beats another."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from voxelgram.study.folds import Folds


def with_spread(
    name: str, metric: Callable[[np.ndarray], float], fold_of_row: np.ndarray
) -> dict[str, float]:
    """A metric of all rows together, and its standard deviation between folds."""
    by_fold = pd.Series([metric(fold_of_row == fold) for fold in np.unique(fold_of_row)])
    return {name: metric(np.ones(len(fold_of_row), bool)), f"{name}_sd": by_fold.std()}


def classification_metrics(
    observed: np.ndarray, predicted: np.ndarray, scores: np.ndarray, fold_of_row: np.ndarray
) -> dict[str, float]:
    correct = observed == predicted

    def balanced_accuracy(rows: np.ndarray) -> float:
        sizes = np.bincount(observed[rows])
        return (np.bincount(observed[rows], correct[rows])[sizes > 0] / sizes[sizes > 0]).mean()

    # Scores from different folds' models are not on one scale, so pairs are ranked within folds.
    by_fold = [
        _ranked_pairs(observed[r], scores[r])
        for r in fold_of_row == np.unique(fold_of_row)[:, None]
    ]
    pairs = np.sum(by_fold, axis=0) if np.any(by_fold) else _ranked_pairs(observed, scores)
    return {
        **with_spread("accuracy", lambda rows: correct[rows].mean(), fold_of_row),
        **with_spread("balanced_accuracy", balanced_accuracy, fold_of_row),
        "auc": _auc(pairs),
        "auc_sd": pd.Series(map(_auc, by_fold)).std(),
    }


def regression_metrics(
    observed: np.ndarray, predicted: np.ndarray, fold_of_row: np.ndarray
) -> dict[str, float]:
    def r(rows: np.ndarray) -> float:
        pair = np.array([observed[rows], predicted[rows]])
        return np.corrcoef(pair)[0, 1] if rows.sum() > 2 and np.ptp(pair, axis=1).all() else np.nan

    errors = predicted - observed
    return {
        **with_spread("r", r, fold_of_row),
        **with_spread("mse", lambda rows: (errors[rows] ** 2).mean(), fold_of_row),
        **with_spread("mae", lambda rows: np.abs(errors[rows]).mean(), fold_of_row),
    }


def _ranked_pairs(observed: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each class, the pairs of a member and another subject: those ranked rightly, and all."""
    members = observed[:, None] == np.arange(scores.shape[1])
    sizes = members.sum(axis=0)
    rightly = (stats.rankdata(scores, axis=0) * members).sum(axis=0) - sizes * (sizes + 1) / 2
    return np.array([rightly, sizes * (len(observed) - sizes)])


def _auc(pairs: np.ndarray) -> float:
    rightly, total = pairs[:, pairs[1] > 0]
    return float(np.mean(rightly / total)) if total.size else np.nan


def paired_tests(
    merits: Sequence[np.ndarray], rows: np.ndarray, folds: Folds
) -> list[tuple[int, int, float, float]]:
    """For each pair of `merits`: their positions, their mean difference and its two-sided p.

    Folds share training subjects, so the variance between them is corrected as Nadeau and Bengio
    (2003) propose. A holdout's subjects are independent, and get a plain paired t-test.
    """
    is_holdout = rows[0] >= folds.n_training
    _, block = np.unique((folds.units if is_holdout else folds.of_row)[rows], return_inverse=True)
    means = [np.bincount(block, merit) / np.bincount(block) for merit in merits]
    count = block.max() + 1
    tests = []
    for a, b in itertools.combinations(range(len(merits)), 2):
        differences, p = means[a] - means[b], np.nan
        if not differences.any():
            p = 1.0
        elif count > 1:
            variance = differences.var(ddof=1) * (
                1 / count + (0 if is_holdout else 1 / (count - 1))
            )
            # With no spread at all, only the agreement in sign is evidence.
            p = 2.0 ** (1 - count)
            if variance > 1e-20 * differences.mean() ** 2:
                p = 2 * stats.t.sf(abs(differences.mean()) / np.sqrt(variance), count - 1)
        tests.append((a, b, float(np.mean(merits[a]) - np.mean(merits[b])), float(p)))
    return tests
