"""The nested search: one dask-ml search over every model and every fold's inner folds."""

import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from dask.delayed import Delayed
from sklearn.base import BaseEstimator

from voxelgram.cluster import Cluster
from voxelgram.learn.svm import TOLERANCE, winners
from voxelgram.study.folds import Folds, deal
from voxelgram.study.labels import Task
from voxelgram.study.methods import Evidence, Model, Setting

INNER_FOLDS = 3


class InnerFit(BaseEstimator):
    """A model at all its settings, for all tasks, which then share kernels and warm starts.

    A row of X is (outer fold, subject): PCA-t's Gram matrix depends on the outer fold.
    """

    def __init__(self, model: Model | None = None, search: str = "") -> None:
        self.model = model
        self.search = search  # dask-ml's task names ignore the scorers, so searches must differ

    def fit(self, X: np.ndarray, y: None = None, *, evidence: Evidence) -> Self:
        assert self.model
        tasks, settings = evidence.tasks, self.model.settings
        scores = self.model.scores(evidence, int(X[0, 0]), X[:, 1], tasks, settings, TOLERANCE)
        self.correct_ = [winners(own) == t.codes for own, t in zip(scores, tasks, strict=True)]
        return self


def _count_correct(task: int, setting: int, fit: InnerFit, X: np.ndarray) -> int:
    correct = fit.correct_[task]
    return int(correct[setting, X[:, 1]].sum()) if setting < len(correct) else -1


def tune(
    models: Sequence[Model],
    tasks: Sequence[Task],
    folds: Folds,
    batch: range,
    evidence: Delayed,
    seed: int,
    cluster: Cluster,
) -> dict[Model, list[list[Setting]]]:
    """Each model's most accurate setting, by fold and task, from the training rows alone."""
    best = {model: np.zeros((len(batch), len(tasks)), int) for model in models}
    if open_models := [model for model in models if len(model.settings) > 1]:
        counts = _search(open_models, tasks, folds, batch, evidence, seed, cluster)
        best.update(zip(open_models, counts.argmax(axis=-1), strict=True))
    return {m: [[m.settings[i] for i in row] for row in chosen] for m, chosen in best.items()}


def _search(
    models: Sequence[Model],
    tasks: Sequence[Task],
    folds: Folds,
    batch: range,
    evidence: Delayed,
    seed: int,
    cluster: Cluster,
) -> np.ndarray:
    """(models, folds, tasks, settings): the correct predictions in the inner folds."""
    from dask_ml.model_selection import GridSearchCV  # slow to import, and not always needed

    rows: list[np.ndarray] = []
    splits, outer = [], []
    for fold in batch:
        train = folds.train(fold)
        inner = deal(folds.units[train], tasks[-1].codes[train], INNER_FOLDS, seed)
        positions = sum(map(len, rows)) + np.arange(len(train))
        for part in np.unique(inner) if inner.any() else []:
            splits.append((positions[inner != part], positions[inner == part]))
            outer.append(batch.index(fold))
        rows.append(np.column_stack([np.full(len(train), fold), train]))
    counts = np.zeros((len(models), len(batch), len(tasks), max(len(m.settings) for m in models)))
    if not splits:  # each training fold is a single group, so there is nothing to tune on
        return counts

    def run(graph: dict, keys: list, **_: Any) -> list:
        # Given a Client, dask-ml retries a failed fit for ever. Given a function, it raises.
        return cluster.gather(cluster.client.get(graph, keys, sync=False), "Tuning")

    cells = list(np.ndindex(counts.shape[2:]))
    search = GridSearchCV(
        InnerFit(search=uuid.uuid4().hex),
        {"model": list(models)},
        scoring={str(cell): partial(_count_correct, *cell) for cell in cells},
        cv=splits,
        scheduler=run,
        refit=False,
        iid=False,
        cache_cv=False,
        return_train_score=False,
    )
    results = search.fit(np.concatenate(rows), evidence=evidence).cv_results_
    for split, fold in enumerate(outer):
        for task, setting in cells:
            counts[:, fold, task, setting] += results[f"split{split}_test_{(task, setting)}"]
    return counts
