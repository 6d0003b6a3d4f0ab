"""Sequential sparse Bayesian regression (Tipping and Faul 2003).

The model is ``y = intercept + basis @ w + noise``, with ``w[j] ~ N(0, noise_variance / ridge[j])``
and a flat prior on the intercept. Each step adds, re-estimates or deletes the one column that
most raises the marginal likelihood. Because the priors are relative to the noise, the best noise
variance has a closed form at every step, and changing it needs no new factorisation.

The marginal likelihood alone favours interpolation on a narrow kernel: it keeps nearly every
column and sends the noise to zero. So the objective is the log marginal likelihood less a
multiple of AICc's small-sample term, ``k (k + 1) / (n - k - 1)`` for k kept columns, which is
slight until k is a fair part of n.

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
# Broad enough to hide the anchor's direction from the other columns; see `_maximize`.
_ANCHOR_RIDGE = 1e-8
# A spread this small beside a column's mean, or a cosine this near to 1, is rounding.
_ROUNDING = 1e-13
_STEPS_PER_BUILD = 1000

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

    @property
    def inflation(self) -> float:
        """The factor by which `variance` widens the posterior's own predictive variance.

        The posterior takes the kept columns as given, but they were picked to fit this target, so
        it is overconfident. The exponent is empirical: it gave about 95% coverage in simulations.
        """
        dof = max(len(self.loo_residuals) - 1, 1)
        return (dof / (dof - len(self.active))) ** 3

    def predict(self, basis_active: Floats) -> Floats:
        """The predictive mean for each row of ``basis[:, active]``."""
        return basis_active @ self.weights + self.intercept

    def variance(self, basis_active: Floats) -> Floats:
        """The predictive variance, noise included, for each row of ``basis[:, active]``."""
        centred = basis_active - self.basis_mean
        from_weights = np.einsum("ij,ij->i", centred @ self.covariance, centred)
        from_intercept = self.noise_variance / len(self.loo_residuals)
        return self.inflation * (self.noise_variance + from_intercept + np.maximum(from_weights, 0))


def fit_sparse_bayes(
    basis: ArrayLike,
    y: ArrayLike,
    *,
    penalty: float = 0.1,
    tol: float = 1e-3,
    max_steps: int = 100_000,
) -> SparseFit:
    """Regress `y` on a few columns of `basis`, an (n, m) matrix with no intercept column.

    `penalty` weighs the small-sample term; 0 leaves the plain marginal likelihood. Fitting stops
    when no step would raise the objective by `tol`, or after `max_steps`.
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
    capacity = 1 + min(m, max(n - 2, 0))  # Leaves the noise a degree of freedom.
    table, gram = np.empty((capacity, m + 1)), np.empty((capacity, m + 1))
    columns, ridge = np.empty(capacity, np.intp), np.empty(capacity)
    for anchored in (True, False):
        size, n_steps, objective = _maximize(
            z, table, gram, columns, ridge, anchored, float(penalty), float(tol), int(max_steps)
        )
        if objective >= 0:  # Otherwise the anchor led somewhere worse than the intercept alone.
            break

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
            mean[j] += z[i, j] - z[0, j]  # Differences keep their digits under a large offset.
    for j in range(width):
        mean[j] = z[0, j] + mean[j] / n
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
    slot: int,
    ridge: float,
    row: Floats,
) -> float:
    """Add ``columns[slot]``, given its row ``gram[slot]``. Returns the change in ``log |C|``."""
    column = columns[slot]
    for j in range(len(row)):
        row[j] = gram[slot, j]
    for k in range(1, slot):
        value = table[k, column]
        for j in range(len(row)):
            row[j] -= value * gram[k, j]
    for k in range(1, slot):
        row[columns[k]] = table[k, column]
    variance = 1 / (max(row[column], 0.0) + ridge)
    _rank_one(table, diagonal, columns, slot, row, -variance)
    for j in range(len(row)):
        table[slot, j] = row[j] * variance
    for k in range(slot):
        table[k, column] = table[slot, columns[k]]
    table[slot, column] = diagonal[column] = -variance
    return -math.log(variance * ridge)


@_compiled
def _reweigh(
    table: Floats,
    diagonal: Floats,
    columns: Indices,
    size: int,
    slot: int,
    old: float,
    new: float,
    row: Floats,
) -> None:
    """Change the ridge of a kept column. An infinite one sweeps it out, and leaves its row idle."""
    column = columns[slot]
    variance = -diagonal[column]
    for j in range(len(row)):
        row[j] = table[slot, j]
    _rank_one(table, diagonal, columns, size, row, 1 / (variance + 1 / (new - old)))
    if new == math.inf:
        for k in range(size):
            table[k, column] = row[columns[k]] / variance
        diagonal[column] = 1 / variance - old


@_compiled
def _best_ridge(s: float, q: float, misfit: float, dof: float) -> float:
    """The best ridge for a column, with the noise re-estimated too; infinite to leave it out.

    `s`, `q` and `misfit` are those of the model without the column.
    """
    excess = dof * q * q - s * misfit
    return max(s * (s * misfit - q * q) / excess, _MIN_RIDGE) if excess > 0 else math.inf


