"""The options that classification and regression share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from voxelgram.errors import VoxelgramError, listing
from voxelgram.study.tables import Row

Names: TypeAlias = str | Sequence[str] | None

AUTO = "auto"
COUNTS = ("folds", "seed", "repeats", "permutations", "average", "bag_size", "max_bags")

# What a preset may set, and so cannot be a default in a signature.
DEFAULTS = {"folds": 10, "average": 1}


def names(value: Names) -> list[str]:
    """A list of names, from a list or from text with commas."""
    parts = value.split(",") if isinstance(value, str) else [] if value is None else list(value)
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))


def with_preset(
    given: Mapping[str, Any], presets: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Every setting: as given, else the preset's, else the default."""
    if given["preset"] not in (None, *presets):
        raise VoxelgramError(f"--preset takes {listing(presets)} here, not {given['preset']!r}.")
    fallback = {**DEFAULTS, **presets.get(given["preset"], {})}
    settings = {
        name: fallback.get(name) if value is None else _plain(name, value)
        for name, value in given.items()
        if name != "where_to_run"
    }
    for name in COUNTS:
        if (value := settings.get(name)) is not None and re.fullmatch(r"\d+(\.0)?", str(value)):
            settings[name] = int(float(value))
        elif value is not None and (name, value) != ("folds", "loo"):
            raise VoxelgramError(f"--{name.replace('_', '-')} takes a whole number, not {value!r}.")
    return settings


def _plain(name: str, value: Any) -> Any:
    """NumPy's numbers and pandas' lists of names as Python's own."""
    is_numpy = isinstance(value, np.generic | np.ndarray | pd.Index) and name != "mask"
    return value.tolist() if is_numpy else value


def choose_rows(
    given: Names,
    preset: Names,
    offered: Sequence[str],
    rivals: Sequence[str],
    learners: Sequence[str],
) -> dict[Row, list[Row]]:
    """Each row of the study, with the rows that it chooses among: itself, except for `auto`.

    The phenotype and site rows come with any method, since they are what it has to beat.
    """
    known = [*offered, *[AUTO] * bool(offered), *rivals, "baseline"]
    methods = [method.casefold() for method in names(given)]
    methods = methods or [method for method in names(preset) if method in offered] or known
    if unknown := [method for method in methods if method not in known]:
        raise VoxelgramError(
            f"No method {listing(unknown)} for these inputs: use {listing(known, 12)}."
        )
    if not (offered or rivals):
        raise VoxelgramError("A table alone has no scans, so name its inputs with --phenotypes.")
    plain = [Row(rival, learner, "phenotypes") for rival in rivals for learner in learners]
    rows, named = {row: [row] for row in plain}, [own for own in offered if own in methods]
    for inputs in ["imaging", "both"] if rivals else ["imaging"]:
        own = [Row(method, learner, inputs) for method in named or offered for learner in learners]
        rows |= {row: [row] for row in own if named}
        if AUTO in methods:
            # Listed first, the phenotypes alone win any tie with the scans.
            simpler = plain[: len(learners)] if inputs == "both" else []
            rows[Row(AUTO, learners[0] if len(learners) == 1 else AUTO, inputs)] = simpler + own
    if not rows:
        raise VoxelgramError("These --methods leave nothing to fit. Add one, or --phenotypes.")
    return rows
