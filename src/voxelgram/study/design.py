"""What classification and regression share: the inputs, the repeats, the checks and the results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from voxelgram.cluster import Cluster, ClusterOptions, connect, open_console
from voxelgram.cohort.columns import interpret
from voxelgram.cohort.dataset import CohortSource
from voxelgram.errors import VoxelgramError, listing
from voxelgram.learn.phenotypes import Phenotypes
from voxelgram.report.findings import Map
from voxelgram.signal.pipeline import Pipeline
from voxelgram.study import checks, imaging
from voxelgram.study.folds import Folds, make_folds
from voxelgram.study.inputs import Column, encode
from voxelgram.study.model import Model, Predictor
from voxelgram.study.options import names
from voxelgram.study.results import Study, require_free, start_record
from voxelgram.study.sample import Sample, draw_sample
from voxelgram.study.shuffles import shuffles
from voxelgram.study.tables import Outcome, Row, tabulate

MOST_PERMUTATIONS, MOST_REPEATS = 100_000, 100


@dataclass(frozen=True)
class Design:
    settings: dict[str, Any]
    sample: Sample
    columns: dict[str, list[Column]]  # those of "phenotypes", "site" and "confounds" that are given

    @classmethod
    def of(
        cls, settings: dict[str, Any], cohort: CohortSource, holdout: CohortSource | None
    ) -> "Design":
        _check(settings)
        site, phenotypes = (
            names(settings["site"] and [settings["site"]]),
            names(settings["phenotypes"]),
        )
        # The site joins the phenotypes: scans that only tell sites apart then add nothing.
        wanted = {"phenotypes": phenotypes and phenotypes + site, "site": site}
        wanted["confounds"] = names(settings["confounds"])
        used = [name for own in wanted.values() for name in own] + [settings["groups"]]
        target, where = settings["target"], settings["where"]
        sample = draw_sample(cohort, holdout, target, used, where, settings["id_column"])
        categorical = {sample.column(name).name for name in names(settings["categorical"]) + site}
        sites, columns = {sample.column(name).name for name in site}, {}
        for role, own in wanted.items():
            found = {column.name: column for column in map(sample.column, own)}
            if sample.column(target).name in found:
                raise VoxelgramError(
                    f"The target {target!r} cannot be in --{role} too: it would leak."
                )
            if found:
                columns[role] = [
                    Column.read(
                        interpret(c[: sample.n_training]), name in categorical, name in sites
                    )
                    for name, c in found.items()
                ]
        if not sample.origin and ("confounds" in columns or settings["combat"]):
            raise VoxelgramError(
                "--confounds and --combat clean scans, and a table alone has none."
            )
        return cls(settings, sample, columns)

    @cached_property
    def tables(self) -> dict[str, Phenotypes]:
        return {
            role: encode(own, self.sample.table, self.sample.n_training)
            for role, own in self.columns.items()
        }

    @property
    def rivals(self) -> list[str]:
        """The rows that use no scans. The first is what `both` adds the scans to."""
        return [role for role in ("phenotypes", "site") if role in self.columns]

    @property
    def draws_folds(self) -> bool:
        return _draws_folds(self.settings)

    @property
    def saves_model(self) -> bool:
        return self.settings["out"] is not None and not self.settings["combat"]

    @cached_property
    def sites(self) -> np.ndarray:
        """Each row's site as text; all alike where none is given."""
        return checks.site_labels(self.sample, self.settings["site"])

    def folds(self, strata: np.ndarray, repeat: int = 0) -> Folds:
        """A study that is saved ends its first repeat with a fit on all training rows."""
        folds, column, groups = (self.settings[name] for name in ("folds", "fold_column", "groups"))
        final = self.settings["out"] is not None and repeat == 0
        sites = np.unique(self.sites, return_inverse=True)[1][: len(strata)]
        strata = strata * len(self.sites) + sites  # each fold gets its share of each site's classes
        return make_folds(
            self.sample, strata, folds, column, groups, self.settings["seed"] + repeat, final
        )

    def shuffles(self, target: np.ndarray, folds: Folds) -> np.ndarray:
        """(permutations, rows): the row whose target each row takes."""
        people = self.sample.table["participant"].to_numpy()
        count, seed = self.settings["permutations"], self.settings["seed"]
        return shuffles(target, folds, people, self.sites, self.draws_folds, count, seed)

    def saved_row(self, rows: Sequence[Row]) -> Row:
        """`--model`, else `auto`, else the first method; with the most inputs that it has."""
        wanted = (self.settings["model"] or "").casefold()
        if wanted and wanted not in {row.method for row in rows}:
            methods = listing(dict.fromkeys(row.method for row in rows), 12)
            raise VoxelgramError(f"--model takes one of this study's methods: {methods}.")
        ranks = {"both": 0, "imaging": 1, "phenotypes": 2}
        return min(rows, key=lambda r: (r.method != (wanted or "auto"), ranks[r.inputs]))


