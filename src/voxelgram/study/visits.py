"""Targets from repeated visits, predicted from the baseline scan."""

import numpy as np
import pandas as pd
import xarray as xr

from voxelgram.cohort.columns import as_label, find_column, interpret
from voxelgram.cohort.dataset import phenotype_table, visit_table
from voxelgram.cohort.ids import loose_id
from voxelgram.errors import VoxelgramError, listing
from voxelgram.study.inputs import require_numbers

SUMMARIES = ("mean", "change", "rate")
BASELINE_NAMES = ("bl", "base", "baseline")
DAYS_PER_YEAR = 365.25


def at_baseline(cohort: xr.Dataset, target: str, how: str, time: str | None) -> xr.Dataset:
    """The scans and columns of each subject's first visit, with `target` summarised over visits.

    `change` is the last score less the first, and `rate` the least-squares slope against `time`.
    """
    if how not in SUMMARIES:
        raise VoxelgramError(f"--visits takes {listing(SUMMARIES)}, not {how!r}.")
    if how == "rate" and not time:
        raise VoxelgramError("--visits rate needs --visit-time, a column of numbers or dates.")
    visits, scans = visit_table(cohort), phenotype_table(cohort)
    target, session = find_column(target, visits), cohort.attrs["session_column"]
    require_numbers(visits[target])
    labels = visits[session].map(lambda label: loose_id(as_label(label)))
    times = _times(visits[find_column(time, visits)]) if time else _implied_times(labels)
    if times.isna().any():
        raise VoxelgramError(
            f"Cannot order the visits {listing(visits[session][times.isna()].unique())}. "
            "Name a column of numbers or YYYY-MM-DD dates, filled for all, with --visit-time."
        )
    visits = visits.assign(_time=times, _label=labels).sort_values("_time", kind="stable")
    if (tied := visits.duplicated(["participant", "_time"])).any():
        raise VoxelgramError(
            f"Two visits are at one time for {listing(visits['participant'][tied])}."
        )
    scores = pd.Series(
        {
            name: _summary(own["_time"].to_numpy(), own[target].to_numpy(), how)
            for name, own in visits.groupby("participant")
        }
    )
    first = visits.drop_duplicates("participant").set_index("participant")
    first = first.assign(**{target: scores}).reindex(scans["participant"])
    # A scan that names no session is the subject's baseline scan.
    scanned_at = scans["scan_session"].map(loose_id).to_numpy()
    keep = (scanned_at == "") | (scanned_at == first["_label"].to_numpy())

    baseline = cohort.isel(subject=np.flatnonzero(keep))
    own = {name: ("subject", first[name].to_numpy()[keep]) for name in first if name in cohort}
    later = dict.fromkeys(scans["subject"][~keep], "not the baseline visit")
    return baseline.assign(own).assign_attrs(left_out=cohort.attrs["left_out"] | later)


def _summary(times: np.ndarray, scores: np.ndarray, how: str) -> float:
    known = ~np.isnan(scores)
    if how == "mean":
        return scores[known].mean() if known.any() else np.nan
    if known.sum() < 2:
        return np.nan
    if how == "change":
        return scores[known][-1] - scores[0]
    return np.polyfit(times[known] - times[0], scores[known], 1)[0]


def _times(column: pd.Series) -> pd.Series:
    """Numbers as they are; dates in years."""
    text = column.map(as_label)
    if interpret(column).dtype.kind == "f" and not text.str.fullmatch(r"(19|20)\d{6}").all():
        return interpret(column)
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce")
    return (dates - dates.min()) / pd.Timedelta(days=DAYS_PER_YEAR)


def _implied_times(labels: pd.Series) -> pd.Series:
    """The order of labels such as bl, m06, m12 or 1, 2, 10, but not of m06 and y1."""
    is_baseline = labels.isin(BASELINE_NAMES)
    parts = labels[~is_baseline].str.extract(r"^(|\D+)(-?\d+(?:\.\d+)?)(\D*)$")
    numbers = parts[1].astype(float) * (1 if (parts[0] + " " + parts[2]).nunique() == 1 else np.nan)
    return numbers.reindex(labels.index).mask(is_baseline, -0.5)
