"""Register a T1 to the template: an affine fit, then dipy's symmetric diffeomorphic one."""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np

from voxelgram.cohort.grid import Grid
from voxelgram.preprocessing.linear import AFFINE, RIGID_AND_SIZE, Fit
from voxelgram.preprocessing.template import SCALP_MM, WORKING_MM, Template
from voxelgram.preprocessing.volume import IDENTITY, Volume, centres, moved

SIZES = (0.92, 0.75)  # of an adult's head and a young child's, against the ICBM average
SHADING_FWHM = 60.0
BRAIN_HEIGHT_MM = 120
ITERATIONS = [15, 15, 3]  # at 8, 4 and 2 mm
FADE_MM = 4.0
TO_ITK = np.array([-1, -1, 1], np.float32)  # its world runs left, back and up


@dataclass(frozen=True)
class Warp:
    """For each voxel of a grid, how far away in mm its place in another image is."""

    shifts: list[Volume]  # along x, y and z

    @classmethod
    def of(cls, shifts: np.ndarray, grid: Grid) -> "Warp":
        axes = np.ascontiguousarray(np.moveaxis(shifts, -1, 0), np.float32)
        return cls([Volume(own, grid.affine) for own in axes])

    @classmethod
    def read(cls, path: Path) -> "Warp":
        image = nib.Nifti1Image.from_filename(path)
        shifts = np.asarray(image.dataobj)[:, :, :, 0] * TO_ITK
        return cls.of(shifts, Grid(image.shape[:3], image.affine))

    def to_image(self) -> nib.Nifti1Image:
        """A displacement field as ANTs and ITK read it."""
        shifts = np.stack([own.values for own in self.shifts], axis=-1) * TO_ITK
        image = nib.Nifti1Image(shifts[:, :, :, None], self.shifts[0].affine)
        image.header.set_intent("vector")
        return image

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Past the grid, a point goes along with the nearest one on it."""
        grid = self.shifts[0].grid
        nearest = np.clip(points, *moved(grid.affine, np.outer([0, 1], grid.shape) - [[0], [1]]))
        return points + np.stack([own.at(nearest) for own in self.shifts], axis=-1)

    def with_stretch(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where points on the grid go, and the Jacobian determinant there."""
        sampled = np.array([own.with_slopes(points, IDENTITY) for own in self.shifts])
        rows = sampled[:, 1:4] + np.eye(3, dtype=np.float32)[..., None]
        return points + sampled[:, 0].T, np.sum(
            rows[0] * np.cross(rows[1], rows[2], axis=0), axis=0
        )


@dataclass(frozen=True)
class Registration:
    matrix: np.ndarray  # from the template's world to the T1's
    forward: Warp  # the same, after the nonlinear step
    unbend: Warp  # undoes the nonlinear step, in the template's world

    def in_template(self, points: np.ndarray) -> np.ndarray:
        return self.unbend(moved(np.linalg.inv(self.matrix), points))


def register(t1: Volume, template: Template) -> Registration:
    from dipy.align import imwarp, metrics  # an extra, and slow to import

    matrix, grid = affine_to(t1, template), template.t1.grid
    points = centres(grid)
    # The template has no scalp, so the head fades out before it.
    head = t1.blurred_to(WORKING_MM).at(points, matrix)
    head *= np.clip((SCALP_MM - template.distance) / FADE_MM, 0, 1)
    syn = imwarp.SymmetricDiffeomorphicRegistration(
        metrics.CCMetric(3, sigma_diff=1.5, radius=2),
        level_iters=ITERATIONS,
        step_length=0.5,
        inv_iter=1,
    )
    syn.verbosity = 0
    found = syn.optimize(
        template.t1.values,
        head,
        static_grid2world=grid.affine,
        moving_grid2world=grid.affine,
    )
    forward = moved(matrix, points + found.get_forward_field()) - points
    return Registration(matrix, Warp.of(forward, grid), Warp.of(found.get_backward_field(), grid))


def affine_to(t1: Volume, template: Template) -> np.ndarray:
    """The best of several starts, each refined from a blurred head to a sharp one."""
    even = t1.coarse().unshaded(SHADING_FWHM)
    (coarse, blurred), (middle, soft), (fine, sharp) = (
        (target, even.smoothed(fwhm)) for fwhm, target in template.targets.items()
    )
    head = blurred.bright_points()
    # Below the brain there may be any length of neck.
    centre = head[head[:, 2] > np.percentile(head[:, 2], 99.9) - BRAIN_HEIGHT_MM].mean(axis=0)
    fits = (
        middle.fit(soft, coarse.fit(blurred, start, RIGID_AND_SIZE, 0.3).matrix, AFFINE, 0.3)
        for size in SIZES
        for start in coarse.starts(centre, size)
    )
    return fine.fit(sharp, max(fits, key=Fit.evidence).matrix, AFFINE, 0.05).matrix
