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
from voxelgram.study.methods import Evidence, Model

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


def inner_splits(
    folds: Folds, fold: int, codes: np.ndarray, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """None where the training fold is a single group, and there is nothing to tune on."""
    train = folds.train(fold)
    inner = deal(folds.units[train], codes[train], INNER_FOLDS, seed)
    return [(train[inner != i], train[inner == i]) for i in np.unique(inner) if inner.any()]


def search(
    models: Sequence[Model],
    known: Evidence,
    batch: range,
    evidence: Delayed,
    seed: int,
    cluster: Cluster,
) -> np.ndarray:
    """(models, folds, tasks, settings): the correct predictions in the inner folds."""
    n, most = len(known.folds.of_row), max((len(model.settings) for model in models), default=0)
    counts = np.zeros((len(models), len(batch), len(known.tasks), most))
    splits = [
        (i * n + train, i * n + test)
        for i, fold in enumerate(batch)
        for train, test in inner_splits(known.folds, fold, known.tasks[-1].codes, seed)
    ]
    if not (models and splits):
        return counts
    from dask_ml.model_selection import GridSearchCV  # slow to import, and not always needed

    def run(graph: dict, keys: list, **_: Any) -> list:
        # Given a Client, dask-ml retries a failed fit for ever. Given a function, it raises.
        return cluster.gather(cluster.client.get(graph, keys, sync=False), "Tuning")

    cells = list(np.ndindex(counts.shape[2:]))
    grid = GridSearchCV(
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
    rows = np.column_stack([np.repeat(batch, n), np.tile(np.arange(n), len(batch))])
    results = grid.fit(rows, evidence=evidence).cv_results_
    for split, (train, _) in enumerate(splits):
        for task, setting in cells:
            counts[:, train[0] // n, task, setting] += results[
                f"split{split}_test_{(task, setting)}"
            ]
    return counts
