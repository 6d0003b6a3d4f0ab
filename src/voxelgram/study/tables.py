"""From every row's out-of-fold predictions to the tables of a study."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from voxelgram.study.folds import Folds
from voxelgram.study.metrics import paired_tests
from voxelgram.study.sample import Sample


class Row(NamedTuple):
    method: str
    learner: str
    inputs: str


@dataclass(frozen=True)
class Outcome:
    """One row of one task, with a value for each scan from the model that did not see it."""

    task: str
    row: Row
    columns: dict[str, np.ndarray]  # `observed`, `predicted` and any more for predictions.tsv
    merit: np.ndarray  # what the paired tests compare; more is better
    metrics: Callable[[np.ndarray], dict[str, float]]  # of the scans at these positions
    settings: Sequence[dict[str, object]] = ()  # what each fold chose


def tabulate(outcomes: Sequence[Outcome], sample: Sample, folds: Folds) -> dict[str, pd.DataFrame]:
    """The summary, predictions, comparisons and tuning tables."""
    scans = pd.DataFrame(
        {
            "subject": sample.table["participant"],
            "scan": sample.table["subject"],
            "fold": np.array(folds.names)[folds.of_row],
        }
    )
    splits = {"cv": np.arange(folds.n_training), "holdout": np.arange(folds.n_training, len(scans))}
    summary, predictions, comparisons = [], [], []
    for task in dict.fromkeys(outcome.task for outcome in outcomes):
        own = [outcome for outcome in outcomes if outcome.task == task]
        for split, rows in ((name, rows) for name, rows in splits.items() if len(rows)):
            lines = []
            for outcome in own:
                keys = {"task": task, **outcome.row._asdict(), "split": split}
                lines.append({**keys, "n": len(rows), **outcome.metrics(rows)})
                values = {name: column[rows] for name, column in outcome.columns.items()}
                predictions.append(pd.DataFrame({**keys, **scans.iloc[rows], **values}))
            for a, b, difference, p in paired_tests([o.merit[rows] for o in own], rows, folds):
                versus = {f"versus_{key}": value for key, value in own[b].row._asdict().items()}
                keys = {"task": task, **own[a].row._asdict(), "split": split, **versus}
                comparisons.append({**keys, "difference": difference, "p": p})
                for this, other in ((a, b), (b, a)):
                    if (name := own[other].row.method) in ("baseline", "phenotypes"):
                        same_learner = own[other].row.learner == own[this].row.learner
                        if same_learner or f"p_vs_{name}" not in lines[this]:
                            lines[this][f"p_vs_{name}"] = p
            summary += lines
    tuning = [
        {"task": outcome.task, **outcome.row._asdict(), "fold": fold, **chosen}
        for outcome in outcomes
        for fold, chosen in zip(folds.names, outcome.settings, strict=False)
    ]
    return {
        "summary": pd.DataFrame(summary),
        "predictions": pd.concat(predictions, ignore_index=True),
        "comparisons": pd.DataFrame(comparisons),
        "tuning": pd.DataFrame(tuning),
    }
