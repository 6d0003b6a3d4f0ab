"""Tissue maps with planted atrophy. Any row can be made alone, in any order, in any process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
from scipy.special import expit

from voxelgram.cluster import ClusterOptions
from voxelgram.errors import VoxelgramError
from voxelgram.simulate.write import write_cohort


def simulate_atrophy(
    out: str | Path,
    *,
    subjects: int = 20,
    shape: Sequence[int] | None = None,
    seed: int = 0,
    store: bool = False,
    **where_to_run: Unpack[ClusterOptions],
) -> Path:
    """Write tissue maps, and a table with their `score`.

    By default these are the paper's thinning shapes, one slice thick, with ten visits each. With
    a `shape` they are 3D heads of three tissues whose score is their age. With `store`, or an `out`
    that ends in .zarr, the maps go straight into a store.
    """
    if shape is None:
        return write_cohort(ThinningShapes(subjects, seed=seed), out, store, **where_to_run)
    return write_cohort(AgeingBrains(subjects, tuple(shape), seed=seed), out, store, **where_to_run)


class ThinningShapes:
    """The simulation of Wang et al. (2010): folded ribbons, each thinning in three regions.

    Each shape is a small random affine transform of one ribbon, and has its own centre, size
    and rising rates of thinning for each region. The score is their equation 8,
    `A1**2 + m * A2 + A3`, of the areas in cm² that are left in the regions.
    """

    tissues = ("GM",)
    _SIDE, _VOXEL, _RADIUS, _HALF_THICKNESS = 96, 2.0, 62.0, 7.0  # all but the first in mm
    _ANGLES = np.radians([20, 130, 255])

    def __init__(
        self, n_shapes: int = 20, n_visits: int = 10, *, m: float = 2.0, seed: int = 0
    ) -> None:
        if min(n_shapes, n_visits) < 1:
            raise VoxelgramError(f"Need a shape and a visit, got {n_shapes} and {n_visits}.")
        self.n_visits, self.seed = n_visits, seed
        self.shape = (self._SIDE, self._SIDE, 1)
        self.affine = _centred_affine(self.shape, np.full(3, self._VOXEL))
        rows, thinned = [], np.zeros(self.shape[:2])
        for shape in range(n_shapes):
            visits, regions = self._draw(shape)
            thinned += regions.any(axis=0) & (visits[0] > 0.5)
            areas = np.einsum("vxy,rxy->vr", visits, regions) * self._VOXEL**2 / 100
            for visit, (a1, a2, a3) in enumerate(areas):
                rows.append((f"sub-{shape + 1:02}", f"ses-{visit + 1:02}", a1**2 + m * a2 + a3))
        self.table = pd.DataFrame(rows, columns=["participant_id", "session_id", "score"])
        self.planted = thinned[..., None] > 0  # in any shape

    def scan(self, row: int) -> np.ndarray:
        """The (x, y, 1, 1) image of a row of the table."""
        shape, visit = divmod(range(len(self.table))[row], self.n_visits)
        return self._draw(shape)[0][visit, :, :, None, None].astype(np.float32)

    def _draw(self, shape: int) -> tuple[np.ndarray, np.ndarray]:
        """One shape's (visits, x, y) images and (3, x, y) region masks."""
        rng = np.random.default_rng([self.seed, shape])
        warp, shift = np.eye(2) + rng.normal(0, 0.02, (2, 2)), rng.normal(0, 1, (2, 1, 1))
        centres = self._ANGLES + rng.normal(0, 0.05, 3)
        half_widths = rng.uniform(0.22, 0.28, 3)
        rates = np.sort(rng.uniform(0, 0.8, (self.n_visits, 3)), axis=0)

        grid = (np.indices(self.shape[:2]) - (self._SIDE - 1) / 2) * self._VOXEL
        x, y = np.tensordot(warp, grid, 1) + shift
        angle = np.arctan2(y, x)
        off_centre = np.abs(np.hypot(x, y) - self._RADIUS * (1 + 0.08 * np.cos(7 * angle)))
        regions = np.cos(angle - centres[:, None, None]) > np.cos(half_widths)[:, None, None]
        half_thickness = self._HALF_THICKNESS * (1 - np.tensordot(rates, regions, 1))
        # Partial volume at the edge lets the area fall by less than a voxel.
        return np.clip((half_thickness - off_centre) / self._VOXEL + 0.5, 0, 1), regions


