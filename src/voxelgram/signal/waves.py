"""Series and spectra in the compact form that the passes compute on.

A voxel's values on the common grid are `level * axis + basis @ rest`, in orthonormal coordinates.
`level` carries the large mean that scans share, in float64. `rest` is small, so float32 is
enough, and it has only as many numbers as the scan has samples, however fine the grid.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import scipy.fft
from numba import njit

from voxelgram.signal.timing import frequency_bins

ROWS_IN_CACHE = 384
FFT_BEATS_MATRIX = 300  # coordinates


@dataclass(frozen=True, eq=False)
class Frame:
    axis: np.ndarray  # (points,)
    basis: np.ndarray  # (points, coordinates)

    @cached_property
    def fourier(self) -> np.ndarray:
        """From `rest` to the real, then the imaginary, parts of the bins above DC."""
        bins = scipy.fft.rfft(self.basis.T)[:, 1 : frequency_bins(len(self.axis))]
        return np.hstack([bins.real, bins.imag]).astype(np.float32)


@dataclass(frozen=True)
class Waves:
    level: np.ndarray  # (scans, voxels)
    rest: np.ndarray  # (scans, voxels, coordinates)
    frame: Frame

    def voxels(self, part: slice) -> "Waves":
        return Waves(self.level[:, part], self.rest[:, part], self.frame)

    def expanded(self, dtype: type = np.float32) -> np.ndarray:
        """(scans, voxels, points)."""
        values = (self.rest @ self.frame.basis.T.astype(np.float32)).astype(dtype, copy=False)
        values += (self.level[..., None] * self.frame.axis).astype(dtype, copy=False)
        return values


@lru_cache(maxsize=16)
def grid_frame(points: int) -> Frame:
    return Frame(np.full(points, points**-0.5), np.eye(points))


@lru_cache(maxsize=16)
def spectrum_frame(bins: int) -> Frame:
    return Frame(np.eye(bins)[0], np.eye(bins)[:, 1:])


def spectra(groups: Sequence[Waves]) -> Waves:
    """FFT magnitudes of every group's series, together."""
    points = len(groups[0].frame.axis)
    level = np.abs(np.concatenate([group.level for group in groups])) * points**0.5
    above_dc = frequency_bins(points) - 1
    magnitudes = np.empty((*level.shape, above_dc), np.float32)
    scans = ((scan, group.frame) for group in groups for scan in group.rest)
    parts = np.empty((ROWS_IN_CACHE, 2 * above_dc), np.float32)
    for (scan, frame), out in zip(scans, magnitudes, strict=True):
        for start in range(0, len(scan), ROWS_IN_CACHE):
            rest, own = scan[start : start + ROWS_IN_CACHE], out[start : start + ROWS_IN_CACHE]
            if rest.shape[1] == points > FFT_BEATS_MATRIX:
                np.abs(scipy.fft.rfft(rest)[:, 1 : above_dc + 1], out=own)
            else:
                _magnitudes(np.matmul(rest, frame.fourier, out=parts[: len(rest)]), own)
    return Waves(level, magnitudes, spectrum_frame(above_dc + 1))


@njit(cache=True, nogil=True, fastmath=True)
def _magnitudes(parts: np.ndarray, out: np.ndarray) -> None:
    bins = out.shape[1]
    for row in range(len(out)):
        real, imaginary = parts[row, :bins], parts[row, bins:]
        for k in range(bins):
            out[row, k] = np.sqrt(real[k] * real[k] + imaginary[k] * imaginary[k])
