"""From every row's out-of-fold predictions to the tables of a study."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from voxelgram.study.folds import Folds
from voxelgram.study.metrics import Metrics, blocks_of, paired_p, with_uncertainty
from voxelgram.study.sample import Sample


class Row(NamedTuple):
    method: str
    learner: str
    inputs: str


@dataclass
class Outcome:
    """One row of one task, with a value for each scan from the model that did not see it."""

    task: str
    row: Row
    columns: dict[str, np.ndarray]  # `observed`, `predicted` and any more for predictions.tsv
    merit: np.ndarray  # what the tests compare; more is better
    metrics: Metrics
    settings: Sequence[dict[str, Any]] = ()  # what each fold chose
    null: np.ndarray = field(default_factory=lambda: np.empty(0))  # each permutation's mean merit

    @property
    def keys(self) -> dict[str, str]:
        return {"task": self.task, **self.row._asdict()}


def tabulate(
    runs: Sequence[Sequence[Outcome]],
    folds: Sequence[Folds],
    sample: Sample,
    sites: np.ndarray | None,
) -> dict[str, pd.DataFrame]:
    """The tables, from each repeat's outcomes and folds. Only the first tests the holdout."""
    n = folds[0].n_training
    splits = [("cv", np.arange(n), len(runs)), ("holdout", np.arange(n, len(sample.table)), 1)]
    summary, predictions, comparisons, by_site = [], [], [], []
    for task in dict.fromkeys(outcome.task for outcome in runs[0]):
        rows_of_task = [own for own in zip(*runs, strict=True) if own[0].task == task]
        for split, rows, repeats in (own for own in splits if len(own[1])):
            outcomes = [own[:repeats] for own in rows_of_task]
            pairs = _compare(outcomes, folds[:repeats], rows, split)
            comparisons += pairs
            for own in outcomes:
                summary.append(_summary_line(own, folds[:repeats], rows, split, pairs))
                predictions += [
                    _predictions(o, f, sample, rows, split, i)
                    for i, (o, f) in enumerate(zip(own, folds, strict=False))
                ]
                if sites is not None:
                    by_site += _site_lines(own, sites, rows, split)
    tuning = [
        {**outcome.keys, "repeat": repeat, "fold": fold, **chosen}
        for repeat, (run, own) in enumerate(zip(runs, folds, strict=True))
        for outcome in run
        for fold, chosen in zip(own.names, outcome.settings, strict=False)
    ]
    return {
        "summary": pd.DataFrame(summary),
        "predictions": pd.concat(predictions, ignore_index=True),
        "comparisons": pd.DataFrame(comparisons),
        "sites": pd.DataFrame(by_site),
        "tuning": pd.DataFrame(tuning),
    }


def _compare(
    outcomes: Sequence[Sequence[Outcome]], folds: Sequence[Folds], rows: np.ndarray, split: str
) -> list[dict]:
    """A block counts by its size, so that the mean that is tested is the mean over scans."""
    blocks = [blocks_of(rows, own) for own in folds]
    means = np.array(
        [
            np.concatenate(
                [
                    np.bincount(b, o.merit[rows]) / np.bincount(b).mean()
                    for o, (b, _) in zip(own, blocks, strict=True)
                ]
            )
            for own in outcomes
        ]
    )
    overall = [np.mean([outcome.merit[rows] for outcome in own]) for own in outcomes]
    earlier, later = np.array(list(itertools.combinations(range(len(outcomes)), 2))).T
    return [
        {
            **outcomes[a][0].keys,
            "split": split,
            **{f"versus_{key}": value for key, value in outcomes[b][0].row._asdict().items()},
            "difference": overall[a] - overall[b],
            "p": p,
        }
        for a, b, p in zip(
            later, earlier, paired_p(means[later] - means[earlier], blocks[0][1]), strict=True
        )
    ]


def _summary_line(
    own: Sequence[Outcome], folds: Sequence[Folds], rows: np.ndarray, split: str, pairs: list[dict]
) -> dict:
    first = own[0]
    repeats = [(outcome.metrics, f) for outcome, f in zip(own, folds, strict=True)]
    line = {**first.keys, "split": split, "n": len(rows), **with_uncertainty(repeats, rows)}
    if vectors := [
        first.settings[i]["vectors"]
        for i in np.unique(folds[0].of_row[rows])
        if first.settings and "vectors" in first.settings[i]
    ]:
        line["vectors"] = np.mean(vectors)
    for pair in (pair for pair in pairs if first.keys.items() <= pair.items()):
        name = f"p_vs_{pair['versus_method']}"
        is_rival = (
            pair["versus_inputs"] in ("none", "phenotypes")
            and pair["versus_method"] != first.row.method
        )
        if is_rival and (name not in line or pair["versus_learner"] == first.row.learner):
            line[name] = pair["p"]
    if split == "cv" and len(first.null):
        as_good = np.sum(first.null >= first.merit[rows].mean() - 1e-12)
        line["p_permutation"] = (1 + as_good) / (1 + len(first.null))
    return line


def _predictions(
    outcome: Outcome, folds: Folds, sample: Sample, rows: np.ndarray, split: str, repeat: int
) -> pd.DataFrame:
    columns = {
        "subject": sample.table["participant"].to_numpy(),
        "scan": sample.table["subject"].to_numpy(),
        "fold": np.array(folds.names)[folds.of_row],
        **outcome.columns,
    }
    values = {name: column[rows] for name, column in columns.items()}
    return pd.DataFrame({**outcome.keys, "split": split, "repeat": repeat, **values})


def _site_lines(
    own: Sequence[Outcome], sites: np.ndarray, rows: np.ndarray, split: str
) -> list[dict]:
    lines = []
    for site in np.unique(sites[rows]):
        there = rows[sites[rows] == site]
        found = [outcome.metrics(there) for outcome in own]
        means = {
            name: np.mean([repeat[name] for repeat in found])
            for name in found[0]
            if name[-2:] != "_n"
        }
        lines.append({**own[0].keys, "split": split, "site": site, "n": len(there), **means})
    return lines
