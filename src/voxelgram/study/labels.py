"""From a target column to the classes of each task."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from voxelgram.cohort.columns import as_label
from voxelgram.errors import VoxelgramError, listing
from voxelgram.study.folds import Folds

MOST_CLASSES = 20
CONTROL_NAMES = re.compile("controls?|healthy|hc|cn|nc|tdc?|0|no|false", re.IGNORECASE)


@dataclass(frozen=True)
class Task:
    name: str
    classes: list[str]
    codes: np.ndarray  # each row's position in `classes`
    control: int | None = None  # of two classes, if that is known


def classification_tasks(
    target: pd.Series, relabel: Mapping[object, object], control: object | None
) -> list[Task]:
    """The task with all classes comes last."""
    labels = target.map(as_label).astype(object)
    found = sorted(labels.unique())
    spelling = {label.casefold(): label for label in found}
    renamed = {
        _known(old, found, "--relabel"): spelling.get(as_label(new).casefold(), as_label(new))
        for old, new in relabel.items()
    }
    codes, values = pd.factorize(labels.map(lambda label: renamed.get(label, label)), sort=True)
    classes = list(values)
    if len(classes) > MOST_CLASSES:
        raise VoxelgramError(
            f"{target.name!r} has {len(classes)} different values, and classify takes up to "
            f"{MOST_CLASSES} classes. For a score, use regress."
        )
    if len(classes) < 2:
        raise VoxelgramError(f"Every subject has {target.name} = {classes[0]}: nothing to predict.")
    if control is not None:
        control = _known(control, classes, "--control")
    if len(classes) == 2:
        named = [control] if control else list(filter(CONTROL_NAMES.fullmatch, classes))
        position = classes.index(str(named[0])) if len(named) == 1 else None
        return [Task("two-class", classes, codes, position)]
    tasks = [Task("multi-class", classes, codes)]
    if control is not None:
        is_patient = (codes != classes.index(control)).astype(int)
        tasks.insert(0, Task("two-class", [control, f"not {control}"], is_patient, 0))
    return tasks


def _known(label: object, classes: list[str], option: str) -> str:
    for name in classes:
        if name.casefold() == as_label(label).casefold():
            return name
    raise VoxelgramError(f"{option} names {label!r}, but the classes are {listing(classes, 20)}.")


def require_enough(task: Task, folds: Folds, fewest: int) -> None:
    """Every class needs `fewest` independent subjects to train on."""
    n = folds.n_training
    counts = [
        len(np.unique(folds.units[:n][task.codes[:n] == c])) for c in range(len(task.classes))
    ]
    if absent := [c for c, k in zip(task.classes, counts, strict=True) if not k]:
        raise VoxelgramError(
            f"Only the holdout has the class {listing(map(repr, absent))}. "
            "Merge it with --relabel, or leave it out with --where."
        )
    if rare := [f"{c!r} has {k}" for c, k in zip(task.classes, counts, strict=True) if k < fewest]:
        raise VoxelgramError(
            f"Each class needs {fewest} subjects or groups for these folds, but {listing(rare)}. "
            "Merge classes with --relabel, leave one out with --where, or lower --folds. "
            "For a score, use regress."
        )
