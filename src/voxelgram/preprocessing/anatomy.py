"""All that comes from a T1: its warp, its brain, and its tissues in both spaces."""

import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from scipy.ndimage import binary_dilation, binary_erosion

from voxelgram.cohort.grid import Grid
from voxelgram.errors import VoxelgramError
from voxelgram.preprocessing.template import Template
from voxelgram.preprocessing.tissues import segment
from voxelgram.preprocessing.volume import Volume, centres, correlation
from voxelgram.preprocessing.warp import Registration, register

PRIOR_FWHM = 3.0  # about what a warp is off by
SMALLEST_BRAIN_ML = 200
LEAST_TEMPLATE_MATCH = 0.5  # below a subject's limit, since old templates are blurred
DEEP_VOXELS, AFFINE_FWHM = 3, 6.0


@dataclass(frozen=True)
class Anatomy:
    """The volumes are on the T1's own grid, and 0 outside the brain."""

    registration: Registration
    brain: Volume
    corrected: Volume
    tissues: list[Volume]

    @classmethod
    def of(cls, t1: Volume, template: Template) -> "Anatomy":
        registration = register(t1, template)
        box = t1.box_around(registration.forward(template.brain.bright_points()))
        points = registration.in_template(centres(t1.grid, box))
        inside = template.brain.at(points) > 0.5
        if inside.sum() * t1.voxel_ml < SMALLEST_BRAIN_ML:
            raise VoxelgramError("No brain was found in it. Check its voxel sizes and orientation.")
        priors = np.array([own.smoothed(PRIOR_FWHM).at(points[inside]) for own in template.priors])
        corrected, shares = segment(t1.values[box], inside, priors)
        filled = np.zeros((5, *t1.values.shape), np.float32)
        filled[:, *box][:, inside] = [np.ones_like(corrected), corrected, *shares]
        brain, even, *tissues = map(t1.holding, filled)
        return cls(registration, brain, even, tissues)

    def warped(self, volume: Volume, grid: Grid) -> Volume:
        points = self.registration.forward(centres(grid))
        return Volume(volume.blurred_to(grid.voxel_mm[0]).at(points), grid.affine)

    def match(self, template: Template) -> float:
        """The mean correlation with the template after each step, deep inside the brain.

        The nonlinear step alone can bend a head that lies the wrong way round into some likeness.
        """
        deep = binary_erosion(template.brain.values > 0.5, iterations=DEEP_VOXELS)
        points, found = centres(template.t1.grid)[deep], self.registration
        rough = self.corrected.coarse().smoothed(AFFINE_FWHM).at(points, found.matrix)
        fine = self.warped(self.corrected, template.t1.grid).values[deep]
        pairs = (rough, template.t1.smoothed(AFFINE_FWHM)), (fine, template.t1)
        return sum(correlation(own, other.values[deep]) for own, other in pairs) / 2

    def densities(self, grid: Grid) -> tuple[list[Volume], float]:
        """Each tissue's volume for each unit of the template's, and the least stretch.

        A voxel holds the integral over the part of the T1 that it stands for, so totals are kept.
        """
        mm, points = float(grid.voxel_mm[0]), centres(grid)
        near = binary_dilation(self.brain.at(self.registration.forward(points)) > 0, iterations=2)
        parts = max(2, math.ceil(mm))
        offsets = ((np.arange(parts, dtype=np.float32) + 0.5) / parts - 0.5) * mm
        points, sums, least = points[near], np.zeros((3, near.sum()), np.float32), np.inf
        for offset in product(offsets, repeat=3):
            places, stretch = self.registration.forward.with_stretch(points + offset)
            sums += [own.at(places) * stretch for own in self.tissues]
            least = min(least, float(stretch.min()))
        maps = np.zeros((3, *grid.shape), np.float32)
        maps[:, near] = sums / parts**3
        return [Volume(own, grid.affine) for own in maps], least


def load_template(path: Path | None) -> Template:
    """Another template gets its brain and its tissues as a subject does, from the bundled one."""
    bundled = Template.bundled()
    if path is None:
        return bundled
    anatomy = Anatomy.of(Volume.read(path), bundled)
    if anatomy.match(bundled) < LEAST_TEMPLATE_MATCH:
        raise VoxelgramError(f"--template takes a T1 image of a human head, and {path} is not one.")
    return Template.of(anatomy.corrected, anatomy.brain, *anatomy.tissues[:2])
