"""The three ways to normalise a scan's intensity (Sidhu et al., section 2.4)."""

import numpy as np

from voxelgram.errors import VoxelgramError

NORMALIZATIONS = ("zn2", "zscore", "psc", "none")


def check_normalization(method: str) -> None:
    if method not in NORMALIZATIONS:
        raise VoxelgramError(f"--normalize takes {', '.join(NORMALIZATIONS)}, not {method!r}.")


def scan_statistics(means: np.ndarray, variances: np.ndarray) -> tuple[float, float]:
    """A whole scan's mean and standard deviation, from those of its voxels over time."""
    return float(means.mean()), float(np.sqrt(means.var() + variances.mean(dtype=float)))


def reciprocal(values: np.ndarray | float) -> np.ndarray:
    """Zero where the value is zero, so that constant voxels become zeros."""
    values = np.asarray(values, dtype=float)
    return np.divide(1, values, out=np.zeros_like(values), where=values != 0)


def voxel_scale(method: str, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """What `psc` or `zscore` multiplies a voxel by, once its mean is taken away."""
    return 100 * reciprocal(means) if method == "psc" else reciprocal(np.sqrt(variances))


def require_baseline(name: str, means: np.ndarray, variances: np.ndarray) -> None:
    varying = variances > 0
    if 2 * np.count_nonzero(means[varying] ** 2 < variances[varying]) > varying.sum():
        raise VoxelgramError(
            f"Percent signal change needs a baseline, and the series of {name} have a mean near "
            "zero. Use --normalize zn2 or zscore."
        )
