"""The options that classification and regression share."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from voxelgram.errors import VoxelgramError, listing
from voxelgram.study.tables import Row

Names: TypeAlias = str | Sequence[str] | None

# What a preset may set, and so cannot be a default in a signature.
DEFAULTS = {"folds": 10, "average": 1}


def names(value: Names) -> list[str]:
    """A list of names, from a list or from text with commas."""
    parts = value.split(",") if isinstance(value, str) else value or []
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))


def with_preset(
    given: Mapping[str, Any], presets: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Every setting: as given, else the preset's, else the default."""
    if given["preset"] not in (None, *presets):
        raise VoxelgramError(f"--preset takes {listing(presets)} here, not {given['preset']!r}.")
    fallback = {**DEFAULTS, **presets.get(given["preset"], {})}
    return {
        name: fallback.get(name) if value is None else value
        for name, value in given.items()
        if name != "where_to_run"
    }


def choose_rows(
    methods: Sequence[str], offered: Sequence[str], tables: Sequence[str], learners: Sequence[str]
) -> list[Row]:
    """The phenotype and site rows come with any method, since they are what it has to beat."""
    known = [*offered, *tables, "baseline"]
    methods = [method.casefold() for method in methods]
    if unknown := [method for method in methods if method not in known]:
        raise VoxelgramError(
            f"No method {listing(unknown)} for these inputs: use {listing(known, 12)}."
        )
    if not (offered or tables):
        raise VoxelgramError("A table alone has no scans, so name its inputs with --phenotypes.")
    rows = [Row(table, learner, "phenotypes") for table in tables for learner in learners]
    return rows + [
        Row(method, learner, inputs)
        for inputs in (["imaging", "both"] if "phenotypes" in tables else ["imaging"])
        for method in offered
        if method in methods or not methods
        for learner in learners
    ]
