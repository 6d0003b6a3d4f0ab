"""Every bag's regions and regional sums, in two passes for as many folds as memory holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed

from voxelgram.cache import Cache, key_of
from voxelgram.cluster import Cluster, one_blas_thread
from voxelgram.cohort.scan import StoredScan
from voxelgram.learn.voxelwise import correlations, regional_sums
from voxelgram.learn.watershed import MAX_REGIONS, find_regions
from voxelgram.reduce.blocks import Block, plan_blocks, read_block
from voxelgram.reduce.graphs import batches, constant, even_slices, item, tree_sum
from voxelgram.reduce.lazy import gram_block
from voxelgram.signal.pipeline import Pipeline
from voxelgram.signal.space import Box
from voxelgram.study.needs import bag_bytes

# One fold's regions: for each block, the (bags, voxels) labels of its positions.
Labels = list[np.ndarray]
Part = tuple[Cache, str]

BAGS_AT_ONCE = 200  # enough for BLAS to run at full speed
SHARE_FOR_BLOCKS = 1 / 3  # of all memory; the folds in a batch have another third


@dataclass(frozen=True)
class Source:
    """A block that is held on a worker or, when the blocks would not all fit, read at each use."""

    pipeline: Pipeline
    scans: Sequence[StoredScan]
    box: Box


def _block(source: Source | Block) -> Block:
    return (
        read_block(source.pipeline, source.scans, source.box)
        if isinstance(source, Source)
        else source
    )


class RegionPasses:
    """Builds the graphs for the folds of one study, whose bags are `members`."""

    def __init__(
        self,
        pipeline: Pipeline,
        scans: Sequence[StoredScan],
        members: Sequence[np.ndarray],
        cluster: Cluster,
    ) -> None:
        self.members = members
        self.shape = (len(pipeline.tissues), *pipeline.mask.shape)
        resources, values = cluster.resources, len(pipeline.tissues) * int(pipeline.mask.sum())
        memory = resources.bytes_per_thread * resources.threads
        per_bag = bag_bytes(len(scans), values, len(pipeline.tissues))
        bags = max(map(len, members))
        resources.require(2 * bags * per_bag, "one fold's regions", "raise --average")
        self.batches = even_slices(len(members), min(memory / 3 / per_bag, BAGS_AT_ONCE) / bags)
        boxes = plan_blocks(pipeline, len(scans), 8, resources)
        self.key = f"part-{key_of(pipeline.key, [scan.digest for scan in scans], boxes)}"
        shared = constant(pipeline), constant(scans)
        self.sources = [dask.delayed(Source)(*shared, constant(box)) for box in boxes]
        fits_in_memory = 4 * len(scans) * values < SHARE_FOR_BLOCKS * memory
        cluster.announce(
            1 if fits_in_memory else 2 * len(self.batches), sum(s.size for s in scans), 0
        )
        if fits_in_memory:
            blocks = [dask.delayed(read_block)(*shared, constant(box)) for box in boxes]
            self.sources = cluster.persist(blocks, blocks, "Reading maps")

    def run(
        self,
        y: np.ndarray,
        with_gram: bool,
        fit: Callable[[int, Delayed, Delayed, Delayed], Delayed],
        cluster: Cluster,
    ) -> tuple[list[Any], np.ndarray, Delayed | None]:
        """Run each fold's `fit(fold, sums, labels, positions)`, which gives a result and maps.

        Returns the results, the mean of the maps, and the Gram matrix if it is wanted.
        """
        results: list[Any] = []
        painted, gram = np.zeros(()), None
        for number, batch in enumerate(self.batches):
            title = f" {number + 1}/{len(self.batches)}" * (len(self.batches) > 1)
            folds = range(len(self.members))[batch]
            bags = constant((y, [self.members[fold] for fold in folds]))
            share_reads = with_gram and number == 0
            task = dask.delayed(correlate_block, nout=3)
            maps, positions, products = zip(
                *(
                    task(source, bags, share_reads, part)
                    for source, part in self._parts(cluster.cache, y, batch, "maps")
                ),
                strict=True,
            )
            where = dask.delayed(list)(positions)
            regions = [
                dask.delayed(watershed)([block[i] for block in maps], where, self.shape)
                for i in range(len(folds))
            ]
            where, total, *regions = cluster.persist(
                [where, tree_sum(products), *regions], positions, f"Regions{title}"
            )
            gram = total if share_reads else gram
            parts = [
                dask.delayed(sum_regions)(
                    source, [item(own, i) for own in regions], self.shape[0], part
                )
                for i, (source, part) in enumerate(self._parts(cluster.cache, y, batch, "sums"))
            ]
            (sums,) = cluster.persist([tree_sum(parts)], parts, f"Regional sums{title}")
            ends = np.cumsum([0, *(len(self.members[fold]) for fold in folds)]).tolist()
            fits = [
                fit(fold, item(sums, slice(*ends[i : i + 2])), regions[i], where)
                for i, fold in enumerate(folds)
            ]
            outputs = [*(item(own, 0) for own in fits), tree_sum([item(own, 1) for own in fits])]
            *found, maps_total = cluster.compute(outputs, f"Fitting regions{title}")
            results, painted = results + found, painted + maps_total
        cluster.cache.discard(self.key)
        return results, (painted / len(results)).astype(np.float32), gram

    def _parts(
        self, cache: Cache, y: np.ndarray, batch: slice, step: str
    ) -> list[tuple[Delayed, Delayed]]:
        """Each block, and where its result is kept until the study ends."""
        key = f"{self.key}-{step}-{key_of(y, *self.members[batch])}"
        return [(own, constant((cache, f"{key}-{i}"))) for i, own in enumerate(self.sources)]


@one_blas_thread()
def correlate_block(
    source: Source | Block, bags: tuple[np.ndarray, list[np.ndarray]], with_gram: bool, part: Part
) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    def compute() -> list[np.ndarray]:
        block = _block(source)
        gram = gram_block(block.values) if with_gram else np.zeros(())
        return [correlations(block.values, y, np.concatenate(members)), block.positions, gram]

    (y, members), (cache, key) = bags, part
    maps, positions, gram = cache.resumable(f"{key}-{with_gram}", compute)
    return np.split(maps, np.cumsum([len(own) for own in members])[:-1]), positions, gram


def watershed(
    maps: list[np.ndarray], positions: list[np.ndarray], shape: tuple[int, ...]
) -> Labels:
    """Each tissue has `MAX_REGIONS` labels of its own."""
    labels = [np.empty(block.shape, np.uint16) for block in maps]
    whole, found = np.zeros(shape, np.float32), np.empty(shape, np.uint16)
    for bag in range(len(maps[0])):
        for block, where in zip(maps, positions, strict=True):
            whole.ravel()[where] = block[bag]
        for tissue, own in enumerate(found):
            own[:] = find_regions(whole[tissue])
            own += np.uint16(tissue * MAX_REGIONS) * (own > 0)
        for block, where in zip(labels, positions, strict=True):
            found.ravel().take(where, out=block[bag])
    return labels


@one_blas_thread()
def sum_regions(
    source: Source | Block, labels: list[np.ndarray], tissues: int, part: Part
) -> np.ndarray:
    def compute() -> list[np.ndarray]:
        return [regional_sums(_block(source).values, np.concatenate(labels), tissues * MAX_REGIONS)]

    cache, key = part
    return cache.resumable(key, compute)[0]


def paint(
    values: np.ndarray, labels: Labels, positions: list[np.ndarray], shape: tuple[int, ...]
) -> np.ndarray:
    """From (maps, bags, regions) values to (maps, *shape): their mean over the bags, by voxel."""
    painted = np.zeros((len(values), math.prod(shape)), np.float32)
    for block, where in zip(labels, positions, strict=True):
        used = np.flatnonzero(block.any(axis=0))
        by_label = np.pad(values, ((0, 0), (0, 0), (1, 0))).astype(np.float32)
        total = sum(by_label[:, bag].take(own[used], axis=1) for bag, own in enumerate(block))
        painted[:, where[used]] = total / len(block)
    return painted.reshape(-1, *shape)


def sums_of_saved_regions(
    pipeline: Pipeline,
    scans: Sequence[StoredScan],
    positions: np.ndarray,
    labels: np.ndarray,
    cluster: Cluster,
) -> np.ndarray:
    """(bags, scans, regions), for a saved model's regions."""
    shared = constant(pipeline), constant(positions), constant(labels)
    tasks = [
        dask.delayed(sum_saved_regions)(*shared, constant(own))
        for own in batches(scans, 8 * cluster.resources.threads)
    ]
    return np.concatenate(cluster.compute(tasks, "Predicting"), axis=1)


@one_blas_thread()
def sum_saved_regions(
    pipeline: Pipeline, positions: np.ndarray, labels: np.ndarray, scans: Sequence[StoredScan]
) -> np.ndarray:
    whole, sums = np.zeros((len(pipeline.tissues), *pipeline.mask.shape), np.float32), []
    for scan in scans:
        whole[:, pipeline.mask] = pipeline.maps(scan, pipeline.space.whole)
        sums.append(regional_sums(whole.ravel()[None, positions], labels, len(whole) * MAX_REGIONS))
    return np.concatenate(sums, axis=1)
