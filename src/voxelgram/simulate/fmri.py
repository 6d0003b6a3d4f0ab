"""A multi-site resting-state cohort, shaped like the one in Sidhu et al. 2012."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
from scipy.ndimage import zoom

from voxelgram.cluster import ClusterOptions
from voxelgram.errors import VoxelgramError
from voxelgram.simulate.write import write_cohort

FULL_SHAPE, FULL_VOXEL_MM = (57, 67, 50), 3.0
DURATION = 185.0
# The paper's TR mix (section 4.1.2), with its 2 s and 2.5 s scans spread over several sites.
SITE_TRS = (2.0, 2.0, 2.0, 2.5, 2.5, 1.5, 1.96, 3.0)
SITE_SIZES = (194, 136, 80, 140, 81, 88, 48, 1)
CLASS_SIZES = {"control": 429, "combined": 141, "inattentive": 98}
BRAIN, AIR, NOISE = 1000.0, 30.0, 12.0
NETWORKS = 6
RHYTHM_HZ = 0.04


def simulate_fmri(
    out: str | Path,
    *,
    subjects: int = 120,
    shape: Sequence[int] = (19, 22, 16),
    effect: float = 1.0,
    site_effect: float = 1.0,
    seed: int = 0,
    store: bool = False,
    **where_to_run: Unpack[ClusterOptions],
) -> Path:
    """Write int16 scans, and a table with `diagnosis`, `site`, `age`, `sex` and `iq`.

    In a region of their own for each subtype, patients have a slow rhythm and a darker mean image.
    `effect` scales that and their differences in sex and IQ; at 0 nothing predicts the diagnosis.
    `site_effect` scales each site's gain, bias field and noise level. With `store`, or an `out`
    that ends in .zarr, the scans go straight into a store.
    """
    if len(shape) != 3 or not all(
        4 <= s <= full for s, full in zip(shape, FULL_SHAPE, strict=True)
    ):
        raise VoxelgramError(f"--shape takes three sizes from 4 up to {FULL_SHAPE}, not {shape}.")
    if subjects < 1 or not (0 <= effect <= 10 and 0 <= site_effect <= 10):
        raise VoxelgramError("--subjects takes 1 or more, and each effect 0 to 10.")
    cohort = RestingCohort(subjects, tuple(shape), effect, site_effect, seed)
    return write_cohort(cohort, out, store, **where_to_run)


@dataclass(frozen=True)
class RestingCohort:
    """Small enough to send with every task: all arrays follow from these five values."""

    subjects: int
    shape: tuple[int, ...]
    effect: float
    site_effect: float
    seed: int

    tissues = ()

    @property
    def table(self) -> pd.DataFrame:
        return _table(self.subjects, self.effect, self.seed)

    @property
    def affine(self) -> np.ndarray:
        mm = FULL_VOXEL_MM * np.divide(FULL_SHAPE, self.shape)
        affine = np.diag([*mm, 1.0])
        affine[:3, 3] = -mm * (np.array(self.shape) - 1) / 2
        return affine

    @property
    def planted(self) -> np.ndarray:
        return self._region("combined") | self._region("inattentive")

    def _radius(self, centre: Sequence[float]) -> np.ndarray:
        """Each voxel's distance from `centre`, where the box spans -1 to 1."""
        axes = np.ix_(*[(2 * np.arange(size) + 1) / size - 1 for size in self.shape])
        return np.sqrt(sum((axis - c) ** 2 for axis, c in zip(axes, centre, strict=True)))

    def _region(self, diagnosis: str) -> np.ndarray:
        return self._radius((0.4, 0.3, 0.2) if diagnosis == "combined" else (-0.4, -0.3, 0)) < 0.4

    def _field(self, rng: np.random.Generator) -> np.ndarray:
        """A smooth random image of about unit size."""
        return zoom(rng.standard_normal((4, 4, 4)), np.divide(self.shape, 4), order=1)

    def scan(self, row: int) -> np.ndarray:
        subject = self.table.iloc[row]
        common, site, own = (
            np.random.default_rng([self.seed, *key])
            for key in ((1,), (2, subject["site"]), (3, row))
        )
        times = np.arange(math.ceil(DURATION / subject["TR"]) + own.integers(3)) * subject["TR"]
        brain = self._radius((0, 0, 0)) < 0.99
        shading = 0.15 * self._field(common) + 0.03 * self._field(own)
        shading += self.site_effect * (0.03 * self._field(site) + 0.1 * site.standard_normal())
        maps = [brain * self._field(common) for _ in range(NETWORKS)]
        courses = [_rhythm(own, times, own.uniform(0.01, 0.1)) for _ in range(NETWORKS)]
        if subject["diagnosis"] != "control":
            region = self._region(subject["diagnosis"])
            shading -= 0.02 * self.effect * region
            maps.append(self.effect * region)
            courses.append(_rhythm(own, times, RHYTHM_HZ))

        series = own.standard_normal((*self.shape, len(times)), dtype=np.float32)
        series *= np.float32(NOISE * np.exp(0.1 * self.site_effect * site.standard_normal()))
        series[~brain] *= 0.4
        series += np.stack(maps, axis=-1, dtype=np.float32) @ np.array(courses, np.float32)
        series += np.where(brain, BRAIN * np.exp(shading), AIR).astype(np.float32)[..., None]
        return series.round().clip(0, 2**15 - 1).astype(np.int16)


def _rhythm(rng: np.random.Generator, times: np.ndarray, hertz: float) -> np.ndarray:
    return NOISE * np.sin(2 * np.pi * (hertz * times + rng.random()))


def _in_proportion(rng: np.random.Generator, sizes: Sequence[int], count: int) -> np.ndarray:
    """Shuffled group numbers, in the proportions of `sizes`."""
    edges = np.cumsum(sizes) / sum(sizes)
    return rng.permutation(np.searchsorted(edges, (np.arange(count) + 0.5) / count))


@lru_cache(maxsize=2)
def _table(subjects: int, effect: float, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng([seed, 0])
    diagnosis = _in_proportion(rng, list(CLASS_SIZES.values()), subjects)
    site = _in_proportion(rng, SITE_SIZES, subjects)
    shift = effect * (diagnosis > 0)
    iq = (112 - 7 * shift + 14 * rng.standard_normal(subjects)).round()
    return pd.DataFrame(
        {
            "participant_id": [f"sub-{i + 1:05d}" for i in range(subjects)],
            "diagnosis": np.array(list(CLASS_SIZES))[diagnosis],
            "site": site + 1,
            "age": rng.uniform(7, 21, subjects).round(2),
            "sex": np.where(rng.standard_normal(subjects) + 0.6 * shift > 0, "M", "F"),
            "iq": np.where(rng.random(subjects) < 0.05, np.nan, iq),
            "TR": np.array(SITE_TRS)[site],
        }
    )
