"""Support vector classification and regression on a precomputed kernel.

These are libsvm's problems, solved by its method (Fan, Chen and Lin 2005). A nested search makes
thousands of small fits, so here the loops vectorise, hold no GIL, and start each C from the last.
"""

from collections.abc import Sequence

import numpy as np
from numba import njit

from voxelgram.errors import VoxelgramError

MAX_STEPS = 10_000_000
TOLERANCE = 1e-3  # libsvm's default
POSITION = 2**20 - 1  # the low bits of a key


def class_scores(
    kernel: np.ndarray,
    train: np.ndarray,
    labels: np.ndarray,
    n_classes: int,
    Cs: Sequence[float],
    tolerance: float = TOLERANCE,
) -> np.ndarray:
    """(C, subjects, classes): each class's votes from the one-against-one SVMs, plus a fraction.

    `kernel` is (subjects, train), and `Cs` rise. The fraction, below a third, grows with the
    class's summed margins; `winners` ignores it.
    """
    kernel = np.ascontiguousarray(kernel, np.float32)
    votes, margins = np.zeros((2, len(Cs), len(kernel), n_classes))
    _vote(kernel, train, labels, np.array(Cs, float), tolerance, votes, margins)
    _require_convergence(margins, max(Cs))
    votes[..., np.bincount(labels, minlength=n_classes) == 0] = -1
    return votes + margins / (3 * (np.abs(margins) + 1))


def winners(scores: np.ndarray) -> np.ndarray:
    """The class with the most votes; of several, the first, as libsvm chooses."""
    return scores.round().argmax(axis=-1)


def fit_svr(
    kernel: np.ndarray, y: np.ndarray, C: float, epsilon: float
) -> tuple[np.ndarray, float]:
    """Each row's weight, and the intercept."""
    weights, bound = np.zeros(len(y)), np.full(len(y), float(C))
    kernel = np.ascontiguousarray(kernel, np.float32)
    bias = _solve(kernel, -bound, bound, float(epsilon), TOLERANCE, weights, y.astype(float))
    _require_convergence(bias, C)
    return weights, bias


def _require_convergence(values: np.ndarray | float, C: float) -> None:
    if np.isnan(values).any():
        raise VoxelgramError(f"An SVM did not converge with C up to {C:g}. Lower --C.")


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def _vote(
    kernel: np.ndarray,
    train: np.ndarray,
    labels: np.ndarray,
    Cs: np.ndarray,
    tolerance: float,
    votes: np.ndarray,
    margins: np.ndarray,
) -> None:
    pair = np.empty(len(train), np.uint32)
    for first in range(votes.shape[2]):
        for second in range(first + 1, votes.shape[2]):
            n = firsts = 0
            for k, label in enumerate(labels):
                if label in (first, second):
                    pair[n], n, firsts = k, n + 1, firsts + (label == first)
            if firsts == 0 or firsts == n:
                continue
            square, residuals = np.empty((n, n), np.float32), np.empty(n)
            for i in range(n):
                row, residuals[i] = kernel[train[pair[i]]], 1 if labels[pair[i]] == first else -1
                for j in range(n):
                    square[i, j] = row[pair[j]]
            weights, low, high, spread = np.zeros(n), np.zeros(n), np.zeros(n), np.zeros(len(train))
            for c, C in enumerate(Cs):
                for i in range(n):
                    low[i], high[i] = (0.0, C) if labels[pair[i]] == first else (-C, 0.0)
                bias = _solve(square, low, high, 0.0, tolerance, weights, residuals)
                for i in range(n):
                    spread[pair[i]] = weights[i]
                for subject in range(len(kernel)):
                    decision = bias
                    for k in range(len(train)):
                        decision += spread[k] * kernel[subject, k]
                    votes[c, subject, first if decision > 0 else second] += 1
                    margins[c, subject, first] += decision
                    margins[c, subject, second] -= decision


@njit(cache=True, nogil=True, inline="always")
def _key(value: float | np.floating, position: int) -> int:
    """An integer that sorts like `value` and carries `position`: its maximum vectorises."""
    bits = np.float64(value).view(np.int64)
    return ((bits ^ ((bits >> 63) & (2**63 - 1))) & ~POSITION) | position  # type: ignore[return-value]


@njit(cache=True, nogil=True, inline="always")
def _tolls(weight: float, low: float, high: float, epsilon: float) -> tuple[float, float]:
    """What to add to a residual for the gain from raising its weight, and from lowering it."""
    up = -np.inf if weight >= high else epsilon if weight < 0 else -epsilon
    down = np.inf if weight <= low else -epsilon if weight > 0 else epsilon
    return up, down


@njit(cache=True, nogil=True, fastmath={"reassoc"})
def _mean_square(values: np.ndarray) -> float:
    total = 0.0
    for i in range(len(values)):
        total += np.float64(values[i]) ** 2
    return total / len(values)


@njit(cache=True, nogil=True, error_model="numpy")
def _solve(
    kernel: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    epsilon: float,
    tolerance: float,
    weights: np.ndarray,
    residuals: np.ndarray,
) -> float:
    """Move weight from one row to another while that gains. Returns the bias, or NaN."""
    n = len(weights)
    up, down, diagonal = np.empty(n), np.empty(n), np.empty(n, np.float32)
    for k in range(n):
        up[k], down[k] = _tolls(weights[k], low[k], high[k], epsilon)
        diagonal[k] = kernel[k, k]
    # Each residual carries the kernel's rounding times the weights. Chasing less never ends.
    rounding = 4e-7 * np.sqrt(_mean_square(kernel.ravel()))
    squares = n * _mean_square(weights)
    i, j, step, least = 0, 0, 0.0, np.float32(1e-12)
    for _ in range(MAX_STEPS):
        raised, lowered, best = kernel[i], kernel[j], -(2**63)
        for k in range(n):
            residuals[k] -= step * (np.float64(raised[k]) - lowered[k])
            best = max(best, _key(residuals[k] + up[k], k))
        i = best & POSITION
        top, raised, own = residuals[i] + up[i], kernel[i], diagonal[i]
        best = widest = -(2**63)
        for k in range(n):
            gap = top - residuals[k] - down[k]
            short = np.float32(gap)
            curvature = max(own - raised[k] + (diagonal[k] - raised[k]), least)
            widest = max(widest, _key(gap, k))
            best = max(best, _key(short * abs(short) / curvature, k))
        bottom = residuals[widest & POSITION] + down[widest & POSITION]
        if not top - bottom >= max(tolerance, rounding * np.sqrt(abs(squares))):
            return (top + bottom) / 2
        j = best & POSITION
        bend = max(np.float64(own) + diagonal[j] - 2.0 * raised[j], 1e-12)
        # A weight stops at zero, where the toll changes.
        ceiling, floor = 0.0 if weights[i] < 0 else high[i], 0.0 if weights[j] > 0 else low[j]
        room_i, room_j = ceiling - weights[i], weights[j] - floor
        step = min((top - residuals[j] - down[j]) / bend, room_i, room_j)
        squares += 2 * step * (weights[i] - weights[j] + step)
        weights[i] = ceiling if step == room_i else weights[i] + step
        weights[j] = floor if step == room_j else weights[j] - step
        for k in (i, j):
            up[k], down[k] = _tolls(weights[k], low[k], high[k], epsilon)
    return np.nan
