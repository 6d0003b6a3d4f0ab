"""What the files beside a scan say of it: its TR, its quality and its head motion."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from voxelgram.cohort.images import require_fetched
from voxelgram.cohort.names import entities, stem, suffix
from voxelgram.errors import VoxelgramError

TR_RANGE = (0.02, 20.0)  # seconds; outside it the unit is wrong
FLAGS = "QualityFlags"  # where `preprocess` says what went wrong
OF_A_RUN = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run")  # the rest are of its versions


@dataclass
class Sidecars:
    # Each folder's JSON files by subject, so that a large folder is listed only once.
    _listings: dict[Path, dict[str | None, list[Path]]] = field(default_factory=dict)

    def repetition_time(self, path: Path, in_header: float | None, given: float | None) -> float:
        """In seconds: as given, else from a sidecar, else from the header."""
        if given is not None:
            return plausible_tr(given, "--tr or --tr-column", "it in seconds")
        tr = self._value(path, "RepetitionTime", float) or in_header
        return plausible_tr(tr, path, "RepetitionTime in a JSON sidecar, or --tr SECONDS")

    def flags(self, path: Path) -> list[str]:
        return self._value(path, FLAGS, list) or []

    def _value(self, path: Path, key: str, kind: type) -> Any:
        for sidecar in filter(_is_there, self._nearest_first(path)):
            try:
                if key in (fields := json.loads(sidecar.read_bytes())):
                    return kind(fields[key])
            except (ValueError, TypeError) as error:
                raise VoxelgramError(f"{sidecar} is not a valid sidecar ({error}).") from None
        return None

    def _nearest_first(self, path: Path) -> Iterator[Path]:
        """By BIDS inheritance: those whose entities are all the scan's own."""
        yield path.with_name(f"{stem(path)}.json")
        own = entities(path)
        for folder in path.parents[:4] if "sub" in own else []:
            if folder not in self._listings:
                self._listings[folder] = {}
                for file in folder.glob("[!.]*.json"):
                    self._listings[folder].setdefault(entities(file).get("sub"), []).append(file)
            fitting = [
                file
                for subject in (own["sub"], None)
                for file in self._listings[folder].get(subject, [])
                if suffix(file) == suffix(path) and entities(file).items() <= own.items()
            ]
            yield from sorted(fitting, key=lambda file: -len(entities(file)))
            if not folder.name.startswith(("func", "anat", "sub-", "ses-")):  # the data set's top
                break


def _is_there(path: Path) -> bool:
    require_fetched(path)
    return path.is_file()


def plausible_tr(tr: float | None, owner: object, mend: str) -> float:
    if not tr or not TR_RANGE[0] <= tr <= TR_RANGE[1]:
        found = f"a TR of {tr:g} s, which is not plausible" if tr else "no TR"
        raise VoxelgramError(f"{owner} has {found}. Give {mend}.")
    return round(tr, 5)  # headers hold float32


def motion_file(series: Path) -> Path | None:
    """The run's table of confounds, as `preprocess` and each version of fMRIPrep name it."""
    own = entities(series)
    runs = (
        "_".join(f"{key}-{value}" for key, value in own.items() if key in keys)
        for keys in ((*OF_A_RUN, "echo", "part"), OF_A_RUN)
    )
    paths = (
        series.with_name(f"{run}_desc-confounds_{ending}.tsv")
        for run in runs
        for ending in ("timeseries", "regressors")
    )
    return next(filter(_is_there, paths), None)


def mean_displacement(table: Path) -> float | None:
    try:
        found = pd.read_csv(table, sep="\t", usecols="framewise_displacement".__eq__, dtype=float)
    except ValueError as error:
        raise VoxelgramError(f"{table} is not a table of confounds ({error}).") from None
    return float(found.mean().iloc[0]) if found.count().any() else None
