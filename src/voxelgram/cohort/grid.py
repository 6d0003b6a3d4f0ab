"""The voxel grid, or the list of regions, that a cohort's scans share."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine, voxel_sizes
from scipy import ndimage

from voxelgram.errors import VoxelgramError, listing

TOLERANCE_MM = 0.1
AS_IT_IS = np.array([[0, 1], [1, 1], [2, 1]])


@dataclass(frozen=True, eq=False)
class Grid:
    """Values with no place in space stand in a row along x, and have `parts`."""

    shape: tuple[int, ...]
    affine: np.ndarray
    parts: tuple[tuple[str, int], ...] = ()  # each region, or CIFTI structure, and its size

    @classmethod
    def of_parts(cls, parts: Sequence[tuple[str, int]]) -> "Grid":
        return cls((sum(size for _, size in parts), 1, 1), np.eye(4), tuple(parts))

    @classmethod
    def of_regions(cls, names: Sequence[str] | int) -> "Grid":
        """Regions that are only counted are called 1, 2, 3, however their source counts."""
        count = names if isinstance(names, int) else len(names)
        if isinstance(names, int) or list(names) == [str(i) for i in range(count)]:
            names = [str(i + 1) for i in range(count)]
        return cls.of_parts([(name, 1) for name in names])

    @property
    def names(self) -> list[str]:
        return [name for name, size in self.parts for _ in range(size)]

    @property
    def unit(self) -> str:
        if not self.parts:
            return "voxels"
        return "regions" if len(self.parts) == self.shape[0] else "grayordinates"

    def require_voxels(self, what: str) -> None:
        if self.parts:
            raise VoxelgramError(f"{what} needs a voxel grid, and these scans hold {self}.")

    @property
    def voxel_mm(self) -> np.ndarray:
        return voxel_sizes(self.affine)

    def require_training(self, training: "Grid", whose: str, store: str) -> None:
        if not self.matches(training):
            mend = (
                "" if self.parts or training.parts else f" Ingest it anew with --resample {store}."
            )
            raise VoxelgramError(
                f"{whose} is not on the training grid: it has {self.unlike(training)}.{mend}"
            )

    def averaged(self, k: int) -> "Grid":
        """The grid of whole k x k x k blocks. An axis one voxel thick stays so."""
        steps = np.array([k if size > 1 else 1 for size in self.shape])
        to_source = np.diag([*steps, 1.0])
        to_source[:3, 3] = (steps - 1) / 2
        return Grid(tuple((self.shape // steps).tolist()), self.affine @ to_source)

    def matches(self, other: "Grid") -> bool:
        """Whether every voxel lies in the same place, to within `TOLERANCE_MM`."""
        if self.parts or other.parts:
            return self.parts == other.parts
        corners = list(itertools.product(*[(0, size - 1) for size in self.shape]))
        apart = apply_affine(self.affine, corners) - apply_affine(other.affine, corners)
        return self.shape == other.shape and np.linalg.norm(apart, axis=1).max() <= TOLERANCE_MM

    def orientation_to(self, other: "Grid") -> np.ndarray | None:
        """The swaps and flips of axes that turn this grid into `other`, if any do."""
        if self.parts or other.parts:
            return AS_IT_IS if self.matches(other) else None
        if self.shape == other.shape and np.array_equal(self.affine, other.affine):
            return AS_IT_IS
        turn = orientations.ornt_transform(
            orientations.io_orientation(self.affine), orientations.io_orientation(other.affine)
        )
        shape = tuple(self.shape[axis] for axis in np.argsort(turn[:, 0]))
        turned = Grid(shape, self.affine @ orientations.inv_ornt_aff(turn, self.shape))
        return turn if turned.matches(other) else None

    def resampled(self, values: np.ndarray, other: "Grid") -> np.ndarray:
        """(x, y, z, volume) on `other`: blurred to its voxel size, then trilinear. Outside is 0."""
        matrix = np.linalg.inv(self.affine) @ other.affine
        # The variance that a box as wide as a new voxel has over one as wide as an old.
        sigmas = np.sqrt(np.maximum(np.square(matrix[:3, :3]).sum(axis=1) - 1, 0) / 12)
        inside = ndimage.affine_transform(
            np.ones(self.shape, bool), matrix, 0, other.shape, order=0, mode="grid-constant"
        )
        out = np.empty((*other.shape, values.shape[-1]), np.float32, order="F")
        for i in range(values.shape[-1]):
            volume = ndimage.gaussian_filter(
                np.where(np.isnan(values[..., i]), 0, values[..., i]), sigmas
            )
            moved = ndimage.affine_transform(
                volume, matrix, 0, other.shape, order=1, mode="nearest"
            )
            out[..., i] = np.where(inside, moved, 0)
        return out

    def unlike(self, expected: "Grid") -> str:
        """Both grids, or the first regions by which two lists of one length differ."""
        if self.parts and len(self.parts) == len(expected.parts) and self.shape == expected.shape:
            pairs = zip(self.parts, expected.parts, strict=True)
            return listing((f"region {a[0]} in place of {b[0]}" for a, b in pairs if a != b), 2)
        return f"{self}, where the others have {expected}"

    def __str__(self) -> str:
        if self.parts:
            return f"{self.shape[0]} {self.unit}"
        sizes = " x ".join(f"{mm:.3g}" for mm in self.voxel_mm)
        origin = ", ".join(f"{mm:.1f}" for mm in self.affine[:3, 3])
        return f"{' x '.join(map(str, self.shape))} voxels of {sizes} mm from ({origin})"
