"""Put a series on its T1, and take each volume to the template in one resampling."""

from collections.abc import Sequence

import numpy as np

from voxelgram.cohort.grid import Grid
from voxelgram.preprocessing.linear import RIGID, Fit, Target
from voxelgram.preprocessing.motion import Series
from voxelgram.preprocessing.volume import IDENTITY, Volume, correlation, scattered
from voxelgram.signal.space import Resampling

LEVELS = {10.0: 5_000, 4.0: 30_000}  # smoothing in mm, and points
SHADING_FWHM = 30.0
SHIFTS = 25 * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)])  # a slab may lie off the centre
AROUND_FWHM, AROUND_LEVEL = 8.0, 0.05  # the smoothed brain is above this up to 6 mm outside it
DEEP_LEVEL = 0.95  # and above this from 6 mm inside it


def coregister(epi: Volume, tissues: Sequence[Volume]) -> tuple[np.ndarray, float]:
    """The rigid move from the T1's world to the EPI's, and how well the two match, up to 1.

    The match is the mean of the share of the EPI that the tissues explain, which is mostly the
    brain's outline, and of how much darker its white matter is, as a correlation.
    """
    tissues = [own.coarse() for own in tissues]
    brain = tissues[0].holding(np.sum([own.values for own in tissues], axis=0))
    depth, even = brain.smoothed(AROUND_FWHM).values, epi.unshaded(SHADING_FWHM)
    around, voxel = brain.holding(depth > AROUND_LEVEL), float(epi.grid.voxel_mm.mean())
    (coarse, blurred), (fine, sharp) = (
        (Target.within(around, count, tissues, np.hypot(fwhm, voxel)), even.smoothed(fwhm))
        for fwhm, count in LEVELS.items()
    )
    # The headers agree within a session. Between sessions, only the centres may.
    centres = blurred.bright_points().mean(axis=0) + SHIFTS
    starts = [IDENTITY, *(start for centre in centres for start in coarse.starts(centre))]
    rough = max((coarse.fit(blurred, start, RIGID, 0.3) for start in starts), key=Fit.evidence)
    fit = fine.fit(sharp, rough.matrix, RIGID, 0.02)
    deep = scattered(brain.holding(depth > DEEP_LEVEL), len(fine.points))
    values, *_, inside = sharp.with_slopes(deep, fit.matrix)
    white = tissues[1].smoothed(voxel).at(deep)
    return fit.matrix, (fit.explained - correlation(values[inside > 0], white[inside > 0])) / 2


def resample(
    series: Series, matrices: np.ndarray, points: np.ndarray, grid: Grid, fwhm: float
) -> tuple[np.ndarray, np.ndarray]:
    """The smoothed series on `grid`, whose voxels lie at `matrices` times `points` in each volume.

    Also the voxels that every volume saw. The others are 0, or they would blink as the head moves.
    """
    first, seen = series[0], np.ones(grid.shape, bool)
    for matrix in matrices:
        seen &= first.sees(points, matrix)
    smooth = Resampling(grid, 1, fwhm).apply_whole
    # Next to what was not seen, a smoothed voxel is the mean of only what was.
    scale = seen / np.maximum(smooth(seen.astype(np.float32)), np.float32(1e-6))
    out = np.empty((*grid.shape, len(series)), np.float32, order="F")
    for time, matrix in enumerate(matrices):
        out[..., time] = smooth(series[time].at(points, matrix) * seen) * scale
    return out, seen
