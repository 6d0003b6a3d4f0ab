"""Distances after ComBat, which rescales every feature and so takes two passes for each fold."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import dask
import numpy as np
from dask.delayed import Delayed

from voxelgram.learn.combat import harmonize, prior_sums
from voxelgram.learn.distances import gram_distances
from voxelgram.reduce.gram import Matrices
from voxelgram.reduce.graphs import constant, tree_sum
from voxelgram.reduce.lazy import gram_block
from voxelgram.reduce.linear import Space
from voxelgram.reduce.products import View
from voxelgram.reduce.sweep import Part, sweep
from voxelgram.study.summaries import Summaries


@dataclass(frozen=True)
class _Fold:
    spaces: Mapping[View, Space]
    sites: np.ndarray
    train: np.ndarray

    def features(self, part: Part) -> Iterator[np.ndarray]:
        values = {domain: part.values(domain) for domain in {domain for domain, _ in self.spaces}}
        for space in self.spaces.values():
            yield space.project(values[space.domain]).reshape(len(self.sites), -1)


def harmonized_matrices(
    summaries: Summaries, axes: Mapping[str, list[np.ndarray]], sites: np.ndarray
) -> Iterator[tuple[range, Delayed]]:
    """As `Summaries.matrices`, with one fold in each batch."""
    cluster, folds = summaries.cluster, summaries.folds
    source = summaries.pipeline, summaries.scans, summaries.statistics, cluster.resources
    for fold in range(len(folds)):
        spaces: dict[View, Space] = {(domain, None): Space(domain) for domain in summaries.whole}
        spaces |= {(domain, fold): Space(domain, own[fold]) for domain, own in axes.items()}
        job = constant(_Fold(spaces, sites, folds.train(fold)))
        priors = sweep(combat_priors, *source, job)
        grams = sweep(combat_grams, *source, job, tree_sum(priors))
        result = dask.delayed(combat_distances)(job, tree_sum(grams))
        title = f"ComBat {fold + 1}/{len(folds)}"
        yield range(fold, fold + 1), cluster.persist([result], priors + grams, title)[0]


def combat_priors(parts: Iterable[Part], fold: _Fold) -> np.ndarray:
    return np.sum(
        [[prior_sums(x, fold.sites, fold.train) for x in fold.features(p)] for p in parts], 0
    )


def combat_grams(parts: Iterable[Part], fold: _Fold, priors: np.ndarray) -> np.ndarray:
    totals = np.zeros((len(fold.spaces), len(fold.sites), len(fold.sites)))
    for part in parts:
        for total, x, sums in zip(totals, fold.features(part), priors, strict=True):
            total += gram_block(harmonize(x, fold.sites, fold.train, sums))
    return totals


def combat_distances(fold: _Fold, grams: np.ndarray) -> Matrices:
    return {
        v: gram_distances(gram).astype("f4") for v, gram in zip(fold.spaces, grams, strict=True)
    }
