"""Sequential sparse Bayesian regression (Tipping and Faul 2003).

The model is ``y = intercept + basis @ w + noise``, with ``w[j] ~ N(0, noise_variance / ridge[j])``
and a flat prior on the intercept. Each step adds, re-estimates or deletes the one column that
most raises the marginal likelihood. Because the priors are relative to the noise, the best noise
variance has a closed form at every step, and changing it needs no new factorisation.

The state is the matrix ``Z'Z + diag(ridge)``, swept on the kept columns, where ``Z`` is the
centred, unit-length basis with the target as its last column. In the paper's terms, at unit noise:

=================  ============  ====================  ==========================
..                 kept column   other column          target
=================  ============  ====================  ==========================
row of a kept one  ``-Sigma``    ``Sigma Phi' phi``    ``mu``
row of the target  ``mu``        ``Q``                 the misfit, ``y' C^-1 y``
diagonal           ``-Sigma``    ``S``                 the misfit
=================  ============  ====================  ==========================

Only those rows and the diagonal are stored, and every step is one rank-one update of them.
"""

import math
from dataclasses import dataclass

import numpy as np
from numba import njit
from numpy.typing import ArrayLike, NDArray

from voxelgram.errors import VoxelgramError

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

# Bounds the condition number of the posterior, and so the noise variance from below.
_MIN_RIDGE = 1e-10
# A spread this small beside a column's mean, or a cosine this near to 1, is rounding.
_ROUNDING = 1e-13

_compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})


@dataclass(frozen=True)
class SparseFit:
    """The posterior of a sparse Bayesian regression, in the units of the basis and the target."""

    active: Indices
    """The kept columns, ascending. Empty for an intercept-only model."""
    weights: Floats
    intercept: float
    noise_variance: float
    covariance: Floats
    """The posterior covariance of `weights`."""
    prior_variance: Floats
    """The fitted prior variance of each weight (the paper's 1 / alpha)."""
    basis_mean: Floats
    """The training mean of each kept column."""
    loo_residuals: Floats
    """Each target less its prediction from the other rows, at the fitted hyperparameters.

    Those were chosen with every row, so these understate the error on new data.
    """
    n_steps: int
    converged: bool

    def predict(self, basis_active: Floats) -> Floats:
        """The predictive mean for each row of ``basis[:, active]``."""
        return basis_active @ self.weights + self.intercept

    def variance(self, basis_active: Floats) -> Floats:
        """The predictive variance, noise included, for each row of ``basis[:, active]``."""
        centred = basis_active - self.basis_mean
        from_weights = np.einsum("ij,ij->i", centred @ self.covariance, centred)
        from_intercept = self.noise_variance / len(self.loo_residuals)
        return self.noise_variance + from_intercept + np.maximum(from_weights, 0.0)


