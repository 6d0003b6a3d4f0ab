"""A 3D image that can be read at any point of its world, in mm."""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine
from numba import njit
from scipy import ndimage

from voxelgram.cohort.grid import Grid
from voxelgram.cohort.images import read_header
from voxelgram.errors import VoxelgramError
from voxelgram.signal.space import Resampling

IDENTITY = np.eye(4)
COARSE_MM = 2.5


@dataclass(frozen=True, eq=False)
class Volume:
    values: np.ndarray
    affine: np.ndarray

    @classmethod
    def read(cls, path: Path) -> "Volume":
        header = read_header(path)
        if header.volumes > 1:
            raise VoxelgramError(f"{path} has {header.volumes} volumes; expected one.")
        values = finite(header.read()[..., 0], header.slope, header.intercept)
        return cls(values, header.grid.affine)

    @property
    def grid(self) -> Grid:
        return Grid(self.values.shape, self.affine)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine))) / 1000

    def to_image(self, dtype: type = np.float32) -> nib.Nifti1Image:
        return nib.Nifti1Image(self.values.astype(dtype, copy=False), self.affine)

    def holding(self, values: np.ndarray) -> "Volume":
        return Volume(np.ascontiguousarray(values, np.float32), self.affine)

    def smoothed(self, fwhm: float) -> "Volume":
        return self.holding(Resampling(self.grid, 1, fwhm).apply_whole(self.values))

    def coarse(self) -> "Volume":
        """Averaged over blocks of up to `COARSE_MM`, which is all that a registration sees."""
        space = Resampling(self.grid, max(1, int(COARSE_MM / self.grid.voxel_mm.max())))
        return Volume(np.ascontiguousarray(space.apply_whole(self.values)), space.grid.affine)

    def blurred_to(self, mm: float) -> "Volume":
        """Smooth enough to be sampled every `mm` without aliasing."""
        return self.smoothed(max(mm**2 - self.grid.voxel_mm.min() ** 2, 0) ** 0.5)

    def box_around(self, points: np.ndarray) -> tuple[slice, ...]:
        voxels = moved(np.linalg.inv(self.affine), points.reshape(-1, 3))
        ends = np.clip([voxels.min(axis=0), voxels.max(axis=0) + 2], 0, self.values.shape)
        return tuple(slice(*own) for own in ends.astype(int).T)

    def at(self, points: np.ndarray, matrix: np.ndarray = IDENTITY) -> np.ndarray:
        """Trilinear values at `matrix` times (..., 3) points; 0 outside the field of view."""
        return self._sampled(points, matrix, 1).reshape(points.shape[:-1])

    def with_slopes(self, points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Rows: the values, their gradient along the points' axes, and the depth in voxels.

        The depth is the distance from the nearest face, and negative outside.
        """
        return self._sampled(points, matrix, 5)

    def sees(self, points: np.ndarray, matrix: np.ndarray = IDENTITY) -> np.ndarray:
        return self.holding(np.ones_like(self.values)).at(points, matrix) > 0

    def _sampled(self, points: np.ndarray, matrix: np.ndarray, rows: int) -> np.ndarray:
        flat = np.ascontiguousarray(points, np.float32).reshape(-1, 3)
        out = np.zeros((rows, len(flat)), np.float32)
        _trilinear(self.values, np.linalg.inv(self.affine) @ matrix, flat, out)
        return out

    def bright(self) -> np.ndarray:
        """The voxels that stand out from the air."""
        if self.values.max() <= max(self.values.min(), 0):
            raise VoxelgramError("The image is empty.")
        return self.values > 0.25 * np.percentile(self.values[self.values > self.values.mean()], 90)

    def bright_points(self) -> np.ndarray:
        return moved(self.affine, np.argwhere(self.bright()).astype(np.float32))

    def unshaded(self, fwhm: float) -> "Volume":
        """Divided by the head's local mean, which follows the coil's sensitivity."""
        head = self.bright()
        total, count = (self.holding(v).smoothed(fwhm).values for v in (self.values * head, head))
        # Far from the head, the mean of all of it takes over.
        return self.holding(
            self.values * (count + 0.01) / (total + 0.01 * self.values[head].mean())
        )

    def distance(self) -> np.ndarray:
        """Of each voxel from the nearest that is above a half, in mm."""
        return ndimage.distance_transform_edt(self.values <= 0.5, self.grid.voxel_mm)


def finite(values: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    """Stored values as float32, with 0 for those that are not numbers."""
    scaled = np.ascontiguousarray(values, np.float32) * np.float32(slope) + np.float32(intercept)
    return np.nan_to_num(scaled, copy=False, posinf=0, neginf=0)


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    """0 where either never varies."""
    return float(np.corrcoef(a, b)[0, 1]) if len(a) and np.ptp(a) and np.ptp(b) else 0.0


def centres(grid: Grid, box: tuple[slice, ...] = ()) -> np.ndarray:
    """(x, y, z, 3): where each voxel is."""
    indices = np.moveaxis(np.indices(grid.shape, np.float32), 0, -1)[box]
    return moved(grid.affine, indices)


def moved(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return apply_affine(matrix.astype(np.float32), points)


def scattered(region: Volume, count: int) -> np.ndarray:
    """Points spread over a mask. They lie off its grid, which interpolation would favour."""
    random = np.random.default_rng(0)
    voxels = np.argwhere(region.values > 0.5)
    picked = voxels[np.linspace(0, len(voxels) - 1, count).astype(int)]
    return moved(region.affine, (picked + random.uniform(-0.5, 0.5, picked.shape)).astype("f4"))


@njit(nogil=True, cache=True, fastmath=True)
def _trilinear(values: np.ndarray, m: np.ndarray, points: np.ndarray, out: np.ndarray) -> None:
    nx, ny, nz = values.shape
    for n in range(len(points)):
        p, q, r = points[n, 0], points[n, 1], points[n, 2]
        x = m[0, 0] * p + m[0, 1] * q + m[0, 2] * r + m[0, 3]
        y = m[1, 0] * p + m[1, 1] * q + m[1, 2] * r + m[1, 3]
        z = m[2, 0] * p + m[2, 1] * q + m[2, 2] * r + m[2, 3]
        depth = min(x, y, z, nx - 1 - x, ny - 1 - y, nz - 1 - z)
        if len(out) > 1:
            out[4, n] = depth
        if depth < -0.5:  # a voxel reaches half a step beyond its centre
            continue
        x, y, z = min(max(x, 0), nx - 1), min(max(y, 0), ny - 1), min(max(z, 0), nz - 1)
        i, j, k = min(int(x), nx - 2), min(int(y), ny - 2), min(int(z), nz - 2)
        x, y, z = x - i, y - j, z - k
        a, b = values[i, j, k], values[i, j + 1, k]
        c, d = values[i + 1, j, k], values[i + 1, j + 1, k]
        da, db = values[i, j, k + 1] - a, values[i, j + 1, k + 1] - b
        dc, dd = values[i + 1, j, k + 1] - c, values[i + 1, j + 1, k + 1] - d
        a, b, c, d = a + z * da, b + z * db, c + z * dc, d + z * dd
        near, far = a + y * (b - a), c + y * (d - c)
        out[0, n] = near + x * (far - near)
        if len(out) > 1:
            dx, dy = far - near, (1 - x) * (b - a) + x * (d - c)
            dz = (1 - x) * (da + y * (db - da)) + x * (dc + y * (dd - dc))
            for axis in range(3):
                out[1 + axis, n] = dx * m[0, axis] + dy * m[1, axis] + dz * m[2, axis]
