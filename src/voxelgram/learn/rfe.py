"""Recursive feature elimination by RVR's leave-one-out error (Wang et al. 2010)."""

import numpy as np

from voxelgram.learn.distances import gaussian, squared_distances
from voxelgram.learn.sparse_bayes import SparseFit, fit_sparse_bayes

_WIDTH = 2.0  # the ensemble tunes its own width later, on subjects that this has not seen


def eliminate(features: np.ndarray, y: np.ndarray, start: int = 32, pool: int = 64) -> np.ndarray:
    """The columns to keep, ascending, of `features` that are ranked best first.

    The backward steps drop the top `start` one at a time, and keep the best set on the way. The
    forward steps add from the top `pool` while the error falls. A step costs one RVR fit, as its
    candidates are compared with the current relevance vectors and priors held fixed.
    """
    features = features[:, :pool]
    if features.shape[1] < 2:
        return np.arange(features.shape[1])
    kept = list(range(min(start, features.shape[1])))
    path = [(kept, _fit(features[:, kept], y))]
    while len(kept) > 1:
        options = [[j for j in kept if j != drop] for drop in reversed(kept)]
        path.append(_step(features, y, path[-1][1], options))
        kept = path[-1][0]
    margin = 1 + np.sqrt(2 / len(y))  # a larger set must win by one standard error
    least = min(_error(fit) for _, fit in path)
    kept, fit = next(step for step in reversed(path) if _error(step[1]) <= margin * least)
    while options := [[*kept, j] for j in range(features.shape[1]) if j not in kept]:
        more, refit = _step(features, y, fit, options)
        if margin * _error(refit) >= _error(fit):
            break
        kept, fit = more, refit
    return np.sort(kept)


def _step(
    features: np.ndarray, y: np.ndarray, fit: SparseFit, options: list[list[int]]
) -> tuple[list[int], SparseFit]:
    best = min(options, key=lambda columns: _frozen_error(features[:, columns], y, fit))
    return best, _fit(features[:, best], y)


def _basis(features: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    spread = 2 * features.var(axis=0).sum()  # the mean squared distance
    return gaussian(squared_distances(features, features[vectors]) / (spread or 1), _WIDTH)


def _fit(features: np.ndarray, y: np.ndarray) -> SparseFit:
    return fit_sparse_bayes(_basis(features, np.arange(len(y))), y)


def _error(fit: SparseFit) -> float:
    """The leave-one-out error, raised because the vectors were chosen with every row."""
    return float(
        np.mean(fit.loo_residuals**2) / (1 - len(fit.active) / len(fit.loo_residuals)) ** 2
    )


def _frozen_error(features: np.ndarray, y: np.ndarray, fit: SparseFit) -> float:
    """The leave-one-out error of the ridge regression that `fit` amounts to, on other features."""
    basis, target = _basis(features, fit.active), y - y.mean()
    basis -= basis.mean(axis=0)
    precision = basis.T @ basis + np.diag(fit.noise_variance / fit.prior_variance)
    solved = np.linalg.solve(precision, basis.T)
    leverage = 1 / len(y) + np.einsum("ij,ji->i", basis, solved)
    residuals = target - basis @ (solved @ target)
    return float(np.mean((residuals / np.maximum(1 - leverage, 1e-12)) ** 2))
