"""What a cohort holds, in a few lines."""

from collections import Counter

from dask.utils import format_bytes

from voxelgram.cohort.dataset import CohortSource, open_cohort, stored_scans
from voxelgram.errors import listing


def info(cohort: CohortSource) -> str:
    """Describe a cohort's scans and columns, and who is left out of it."""
    cohort = open_cohort(cohort)
    people = len(set(cohort["participant"].values))
    lines = [f"{cohort.sizes['subject']} rows of {people} subjects, with no scans"]
    if origin := stored_scans(cohort):
        size = sum(scan.path.stat().st_size for scan in origin.scans if scan.path.exists())
        lines = [
            f"{len(origin.scans)} scans of {people} subjects, {format_bytes(size)} on disk",
            f"Grid: {origin.grid}",
            f"Stored as: {listing(sorted({scan.dtype for scan in origin.scans}))}",
        ]
        if origin.tissues:
            lines.append(f"Maps: {listing(origin.tissues)}")
        else:
            trs = sorted(Counter(cohort["tr"].values.tolist()).items())
            seconds = (cohort["tr"] * cohort["n_volumes"]).values
            lines.append(f"TR: {listing(f'{tr:g} s ({count})' for tr, count in trs)}")
            lines.append(f"Duration: {seconds.min():g} to {seconds.max():g} s")
    lines.append("Columns:")
    for name, variable in cohort.data_vars.items():
        if variable.dims == ("subject",):
            values = variable.to_series().dropna()
            if values.dtype.kind == "f" and values.nunique() > 8:
                content = f"numbers from {values.min():g} to {values.max():g}"
            else:
                content = listing((f"{v} ({n})" for v, n in values.value_counts().items()), 8)
            missing = variable.size - len(values)
            parts = [content] * bool(content) + [f"{missing} missing"] * bool(missing)
            lines.append(f"  {name}: {'; '.join(parts)}")
    for reason, count in Counter(cohort.attrs.get("left_out", {}).values()).items():
        who = (name for name, why in cohort.attrs["left_out"].items() if why == reason)
        lines.append(f"Left out {count} ({reason}): {listing(who, 5)}")
    return "\n".join(lines)
