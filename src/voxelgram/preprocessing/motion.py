"""Six-parameter motion correction."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation

from voxelgram.preprocessing.linear import RADIUS_MM, RIGID, Target
from voxelgram.preprocessing.volume import IDENTITY, Volume, finite, moved, scattered

FWHM, POINTS, TOLERANCE_MM = 5.0, 12_000, 0.01
EDGE_VOXELS = 1.0  # smoothing is wrong this near the end of a slab
COLUMNS = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]


@dataclass(frozen=True)
class Series:
    """Stored values as (x, y, z, time), which become floats a volume at a time."""

    values: np.ndarray
    affine: np.ndarray
    slope: float = 1.0
    intercept: float = 0.0

    def __len__(self) -> int:
        return self.values.shape[-1]

    def __getitem__(self, time: int) -> Volume:
        return Volume(finite(self.values[..., time], self.slope, self.intercept), self.affine)

    def most_typical(self) -> int:
        """The volume nearest the median, and so not one of a jerk or of the scanner settling."""
        some = finite(self.values[::3, ::3, ::3], 1, 0).reshape(-1, len(self))
        return int(np.abs(some - np.median(some, axis=1, keepdims=True)).sum(axis=0).argmin())


@dataclass(frozen=True)
class Motion:
    reference: int
    matrices: np.ndarray  # for each volume, from the reference's world to its own
    centre: np.ndarray  # of the head

    @classmethod
    def of(cls, series: Series) -> "Motion":
        reference = series.most_typical()
        still = series[reference].smoothed(FWHM)
        points = scattered(still.holding(still.smoothed(2 * FWHM).bright()), POINTS)
        values, *_, depth = still.with_slopes(points, IDENTITY)
        kept = depth > EDGE_VOXELS
        target = Target(points[kept], values[None, kept], EDGE_VOXELS)
        matrices = np.tile(IDENTITY, (len(series), 1, 1))
        for times in (range(reference + 1, len(series)), range(reference - 1, -1, -1)):
            start = IDENTITY
            for time in times:
                fit = target.fit(series[time].smoothed(FWHM), start, RIGID, TOLERANCE_MM)
                matrices[time] = fit.matrix
                start = fit.matrix if fit.explained > 0.5 else start  # not from a ruined volume
        return cls(reference, matrices, target.centre)

    def table(self) -> pd.DataFrame:
        """In mm and radians, with the framewise displacement of Power et al. 2012."""
        shifts = [moved(own, self.centre) - self.centre for own in self.matrices]
        angles = Rotation.from_matrix(self.matrices[:, :3, :3]).as_euler("xyz")
        table = pd.DataFrame(np.hstack([shifts, angles]), columns=COLUMNS)
        steps = table.diff().abs() * np.repeat([1, RADIUS_MM], 3)
        return table.assign(framewise_displacement=steps.sum(axis=1, skipna=False))
