"""Support vector classification and regression on a precomputed kernel.

These are libsvm's problems, solved by its method (Fan, Chen and Lin 2005). A nested search makes
thousands of small fits, so here the loops vectorise, hold no GIL, and start each C from the last.
"""

from collections.abc import Sequence
from functools import cache
from itertools import combinations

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
    weights, biases = pair_weights(kernel, train, labels, n_classes, Cs, tolerance)
    decisions = np.empty((len(Cs), len(kernel), biases.shape[1]))
    _decide(kernel, weights, biases, decisions)
    return vote(decisions, n_classes)


def pair_weights(
    kernel: np.ndarray,
    train: np.ndarray,
    labels: np.ndarray,
    n_classes: int,
    Cs: Sequence[float],
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """(C, pairs, train) weights and (C, pairs) biases, positive for a pair's first class."""
    pairs = _pairs(n_classes)
    weights, biases = np.zeros((len(Cs), len(pairs), len(train))), np.empty((len(Cs), len(pairs)))
    kernel = np.ascontiguousarray(kernel, np.float32)
    _fit_pairs(kernel, train, labels, pairs, np.array(Cs, float), tolerance, weights, biases)
    _require_convergence(biases, max(Cs))
    return weights, biases


@cache
def _pairs(n_classes: int) -> np.ndarray:
    return np.array(list(combinations(range(n_classes), 2)))


def vote(decisions: np.ndarray, n_classes: int) -> np.ndarray:
    """From (..., pairs) decisions to (..., classes) scores."""
    first, second = np.eye(n_classes)[_pairs(n_classes).T]
    summed = decisions @ (first - second)
    votes = (decisions > 0) @ (first - second) + second.sum(axis=0)
    return votes + summed / (3 * (np.abs(summed) + 1))


def winners(scores: np.ndarray) -> np.ndarray:
    """The class with the most votes; of several, the first, as libsvm chooses."""
    return scores.round().argmax(axis=-1)


def margins(scores: np.ndarray) -> np.ndarray:
    """Each class's summed decisions, back from its score."""
    squashed = 3 * (scores - scores.round())
    return squashed / (1 - np.abs(squashed))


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


@njit(cache=True, nogil=True)
def _fit_pairs(
    kernel: np.ndarray,
    train: np.ndarray,
    labels: np.ndarray,
    pairs: np.ndarray,
    Cs: np.ndarray,
    tolerance: float,
    all_weights: np.ndarray,
    biases: np.ndarray,
) -> None:
    rows = np.empty(len(train), np.uint32)
    for p in range(len(pairs)):
        first, second, n, firsts = pairs[p, 0], pairs[p, 1], 0, 0
        for k, label in enumerate(labels):
            if label in (first, second):
                rows[n], n, firsts = k, n + 1, firsts + (label == first)
        if firsts == 0 or firsts == n:  # a class that is absent loses
            for c in range(len(Cs)):
                biases[c, p] = 1 if firsts else -1
            continue
        square, residuals = np.empty((n, n), np.float32), np.empty(n)
        for i in range(n):
            row, residuals[i] = kernel[train[rows[i]]], 1 if labels[rows[i]] == first else -1
            for j in range(n):
                square[i, j] = row[rows[j]]
        weights, low, high = np.zeros(n), np.zeros(n), np.zeros(n)
        for c, C in enumerate(Cs):
            for i in range(n):
                low[i], high[i] = (0.0, C) if labels[rows[i]] == first else (-C, 0.0)
            biases[c, p] = _solve(square, low, high, 0.0, tolerance, weights, residuals)
            for i in range(n):
                all_weights[c, p, rows[i]] = weights[i]


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def _decide(kernel: np.ndarray, weights: np.ndarray, biases: np.ndarray, out: np.ndarray) -> None:
    """In float64, without a float64 copy of the kernel."""
    for subject in range(len(kernel)):
        for c in range(len(weights)):
            for p in range(weights.shape[1]):
                decision = biases[c, p]
                for k in range(kernel.shape[1]):
                    decision += weights[c, p, k] * kernel[subject, k]
                out[c, subject, p] = decision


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
