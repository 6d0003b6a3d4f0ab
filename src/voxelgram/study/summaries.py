"""The squared distances between scans that all of a study's folds and methods share."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import or_

import dask
import numpy as np
from dask.delayed import Delayed

from voxelgram.cache import Cache, key_of
from voxelgram.cluster import Cluster, one_blas_thread
from voxelgram.cohort.scan import StoredScan
from voxelgram.learn.pca import principal_axes
from voxelgram.reduce.gram import Matrices, grams
from voxelgram.reduce.graphs import constant, item
from voxelgram.reduce.products import View, Views
from voxelgram.reduce.survey import Moments, survey
from voxelgram.signal.pipeline import Pipeline
from voxelgram.study.folds import Folds
from voxelgram.study.needs import Needs


@dataclass(frozen=True)
class Summaries:
    """Distances in the `whole` domains, and in each fold's PCA-t of the `projected` ones."""

    scans: Sequence[StoredScan]
    pipeline: Pipeline
    folds: Folds
    whole: Collection[str]
    projected: Collection[str]
    cluster: Cluster

    @cached_property
    def _survey(self) -> Delayed:
        """Each scan's statistics, and each fold's moments."""
        cells = self.folds.of_row if self.projected else np.zeros(len(self.scans), int)
        domains, cluster = sorted(self.projected), self.cluster
        found = survey(self.pipeline, self.scans, cells, domains, cluster.resources, cluster.cache)
        both = dask.delayed((found.statistics, found.moments))
        return cluster.persist([both], found.steps, "Surveying scans")[0] if found.steps else both

    @property
    def statistics(self) -> Delayed:
        return item(self._survey, 0)

    def temporal_axes(
        self, keep: float
    ) -> tuple[dict[str, list[np.ndarray]], dict[str, np.ndarray]]:
        """In each projected domain: each fold's PCA-t components, and the last fold's variances."""
        if not self.projected:
            return {}, {}
        task, moments = dask.delayed(temporal_components), item(self._survey, 1)
        tasks = [task(moments, self.folds.n_cv, fold, keep) for fold in range(len(self.folds))]
        found = self.cluster.compute(tasks, "PCA-t")
        axes = {domain: [own[domain][0] for own in found] for domain in sorted(self.projected)}
        return axes, {domain: own[1] for domain, own in found[-1].items()}

    def plan(self, extra_passes: int = 0) -> list[slice]:
        """The batches of folds. Says what the study will take, and refuses what cannot fit."""
        needs = Needs(len(self.scans), len(self.whole), len(self.projected), len(self.folds))
        batches = needs.batches(self.cluster.resources)
        passes = (
            extra_passes + len(batches) + bool(self.projected or self.pipeline.needs_whole_scans)
        )
        points = len(self.pipeline.time.times) if self.pipeline.time else 0
        self.cluster.announce(passes, sum(s.size for s in self.scans), needs.cache_bytes(points))
        return batches

    def matrices(
        self, batches: Sequence[slice], axes: dict[str, list[np.ndarray]], keep: float
    ) -> Iterator[tuple[range, Delayed]]:
        """For each batch of folds, the `Matrices` that its fits need."""
        shared = None
        for batch in batches:
            folds = range(len(self.folds))[batch]
            # A matrix's key leaves out which scans it covers, so that a part of it can be used.
            keys: dict[View, str] = {}
            for fold in folds:
                training = [self.scans[i].digest for i in self.folds.train(fold)]
                keys |= {(d, fold): key_of(self.pipeline.key, d, training, keep) for d in axes}
            if shared is None:
                keys |= {(domain, None): key_of(self.pipeline.key, domain) for domain in self.whole}
            found = self._kept_or_computed(keys, axes)
            if shared is None:
                shared = self.cluster.client.persist(dask.delayed(_whole)(found))
            yield folds, dask.delayed(or_)(shared, found)
            del found

    def _kept_or_computed(
        self, keys: dict[View, str], axes: dict[str, list[np.ndarray]]
    ) -> Delayed:
        cluster, digests = self.cluster, np.array([scan.digest for scan in self.scans], "S")
        entries = constant(_Entries(cluster.cache, keys, digests))
        kept = cluster.client.persist(dask.delayed(_Entries.load_cached)(entries))
        held = cluster.client.compute(dask.delayed(list)(kept)).result()
        missing = [view for view in keys if view not in held]
        if not missing:
            cluster.console.print("The distances between these scans were in the cache.")
            return kept
        views = Views({(d, fold): None if fold is None else axes[d][fold] for d, fold in missing})
        new, steps = grams(
            self.pipeline,
            self.scans,
            self.statistics,
            views,
            cluster.resources,
            True,
            cluster.cache,
        )
        saved = dask.delayed(_Entries.cache_new)(entries, new, kept)
        return cluster.persist([saved], steps, "Gram matrices")[0]


def _whole(matrices: Matrices) -> Matrices:
    return {view: matrix for view, matrix in matrices.items() if view[1] is None}


@dataclass(frozen=True)
class _Entries:
    """Matrices in the cache, each beside the list of the scans that it covers."""

    cache: Cache
    keys: dict[View, str]
    digests: np.ndarray

    def load_cached(self) -> Matrices:
        found, lists = {}, list(self.cache.keys("scans-"))
        for view, key in self.keys.items():
            for name in (name for name in lists if name.startswith(f"scans-{key}")):
                covered = self.cache.get(name)
                if covered is not None and np.isin(self.digests, covered).all():
                    order = np.argsort(covered)
                    rows = order[np.searchsorted(covered, self.digests, sorter=order)]
                    if (matrix := self.cache.get(name.removeprefix("scans-"))) is not None:
                        found[view] = matrix.take(rows, axis=0).take(rows, axis=1)
                        break
        return found

    def cache_new(self, new: Matrices, kept: Matrices) -> Matrices:
        for view, matrix in new.items():
            name = f"{self.keys[view]}-{key_of(self.digests)}"
            self.cache.put(name, matrix)
            self.cache.put(f"scans-{name}", self.digests)
        return kept | new


@one_blas_thread()
def temporal_components(
    moments: list[Moments], trained_on: int, fold: int, keep: float
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    first, *others = (cell for i, cell in enumerate(moments[:trained_on]) if i != fold)
    training = sum(others, first)
    return {name: principal_axes(training.covariance(name), keep) for name in training.products}
