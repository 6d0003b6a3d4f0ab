"""Average, normalise, mask, resample, smooth and take spectra.

The steps named here are lazy, and take and return a DataArray such as `cohort.bold`.
"""

from voxelgram.signal.lazy import apply_mask, average, normalize, resample, smooth, spectrum

__all__ = ["apply_mask", "average", "normalize", "resample", "smooth", "spectrum"]
