"""A pass that hands any function all scans' values, some voxels at a time."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed

from voxelgram.cluster import Resources, one_blas_thread
from voxelgram.cohort.scan import StoredScan
from voxelgram.reduce.graphs import batches, boxes, constant, even_slices
from voxelgram.reduce.survey import SPECTRA
from voxelgram.signal.pipeline import Pipeline
from voxelgram.signal.space import Box
from voxelgram.signal.waves import Waves, spectra

PART_BYTES, LARGEST_BLOCK = 2**26, 2048


@dataclass(frozen=True)
class Part:
    """Some voxels of the mask; for maps, each voxel's tissues follow one another."""

    voxels: slice  # among the mask's, in the order of `mask.nonzero()`
    groups: list[Waves]
    order: np.ndarray  # the caller's position of each scan in `groups`

    def waves(self, domain: str) -> list[Waves]:
        return [spectra(self.groups)] if domain == SPECTRA else self.groups

    def members(self, groups: list[Waves]) -> list[np.ndarray]:
        return np.split(self.order, np.cumsum([len(group.level) for group in groups])[:-1])

    def values(self, domain: str) -> np.ndarray:
        """(scans, voxels, points) in full, as float32."""
        groups = self.waves(domain)
        values = np.empty(
            (len(self.order), groups[0].level.shape[1], len(groups[0].frame.axis)), "f4"
        )
        for group, rows in zip(groups, self.members(groups), strict=True):
            values[rows] = group.expanded()
        return values


@dataclass(frozen=True)
class _Job:
    pipeline: Pipeline
    scans: list[StoredScan]
    order: np.ndarray
    part: int


def sweep(
    function: Callable[..., Any],
    pipeline: Pipeline,
    scans: Sequence[StoredScan],
    statistics: Delayed,
    resources: Resources,
    *arguments: Delayed,
) -> list[Delayed]:
    """Tasks that each call `function(parts, *arguments)`, and together cover the mask in order."""
    points = len(pipeline.time.times) if pipeline.time else 2 * len(pipeline.tissues)
    per_voxel, column = 4 * len(scans) * points, pipeline.mask.sum(axis=2).max()
    width = np.mean([pipeline.frame(scan).basis.shape[1] for scan in scans]) or points
    held = 4 * len(scans) * width
    resources.require(2 * column * held + 8 * per_voxel, "the smallest block", "raise --average")
    largest = LARGEST_BLOCK * (64 if pipeline.space.smooth_fwhm or not pipeline.time else 1)
    blocks = boxes(pipeline.mask, int(min(largest, resources.bytes_per_thread / 4 / held)))
    sizes = [np.count_nonzero(pipeline.mask[box]) for box in blocks]
    placed = list(zip(blocks, np.cumsum([0, *sizes]).tolist(), strict=False))
    order = pipeline.by_frame(scans)
    part = max(1, min(PART_BYTES, resources.bytes_per_thread // 16) // per_voxel)
    job = constant(_Job(pipeline, [scans[i] for i in order], order, part))
    task = dask.delayed(_run)
    count = max(2 * resources.threads, len(blocks) // 8)
    return [
        task(function, job, statistics, constant(run), *arguments, dask_key_name=_name(function))
        for run in batches(placed, count, sizes)
    ]


def _name(function: Callable[..., Any]) -> str:
    return f"{function.__name__}-{uuid.uuid4().hex}"


@one_blas_thread()
def _run(
    function: Callable[..., Any],
    job: _Job,
    statistics: np.ndarray,
    blocks: Sequence[tuple[Box, int]],
    *arguments: Any,
) -> Any:
    def parts() -> Iterator[Part]:
        each = len(job.pipeline.tissues) or 1
        for box, start in blocks:
            groups = job.pipeline.grouped(job.scans, statistics[job.order], box)
            for part in even_slices(groups[0].level.shape[1], job.part):
                voxels = slice(start * each + part.start, start * each + part.stop)
                yield Part(voxels, [group.voxels(part) for group in groups], job.order)

    return function(parts(), *arguments)