def fit_sparse_bayes(
    basis: ArrayLike, y: ArrayLike, *, tol: float = 1e-3, max_steps: int = 100_000
) -> SparseFit:
    """Regress `y` on a few columns of `basis`, an (n, m) matrix with no intercept column.

    Stops when no step would raise the log marginal likelihood by `tol`, or after `max_steps`.
    """
    basis, y = np.asarray(basis), np.asarray(y)
    if basis.ndim != 2 or y.shape != basis.shape[:1] or not y.size:
        raise VoxelgramError(
            f"Expected an (n, m) basis and n > 0 targets, got shapes {basis.shape} and {y.shape}."
        )
    n, m = basis.shape
    z = np.empty((n, m + 1))
    z[:, :m], z[:, m] = basis, y
    mean, scale = np.zeros(m + 1), np.zeros(m + 1)
    if not _standardize(z, mean, scale):
        raise VoxelgramError("Expected a finite basis and target, got NaN or infinity.")

    # Row 0 belongs to the target; row k > 0 to the kept column `columns[k]`.
    capacity = min(m, n - 1) + 1
    table, gram = np.empty((capacity, m + 1)), np.empty((capacity, m + 1))
    columns, ridge = np.empty(capacity, np.intp), np.empty(capacity)
    size, n_steps = _maximize(z, table, gram, columns, ridge, float(tol), int(max_steps))

    rows = 1 + np.argsort(columns[1:size])
    active = columns[rows]
    mu, sigma, kept = table[rows, m], -table[rows[:, None], active], z[:, active]
    residuals = z[:, m] - kept @ mu
    noise = (residuals @ residuals + ridge[rows] @ mu**2) / max(n - 1, 1)
    leverage = 1 / n + np.einsum("ij,ij->i", kept @ sigma, kept)
    units = scale[m] / scale[active]
    weights = mu * units
    return SparseFit(
        active=active,
        weights=weights,
        intercept=float(mean[m] - mean[active] @ weights),
        noise_variance=float(noise * scale[m] ** 2),
        covariance=noise * sigma * units * units[:, None],
        prior_variance=noise / ridge[rows] * units**2,
        basis_mean=mean[active],
        loo_residuals=scale[m] * residuals / np.maximum(1 - leverage, _ROUNDING),
        n_steps=n_steps,
        converged=n_steps < max_steps,
    )


@_compiled
def _standardize(z: Floats, mean: Floats, scale: Floats) -> bool:
    """Centre the columns and give them unit length, or none if constant. False if not finite."""
    n, width = z.shape
    for i in range(n):
        for j in range(width):
            mean[j] += z[i, j]
    for j in range(width):
        mean[j] /= n
    for i in range(n):
        for j in range(width):
            z[i, j] -= mean[j]
            scale[j] += z[i, j] * z[i, j]
    factor = np.empty(width)
    for j in range(width):
        if not math.isfinite(scale[j]):
            return False
        scale[j] = math.sqrt(scale[j])
        factor[j] = 1 / scale[j] if scale[j] > _ROUNDING * math.sqrt(n) * abs(mean[j]) else 0.0
    for i in range(n):
        for j in range(width):
            z[i, j] *= factor[j]
    return True


@_compiled
def _gram_row(z: Floats, column: int, out: Floats) -> None:
    """One row of Z'Z. A sparse model needs few of them, so the whole is never formed."""
    for j in range(len(out)):
        out[j] = 0.0
    for i in range(len(z)):
        value = z[i, column]
        for j in range(len(out)):
            out[j] += value * z[i, j]


@_compiled
def _rank_one(
    table: Floats, diagonal: Floats, columns: Indices, size: int, row: Floats, factor: float
) -> None:
    """Add ``factor * outer(row, row)`` to the stored part of the swept matrix."""
    for k in range(size):
        value = factor * row[columns[k]]
        for j in range(len(row)):
            table[k, j] += value * row[j]
    for j in range(len(row)):
        diagonal[j] += factor * row[j] * row[j]


@_compiled
def _sweep_in(
    table: Floats,
    diagonal: Floats,
    gram: Floats,
    columns: Indices,
    size: int,
    ridge: float,
    row: Floats,
) -> None:
    """Add ``columns[size]`` to the model, given its row ``gram[size]``. `row` is scratch."""
    column = columns[size]
    for j in range(len(row)):
        row[j] = gram[size, j]
    for k in range(1, size):
        value = table[k, column]
        for j in range(len(row)):
            row[j] -= value * gram[k, j]
    for k in range(1, size):
        row[columns[k]] = table[k, column]
    inverse = 1 / (max(row[column], 0.0) + ridge)
    _rank_one(table, diagonal, columns, size, row, -inverse)
    for j in range(len(row)):
        table[size, j] = row[j] * inverse
    for k in range(size):
        table[k, column] = table[size, columns[k]]
    table[size, column] = diagonal[column] = -inverse


