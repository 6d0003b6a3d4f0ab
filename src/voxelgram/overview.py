"""What a cohort holds, and what a study on it needs, in a few lines."""

from collections import Counter

import xarray as xr
from dask.system import CPU_COUNT
from dask.utils import format_bytes

from voxelgram.cluster.resources import PROCESS_BYTES
from voxelgram.cohort.dataset import CohortSource, open_cohort, stored_scans
from voxelgram.cohort.origin import Origin
from voxelgram.errors import grouped, listing
from voxelgram.signal.timing import TimeGrid
from voxelgram.study.needs import Needs, bag_bytes

FOLDS = BAGS = 10


def info(cohort: CohortSource) -> str:
    """Describe a cohort's scans and columns, who is left out, and what a default study needs."""
    cohort = open_cohort(cohort)
    people = len(set(cohort["participant"].values))
    lines = [f"{cohort.sizes['subject']} rows of {people} subjects, with no scans"]
    if origin := stored_scans(cohort):
        size = format_bytes(sum(scan.size for scan in origin.scans))
        lines = [
            f"{len(origin.scans)} scans of {people} subjects, {size} on disk",
            f"Grid: {origin.grid}",
            f"Stored as: {listing(sorted({scan.dtype for scan in origin.scans}))}",
            *(_maps(origin) if origin.tissues else _series(cohort, origin)),
        ]
    lines.append("Columns:")
    lines += [
        _column(column) for column in cohort.data_vars.values() if column.dims == ("subject",)
    ]
    for reason, who in grouped(cohort.attrs.get("left_out", {})).items():
        lines.append(f"Left out {len(who)} ({reason}): {listing(who, 5)}")
    for reason, who in grouped(cohort.attrs.get("misplaced", {})).items():
        lines.append(f"Kept {len(who)} ({reason}): {listing(who, 5)}")
    return "\n".join(lines)


def _series(cohort: xr.Dataset, origin: Origin) -> list[str]:
    trs, lengths = cohort["tr"].values.tolist(), cohort["n_volumes"].values.tolist()
    seconds = (cohort["tr"] * cohort["n_volumes"]).values
    needs = Needs(len(trs), whole=2, projected=2, folds=FOLDS)
    one_scan = 4 * max(scan.values for scan in origin.scans) * CPU_COUNT
    memory = PROCESS_BYTES + max(needs.worker_bytes(CPU_COUNT, FOLDS), one_scan)
    cache = needs.cache_bytes(len(TimeGrid.common(trs, lengths).times))
    return [
        f"TR: {listing(f'{tr:g} s ({count})' for tr, count in sorted(Counter(trs).items()))}",
        f"Duration: {seconds.min():g} to {seconds.max():g} s",
        f"A default classify makes 2 passes if it has {format_bytes(memory)} of memory, "
        f"and keeps up to {format_bytes(cache)} in the cache",
    ]


def _maps(origin: Origin) -> list[str]:
    n, values, tissues = len(origin.scans), origin.scans[0].values, origin.tissues or []
    memory = PROCESS_BYTES + 3 * FOLDS * BAGS * bag_bytes(n, values, len(tissues))
    return [
        f"Maps: {listing(tissues)}",
        f"A default regress makes at most 2 passes if it has {format_bytes(memory)} of memory, "
        "and needs no disk",
    ]


def _column(column: xr.DataArray) -> str:
    values, parts = column.to_series().dropna(), []
    if values.dtype.kind == "f" and values.nunique() > 8:
        parts.append(f"numbers from {values.min():g} to {values.max():g}")
    elif len(values):
        labels = values.map("{:g}".format) if values.dtype.kind == "f" else values
        parts.append(listing(f"{value} ({n})" for value, n in labels.value_counts().items()))
    if missing := column.size - len(values):
        parts.append(f"{missing} missing")
    return f"  {column.name}: {'; '.join(parts)}"