def _draws_folds(settings: dict[str, Any]) -> bool:
    """Whether the folds are stratified and random, as against fixed."""
    return not (settings["fold_column"] or settings["folds"] == "loo")


def _check(settings: dict[str, Any]) -> None:
    if settings["out"] is not None:
        require_free(settings["out"])
    if not 0 <= settings["permutations"] <= MOST_PERMUTATIONS:
        raise VoxelgramError(f"--permutations takes 0 to {MOST_PERMUTATIONS}.")
    if not 1 <= settings["repeats"] <= MOST_REPEATS:
        raise VoxelgramError(f"--repeats takes 1 to {MOST_REPEATS}, not {settings['repeats']}.")
    if settings["repeats"] > 1 and not _draws_folds(settings):
        raise VoxelgramError("--repeats draws new folds, and these folds are fixed.")
    if settings["combat"] and not settings["site"]:
        raise VoxelgramError("--combat needs --site.")


@dataclass
class Evaluation:
    """One cross-validation. Only the first repeat has more than outcomes."""

    outcomes: list[Outcome]
    distances: np.ndarray | None = None  # squared, between whole scans
    predictors: dict[str, Predictor] = field(default_factory=dict)  # by task
    maps: dict[str, Map] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)  # for the report


Evaluate = Callable[[Folds, Pipeline | None, Cluster, bool], Evaluation]


def conduct(
    design: Design,
    strata: np.ndarray,
    rows: Sequence[Row],
    target_reading: str,
    evaluate: Evaluate,
    options: Mapping[str, Any],
) -> Study:
    """Call `evaluate(folds, pipeline, cluster, is_first)` for each repeat, and gather the study."""
    settings, sample = design.settings, design.sample
    saved = design.saved_row(rows)
    readings = {settings["target"]: target_reading}
    for column in (column for own in design.columns.values() for column in own):
        readings[column.name] = column.describe(
            interpret(sample.column(column.name)[: sample.n_training])
        )
    where_to_run = {k: v for k, v in options.items() if k in ClusterOptions.__annotations__}
    console = open_console(where_to_run.get("quiet", False))
    record = start_record(settings, sample, readings, console)
    design.tables  # noqa: B018 (refuses a bad column before any scan is read)
    splits = [design.folds(strata, repeat) for repeat in range(settings["repeats"])]
    with connect(**where_to_run) as cluster:
        pipeline = None
        if any(row.inputs != "phenotypes" for row in rows):
            pipeline = imaging.plan_pipeline(sample, imaging.SignalOptions.of(settings), cluster)
            record["signal"] = imaging.describe(pipeline, console)
        runs = [evaluate(folds, pipeline, cluster, folds is splits[0]) for folds in splits]

    first, model = runs[0], None
    tables = tabulate(
        [run.outcomes for run in runs], splits, sample, design.sites if settings["site"] else None
    )
    details = {**first.details, "headline": saved._asdict(), "sites": design.sites}
    if pipeline:
        details["mask"] = imaging.as_map(pipeline.mask.astype(np.uint8), pipeline)
    if first.distances is not None:
        record["checks"], details["scores"] = checks.from_distances(
            first.distances,
            sample,
            None if settings["combat"] else design.sites,
            splits[0],
            console,
        )
    if first.predictors:
        model = Model.of(
            first.predictors, design.columns, pipeline, sample.origin, sample.n_training
        )
    elif settings["out"] is not None:
        console.print("--combat saves no model, and no maps of a classifier.")
    study = Study(**tables, record=record, maps=first.maps, details=details, model=model)
    if settings["out"] is not None:
        study.save(settings["out"])
    return study
