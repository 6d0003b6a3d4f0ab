"""Predict a diagnosis by the methods of Sidhu et al. 2012."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import dask
import numpy as np
from dask.delayed import Delayed

from voxelgram.cluster import Cluster, ClusterOptions, connect, one_blas_thread, open_console
from voxelgram.cohort.dataset import CohortSource
from voxelgram.errors import VoxelgramError, listing
from voxelgram.learn.pca import check_components
from voxelgram.learn.phenotypes import Phenotypes
from voxelgram.learn.svm import winners
from voxelgram.reduce.graphs import constant
from voxelgram.signal.masking import MaskSource
from voxelgram.study import imaging
from voxelgram.study.folds import Folds, make_folds
from voxelgram.study.inputs import read_tables
from voxelgram.study.labels import Task, classification_tasks, require_enough
from voxelgram.study.methods import (
    IMAGING_METHODS,
    METHODS_FOR_MAPS,
    Evidence,
    Model,
    Setting,
    SVMOptions,
)
from voxelgram.study.metrics import classification_metrics
from voxelgram.study.options import Names, choose_rows, names, with_preset
from voxelgram.study.results import Study, require_free, start_record
from voxelgram.study.sample import Sample, draw_sample
from voxelgram.study.search import tune
from voxelgram.study.summaries import Summaries
from voxelgram.study.tables import Outcome, Row, tabulate

PRESETS = {
    "sidhu2012": {
        "average": 3,
        "duration": 185.0,
        "sample_period": 0.5,
        "normalize": "zn2",
        "sigma": 150.0,
        "C": 1.0,
    }
}
FINAL_TOLERANCE = 1e-4  # tighter than the search's, so that rounding seldom moves a prediction


def classify(
    cohort: CohortSource,
    *,
    target: str,
    out: str | Path | None = None,
    phenotypes: Names = None,
    categorical: Names = None,
    site: str | None = None,
    where: str | None = None,
    id_column: str | None = None,
    control: object | None = None,
    relabel: Mapping[Any, Any] | None = None,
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
    components: float = 0.99,
    st_components: float | None = None,
    sigma: float | None = None,
    C: float | None = None,
    imaging_weight: float | None = None,
    preset: str | None = None,
    **where_to_run: Unpack[ClusterOptions],
) -> Study:
    """Cross-validate each method on the scans, the phenotypes and both, against the majority class.

    `cohort` is a Dataset from `open_cohort`, a store's path, or a table alone. The other
    parameters are the options of `voxelgram classify`; see `voxelgram classify --help`. Whichever
    of `C`, `sigma` and `imaging_weight` is not given is tuned inside each training fold. With
    `out`, the study is saved there too.
    """
    chosen = with_preset(locals(), PRESETS)
    svm = SVMOptions(chosen["C"], chosen["sigma"], imaging_weight, st_components, bool(preset))
    _check_numbers(svm, components)
    if out is not None:
        require_free(out)

    sample = draw_sample(cohort, holdout, target, [*names(phenotypes), site], where, id_column)
    tasks = classification_tasks(sample.column(target), relabel or {}, control)
    tables, readings = read_tables(sample, target, names(phenotypes), names(categorical), site)
    splits = make_folds(sample, tasks[-1].codes, chosen["folds"], fold_column, groups, seed)
    stratified = not (fold_column or groups or folds == "loo")
    require_enough(tasks[-1], splits, chosen["folds"] if stratified else 2)
    offered: Sequence[str] = ()
    if sample.origin:
        offered = METHODS_FOR_MAPS if sample.origin.tissues else list(IMAGING_METHODS)
    chosen_rows = choose_rows(names(methods), offered, list(tables), ["svm"])
    rows = {row: Model.of(row, svm) for row in chosen_rows}
    models = list(dict.fromkeys(rows.values()))
    sizes = zip(tasks[-1].classes, np.bincount(tasks[-1].codes), strict=True)
    readings = {target: "classes " + listing((f"{c} ({n})" for c, n in sizes), 20), **readings}
    console = open_console(where_to_run.get("quiet", False))
    record = start_record(chosen, sample, readings, console)

    with connect(**where_to_run) as cluster:
        batches = _distances(sample, splits, models, chosen, record, cluster)
        settings, scores = _cross_validate(models, batches, (tables, tasks, splits), seed, cluster)

    outcomes = []
    for t, task in enumerate(tasks):
        outcomes.append(_baseline(task, splits))
        for row, model in rows.items():
            own = splits.join([fold[t] for fold in scores[model]])
            tuned = [fold[t]._asdict() for fold in settings[model]]
            outcomes.append(_outcome(task, row, winners(own), own, splits, tuned))
    study = Study(**tabulate(outcomes, sample, splits), record=record)
    if out is not None:
        study.save(out)
    return study


def _check_numbers(svm: SVMOptions, components: float) -> None:
    for option, value, top in (
        ("--C", svm.C, np.inf),
        ("--sigma", svm.sigma, np.inf),
        ("--imaging-weight", svm.imaging_weight, 1),
    ):
        if value is not None and not 0 < value < top:
            raise VoxelgramError(f"{option} must lie between 0 and {top}, not at {value}.")
    for keep in (components, svm.st_components):
        if keep is not None:
            check_components(keep)


def _distances(
    sample: Sample,
    folds: Folds,
    models: Sequence[Model],
    chosen: dict[str, Any],
    record: dict[str, Any],
    cluster: Cluster,
) -> Iterable[tuple[range, Delayed]]:
    """Batches of folds, each with the distances between scans that its models need."""
    whole = {m.domain for m in models if m.domain and m.reduction != "pca-t"}
    projected = {m.domain for m in models if m.domain and m.reduction == "pca-t"}
    if not (sample.origin and whole | projected):
        return [(range(len(folds)), constant({}))]
    pipeline = imaging.plan_pipeline(sample, imaging.SignalOptions.of(chosen), cluster)
    record["signal"] = imaging.describe(pipeline, cluster.console)
    summaries = Summaries(sample.origin.scans, pipeline, folds, whole, projected, cluster)
    batches = summaries.plan()
    axes = summaries.temporal_axes(chosen["components"])
    record["pca_t_components"] = {name: [own.shape[1] for own in axes[name]] for name in axes}
    return summaries.matrices(batches, axes, chosen["components"])


def _cross_validate(
    models: Sequence[Model],
    batches: Iterable[tuple[range, Delayed]],
    known: tuple[dict[str, Phenotypes], list[Task], Folds],
    seed: int,
    cluster: Cluster,
) -> tuple[dict[Model, list[list[Setting]]], dict[Model, list[list[np.ndarray]]]]:
    """For each model, fold and task: the chosen setting, and the test rows' class scores."""
    tasks, folds = known[1:]
    settings, scores = defaultdict(list), defaultdict(list)
    for batch, distances in batches:
        evidence = cluster.client.persist(dask.delayed(Evidence)(distances, *map(constant, known)))
        tuned = tune(models, tasks, folds, batch, evidence, seed, cluster)
        jobs = [(m, *job) for m in models for job in zip(batch, tuned[m], strict=True)]
        fits = [dask.delayed(fit_fold)(evidence, constant(job)) for job in jobs]
        for (model, _, best), found in zip(
            jobs, cluster.compute(fits, "Fitting folds"), strict=True
        ):
            settings[model].append(best)
            scores[model].append(found)
        del distances, evidence, fits  # frees this batch's matrices before the next is summed
    return settings, scores


