"""The options that classification and regression share."""

import re
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from voxelgram.cluster import ClusterOptions
from voxelgram.cohort.dataset import CohortSource
from voxelgram.errors import VoxelgramError, listing
from voxelgram.signal.masking import MaskSource
from voxelgram.study.tables import Row

Names: TypeAlias = str | Sequence[str] | None

AUTO = "auto"
COUNTS = ("folds", "seed", "repeats", "permutations", "average", "bag_size", "max_bags")

DEFAULTS = {"folds": 10, "seed": 0, "repeats": 1, "permutations": 0, "combat": False, "average": 1}

F = TypeVar("F", bound=Callable[..., Any])


class StudyOptions(ClusterOptions, total=False):
    """Each is None unless `DEFAULTS` or a preset says otherwise."""

    out: str | Path | None
    phenotypes: Names
    categorical: Names
    site: str | None
    where: str | None
    id_column: str | None
    folds: int | str | None
    fold_column: str | None
    groups: str | None
    holdout: CohortSource | None
    seed: int
    repeats: int
    permutations: int
    confounds: Names
    combat: bool
    model: str | None
    methods: Names
    average: int | None
    mask: MaskSource
    smooth_fwhm: float | None
    tissues: Names
    normalize: str | None
    duration: float | None
    sample_period: float | None
    preset: str | None


def showing_options(study: F) -> F:
    """Let help() and Jupyter's completion list each shared option, in place of `**shared`."""
    *own, _ = signature(study).parameters.values()
    shared = (
        Parameter(name, Parameter.KEYWORD_ONLY, default=DEFAULTS.get(name), annotation=kind)
        for name, kind in StudyOptions.__annotations__.items()
    )
    study.__dict__["__signature__"] = signature(study).replace(parameters=[*own, *shared])
    return study


def names(value: Names) -> list[str]:
    """A list of names, from a list or from text with commas."""
    parts = value.split(",") if isinstance(value, str) else [] if value is None else list(value)
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))


def with_preset(
    arguments: Mapping[str, Any], presets: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Every setting, from a study's arguments: as given, else the preset's, else the default."""
    known: dict[str, Any] = dict.fromkeys(StudyOptions.__annotations__) | dict(arguments)
    shared = known.pop("shared")
    for name in shared.keys() - known.keys():
        near = "".join(f" Did you mean {own}?" for own in get_close_matches(name, known, 1))
        raise TypeError(f"This study has no option {name!r}.{near}")
    given = known | shared
    if given["preset"] not in (None, *presets):
        raise VoxelgramError(f"--preset takes {listing(presets)} here, not {given['preset']!r}.")
    fallback = {**DEFAULTS, **presets.get(given["preset"], {})}
    settings = {
        name: fallback.get(name) if value is None else _plain(name, value)
        for name, value in given.items()
        if name not in ClusterOptions.__annotations__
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
