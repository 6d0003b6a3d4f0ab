"""Run every SVM model over the folds: tune, fit, let `auto` choose, and do the same permuted."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed

from voxelgram.cluster import Cluster, one_blas_thread
from voxelgram.learn.svm import TOLERANCE, winners
from voxelgram.reduce.graphs import constant, even_slices
from voxelgram.study.labels import Task
from voxelgram.study.methods import FINAL_TOLERANCE, Evidence, Model, Setting
from voxelgram.study.search import inner_splits, search
from voxelgram.study.tables import Row

PERMUTATIONS_PER_TASK = 100


@dataclass
class Fits:
    """One model's results, with the fold first and then the task."""

    settings: list[list[Setting]] = field(default_factory=list)
    inner_correct: list[np.ndarray] = field(default_factory=list)
    scores: list[list[np.ndarray]] = field(default_factory=list)  # of the test rows
    # (permutations, tasks, inner or test): the correct predictions.
    permuted: list[np.ndarray] = field(default_factory=list)


def cross_validate(
    known: Evidence,
    candidates: Mapping[Row, Sequence[Model]],
    batches: Iterable[tuple[range, Delayed]],
    shuffles: np.ndarray,
    seed: int,
    cluster: Cluster,
) -> tuple[dict[Model, Fits], Delayed]:
    """Returns the last batch's evidence too. A row with several candidates chooses among them."""
    fits = {model: Fits() for own in candidates.values() for model in own}
    contested = {model for own in candidates.values() if len(own) > 1 for model in own}
    searched = [model for model in fits if len(model.settings) > 1 or model in contested]
    evidence: Any = None
    for batch, distances in batches:
        evidence = cluster.client.persist(
            dask.delayed(replace)(constant(known), distances=distances)
        )
        counts = dict(
            zip(searched, search(searched, known, batch, evidence, seed, cluster), strict=True)
        )
        jobs = []
        for model, own in fits.items():
            for fold, correct in zip(
                batch, counts.get(model, np.zeros((len(batch), len(known.tasks), 1))), strict=True
            ):
                own.settings.append([model.settings[i] for i in correct.argmax(axis=1)])
                own.inner_correct.append(correct.max(axis=1))
                jobs.append((model, fold, own.settings[-1]))
        tasks = [dask.delayed(fit_fold)(evidence, constant(job)) for job in jobs]
        for (model, *_), scores in zip(jobs, cluster.compute(tasks, "Fitting folds"), strict=True):
            fits[model].scores.append(scores)
        if len(shuffles):
            _permute(
                fits,
                searched,
                [f for f in batch if f < known.folds.n_cv],
                evidence,
                shuffles,
                seed,
                cluster,
            )
        del distances, tasks
        if batch.stop < len(known.folds):
            evidence = None  # frees this batch's matrices before the next is summed
    return fits, evidence


def _permute(
    fits: Mapping[Model, Fits],
    searched: Sequence[Model],
    folds: Sequence[int],
    evidence: Delayed,
    shuffles: np.ndarray,
    seed: int,
    cluster: Cluster,
) -> None:
    parts = [constant(shuffles[part]) for part in even_slices(len(shuffles), PERMUTATIONS_PER_TASK)]
    jobs = [(model, fold, model in searched, seed) for model in fits for fold in folds]
    tasks = [
        dask.delayed(permute_fold)(evidence, constant(job), part) for job in jobs for part in parts
    ]
    results = iter(cluster.compute(tasks, "Permutations") if tasks else [])
    for model, *_ in jobs:
        fits[model].permuted.append(np.concatenate([next(results) for _ in parts]))


def _test_scores(
    evidence: Evidence, model: Model, fold: int, tasks: Sequence[Task], settings: Sequence[Setting]
) -> list[np.ndarray]:
    train, test = evidence.folds.train(fold), evidence.folds.test(fold)
    scores: dict[int, np.ndarray] = {}
    for setting in set(settings):  # tasks that chose alike share the kernel
        own = [i for i, chosen in enumerate(settings) if chosen == setting]
        found = model.scores(
            evidence, fold, train, [tasks[i] for i in own], [setting], FINAL_TOLERANCE
        )
        scores.update((i, all_rows[0, test]) for i, all_rows in zip(own, found, strict=True))
    return [scores[i] for i in range(len(settings))]


@one_blas_thread()
def fit_fold(evidence: Evidence, job: tuple[Model, int, list[Setting]]) -> list[np.ndarray]:
    model, fold, settings = job
    return _test_scores(evidence, model, fold, evidence.tasks, settings)


@one_blas_thread()
def permute_fold(
    evidence: Evidence, job: tuple[Model, int, bool, int], shuffles: np.ndarray
) -> np.ndarray:
    """Each permutation is one more set of tasks, with its own inner folds and tuning."""
    model, fold, is_searched, seed = job
    shuffled = [
        [replace(task, codes=task.codes[order]) for task in evidence.tasks] for order in shuffles
    ]
    inner = np.zeros((len(shuffles), len(evidence.tasks), len(model.settings)))
    for tasks, counts in zip(shuffled, inner, strict=True) if is_searched else ():
        for train, test in inner_splits(evidence.folds, fold, tasks[-1].codes, seed):
            scores = model.scores(evidence, fold, train, tasks, model.settings, TOLERANCE)
            counts += [
                (winners(own[:, test]) == t.codes[test]).sum(axis=1)
                for own, t in zip(scores, tasks, strict=True)
            ]
    tasks, test = [task for own in shuffled for task in own], evidence.folds.test(fold)
    scores = _test_scores(
        evidence, model, fold, tasks, [model.settings[i] for i in inner.argmax(axis=2).flat]
    )
    correct = [
        np.sum(winners(own) == task.codes[test]) for own, task in zip(scores, tasks, strict=True)
    ]
    return np.stack([inner.max(axis=2), np.reshape(correct, inner.shape[:2])], axis=-1)


def choices(fits: Mapping[Model, Fits], candidates: Sequence[Model], task: int) -> list[Model]:
    """Each fold's most accurate candidate in its inner folds; of several, the first."""
    best = np.argmax([np.array(fits[model].inner_correct)[:, task] for model in candidates], axis=0)
    return [candidates[i] for i in best]


def null_counts(fits: Mapping[Model, Fits], candidates: Sequence[Model], task: int) -> np.ndarray:
    """The correct predictions of each permutation, with the choice among candidates made anew."""
    if not fits[candidates[0]].permuted:
        return np.empty(0)
    inner, test = np.moveaxis(
        np.array([fits[model].permuted for model in candidates])[..., task, :], -1, 0
    )
    return np.take_along_axis(test, inner.argmax(axis=0)[None], axis=0)[0].sum(axis=0)