class AgeingBrains:
    """Three-tissue heads whose grey matter turns to CSF with age, in three regions.

    The score is the age. Each region ages with its own error (SD 10 years), so no method can be
    exact, and heads differ in size and by smooth noise. Every `shape` covers the same 182 x 218 x
    182 mm, and a row is the same head on each.
    """

    tissues = ("GM", "WM", "CSF")
    _FIELD = np.array([182.0, 218.0, 182.0])
    _SEMI_AXES = np.array([70.0, 86.0, 66.0])
    _CENTRES = np.array([[-52.0, -28, -10], [46, 42, 12], [6, -68, 14]])
    _REACH, _KNOTS = 26.0, 16

    def __init__(
        self, n_subjects: int = 119, shape: tuple[int, ...] = (46, 55, 46), *, seed: int = 0
    ) -> None:
        if n_subjects < 1 or len(shape) != 3 or min(shape) < 1:
            raise VoxelgramError(
                f"Need a subject and three positive sizes, got {n_subjects} and {shape}."
            )
        self.shape, self.seed = tuple(shape), seed
        self.affine = _centred_affine(self.shape, self._FIELD / shape)
        self.table = pd.DataFrame(
            {
                "participant_id": [f"sub-{row + 1:05}" for row in range(n_subjects)],
                "score": np.random.default_rng(seed).uniform(20, 90, n_subjects),
            }
        )

    @property
    def planted(self) -> np.ndarray:
        """Where age turns grey matter to CSF in the average head."""
        grey = self._layers(self._distance(np.zeros(3), self._SEMI_AXES))[0]
        return (grey > 0.1) & np.any([self._blob(c) > 0 for c in self._CENTRES], axis=0)

    def scan(self, row: int) -> np.ndarray:
        """The (x, y, z, 3) tissue densities of a row of the table."""
        row = range(len(self.table))[row]
        rng = np.random.default_rng([self.seed, row, 1])
        ages = self.table["score"].iloc[row] + rng.normal(0, 10, 3)
        size = 1 + 0.04 * rng.standard_normal(dtype=np.float32)
        radius = self._distance(np.zeros(3), self._SEMI_AXES) + 0.015 * self._noise(rng)
        grey, white, fluid = self._layers(radius)
        rates = (0.4 * np.clip(ages, 0, None) / 90).astype(np.float32)
        loss = grey * sum(r * self._blob(c) for r, c in zip(rates, self._CENTRES, strict=True))
        maps = [grey - loss, white, fluid + loss]
        return np.stack([size * m * np.exp(0.08 * self._noise(rng)) for m in maps], axis=-1)

    @staticmethod
    def _layers(radius: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ventricle, white, brain = (expit((edge - radius) * 50) for edge in (0.2, 0.72, 0.95))
        head = radius < 1.05
        return (brain - white) * head, (white - ventricle) * head, (1 - brain + ventricle) * head

    def _distance(self, centre: np.ndarray, unit: np.ndarray) -> np.ndarray:
        axes = (np.arange(n) * self.affine[i, i] for i, n in enumerate(self.shape))
        origin = self.affine[:3, 3] - centre
        squares = (((a + o) / u) ** 2 for a, o, u in zip(axes, origin, unit, strict=True))
        x, y, z = np.ix_(*(square.astype(np.float32) for square in squares))
        return np.sqrt(x + y + z)

    def _blob(self, centre: np.ndarray) -> np.ndarray:
        return np.clip(3 * (1 - self._distance(centre, np.full(3, self._REACH))), 0, 1)

    def _noise(self, rng: np.random.Generator) -> np.ndarray:
        """A smooth field of unit variance, drawn on knots so that the grid does not change it."""
        field = rng.standard_normal((self._KNOTS,) * 3, dtype=np.float32)
        for n in self.shape:
            position = (np.arange(n) + 0.5) / n * (self._KNOTS - 1)
            weights = np.exp(-((position - np.arange(self._KNOTS)[:, None]) ** 2))
            weights /= np.linalg.norm(weights, axis=0)
            field = np.tensordot(field, weights.astype(np.float32), (0, 0))
        return field


def _centred_affine(shape: tuple[int, ...], voxel: np.ndarray) -> np.ndarray:
    affine = np.diag([*voxel, 1.0])
    affine[:3, 3] = -voxel * (np.array(shape) - 1) / 2
    return affine