@one_blas_thread()
def fit_fold(evidence: Evidence, job: tuple[Model, int, list[Setting]]) -> list[np.ndarray]:
    model, fold, settings = job
    train, test = evidence.folds.train(fold), evidence.folds.test(fold)
    scores: dict[int, np.ndarray] = {}
    for setting in set(settings):  # tasks that chose alike share the kernel
        own = [i for i, chosen in enumerate(settings) if chosen == setting]
        tasks = [evidence.tasks[i] for i in own]
        found = model.scores(evidence, fold, train, tasks, [setting], FINAL_TOLERANCE)
        scores.update(zip(own, found, strict=True))
    return [scores[i][0, test] for i in range(len(settings))]


def _baseline(task: Task, folds: Folds) -> Outcome:
    majority = np.array(
        [np.bincount(task.codes[folds.train(i)]).argmax() for i in range(len(folds))]
    )
    no_ranking = np.zeros((len(task.codes), len(task.classes)))
    return _outcome(
        task, Row("baseline", "majority", "none"), majority[folds.of_row], no_ranking, folds
    )


def _outcome(
    task: Task,
    row: Row,
    predicted: np.ndarray,
    scores: np.ndarray,
    folds: Folds,
    settings: Sequence[dict[str, object]] = (),
) -> Outcome:
    def metrics(rows: np.ndarray) -> dict[str, float]:
        return classification_metrics(
            task.codes[rows], predicted[rows], scores[rows], folds.of_row[rows]
        )

    classes = np.array(task.classes, dtype=object)
    columns = {"observed": classes[task.codes], "predicted": classes[predicted]}
    return Outcome(task.name, row, columns, 1.0 * (predicted == task.codes), metrics, settings)
