"""From a scan's own samples to a mean and a `rest` on the common time grid, in one sweep."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numba import njit

from voxelgram.signal.timing import TimeGrid
from voxelgram.signal.waves import Frame, grid_frame


@dataclass(frozen=True)
class Clock:
    """Coordinate j of `rest` is `near[j] * sample[i] + far[j] * sample[i + 1]`, less the mean.

    On the grid itself that is interpolation, and i is `starts[j]`. In a frame of the scan's own,
    i is j: the interpolation matrix is Q R, with Q as the basis, and R has only two diagonals.
    """

    mean_weights: np.ndarray
    starts: np.ndarray  # empty where i is j
    near: np.ndarray
    far: np.ndarray
    frame: Frame

    def split(
        self, samples: np.ndarray, inside: np.ndarray, everywhere: bool, rest: np.ndarray
    ) -> np.ndarray:
        """Fill `rest` for the rows `inside`. Returns the rows' means, and their sums of squares.

        Other rows are skipped, unless those two are wanted `everywhere`.
        """
        moments = np.empty((2, len(samples)))
        taps = self.mean_weights, self.starts, self.near, self.far
        _split(samples, inside, everywhere, *taps, rest, moments)
        return moments


@lru_cache(maxsize=64)
def clock(time: TimeGrid, tr: float, own_frame: bool) -> Clock:
    matrix = time.interpolation(tr)
    points, samples = matrix.shape
    frame, weights = grid_frame(points), matrix.mean(axis=0)
    if own_frame and samples < points:
        basis, factor = np.linalg.qr(matrix)
        if np.allclose(np.triu(factor, 2), 0, atol=1e-9):  # unless the grid barely sees a sample
            frame, matrix = Frame(frame.axis, basis), np.triu(factor)
    rows = np.arange(len(matrix))
    off_band = np.tril(matrix, -1) + np.triu(matrix, 2)
    direct = len(matrix) == samples and not off_band.round(9).any()
    starts = rows if direct else (matrix > 0).argmax(axis=1)
    padded = np.pad(matrix, ((0, 0), (0, 1))).astype(np.float32)
    near, far = padded[rows, starts], padded[rows, starts + 1]
    return Clock(weights.astype(np.float32), starts[:0] if direct else starts, near, far, frame)


@njit(cache=True, nogil=True, fastmath={"contract"})
def _split(
    samples: np.ndarray,
    inside: np.ndarray,
    everywhere: bool,
    weights: np.ndarray,
    starts: np.ndarray,
    near: np.ndarray,
    far: np.ndarray,
    rest: np.ndarray,
    moments: np.ndarray,
) -> None:
    offsets, spare = np.zeros(len(weights) + 1, np.float32), np.empty(len(near), np.float32)
    kept = 0
    for row in range(len(samples)):
        if not (inside[row] or everywhere):
            continue
        # Taking the first sample away is exact, and leaves constant voxels exactly zero.
        first = np.float32(samples[row, 0])
        for i in range(len(weights)):
            offsets[i] = np.float32(samples[row, i]) - first
        drift = _dot(weights, offsets)
        out = rest[kept] if inside[row] else spare
        kept += inside[row]
        if len(starts):
            for j, i in enumerate(starts):
                out[j] = near[j] * (offsets[i] - drift) + far[j] * (offsets[i + 1] - drift)
        else:
            for j in range(len(near)):
                out[j] = near[j] * (offsets[j] - drift) + far[j] * (offsets[j + 1] - drift)
        moments[0, row] = np.float64(first) + drift
        moments[1, row] = _dot(out, out)


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def _dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total
