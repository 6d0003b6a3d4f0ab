"""How well a row predicted, how sure that is, and whether one row beats another."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from voxelgram.study.folds import Folds

Metrics = Callable[[np.ndarray], dict[str, float]]  # of the scans at these positions

MOST_BLOCKS = 25
BOUNDS = {"r": (-1, 1), "mse": (0, np.inf), "mae": (0, np.inf)}  # the others lie between 0 and 1


def classification_metrics(
    observed: np.ndarray,
    predicted: np.ndarray,
    scores: np.ndarray,
    fold_of_row: np.ndarray,
    control: int | None = None,
) -> dict[str, float]:
    classes, correct = scores.shape[1], observed == predicted
    sizes = np.bincount(observed, minlength=classes)
    recalls = np.where(
        sizes, np.bincount(observed, correct, classes) / np.maximum(sizes, 1), np.nan
    )
    found = {
        "accuracy": correct.mean(),
        "balanced_accuracy": np.nanmean(recalls),
        "auc": _auc(observed, scores, fold_of_row),
        # How many scans each share effectively rests on.
        "balanced_accuracy_n": np.count_nonzero(sizes) ** 2 / np.sum(1 / sizes[sizes > 0]),
        "auc_n": sizes[sizes > 0].min(),
    }
    if control is not None:
        found |= {"sensitivity": recalls[1 - control], "specificity": recalls[control]}
        found |= {"sensitivity_n": sizes[1 - control], "specificity_n": sizes[control]}
    return found


def _auc(observed: np.ndarray, scores: np.ndarray, fold_of_row: np.ndarray) -> float:
    """Different folds' scores are not on one scale, so pairs are ranked within folds."""
    members = observed[:, None] == np.arange(scores.shape[1])
    for fold in (np.unique(fold_of_row, return_inverse=True)[1], np.zeros_like(observed)):
        sizes = np.bincount(fold)
        inside = np.stack([np.bincount(fold, own) for own in members.T], axis=1)
        pairs = (inside * (sizes[:, None] - inside)).sum(axis=0)
        # Unless most folds have one class, as under leave-one-out.
        if pairs.any() and 2 * sizes[inside.max(axis=1) < sizes].sum() > len(fold):
            # One ranking serves all folds: each fold's scores are lifted above those before it.
            ranks = stats.rankdata(scores + fold[:, None] * (np.ptp(scores) + 1), axis=0)
            ranks -= (np.cumsum(sizes) - sizes)[fold, None]
            rightly = (ranks * members).sum(axis=0) - (inside * (inside + 1) / 2).sum(axis=0)
            return float(np.mean(rightly[pairs > 0] / pairs[pairs > 0]))
    return np.nan


def regression_metrics(observed: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    errors, varies = predicted - observed, np.ptp(observed) and np.ptp(predicted)
    return {
        "r": np.corrcoef(observed, predicted)[0, 1] if len(errors) > 2 and varies else np.nan,
        "mse": np.mean(errors**2),
        "mae": np.mean(np.abs(errors)),
    }


def blocks_of(rows: np.ndarray, folds: Folds) -> tuple[np.ndarray, float]:
    """The rows' nearly independent blocks, and what overlapping training sets add to a variance.

    A mean of k folds has their variance times 1/k + 1/(k - 1) (Nadeau and Bengio 2003). A
    holdout's subjects are independent.
    """
    is_holdout = rows[0] >= folds.n_training
    block = np.unique((folds.units if is_holdout else folds.of_row)[rows], return_inverse=True)[1]
    return block, 0 if is_holdout else 1 / block.max()


def with_uncertainty(
    repeats: Sequence[tuple[Metrics, Folds]], rows: np.ndarray
) -> dict[str, float]:
    """Each metric's mean over the repeats, its SD between folds, and its 95% interval.

    The interval is a jackknife over folds, or over a holdout's subjects, widened for the overlap.
    A share's is never narrower than Wilson's, which a perfect score would otherwise make it.
    """
    whole = [metrics(rows) for metrics, _ in repeats]
    by_fold, variances = [], []
    for metrics, folds in repeats:
        block, overlap = blocks_of(rows, folds)
        count = block.max() + 1
        if overlap and count <= MOST_BLOCKS:
            by_fold += [metrics(rows[block == i]) for i in range(count)]
        kept = min(count, MOST_BLOCKS)
        if kept > 1:
            without = [list(metrics(rows[block % kept != i]).values()) for i in range(kept)]
            widening = 1 / len(repeats) + count * overlap
            variances.append(np.var(without, axis=0) * (kept - 1) * widening)
    errors = np.sqrt(np.mean(variances, axis=0)) if variances else np.full(len(whole[0]), np.nan)
    independent = len(np.unique(folds.units[rows])) / len(rows)
    found: dict[str, float] = {}
    for name, reach in zip(whole[0], errors * stats.t.ppf(0.975, kept - 1), strict=True):
        if name.endswith("_n"):
            continue
        value = float(np.mean([own[name] for own in whole]))
        low, high = np.clip([value - reach, value + reach], *BOUNDS.get(name, (0, 1)))
        if name not in BOUNDS:
            least = _wilson(value, independent * whole[0].get(f"{name}_n", len(rows)))
            low, high = np.fmin(low, least[0]), np.fmax(high, least[1])
        spread = [own[name] for own in by_fold if not np.isnan(own[name])]
        sd = float(np.std(spread, ddof=1)) if len(spread) > 1 else np.nan
        found |= {name: value, f"{name}_sd": sd, f"{name}_low": low, f"{name}_high": high}
    return found


def _wilson(share: float, count: float) -> np.ndarray:
    z2 = stats.norm.ppf(0.975) ** 2
    reach = np.sqrt(z2 * (count * share * (1 - share) + z2 / 4))
    return np.clip((count * share + z2 / 2 + np.array([-reach, reach])) / (count + z2), 0, 1)


def paired_p(differences: np.ndarray, overlap: float) -> np.ndarray:
    """Two-sided, for each row of (pairs, blocks) differences in merit."""
    count, means = differences.shape[1], differences.mean(axis=1)
    if count < 2:
        return np.full(len(means), np.nan)
    errors = np.sqrt(differences.var(axis=1, ddof=1) * (1 / count + overlap))
    varies = errors > 1e-10 * np.abs(means)
    p = 2 * stats.t.sf(np.abs(means) / np.where(varies, errors, 1), count - 1)
    # With no spread at all, only the agreement in sign is evidence.
    return np.where(varies | (means == 0), p, 2.0 ** (1 - count))
