"""Leave-k-out bags, and the scikit-learn regressor that fits a model on each."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted, validate_data

from voxelgram.errors import VoxelgramError
from voxelgram.learn.ensemble import Inputs, fit_ensemble


def leave_k_out(
    groups: ArrayLike, k: int | None = None, max_bags: int | None = None, seed: int = 0
) -> list[np.ndarray]:
    """The rows that each bag leaves out: whole groups, about `k` rows, none twice.

    Without `k` there are ten bags. Every row is left out once, unless `max_bags` cuts the list
    short. The split depends on the groups' names and sizes, and not on the order of the rows.
    """
    names, group, sizes = np.unique(
        np.asarray(groups).astype(str), return_inverse=True, return_counts=True
    )
    if group.ndim != 1 or len(names) < 2:
        raise VoxelgramError(f"Bagging needs a list of at least 2 groups, got {len(names)}.")
    if k is not None and not 1 <= k < len(group):
        raise VoxelgramError(f"Cannot leave out {k} of {len(group)} subjects; choose a smaller k.")
    if max_bags is not None and max_bags < 1:
        raise VoxelgramError(f"max_bags must be at least 1, got {max_bags}.")
    n_bags = min(10 if k is None else -(-len(group) // k), len(names))
    shuffled = np.random.default_rng(seed).permutation(len(names))
    bag, loads = np.empty(len(names), int), np.zeros(n_bags, int)
    for g in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:  # largest first evens the loads
        bag[g] = loads.argmin()
        loads[bag[g]] += sizes[g]
    of_row = bag[group]
    return [np.flatnonzero(of_row == b) for b in range(n_bags)[:max_bags]]


def make_bags(
    groups: ArrayLike,
    train: np.ndarray,
    k: int | None = None,
    max_bags: int | None = None,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """`leave_k_out` within the rows `train`, as boolean (bags, subjects) members and left-out."""
    groups = np.asarray(groups)
    rows = np.arange(len(groups))
    splits = leave_k_out(groups[train], k, max_bags, seed)
    left_out = np.array([np.isin(rows, rows[train][split]) for split in splits])
    return np.isin(rows, rows[train]) & ~left_out, left_out


class BaggedRegressor(RegressorMixin, BaseEstimator):
    """Bagged Gaussian-kernel regression (Wang et al. 2010), tuned on the left-out subjects.

    Parameters
    ----------
    transformer : fitted afresh on each bag's members, such as `RegionalFeatures`. The default
        standardises the columns.
    learner : "rvr" or "svr".
    k, max_bags, random_state : see `leave_k_out`.
    weighting : "equal", or "performance" to favour the bags with the least left-out error.

    Attributes
    ----------
    transformers_ : the fitted transformer of each bag.
    ensemble_ : the models, with their `settings`, `width_errors`, `n_vectors` and `directions`.
    """

    def __init__(
        self,
        transformer: Any = None,
        *,
        learner: str = "rvr",
        k: int | None = None,
        max_bags: int | None = None,
        weighting: str = "equal",
        random_state: int = 0,
    ) -> None:
        self.transformer = transformer
        self.learner = learner
        self.k = k
        self.max_bags = max_bags
        self.weighting = weighting
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Rows with the same value of `groups` are left out together."""
        x, target = validate_data(
            self, X, y, dtype=[np.float64, np.float32], y_numeric=True, ensure_min_samples=3
        )
        rows = np.arange(len(x))
        groups = rows if groups is None else np.asarray(groups)
        if groups.shape != rows.shape:
            raise VoxelgramError(f"Expected {len(x)} groups, one a row, got shape {groups.shape}.")
        members, left_out = make_bags(groups, rows, self.k, self.max_bags, self.random_state)
        transformer = StandardScaler() if self.transformer is None else self.transformer
        self.transformers_ = [clone(transformer).fit(x[bag], target[bag]) for bag in members]
        self.ensemble_ = fit_ensemble(
            self._inputs(x),
            target,
            members,
            left_out,
            learner=self.learner,
            weighting=self.weighting,
        )
        return self

    def predict(
        self, X: ArrayLike, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The ensemble's predictions and, if asked, their standard deviations."""
        check_is_fitted(self)
        x = validate_data(self, X, dtype=[np.float64, np.float32], reset=False)
        mean, std = self.ensemble_.predict(self._inputs(x))
        return (mean, std) if return_std else mean

    def _inputs(self, x: np.ndarray) -> list[Inputs]:
        return [Inputs(np.asarray(each.transform(x), float)) for each in self.transformers_]
