"""The two passes over a block of voxels, each for many bags at once."""

import numpy as np
from numba import njit

from voxelgram.errors import VoxelgramError

_CHUNK = 1024  # voxels at a time, so that the float64 copies stay in cache


def correlations(X: np.ndarray, y: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Pearson's r of each column of `X` with `y`, within each bag: (bags, voxels) float32.

    `members` is boolean (bags, subjects). The result is exactly 0 where a voxel or the target is
    constant in a bag. Non-members do not touch it, even in rounding; their targets may be NaN.
    """
    members, y = np.asarray(members, bool), np.asarray(y, float)
    if X.ndim != 2 or members.ndim != 2 or not len(X) == len(y) == members.shape[1]:
        raise VoxelgramError(
            "Expected X (subjects, voxels), y (subjects) and members (bags, subjects), "
            f"got {X.shape}, {y.shape} and {members.shape}."
        )
    if not members.any(axis=1).all() or not np.isfinite(y[members.any(axis=0)]).all():
        raise VoxelgramError("Every bag needs members, and every member a finite target.")
    _check_finite(X)
    result = np.zeros((len(members), X.shape[1]), np.float32)
    # Subtracting a member's values removes the common mean and makes a constant exactly 0.
    # Most bags have the same first member, so they share one product.
    firsts = members.argmax(axis=1)
    for first in np.unique(firsts):
        bags = np.flatnonzero(firsts == first)
        inside, counts = members[bags], members[bags].sum(axis=1)
        target = np.where(inside, y - y[first], 0)
        target -= inside * (target.sum(axis=1) / counts)[:, None]
        norms = np.linalg.norm(target, axis=1, keepdims=True)
        weights = np.vstack([inside, target / np.where(norms > 0, norms, 1)])
        for start in range(0, X.shape[1], _CHUNK):
            x = X[:, start : start + _CHUNK].astype(float)
            x -= x[first].copy()
            if x.any():
                sums = weights @ x
                squares = weights[: len(bags)] @ np.square(x, out=x)
                _pearson(result, bags, start, sums, squares, counts)
    return result


def regional_sums(X: np.ndarray, labels: np.ndarray, n_regions: int | None = None) -> np.ndarray:
    """Sum `X` (subjects, voxels) over `labels` (bags, voxels): (bags, subjects, regions) float64.

    Column j is label j + 1. Give `n_regions`, so that the results of all blocks can be added.
    """
    if X.ndim != 2 or labels.ndim != 2 or X.shape[1] != labels.shape[1]:
        raise VoxelgramError(
            f"Expected X (subjects, voxels) and labels (bags, voxels), got {X.shape} and "
            f"{labels.shape}."
        )
    highest = int(labels.max(initial=0))
    n_regions = highest if n_regions is None else n_regions
    if labels.dtype.kind not in "iu" or labels.min(initial=0) < 0 or highest > n_regions:
        raise VoxelgramError(f"Labels must be integers from 0 to {n_regions}.")
    _check_finite(X)
    sums = np.zeros((len(labels), n_regions, len(X)))
    for start in range(0, X.shape[1], _CHUNK):
        chunk = slice(start, start + _CHUNK)
        if labels[:, chunk].any():
            _add_runs(sums, np.ascontiguousarray(X[:, chunk].T), labels[:, chunk].copy())
    return sums.transpose(0, 2, 1)


def _check_finite(X: np.ndarray) -> None:
    if not np.isfinite(X).all():
        raise VoxelgramError("The scans hold NaN or infinity; replace or mask those voxels.")


@njit(cache=True, nogil=True, error_model="numpy")
def _pearson(
    result: np.ndarray,
    bags: np.ndarray,
    start: int,
    sums: np.ndarray,
    squares: np.ndarray,
    counts: np.ndarray,
) -> None:
    for i, bag in enumerate(bags):
        out, share = result[bag, start:], 1 / counts[i]
        for v in range(sums.shape[1]):
            scatter = squares[i, v] - sums[i, v] ** 2 * share
            out[v] = sums[len(bags) + i, v] / np.sqrt(scatter) if scatter > 0 else 0.0


@njit(cache=True, nogil=True)
def _add_runs(sums: np.ndarray, x: np.ndarray, labels: np.ndarray) -> None:
    """With running totals, a run of one label costs one subtraction however long it is."""
    n_voxels, n_subjects = x.shape
    totals = np.zeros((n_voxels + 1, n_subjects))
    for v in range(n_voxels):
        for s in range(n_subjects):
            totals[v + 1, s] = totals[v, s] + x[v, s]
    for bag in range(len(labels)):
        start = 0
        for end in range(1, n_voxels + 1):
            label = labels[bag, start]
            if end == n_voxels or labels[bag, end] != label:
                if label:
                    out = sums[bag, np.int64(label) - 1]
                    for s in range(n_subjects):
                        out[s] += totals[end, s] - totals[start, s]
                start = end
