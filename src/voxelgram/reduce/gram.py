"""The pass over blocks of voxels: every Gram matrix that a study needs, from the same reads."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import dask
import numpy as np
from dask.delayed import Delayed

from voxelgram.cache import NO_CACHE, Cache, key_of
from voxelgram.cluster import Resources, one_blas_thread
from voxelgram.cohort.scan import StoredScan
from voxelgram.reduce.graphs import batches, boxes, constant, even_slices, tree_sum
from voxelgram.reduce.products import ProductSum, View, Views
from voxelgram.signal.pipeline import Pipeline
from voxelgram.signal.space import Box
from voxelgram.signal.waves import Waves

Matrices = dict[View, np.ndarray]

VOXELS_PER_PRODUCT = 128  # few enough for float32 sums to stay accurate
BLOCK_VOXELS = (384, 2048)
TASK_BYTES = 2**31


@dataclass(frozen=True)
class _Job:
    pipeline: Pipeline
    views: Views
    scans: list[StoredScan]  # those that share a frame stand together
    order: np.ndarray  # the caller's position of each
    part: int  # voxels multiplied at a time
    cache: Cache
    key: str  # the start of the keys of its finished parts


def grams(
    pipeline: Pipeline,
    scans: Sequence[StoredScan],
    statistics: Delayed,
    views: Views,
    resources: Resources,
    as_distances: bool = False,
    cache: Cache = NO_CACHE,
) -> tuple[Delayed, list[Delayed]]:
    """The `Matrices` of `views`, and the tasks that read the store.

    They are float64 inner products, or squared distances, for which float32 is enough.
    """
    n, matrices = len(scans), len(views.keys)
    sums = 8 * matrices * n**2 / resources.threads_per_worker  # in tiles, and then assembled
    resources.require(1.2 * sums, f"the matrices of {n} scans", "use fewer --methods")
    order = pipeline.by_frame(scans)
    held, working = _bytes_per_voxel(pipeline, scans, views)

    # A third of a thread's memory each: sums of products, the block read, and work on a part of it.
    share = (resources.bytes_per_thread - sums) / 3
    column = pipeline.mask.sum(axis=2).max()
    resources.require(6 * column * held, "the smallest block", "raise --average")
    most = min(math.sqrt(share / (3 * 8 * matrices)), share / (2 * column * held))
    tiles = even_slices(n, most)
    at_once = n if len(tiles) == 1 else 2 * most
    # Below the caps, blocks do not depend on the machine, and so neither does the rounding.
    wanted = np.clip(pipeline.mask.sum() // 16, *BLOCK_VOXELS)
    wanted *= 64 if pipeline.space.smooth_fwhm else 1
    blocks = boxes(pipeline.mask, int(max(1, min(wanted, share / (at_once * held)))))
    wide = VOXELS_PER_PRODUCT * (1 if pipeline.time else 64)
    part = int(max(1, min(wide, share / (at_once * working))))

    pairs = list(itertools.combinations_with_replacement(tiles, 2))
    work = at_once * held * pipeline.mask.sum()
    count = math.ceil(max(2 * resources.threads / len(pairs), work / TASK_BYTES))
    sizes = [np.count_nonzero(pipeline.mask[box]) for box in blocks]
    digests, axes = [scan.digest for scan in scans], [views.axes[view] for view in views.keys]
    key = f"part-{key_of(pipeline.key, digests, order, views.keys, *axes)}"
    job = constant(_Job(pipeline, views, [scans[i] for i in order], order, part, cache, key))
    task, runs = dask.delayed(gram_blocks), [constant(run) for run in batches(blocks, count, sizes)]
    steps = [[task(job, statistics, rows, columns, run) for run in runs] for rows, columns in pairs]
    result = dask.delayed(assemble_grams)(
        job, pairs, [tree_sum(parts) for parts in steps], as_distances
    )
    return result, [step for parts in steps for step in parts]


def _bytes_per_voxel(
    pipeline: Pipeline, scans: Sequence[StoredScan], views: Views
) -> tuple[float, float]:
    """For one scan: while it is held in a block, and while it is being multiplied."""
    if not pipeline.time:
        return 16 * len(pipeline.tissues), 8 * len(pipeline.tissues)
    width = np.mean([pipeline.frame(scan).basis.shape[1] for scan in scans])
    scores = sum(axes.shape[1] for axes in views.axes.values() if axes is not None)
    return 8 + 4 * width, 32 + 4 * (width + len(pipeline.time.times) / 2 + scores)


def gram_blocks(
    job: _Job, statistics: np.ndarray, rows: slice, columns: slice, blocks: Sequence[Box]
) -> np.ndarray:
    key = f"{job.key}-{key_of(rows, columns, blocks)}"
    (sums,) = job.cache.resumable(
        key, lambda: [_sum_blocks(job, statistics, rows, columns, blocks)]
    )
    return sums


@one_blas_thread()
def _sum_blocks(
    job: _Job, statistics: np.ndarray, rows: slice, columns: slice, blocks: Sequence[Box]
) -> np.ndarray:
    totals = np.zeros((len(job.views.keys), rows.stop - rows.start, columns.stop - columns.start))
    sums = [ProductSum(total) for total in totals]
    tiles, statistics = [rows] if rows == columns else [rows, columns], statistics[job.order]
    for box in blocks:
        sides = [job.pipeline.grouped(job.scans[tile], statistics[tile], box) for tile in tiles]
        for part in even_slices(sides[0][0].level.shape[1], job.part):
            _add_part(sums, job.views, [[group.voxels(part) for group in side] for side in sides])
        del sides  # before the next block is read
    for own in sums:
        own.flush()
    return totals


def _add_part(sums: list[ProductSum], views: Views, sides: list[list[Waves]]) -> None:
    for own, *seen in zip(sums, *map(views.of, sides), strict=True):
        own.add(seen)


def assemble_grams(
    job: _Job, pairs: list[tuple[slice, slice]], tiles: list[np.ndarray], as_distances: bool
) -> Matrices:
    matrices = {}
    for index, view in enumerate(job.views.keys):
        blocks = [(*pair, tile[index]) for pair, tile in zip(pairs, tiles, strict=True)]
        norms = np.concatenate(
            [np.diag(block) for rows, columns, block in blocks if rows == columns]
        )
        matrix = matrices[view] = np.empty((len(norms),) * 2, np.float32 if as_distances else float)
        for rows, columns, block in blocks:
            if as_distances:
                block = np.maximum(norms[rows, None] + norms[columns] - 2 * block, 0)
            matrix[np.ix_(job.order[rows], job.order[columns])] = block
            if rows != columns:
                matrix[np.ix_(job.order[columns], job.order[rows])] = block.T
    job.cache.discard(job.key)
    return matrices
