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

from voxelgram.signal.timing import TimeGrid, frequency_bins

ROWS_IN_CACHE = 512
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


@dataclass(frozen=True)
class Clock:
    """How samples at one TR, less the first of them, become a mean and a `rest`."""

    mean_weights: np.ndarray
    to_rest: np.ndarray | None  # None where the samples already lie on the grid
    frame: Frame


@lru_cache(maxsize=16)
def grid_frame(points: int) -> Frame:
    return Frame(np.full(points, points**-0.5), np.eye(points))


@lru_cache(maxsize=16)
def spectrum_frame(bins: int) -> Frame:
    return Frame(np.eye(bins)[0], np.eye(bins)[:, 1:])


@lru_cache(maxsize=64)
def clock(time: TimeGrid, tr: float, own_frame: bool) -> Clock:
    interpolation = time.interpolation(tr)
    weights = interpolation.mean(axis=0)
    points, samples = interpolation.shape
    frame, to_rest = grid_frame(points), interpolation - weights
    if tr == time.period and samples == points:
        return Clock(weights.astype(np.float32), None, frame)
    if own_frame and samples < points:
        basis, to_rest = np.linalg.qr(to_rest[:, 1:])  # the first sample is always zero
        frame, to_rest = Frame(frame.axis, basis), np.pad(to_rest, ((0, 0), (1, 0)))
    return Clock(weights.astype(np.float32), np.ascontiguousarray(to_rest.T, np.float32), frame)


def spectra(groups: Sequence[Waves]) -> Waves:
    """FFT magnitudes of every group's series, together."""
    points = len(groups[0].frame.axis)
    level = np.abs(np.concatenate([group.level for group in groups])) * points**0.5
    above_dc = frequency_bins(points) - 1
    magnitudes = np.empty((*level.shape, above_dc), np.float32)
    scans = ((scan, group.frame) for group in groups for scan in group.rest)
    for (scan, frame), out in zip(scans, magnitudes, strict=True):
        for start in range(0, len(scan), ROWS_IN_CACHE):
            rows = slice(start, start + ROWS_IN_CACHE)
            if scan.shape[1] == points > FFT_BEATS_MATRIX:
                np.abs(scipy.fft.rfft(scan[rows])[:, 1 : above_dc + 1], out=out[rows])
            else:
                squares = scan[rows] @ frame.fourier
                squares *= squares
                np.add(squares[:, :above_dc], squares[:, above_dc:], out=out[rows])
                np.sqrt(out[rows], out=out[rows])
    return Waves(level, magnitudes, spectrum_frame(above_dc + 1))
