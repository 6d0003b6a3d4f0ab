"""Who is in a study, with which columns and scans, and who was left out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import xarray as xr

from voxelgram.cohort.columns import find_column, interpret
from voxelgram.cohort.dataset import CohortSource, open_cohort, phenotype_table, stored_scans
from voxelgram.cohort.ids import match_ids
from voxelgram.cohort.origin import Origin
from voxelgram.cohort.scan import StoredScan
from voxelgram.errors import VoxelgramError, listing
from voxelgram.study.where import passing


@dataclass(frozen=True)
class Sample:
    """A row for each scan: the training cohort's, sorted by name, and then the holdout's."""

    table: pd.DataFrame
    n_training: int
    origin: Origin | None
    left_out: dict[str, str]
    # The training cohort with or without a target, so that the mask is the same for every target.
    mask_scans: Sequence[StoredScan] = ()
    misplaced: dict[str, str] = field(default_factory=dict)

    def column(self, name: str) -> pd.Series:
        return self.table[find_column(name, self.table)]


def draw_sample(
    cohort: CohortSource,
    holdout: CohortSource | None,
    target: str,
    columns: Sequence[str | None],
    where: str | None,
    id_column: str | None,
) -> Sample:
    """The rows that pass `where` and have a target. The holdout must have `columns` too."""
    cohorts = [open_cohort(cohort, id_column=id_column)]
    with _in_the_holdout():
        cohorts += [] if holdout is None else [open_cohort(holdout, id_column=id_column)]
    both = pd.concat(map(phenotype_table, cohorts), ignore_index=True) if where else pd.DataFrame()
    sample = _select(cohorts[0], target, where, both)
    wanted = [find_column(name, sample.table) for name in [target, *columns] if name]
    if holdout is not None:
        with _in_the_holdout():
            other = _select(cohorts[1], target, where, both)
            own = {find_column(name, other.table): name for name in wanted}
        sample = _joined(sample, replace(other, table=other.table.rename(columns=own)))
    # A column may be all numbers only now that some rows are gone.
    return replace(
        sample, table=sample.table.assign(**{n: interpret(sample.table[n]) for n in wanted})
    )


@contextmanager
def _in_the_holdout() -> Iterator[None]:
    try:
        yield
    except VoxelgramError as error:
        raise VoxelgramError(f"In the holdout: {error}") from None


def _select(cohort: xr.Dataset, target: str, where: str | None, both: pd.DataFrame) -> Sample:
    table, origin = phenotype_table(cohort), stored_scans(cohort)
    target = find_column(target, table)
    reasons = pd.Series("", index=table.index)
    reasons[interpret(table[target]).isna()] = f"no {target}"
    passes = passing(table, where, both) if where else np.ones(len(table), bool)
    reasons[~passes] = "does not pass --where"
    kept = table[reasons == ""].sort_values("subject", kind="stable")
    if kept.empty:
        raise VoxelgramError(f"No row has a {target}{f' and passes {where!r}' if where else ''}.")
    left_out = dict(zip(table["subject"][reasons != ""], reasons[reasons != ""], strict=True))
    mask_scans = []
    if origin:
        mask_scans = [origin.scans[i] for i in table.index[passes]]
        origin = replace(origin, scans=tuple(origin.scans[i] for i in kept.index))
    left_out = {**cohort.attrs.get("left_out", {}), **left_out}
    named = cohort.attrs.get("misplaced", {})
    misplaced = {name: named[name] for name in kept["subject"] if name in named}
    return Sample(kept.reset_index(drop=True), len(kept), origin, left_out, mask_scans, misplaced)


def _joined(training: Sample, holdout: Sample) -> Sample:
    shared = list(match_ids(holdout.table["participant"], training.table["participant"]))
    origin = training.origin
    if origin:
        other = holdout.origin
        if not other or other.tissues != origin.tissues:
            found = (other.tissues or "series") if other else "no scans"
            raise VoxelgramError(f"The holdout has {found}; expected {origin.tissues or 'series'}.")
        other.grid.require_training(origin.grid, "The holdout", origin.scans[0].store)
        if not origin.tissues:  # two people may well have the same map, such as an empty one
            copies = holdout.table["digest"].isin(training.table["digest"])
            shared += list(holdout.table["participant"][copies])
        origin = replace(origin, scans=origin.scans + other.scans)
    if shared:
        raise VoxelgramError(
            f"In both the training cohort and the holdout: {listing(dict.fromkeys(shared))}. "
            "Remove them from one, or give different people different IDs."
        )
    table = pd.concat([training.table, holdout.table], ignore_index=True)
    # Two stores' rows for each other's subjects are not news.
    used = set(table["participant"])
    left_out = {
        k: why for k, why in (holdout.left_out | training.left_out).items() if k not in used
    }
    misplaced = training.misplaced | holdout.misplaced
    return replace(training, table=table, origin=origin, left_out=left_out, misplaced=misplaced)


def fingerprint(sample: Sample) -> str:
    """Changes with any scan or any cell of the rows in use."""
    hashes = pd.util.hash_pandas_object(sample.table.astype(str), index=False)
    return f"{np.bitwise_xor.reduce(hashes.to_numpy()):016x}"
