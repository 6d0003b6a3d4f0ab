"""Predict a clinical score by the methods of Wang et al. 2010."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import dask
import nibabel as nib
import numpy as np
from dask.delayed import Delayed
from scipy.stats import rankdata

from voxelgram.cluster import Cluster, ClusterOptions, connect, open_console
from voxelgram.cohort.dataset import CohortSource, open_cohort
from voxelgram.cohort.origin import Origin
from voxelgram.errors import VoxelgramError
from voxelgram.learn.bagging import make_bags
from voxelgram.learn.distances import gram_distances
from voxelgram.reduce.graphs import constant, item
from voxelgram.reduce.survey import SERIES
from voxelgram.signal.masking import MaskSource
from voxelgram.signal.pipeline import Pipeline
from voxelgram.study import imaging
from voxelgram.study.ensembles import (
    GRAM_METHODS,
    LEARNERS,
    FoldFit,
    Problem,
    fit_method,
    fit_regions,
)
from voxelgram.study.folds import Folds, make_folds
from voxelgram.study.inputs import read_tables, require_numbers
from voxelgram.study.metrics import regression_metrics
from voxelgram.study.options import Names, choose_rows, names, with_preset
from voxelgram.study.regions import RegionPasses
from voxelgram.study.results import Study, require_free, start_record
from voxelgram.study.sample import Sample, draw_sample
from voxelgram.study.summaries import Summaries
from voxelgram.study.tables import Outcome, Row, tabulate
from voxelgram.study.visits import at_baseline

PRESETS = {"wang2010": {"folds": "loo", "bag_size": 10, "methods": "regions,pca,lda,isomap"}}
SMOOTH_FWHM = 8.0  # of maps
STRATA = 5
FEWEST_TO_TRAIN_ON = 4


def regress(
    cohort: CohortSource,
    *,
    target: str,
    out: str | Path | None = None,
    phenotypes: Names = None,
    categorical: Names = None,
    site: str | None = None,
    where: str | None = None,
    id_column: str | None = None,
    visits: str | None = None,
    visit_time: str | None = None,
    folds: int | str | None = None,
    fold_column: str | None = None,
    groups: str | None = None,
    holdout: CohortSource | None = None,
    seed: int = 0,
    methods: Names = None,
    average: int | None = None,
    mask: MaskSource = None,
    smooth_fwhm: float | None = None,
    tissues: Names = None,
    normalize: str | None = None,
    duration: float | None = None,
    sample_period: float | None = None,
    learners: Names = LEARNERS,
    rfe: bool = False,
    bag_size: int | None = None,
    max_bags: int | None = None,
    weighting: str = "equal",
    preset: str | None = None,
    **where_to_run: Unpack[ClusterOptions],
) -> Study:
    """Cross-validate each method and learner on the scans, the phenotypes and both.

    `cohort` is a Dataset from `open_cohort`, a store's path, or a table alone. The other
    parameters are the options of `voxelgram regress`; see `voxelgram regress --help`. Regions,
    embeddings and scaling are fitted afresh in every bag of every training fold. With `out`, the
    study is saved there too.
    """
    chosen = with_preset(locals(), PRESETS)
    learners = [name.casefold() for name in names(learners)]
    if not learners or set(learners) - set(LEARNERS) or weighting not in ("equal", "performance"):
        raise VoxelgramError("--learners takes rvr and svr, and --weighting equal or performance.")
    if visit_time and not visits:
        raise VoxelgramError("--visit-time goes with --visits.")
    if out is not None:
        require_free(out)

    if visits:
        cohort = at_baseline(open_cohort(cohort, id_column=id_column), target, visits, visit_time)
        if holdout is not None:
            holdout = at_baseline(
                open_cohort(holdout, id_column=id_column), target, visits, visit_time
            )
    sample = draw_sample(cohort, holdout, target, [*names(phenotypes), site], where, id_column)
    y = require_numbers(sample.column(target))
    if np.ptp(y[: sample.n_training]) == 0:
        raise VoxelgramError(f"Every subject has {target} = {y[0]:g}: nothing to predict.")
    tables, readings = read_tables(sample, target, names(phenotypes), names(categorical), site)
    strata = rankdata(y[: sample.n_training], "min") * STRATA // (sample.n_training + 1)
    splits = make_folds(sample, strata, chosen["folds"], fold_column, groups, seed)
    if min(len(splits.train(fold)) for fold in range(len(splits))) < FEWEST_TO_TRAIN_ON:
        raise VoxelgramError(f"Each fold needs at least {FEWEST_TO_TRAIN_ON} scans to train on.")
    bags = [
        make_bags(splits.units, splits.train(fold), chosen["bag_size"], max_bags, seed)
        for fold in range(len(splits))
    ]
    origin, offered = sample.origin, []
    if origin:
        offered = ["regions", *GRAM_METHODS] if origin.tissues else list(GRAM_METHODS)
        if smooth_fwhm is None and origin.tissues:
            chosen["smooth_fwhm"] = SMOOTH_FWHM
    rows = choose_rows(names(chosen["methods"]), offered, list(tables), learners)
    problem = Problem(y, splits, bags, tables, rows, weighting, rfe)
    readings = {target: f"numbers from {y.min():g} to {y.max():g}", **readings}
    console = open_console(where_to_run.get("quiet", False))
    record = start_record(chosen, sample, readings, console)

    with connect(**where_to_run) as cluster:
        fits, maps = _fit_all(problem, sample, imaging.SignalOptions.of(chosen), record, cluster)
    outcomes = [_baseline(y, splits), *(_outcome(row, y, splits, fits[row]) for row in rows)]
    study = Study(**tabulate(outcomes, sample, splits), record=record, maps=maps)
    if out is not None:
        study.save(out)
    return study


def _fit_all(
    problem: Problem,
    sample: Sample,
    signal: imaging.SignalOptions,
    record: dict[str, Any],
    cluster: Cluster,
) -> tuple[dict[Row, list[FoldFit]], dict[str, nib.Nifti1Image]]:
    methods = list(dict.fromkeys(row.method for row in problem.rows))
    from_gram = [method for method in methods if method in GRAM_METHODS]
    shared = cluster.client.persist(constant(problem))
    found: list[dict[Row, FoldFit]] = []
    origin, maps, distances = sample.origin, {}, None
    if origin and (from_gram or "regions" in methods):
        pipeline = imaging.plan_pipeline(sample, signal, cluster)
        record["signal"] = imaging.describe(pipeline, cluster.console)
        if "regions" in methods:
            passes = RegionPasses(
                pipeline, origin.scans, problem.y, [b[0] for b in problem.bags], cluster
            )

            def fit(fold: int, *regions: Delayed) -> Delayed:
                return dask.delayed(fit_regions)(shared, fold, *regions, passes.shape)

            found, painted, gram = passes.run(bool(from_gram), fit)
            maps = _images(painted, problem.rows, origin, pipeline)
            distances = dask.delayed(gram_distances)(gram)
        else:
            summaries = Summaries(origin.scans, pipeline, problem.folds, [SERIES], [], cluster)
            ((_, matrices),) = summaries.matrices(summaries.plan(), {}, 0)
            distances = dask.delayed(np.asarray)(item(matrices, (SERIES, None)), float)
    others = [
        dask.delayed(fit_method)(shared, fold, method, distances if method in from_gram else None)
        for method in methods
        if method != "regions"
        for fold in range(len(problem.folds))
    ]
    found += cluster.compute(others, "Fitting folds") if others else []
    return {row: [fits[row] for fits in found if row in fits] for row in problem.rows}, maps


def _images(
    painted: np.ndarray, rows: Sequence[Row], origin: Origin, pipeline: Pipeline
) -> dict[str, nib.Nifti1Image]:
    learners = [row.learner for row in rows if (row.method, row.inputs) == ("regions", "imaging")]
    kinds = ["frequency", *(f"direction_{learner}" for learner in learners)]
    tissues = [(origin.tissues or [])[i] for i in pipeline.tissues]
    return {
        f"{kind}_{tissue}": nib.Nifti1Image(pipeline.space.on_source(values), origin.grid.affine)
        for kind, own in zip(kinds, painted, strict=True)
        for tissue, values in zip(tissues, own, strict=True)
    }


def _baseline(y: np.ndarray, folds: Folds) -> Outcome:
    fits = []
    for fold in range(len(folds)):
        known, size = y[folds.train(fold)], len(folds.test(fold))
        fits.append(FoldFit(np.full(size, known.mean()), np.full(size, known.std(ddof=1)), {}))
    return _outcome(Row("baseline", "mean", "none"), y, folds, fits)


def _outcome(row: Row, y: np.ndarray, folds: Folds, fits: Sequence[FoldFit]) -> Outcome:
    predicted, sd = (
        folds.join([fit.predicted for fit in fits]),
        folds.join([fit.sd for fit in fits]),
    )
    vectors = np.array([fit.settings.get("vectors", np.nan) for fit in fits])

    def metrics(rows: np.ndarray) -> dict[str, float]:
        found = regression_metrics(y[rows], predicted[rows], folds.of_row[rows])
        if row.method == "baseline":  # a fold's mean falls as its own targets rise: r says nothing
            found["r"] = np.nan
        return {**found, "vectors": vectors[np.unique(folds.of_row[rows])].mean()}

    columns = {"observed": y, "predicted": predicted, "sd": sd}
    settings = [fit.settings for fit in fits if fit.settings]
    return Outcome("regression", row, columns, -((predicted - y) ** 2), metrics, settings)
