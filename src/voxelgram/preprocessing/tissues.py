"""Grey matter, white matter and CSF: a Gaussian mixture under the template's priors.

The bias field is fitted with it, as the smooth factor that makes each tissue most uniform.
"""

from functools import reduce

import numpy as np
from scipy.special import softmax

TISSUES = ("GM", "WM", "CSF")
ROUNDS, FITTED_VOXELS = 15, 40_000
COSINES = 5  # on each axis of the brain, so the field varies over about 4 cm at the least
STIFFNESS = 1e-5
PRIOR_FLOOR = 0.1  # so that the scan can always overrule the template


def segment(
    values: np.ndarray, brain: np.ndarray, priors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The corrected intensities and (tissue, voxel) probabilities of the voxels in `brain`.

    `priors` is (tissue, voxel) too. White matter's corrected mean is 1.
    """
    voxels, intensities = brain.nonzero(), values[brain]
    cosines = [_cosines(own, size) for own, size in zip(voxels, brain.shape, strict=True)]
    log_priors = np.log(priors + PRIOR_FLOOR)
    some = np.linspace(0, len(intensities) - 1, FITTED_VOXELS).astype(int)
    x, y, z = (axis[own[some]] for axis, own in zip(cosines, voxels, strict=True))
    basis = np.einsum("ni,nj,nk->nijk", x, y, z, optimize=True).reshape(len(some), -1)
    weights, means, variance = _fit(intensities[some], basis, priors[:, some], log_priors[:, some])
    field = np.einsum("xi,yj,zk,ijk->xyz", *cosines, weights, optimize=True)
    corrected = intensities * np.exp(-field[brain])
    return corrected / means[1], _posteriors(corrected, means, variance, log_priors)


def _cosines(inside: np.ndarray, size: int) -> np.ndarray:
    position = (np.arange(size) - inside.min() + 0.5) / (np.ptp(inside) + 1)
    return np.cos(np.pi * np.outer(position, np.arange(COSINES))).astype(np.float32)


def _fit(
    intensities: np.ndarray, basis: np.ndarray, priors: np.ndarray, log_priors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Expectation-maximisation: the log field's weights, the tissues' means and their variance."""
    bending = reduce(np.add.outer, [np.arange(COSINES) ** 2] * 3).ravel() ** 2
    penalty = np.diag(STIFFNESS * len(basis) * bending)
    weights, corrected, shares = np.zeros(basis.shape[1], np.float32), intensities, priors
    for _ in range(ROUNDS):
        means = shares @ corrected / shares.sum(axis=1)
        expected = means @ shares
        slopes = basis * (expected / means[1])[:, None]
        gradient = slopes.T @ ((corrected - expected) / means[1]) - penalty @ weights
        weights += np.linalg.solve(slopes.T @ slopes + penalty, gradient)
        corrected = intensities * np.exp(-basis @ weights)
        variance = float(np.sum(shares * (corrected - means[:, None]) ** 2) / shares.sum())
        shares = _posteriors(corrected, means, variance, log_priors)
    return weights.reshape((COSINES,) * 3), means, variance


def _posteriors(
    intensities: np.ndarray, means: np.ndarray, variance: float, log_priors: np.ndarray
) -> np.ndarray:
    # One variance for all: with its own, the widest class would claim both tails.
    return softmax(log_priors - (intensities - means[:, None]) ** 2 / (2 * variance), axis=0)
