"""Smoothing and block averaging, folded into one matrix for each axis."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter1d

from voxelgram.cohort.grid import Grid
from voxelgram.errors import VoxelgramError

FWHM_PER_SIGMA = np.sqrt(8 * np.log(2))

Box = tuple[slice, slice]  # ranges of x and y, with all of z


@dataclass(frozen=True, eq=False)
class Resampling:
    """Gaussian smoothing on `source`, then the means of whole k x k x k blocks."""

    source: Grid
    average: int = 1
    smooth_fwhm: float = 0.0

    def __post_init__(self) -> None:
        if not self.is_identity:
            self.source.require_voxels("Smoothing" if self.smooth_fwhm else "An --average above 1")
        if self.average < 1 or self.average % 1 or min(self.grid.shape) < 1:
            raise VoxelgramError(
                f"--average takes a whole number from 1 up to the grid's size, "
                f"{self.source.shape}, not {self.average}."
            )
        if not 0 <= self.smooth_fwhm <= 100:
            raise VoxelgramError(f"--smooth-fwhm takes 0 to 100 mm, not {self.smooth_fwhm}.")

    @cached_property
    def grid(self) -> Grid:
        return self.source if self.average == 1 else self.source.averaged(int(self.average))

    @property
    def is_identity(self) -> bool:
        return self.average == 1 and not self.smooth_fwhm

    @cached_property
    def _weights(self) -> list[np.ndarray]:
        matrices = []
        for size, kept, mm in zip(
            self.source.shape, self.grid.shape, self.source.voxel_mm, strict=True
        ):
            matrix, k = np.eye(size), min(int(self.average), size)
            if self.smooth_fwhm:
                matrix = gaussian_filter1d(matrix, self.smooth_fwhm / FWHM_PER_SIGMA / mm, axis=0)
            matrices.append(matrix[: kept * k].reshape(kept, k, size).mean(axis=1))
        return matrices

    @property
    def whole(self) -> Box:
        return slice(0, self.grid.shape[0]), slice(0, self.grid.shape[1])

    def source_box(self, box: Box) -> Box:
        """The part of the source that a box of the result depends on."""
        if self.is_identity:
            return box
        xs, ys = (np.flatnonzero(self._weights[axis][box[axis]].any(axis=0)) for axis in (0, 1))
        return slice(int(xs[0]), int(xs[-1]) + 1), slice(int(ys[0]), int(ys[-1]) + 1)

    def apply(self, values: np.ndarray, box: Box) -> np.ndarray:
        """From floats on `source_box(box)`, as (x, y, z, ...), to `box` of the result."""
        if self.is_identity:
            return values
        parts = zip(
            self._weights, (*box, slice(None)), (*self.source_box(box), slice(None)), strict=True
        )
        for axis, (weights, rows, columns) in enumerate(parts):
            matrix = weights[rows, columns].astype(values.dtype)
            before, after = values.shape[:axis], values.shape[axis + 1 :]
            flat = values.reshape(-1, values.shape[axis], int(np.prod(after)))
            mixed = flat[..., 0] @ matrix.T if flat.shape[-1] == 1 else matrix @ flat
            values = mixed.reshape(*before, len(matrix), *after)
        return values

    def on_source(self, values: np.ndarray) -> np.ndarray:
        """A 3D result with each block's value in all its voxels, and 0 in the partial blocks."""
        for axis, size in enumerate(self.source.shape):
            values = values.repeat(min(int(self.average), size), axis)
        return np.pad(values, [(0, rest) for rest in np.subtract(self.source.shape, values.shape)])

    def apply_whole(self, values: np.ndarray) -> np.ndarray:
        return self.apply(values[self.source_box(self.whole)], self.whole)