@_compiled
def _best_ridge(s: float, q: float, misfit: float, dof: float) -> float:
    """The best ridge for a column, with the noise re-estimated too; infinite to leave it out.

    `s`, `q` and `misfit` are those of the model without the column.
    """
    excess = dof * q * q - s * misfit
    if excess <= 0 or s <= 0:
        return math.inf
    return max(s * (s * misfit - q * q) / excess, _MIN_RIDGE)


@_compiled
def _maximize(
    z: Floats,
    table: Floats,
    gram: Floats,
    columns: Indices,
    ridge: Floats,
    tol: float,
    max_steps: int,
) -> tuple[int, int]:
    """Climb the marginal likelihood. Returns the rows of `table` in use and the steps taken."""
    m, dof = z.shape[1] - 1, len(z) - 1.0
    diagonal, row, free = np.empty(m + 1), np.empty(m + 1), np.empty(m + 1)
    columns[0] = m
    _gram_row(z, columns[0], gram[0])
    for j in range(m + 1):
        free[j] = 1.0
    size, steps, stale = np.intp(1), 0, True
    rebuilt_at = 0
    pinned = True
    while True:
        if stale:
            for j in range(m + 1):
                table[0, j], diagonal[j] = gram[0, j], 1.0
            for k in range(1, size):
                _sweep_in(table, diagonal, gram, columns, k, ridge[k], row)
            stale, rebuilt_at = False, steps
        misfit = table[0, m]
        if misfit <= 0 or dof < 2:
            break
        best, slot, new_ridge = tol, -1, 0.0

        column, top = -1, 0.0
        if size < len(table):
            for j in range(m):
                score = free[j] * table[0, j] ** 2 / (max(diagonal[j], 0.0) + _MIN_RIDGE)
                if score > top:
                    column, top = j, score
        if column >= 0:
            s, q = max(diagonal[column], _ROUNDING), table[0, column]
            a = _best_ridge(s, q, misfit, dof)
            gain = -0.5 * (
                dof * math.log(max(1 - q * q / (a + s) / misfit, _ROUNDING)) + math.log(1 + s / a)
            )
            if pinned and steps == 0:
                a, gain = 1e-8, math.inf
            if gain > best:
                best, slot, new_ridge = gain, size, a
        for k in range(2 if pinned else 1, size):
            variance, weight = -diagonal[columns[k]], table[0, columns[k]]
            s, q = max(1 / variance - ridge[k], _ROUNDING), weight / variance
            without = misfit + weight * q
            a = _best_ridge(s, q, without, dof)
            after = max((without - q * q / (a + s)) / misfit, _ROUNDING)
            gain = -0.5 * (dof * math.log(after) + math.log((1 + s / a) / (1 + s / ridge[k])))
            if a == math.inf:
                gain = max(gain, 0.0) + 2 * tol
            if gain > best:
                best, slot, new_ridge = gain, k, a

        if slot < 0 or steps >= max_steps:
            if pinned:
                pinned = False
                continue
            if steps == rebuilt_at:
                break
            stale = True
            continue
        steps += 1
        if slot == size:
            columns[size], ridge[size] = column, new_ridge
            _gram_row(z, column, gram[size])
            _sweep_in(table, diagonal, gram, columns, size, new_ridge, row)
            for j in range(m):
                if abs(gram[size, j]) > 1 - _ROUNDING:
                    free[j] = 0.0
            size += 1
            continue
        column = columns[slot]
        variance = -diagonal[column]
        for j in range(m + 1):
            row[j] = table[slot, j]
        _rank_one(
            table, diagonal, columns, size, row, 1 / (variance + 1 / (new_ridge - ridge[slot]))
        )
        if new_ridge < math.inf:
            ridge[slot] = new_ridge
            continue
        for k in range(size):
            table[k, column] = row[columns[k]] / variance
        diagonal[column], free[column] = 1 / variance - ridge[slot], 1.0
        size -= 1
        columns[slot], ridge[slot] = columns[size], ridge[size]
        for j in range(m + 1):
            table[slot, j], gram[slot, j] = table[size, j], gram[size, j]
    return size, steps