@_compiled
def _worth(ridge: float, s: float, q: float, misfit: float, dof: float) -> float:
    """What a column with this ridge adds to the log marginal likelihood of the model without it."""
    unexplained = max(1 - q * q / ((ridge + s) * misfit), _ROUNDING)
    return -0.5 * (dof * math.log(unexplained) + math.log(1 + s / ridge))


@_compiled
def _small_sample(k: int, dof: float) -> float:
    """The small-sample term for k kept columns."""
    return k * (k + 1) / (dof - k)


@_compiled
def _best_step(
    target: Floats,
    diagonal: Floats,
    free: Floats,
    columns: Indices,
    ridge: Floats,
    size: int,
    anchored: bool,
    dof: float,
    penalty: float,
    tol: float,
) -> tuple[int, int, float]:
    """The slot, column and new ridge of the best step. Slot `size` adds; slot 0 means stop."""
    misfit, kept = target[-1], size - 1
    best, step = tol, (0, 0, 0.0)
    if misfit <= 0:
        return step

    # A new column's worth rises with Q^2 / S, so only the leader needs logarithms.
    column, top = 0, 0.0
    for j in range(len(free)):
        score = free[j] * target[j] * target[j] / (max(diagonal[j], 0.0) + _MIN_RIDGE)
        if score > top:
            column, top = j, score
    if top > 0 and size < len(columns):
        if anchored and kept == 0:
            return size, column, _ANCHOR_RIDGE
        s, q = max(diagonal[column], _ROUNDING), target[column]
        new = _best_ridge(s, q, misfit, dof)
        price = penalty * (_small_sample(kept + 1, dof) - _small_sample(kept, dof))
        gain = _worth(new, s, q, misfit, dof) - price
        if gain > best:
            best, step = gain, (size, column, new)

    refund = penalty * (_small_sample(kept, dof) - _small_sample(kept - 1, dof))
    for slot in range(1 + anchored, size):
        column = columns[slot]
        variance, weight = -diagonal[column], target[column]
        s, q = max(1 / variance - ridge[slot], _ROUNDING), weight / variance
        without = misfit + weight * q
        new = _best_ridge(s, q, without, dof)
        worth = _worth(new, s, q, without, dof)
        if worth <= refund:
            # The extra `tol` deletes a useless column however little that gains.
            new, worth = math.inf, refund + tol
        gain = worth - _worth(ridge[slot], s, q, without, dof)
        if gain > best:
            best, step = gain, (slot, column, new)
    return step


@_compiled
def _maximize(
    z: Floats,
    table: Floats,
    gram: Floats,
    columns: Indices,
    ridge: Floats,
    anchored: bool,
    penalty: float,
    tol: float,
    max_steps: int,
) -> tuple[int, int, float]:
    """Climb to a local optimum, filling `table`, `gram`, `columns` and `ridge`.

    Returns the rows in use, the steps taken, and the objective above the intercept-only model's.

    Where all columns share one large component, as in an uncentred linear Gram, only their
    differences predict, and no single step leaves the empty model. So an `anchored` climb holds
    its first column under a broad prior until the others have settled, and then lets it go.
    """
    m, dof = z.shape[1] - 1, len(z) - 1.0
    diagonal, row, free = np.empty(m + 1), np.empty(m + 1), np.empty(m)
    for j in range(m):
        free[j] = 1.0
    columns[0] = m
    _gram_row(z, columns[0], gram[0])
    size, steps = min(1, len(table)), 0  # As a literal, 1 would compile each helper twice.
    while True:
        # Rounding builds up over many updates, so stop only on a freshly built table.
        for j in range(m + 1):
            table[0, j], diagonal[j] = gram[0, j], 1.0
        log_det, built_at = 0.0, steps
        for slot in range(1, size):
            log_det += _sweep_in(table, diagonal, gram, columns, slot, ridge[slot], row)

        while steps < min(max_steps, built_at + _STEPS_PER_BUILD):
            slot, column, new = _best_step(
                table[0], diagonal, free, columns, ridge, size, anchored, dof, penalty, tol
            )
            if slot == 0:
                if not anchored:
                    break
                anchored = False
                continue
            steps += 1
            if slot == size:
                columns[slot], size = column, size + 1
                _gram_row(z, column, gram[slot])
                _sweep_in(table, diagonal, gram, columns, slot, new, row)
                for j in range(m):
                    if abs(gram[slot, j]) > 1 - _ROUNDING:  # The column itself, or a duplicate.
                        free[j] = 0.0
            else:
                _reweigh(table, diagonal, columns, size, slot, ridge[slot], new, row)
            ridge[slot] = new
            if new == math.inf:
                free[column], size = 1.0, size - 1
                columns[slot], ridge[slot] = columns[size], ridge[size]
                for j in range(m + 1):
                    table[slot, j], gram[slot, j] = table[size, j], gram[size, j]

        if steps == built_at:
            break
    if size == 1:
        return size, steps, 0.0
    evidence = -0.5 * (dof * math.log(max(table[0, m], _ROUNDING)) + log_det)
    return size, steps, evidence - penalty * _small_sample(size - 1, dof)
