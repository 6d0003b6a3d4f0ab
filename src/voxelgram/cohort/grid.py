"""The voxel grid that a cohort's scans share."""

import itertools
from dataclasses import dataclass

import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine, voxel_sizes

TOLERANCE_MM = 0.1
AS_IT_IS = np.array([[0, 1], [1, 1], [2, 1]])


@dataclass(frozen=True, eq=False)
class Grid:
    shape: tuple[int, ...]
    affine: np.ndarray

    @property
    def voxel_mm(self) -> np.ndarray:
        return voxel_sizes(self.affine)

    def averaged(self, k: int) -> "Grid":
        """The grid of whole k x k x k blocks. An axis one voxel thick stays so."""
        steps = np.array([k if size > 1 else 1 for size in self.shape])
        to_source = np.diag([*steps, 1.0])
        to_source[:3, 3] = (steps - 1) / 2
        return Grid(tuple((self.shape // steps).tolist()), self.affine @ to_source)

    def matches(self, other: "Grid") -> bool:
        """Whether every voxel lies in the same place, to within `TOLERANCE_MM`."""
        corners = list(itertools.product(*[(0, size - 1) for size in self.shape]))
        apart = apply_affine(self.affine, corners) - apply_affine(other.affine, corners)
        return self.shape == other.shape and np.linalg.norm(apart, axis=1).max() <= TOLERANCE_MM

    def orientation_to(self, other: "Grid") -> np.ndarray | None:
        """The swaps and flips of axes that turn this grid into `other`, if any do."""
        if self.shape == other.shape and np.array_equal(self.affine, other.affine):
            return AS_IT_IS
        turn = orientations.ornt_transform(
            orientations.io_orientation(self.affine), orientations.io_orientation(other.affine)
        )
        shape = tuple(self.shape[axis] for axis in np.argsort(turn[:, 0]))
        turned = Grid(shape, self.affine @ orientations.inv_ornt_aff(turn, self.shape))
        return turn if turned.matches(other) else None

    def __str__(self) -> str:
        sizes = " x ".join(f"{mm:.3g}" for mm in self.voxel_mm)
        origin = ", ".join(f"{mm:.1f}" for mm in self.affine[:3, 3])
        return f"{' x '.join(map(str, self.shape))} voxels of {sizes} mm from ({origin})"
