"""The soft-margin SVM on a precomputed kernel, for a rising series of C.

It solves libsvm's problem by libsvm's method (Fan, Chen and Lin 2005). A nested search makes
thousands of small fits, so each starts from the solution for the C before it and holds no GIL.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numba import njit

from voxelgram.errors import VoxelgramError

MAX_STEPS = 10_000_000


def class_scores(
    kernel: np.ndarray,
    train: np.ndarray,
    labels: np.ndarray,
    n_classes: int,
    Cs: Sequence[float],
    tolerance: float,
) -> np.ndarray:
    """(C, subjects, classes): each class's votes from the one-against-one SVMs, plus a fraction.

    The fraction, below a third, grows with the class's summed margins; `winners` ignores it.
    """
    votes, margins = np.zeros((2, len(Cs), len(kernel), n_classes))
    present = np.unique(labels)
    votes[..., np.setdiff1d(np.arange(n_classes), present)] = -1
    for first, second in itertools.combinations(present, 2):
        pair = np.flatnonzero((labels == first) | (labels == second))
        signs = np.where(labels[pair] == first, 1.0, -1.0)
        weights = np.zeros((len(Cs), len(train)))
        weights[:, pair], biases = _path(
            kernel, train[pair], pair, signs, np.array(Cs, float), tolerance
        )
        if np.isnan(biases).any():
            raise VoxelgramError(f"An SVM did not converge with C up to {max(Cs):g}. Lower --C.")
        decisions = weights @ kernel.T + biases[:, None]
        votes[..., first] += decisions > 0
        votes[..., second] += decisions <= 0
        margins[..., first] += decisions
        margins[..., second] -= decisions
    return votes + margins / (3 * (np.abs(margins) + 1))


def winners(scores: np.ndarray) -> np.ndarray:
    """The class with the most votes; of several, the first, as libsvm chooses."""
    return scores.round().argmax(axis=-1)


@njit(cache=True, nogil=True)
def _path(
    kernel: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    signs: np.ndarray,
    Cs: np.ndarray,
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    n = len(signs)
    square = np.empty((n, n))
    for i in range(n):
        for j in range(n):
            square[i, j] = kernel[rows[i], columns[j]]
    weights, biases = np.zeros((len(Cs), n)), np.empty(len(Cs))
    residuals = signs.copy()
    for c in range(len(Cs)):
        for i in range(n if c else 0):
            weights[c, i] = weights[c - 1, i]
        biases[c] = _solve(square, signs, Cs[c], tolerance, weights[c], residuals)
    return weights, biases


@njit(cache=True, nogil=True, error_model="numpy")
def _solve(
    kernel: np.ndarray,
    signs: np.ndarray,
    C: float,
    tolerance: float,
    weights: np.ndarray,
    residuals: np.ndarray,
) -> float:
    """Improve the signed `weights` in place, two at a time. Returns the bias, or NaN."""
    n = len(signs)
    high, diagonal = np.empty(n), np.empty(n)
    for k in range(n):
        high[k], diagonal[k] = C if signs[k] > 0 else 0.0, kernel[k, k]
    for _ in range(MAX_STEPS):
        i, top, bottom = 0, -np.inf, np.inf
        for k in range(n):
            if weights[k] < high[k] and residuals[k] > top:
                i, top = k, residuals[k]
            if weights[k] > high[k] - C and residuals[k] < bottom:
                bottom = residuals[k]
        if top - bottom < tolerance:
            return (top + bottom) / 2
        j, best = 0, -1.0
        for k in range(n):
            if weights[k] > high[k] - C and residuals[k] < top:
                curvature = max(diagonal[i] + diagonal[k] - 2 * kernel[i, k], 1e-12)
                gain = (top - residuals[k]) ** 2 / curvature
                if gain > best:
                    j, best = k, gain
        curvature = max(diagonal[i] + diagonal[j] - 2 * kernel[i, j], 1e-12)
        room_i, room_j = high[i] - weights[i], weights[j] - (high[j] - C)
        step = min((top - residuals[j]) / curvature, room_i, room_j)
        weights[i] = high[i] if step == room_i else weights[i] + step
        weights[j] = high[j] - C if step == room_j else weights[j] - step
        for k in range(n):
            residuals[k] -= step * (kernel[i, k] - kernel[j, k])
    return np.nan
