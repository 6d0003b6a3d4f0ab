"""The standard brain that scans are warped to."""

from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from voxelgram.cohort.grid import Grid
from voxelgram.preprocessing.linear import Target
from voxelgram.preprocessing.volume import Volume, centres, moved

BUNDLED_SPACE = "MNI152NLin2009aSym"
BUNDLED_FILE = "datasets/data/mni_icbm152_{}_tal_nlin_sym_09a_converted.nii.gz"
WORKING_MM, MARGIN_MM = 2.0, 10.0
LEVELS = {12.0: 3_000, 6.0: 4_000, 3.0: 30_000}  # of the affine fit: smoothing in mm, and points
SKULL_MM, SCALP_MM = 5.0, 7.0  # from the brain: dark up to the first, and unknown past the second


@dataclass(frozen=True, eq=False)
class Template:
    """On a grid of `WORKING_MM` that runs right, forward and up."""

    t1: Volume  # with nothing outside the brain
    brain: Volume
    priors: list[Volume]  # of `TISSUES`
    bounds: np.ndarray  # the brain's lowest and highest coordinates

    @classmethod
    def of(cls, t1: Volume, brain: Volume, grey: Volume, white: Volume) -> "Template":
        inside = moved(brain.affine, np.argwhere(brain.values > 0.5).astype(np.float32))
        bounds = np.array([inside.min(axis=0), inside.max(axis=0)])
        grid = _grid_around(bounds, WORKING_MM)
        t1, brain, grey, white = (
            Volume(own.blurred_to(WORKING_MM).at(centres(grid)) / own.values.max(), grid.affine)
            for own in (t1, brain, grey, white)
        )
        fluid = grey.holding(np.maximum(1 - grey.values - white.values, 0))
        return cls(t1, brain, [grey, white, fluid], bounds)

    @classmethod
    def bundled(cls) -> "Template":
        """ICBM 2009a, from nilearn's own files. Importing nilearn would take seconds."""
        spec = find_spec("nilearn")
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        t1, grey, white = (Volume.read(folder / BUNDLED_FILE.format(n)) for n in ("t1", "gm", "wm"))
        return cls.of(t1, t1.holding(t1.values > 0), grey, white)

    def grid(self, mm: float) -> Grid:
        return _grid_around(self.bounds, mm)

    @cached_property
    def distance(self) -> np.ndarray:
        """Of each voxel from the brain, in mm."""
        return self.brain.distance()

    @cached_property
    def targets(self) -> dict[float, Target]:
        """A head at each level. The scalp's weight is free, as a scan may have none."""
        region, scalp = map(self.t1.holding, (self.distance <= SKULL_MM, self.distance > SCALP_MM))
        return {
            fwhm: Target.within(region, count, [self.t1, scalp], fwhm)
            for fwhm, count in LEVELS.items()
        }


def _grid_around(bounds: np.ndarray, mm: float) -> Grid:
    low, high = np.floor((bounds[0] - MARGIN_MM) / mm), np.ceil((bounds[1] + MARGIN_MM) / mm)
    affine = np.diag([mm, mm, mm, 1.0])
    affine[:3, 3] = low * mm
    return Grid(tuple((high - low + 1).astype(int).tolist()), affine)
