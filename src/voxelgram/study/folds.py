"""The splits that every row of a study shares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from voxelgram.cohort.columns import as_label
from voxelgram.errors import VoxelgramError, listing
from voxelgram.study.sample import Sample

HOLDOUT = "holdout"


@dataclass(frozen=True)
class Folds:
    """Each row's fold. After them may come one that trains on all, and tests any holdout."""

    of_row: np.ndarray
    names: list[str]
    units: np.ndarray  # rows with the same number stay together
    n_training: int

    def __len__(self) -> int:
        return len(self.names)

    @property
    def n_cv(self) -> int:
        return int(self.of_row[: self.n_training].max()) + 1

    def train(self, fold: int) -> np.ndarray:
        return np.flatnonzero(self.of_row[: self.n_training] != fold)

    def test(self, fold: int) -> np.ndarray:
        return np.flatnonzero(self.of_row == fold)

    def join(self, by_fold: Sequence[np.ndarray]) -> np.ndarray:
        """Each fold's values for its test rows, in the order of the rows."""
        return np.concatenate(by_fold)[np.argsort(np.argsort(self.of_row, kind="stable"))]


def make_folds(
    sample: Sample,
    strata: np.ndarray,
    folds: int | str,
    fold_column: str | None,
    groups: str | None,
    seed: int,
    final: bool = False,
) -> Folds:
    """Stratified folds, in which no subject, group or copy of a scan is split."""
    n, total = sample.n_training, len(sample.table)
    units = _units(sample, groups)
    if straddling := np.intersect1d(units[:n], units[n:]).tolist():
        who = sample.table["participant"][np.isin(units, straddling)].unique()
        raise VoxelgramError(
            f"The holdout shares --groups with the training cohort: {listing(who)}."
        )
    count = len(np.unique(units[:n]))
    if fold_column:
        of_row, names = _given_folds(sample.column(fold_column)[:n], units[:n], sample)
    elif folds == "loo":
        of_row, names = units[:n], [str(i) for i in range(count)]
    elif isinstance(folds, str) or not 2 <= folds <= count:
        raise VoxelgramError(f"--folds takes loo or 2 to {count} for these subjects, not {folds}.")
    else:
        of_row, names = deal(units[:n], strata[:n], folds, seed), [str(i) for i in range(folds)]
    if len(names) < 2:
        raise VoxelgramError("Cross-validation needs at least two folds, and these rows give one.")
    of_row = np.concatenate([of_row, np.full(total - n, len(names))])
    return Folds(of_row, names + ([HOLDOUT] if total > n else ["all"] * final), units, n)


def deal(units: np.ndarray, strata: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Shuffle the units, sort them by stratum, and deal them out like cards."""
    _, first, unit_of_row = np.unique(units, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(first))
    order = np.lexsort((shuffled, strata[first]))
    return (np.argsort(order) % folds)[unit_of_row]


def _units(sample: Sample, groups: str | None) -> np.ndarray:
    """Rows are linked by their participant, their group, or by being the same series."""
    links = [sample.table["participant"]]
    if groups:
        links.append(sample.column(groups).map(as_label, na_action="ignore"))
    if sample.origin and not sample.origin.tissues:
        links.append(sample.table["digest"])
    rows = pd.Series(np.arange(len(sample.table)))
    firsts = np.concatenate([rows.groupby(link).transform("first").fillna(rows) for link in links])
    edges = (np.ones(len(firsts)), (np.tile(rows, len(links)), firsts.astype(int)))
    return connected_components(coo_array(edges, shape=(len(rows),) * 2), directed=False)[1]


def _given_folds(
    column: pd.Series, units: np.ndarray, sample: Sample
) -> tuple[np.ndarray, list[str]]:
    who = sample.table["participant"][: len(column)]
    if column.isna().any():
        raise VoxelgramError(f"{column.name!r} gives no fold for {listing(who[column.isna()])}.")
    of_row, values = pd.factorize(column, sort=True)
    split = pd.Series(of_row).groupby(units).transform("nunique") > 1
    if split.any():
        raise VoxelgramError(
            f"{column.name!r} splits a subject, a group or copies of one scan between folds, "
            f"which would leak: {listing(who[split].unique())}."
        )
    return of_row, [as_label(value) for value in values]
