"""ComBat (Johnson, Li and Rabinovic 2007), fitted on training rows, for features in any blocks.

A site's priors pool all features, so the blocks are seen twice: by `prior_sums`, whose results add
up, and then by `harmonize`.
"""

from dataclasses import dataclass

import numpy as np

ITERATIONS = 8  # each gains a factor of about the site's size


@dataclass(frozen=True)
class _Estimates:
    """Of the features that vary, in standardised units, for each site."""

    varies: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    sites: np.ndarray
    counts: np.ndarray
    shifts: np.ndarray
    variances: np.ndarray


def _estimate(x: np.ndarray, sites: np.ndarray, train: np.ndarray) -> _Estimates:
    names, counts = np.unique(sites[train], return_counts=True)
    names, counts = names[counts > 1], counts[counts > 1, None]  # one scan has no variance
    members = (sites[train] == names[:, None]).astype(float)
    origin = x[train[0]].astype(float)
    offsets = x[train] - origin
    means = members @ offsets / counts
    squares = np.maximum(members @ np.square(offsets, out=offsets) - counts * means**2, 0)
    pooled, mean = squares.sum(axis=0) / counts.sum(), (counts * means).sum(axis=0) / counts.sum()
    varies = pooled > 1e-12 * (means**2).max(axis=0, initial=0)
    deviation = np.sqrt(pooled[varies])
    shifts, variances = (means - mean)[:, varies] / deviation, squares[:, varies] / (counts - 1)
    return _Estimates(
        varies, (origin + mean)[varies], deviation, names, counts, shifts, variances / deviation**2
    )


def prior_sums(x: np.ndarray, sites: np.ndarray, train: np.ndarray) -> np.ndarray:
    """(shift or variance, power 0 to 2, site)."""
    found = _estimate(x, sites, train)
    return np.array(
        [[(v**k).sum(axis=1) for k in range(3)] for v in (found.shifts, found.variances)]
    )


def harmonize(
    x: np.ndarray, sites: np.ndarray, train: np.ndarray, sums: np.ndarray | None = None
) -> np.ndarray:
    """All rows of `x`. Those of a site with fewer than two training rows stay as they are."""
    found = _estimate(x, sites, train)
    count, total, squares = (prior_sums(x, sites, train) if sums is None else sums).swapaxes(0, 1)
    centres = total / np.maximum(count, 1)
    spreads = np.maximum((squares - total * centres) / np.maximum(count - 1, 1), 1e-12)
    (centre, typical), (spread, scatter) = centres[..., None], spreads[..., None]
    shape = 2 + typical**2 / scatter  # of the inverse gamma prior, by its moments
    n, variances = found.counts, found.variances
    for _ in range(ITERATIONS):
        shifts = (n * spread * found.shifts + variances * centre) / (n * spread + variances)
        residual = (n - 1) * found.variances + n * (found.shifts - shifts) ** 2
        variances = (residual / 2 + typical * (shape - 1)) / (n / 2 + shape - 1)
    result = x.copy()
    for site, shift, variance in zip(found.sites, shifts, variances, strict=True):
        centre, scale = np.zeros(x.shape[1], x.dtype), np.ones(x.shape[1], x.dtype)
        target = centre.copy()
        centre[found.varies], target[found.varies] = (
            found.mean + shift * found.deviation,
            found.mean,
        )
        scale[found.varies] = np.maximum(variance, 1e-12) ** -0.5
        result[sites == site] = (x[sites == site] - centre) * scale + target
    return result
