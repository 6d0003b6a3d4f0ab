"""The pass over whole scans: each one's ZN2 statistics, and the moments that PCA-t merges."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

import dask
import numpy as np
from dask.delayed import Delayed

from voxelgram.cache import NO_CACHE, Cache, key_of
from voxelgram.cluster import Resources, one_blas_thread
from voxelgram.cohort.scan import StoredScan
from voxelgram.reduce.graphs import batches, constant, even_slices, tree_sum
from voxelgram.signal.intensity import require_baseline, scan_statistics
from voxelgram.signal.pipeline import Pipeline
from voxelgram.signal.timing import frequency_bins
from voxelgram.signal.waves import Frame, Waves, spectra, spectrum_frame

SERIES, SPECTRA = "series", "spectra"
SLAB_BYTES = 2**22  # stays in the cache; smoothing takes more, to read its margins less often
VOXELS_PER_PRODUCT = 2048  # few enough for float32 sums to stay accurate
TASK_BYTES = 2**30


@dataclass(frozen=True)
class Moments:
    """Sums over the rows x of the NV x T matrix: the products of (1, x) with itself.

    This is the square of an incremental SVD's factor, with the mean as one more column. In that
    form two factors merge exactly by addition.
    """

    products: dict[str, np.ndarray]

    def __add__(self, other: "Moments") -> "Moments":
        return Moments({name: own + other.products[name] for name, own in self.products.items()})

    def covariance(self, domain: str) -> np.ndarray:
        products = self.products[domain] / self.products[domain][0, 0]
        return products[1:, 1:] - np.outer(products[0, 1:], products[0, 1:])


@dataclass(frozen=True)
class Survey:
    statistics: Delayed  # (scans, 2): mean and standard deviation
    moments: list[Delayed]  # for each cell
    steps: list[Delayed]


def survey(
    pipeline: Pipeline,
    scans: Sequence[StoredScan],
    cells: np.ndarray,
    domains: Sequence[str],
    resources: Resources,
    cache: Cache = NO_CACHE,
) -> Survey:
    """Read each scan once. `cells` numbers, from 0, the sets whose moments are kept apart."""
    if not domains and not pipeline.needs_whole_scans:
        return Survey(constant(np.zeros((len(scans), 2))), [], [])
    width = max(pipeline.frame(scan).basis.shape[1] for scan in scans)
    resources.require(4 * width * pipeline.mask.sum(), "one scan", "raise --average")
    scan_bytes = 4 * np.prod(scans[0].shape)
    shared, steps, order, moments = constant(pipeline), [], [], []
    for cell in range(cells.max() + 1):
        members = np.flatnonzero(cells == cell).tolist()
        wanted = max(4 * resources.threads / len(scans), scan_bytes / TASK_BYTES)
        groups = batches(members, int(np.ceil(wanted * len(members))))
        task = dask.delayed(survey_scans, nout=2)
        results = [
            task(shared, constant([scans[i] for i in group]), domains, constant(cache))
            for group in groups
        ]
        steps += [statistics for statistics, _ in results]
        moments.append(tree_sum([part for _, part in results]))
        order += members
    return Survey(dask.delayed(gather_statistics)(steps, np.argsort(order)), moments, steps)


def gather_statistics(parts: list[np.ndarray], order: np.ndarray) -> np.ndarray:
    return np.concatenate(parts)[order]


@one_blas_thread()
def survey_scans(
    pipeline: Pipeline, scans: Sequence[StoredScan], domains: Sequence[str], cache: Cache
) -> tuple[np.ndarray, Moments]:
    statistics = np.empty((len(scans), 2))
    sums: dict[Frame, np.ndarray] = {}
    for scan, own in zip(scans, statistics, strict=True):
        key = key_of(pipeline.key, scan.digest, scan.tr in pipeline.common_trs, list(domains))
        if (record := cache.get(key)) is None:
            record = _survey_scan(pipeline, scan, domains)
            cache.put(key, record)
        own[:], frame = record[:2], pipeline.frame(scan)
        sums[frame] = sums.get(frame, 0) + record[2:]
    products: dict[str, np.ndarray] = {}
    for frame, packed in sums.items():
        for domain in domains:
            seen = frame if domain == SERIES else spectrum_frame(frequency_bins(len(frame.axis)))
            upper = _upper(seen.basis.shape[1] + 2)
            square = np.zeros(upper.shape)
            square[upper], packed = np.split(packed, [upper.sum()])
            products[domain] = products.get(domain, 0) + _on_grid(
                square + np.triu(square, 1).T, seen
            )
    return statistics, Moments(products)


@lru_cache(maxsize=16)
def _upper(size: int) -> np.ndarray:
    return ~np.tri(size, k=-1, dtype=bool)


def _survey_scan(pipeline: Pipeline, scan: StoredScan, domains: Sequence[str]) -> np.ndarray:
    """The scan's two statistics, then the upper triangle of its products in each domain."""
    statistics, series = _read_whole(pipeline, scan)
    record = [statistics]
    for domain in domains:
        parts = map(series.voxels, even_slices(series.level.size, VOXELS_PER_PRODUCT))
        seen = (spectra([part]) if domain == SPECTRA else part for part in parts)
        products = reduce(np.add, (_products(waves.level[0], waves.rest[0]) for waves in seen))
        record.append(products[_upper(len(products))])
    return np.concatenate(record)


def _read_whole(pipeline: Pipeline, scan: StoredScan) -> tuple[np.ndarray, Waves]:
    """The statistics of the whole volume, and the normalised series inside the mask."""
    space, inside, frame = pipeline.space, pipeline.mask.ravel(), pipeline.frame(scan)
    plane_bytes = 4 * math.prod(scan.shape[1:]) * space.average
    planes = SLAB_BYTES * (16 if space.smooth_fwhm else 1) / plane_bytes
    before = np.cumsum([0, *map(np.count_nonzero, pipeline.mask)])
    rest = np.empty((before[-1], frame.basis.shape[1]), np.float32)
    slabs = [
        pipeline.series(scan, (xs, space.whole[1]), rest[before[xs.start] : before[xs.stop]], True)
        for xs in even_slices(len(pipeline.mask), planes)
    ]
    means, variances = np.hstack(slabs)
    statistics = np.array(scan_statistics(means, variances))
    means, variances = means[inside], variances[inside]
    if pipeline.normalize == "psc":
        require_baseline(scan.name, means, variances)
    level = pipeline.normalized(means[None], variances[None], rest[None], statistics[None])
    return statistics, Waves(level, rest[None], frame)


def _products(level: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """Of the columns (1, level, rest). The level's mean stays out of the float32 products."""
    mean = level.mean()
    leading = np.stack([np.ones_like(level), level])
    cross = (np.stack([leading[0], level - mean]).astype(np.float32) @ rest).astype(float)
    cross[1] += mean * cross[0]
    products = np.empty((rest.shape[1] + 2,) * 2)
    products[:2, :2], products[2:, 2:] = leading @ leading.T, rest.T @ rest
    products[:2, 2:], products[2:, :2] = cross, cross.T
    return products


def _on_grid(products: np.ndarray, frame: Frame) -> np.ndarray:
    change = np.zeros((len(frame.axis) + 1, len(products)))
    change[0, 0], change[1:, 1], change[1:, 2:] = 1, frame.axis, frame.basis
    return change @ products @ change.T
