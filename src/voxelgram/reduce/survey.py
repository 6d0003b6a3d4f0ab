"""The pass over whole scans: each one's ZN2 statistics, and the moments that PCA-t merges."""

from collections.abc import Sequence
from dataclasses import dataclass

import dask
import numpy as np
from dask.delayed import Delayed

from voxelgram.cluster import Resources, one_blas_thread
from voxelgram.cohort.scan import StoredScan
from voxelgram.reduce.graphs import batches, constant, even_slices, tree_sum
from voxelgram.signal.intensity import require_baseline, scan_statistics
from voxelgram.signal.pipeline import Pipeline
from voxelgram.signal.waves import Frame, Waves, spectra

SERIES, SPECTRA = "series", "spectra"
SLAB_BYTES = 2**20  # stays in the cache; smoothing takes more, to read its margins less often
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
) -> Survey:
    """Read each scan once. `cells` numbers, from 0, the sets whose moments are kept apart."""
    if not domains and pipeline.normalize not in ("zn2", "psc"):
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
        results = [task(shared, constant([scans[i] for i in group]), domains) for group in groups]
        steps += [statistics for statistics, _ in results]
        moments.append(tree_sum([part for _, part in results]))
        order += members
    return Survey(dask.delayed(gather_statistics)(steps, np.argsort(order)), moments, steps)


def gather_statistics(parts: list[np.ndarray], order: np.ndarray) -> np.ndarray:
    return np.concatenate(parts)[order]


@one_blas_thread()
def survey_scans(
    pipeline: Pipeline, scans: Sequence[StoredScan], domains: Sequence[str]
) -> tuple[np.ndarray, Moments]:
    statistics = np.empty((len(scans), 2))
    sums: dict[tuple[str, Frame], np.ndarray] = {}
    for scan, own in zip(scans, statistics, strict=True):
        own[:], slabs = _read_whole(pipeline, scan)
        for means, rest in slabs if domains else []:
            level = pipeline.normalized(means, rest, own)
            series = Waves(level[None], rest[None], pipeline.frame(scan))
            for part in even_slices(len(level), VOXELS_PER_PRODUCT):
                for domain in domains:
                    waves = series.voxels(part)
                    waves = spectra([waves]) if domain == SPECTRA else waves
                    key = domain, waves.frame
                    sums[key] = sums.get(key, 0) + _products(waves.level[0], waves.rest[0])
    products: dict = {
        domain: sum(
            _on_grid(total, frame) for (name, frame), total in sums.items() if name == domain
        )
        for domain in domains
    }
    return statistics, Moments(products)


def _read_whole(
    pipeline: Pipeline, scan: StoredScan
) -> tuple[tuple[float, float], list[tuple[np.ndarray, np.ndarray]]]:
    """The statistics of the whole volume, and the means and `rest` inside the mask."""
    space = pipeline.space
    plane_bytes = 4 * np.prod(scan.shape[1:]) * space.average
    planes = SLAB_BYTES * (64 if space.smooth_fwhm else 1) / plane_bytes
    all_means, all_variances, slabs = [], [], []
    for xs in even_slices(space.grid.shape[0], planes):
        means, rest = pipeline.series(scan, (xs, space.whole[1]), None)
        all_means.append(means)
        all_variances.append(pipeline.variances(rest))
        inside = pipeline.mask[xs].ravel()
        slabs.append((means[inside], rest[inside]))
    means, variances = np.concatenate(all_means), np.concatenate(all_variances)
    if pipeline.normalize == "psc":
        inside = pipeline.mask.ravel()
        require_baseline(scan.name, means[inside], variances[inside])
    return scan_statistics(means, variances), slabs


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
