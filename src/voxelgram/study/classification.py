"""One cross-validation of a classification study, from its passes to its outcomes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import dask
import numpy as np
from dask.delayed import Delayed

from voxelgram.cluster import Cluster
from voxelgram.learn.svm import margins, winners
from voxelgram.reduce.graphs import constant
from voxelgram.reduce.survey import SPECTRA
from voxelgram.signal.pipeline import Pipeline
from voxelgram.study import svm_final
from voxelgram.study.design import Design, Evaluation
from voxelgram.study.folds import Folds
from voxelgram.study.harmonized import harmonized_matrices
from voxelgram.study.imaging import as_images
from voxelgram.study.labels import Task
from voxelgram.study.methods import Evidence, Model, SVMOptions
from voxelgram.study.metrics import classification_metrics
from voxelgram.study.summaries import Summaries
from voxelgram.study.svm_folds import Fits, choices, cross_validate, null_counts
from voxelgram.study.tables import Outcome, Row


@dataclass(frozen=True)
class Classification:
    design: Design
    tasks: list[Task]
    rows: Mapping[Row, Sequence[Row]]  # each with the rows that it chooses among
    options: SVMOptions

    @cached_property
    def candidates(self) -> dict[Row, dict[Model, Row]]:
        """Rows that come to one model go by the first of their names."""
        rival, found = next(iter(self.design.rivals), None), {}
        for row, among in self.rows.items():
            models = [Model.of(own, self.options, rival) for own in among]
            found[row] = {model: among[models.index(model)] for model in models}
        return found

    def evaluate(
        self, folds: Folds, pipeline: Pipeline | None, cluster: Cluster, first: bool
    ) -> Evaluation:
        design, settings = self.design, self.design.settings
        known, result = Evidence({}, design.tables, self.tasks, folds), Evaluation([])
        is_saved = first and design.saves_model
        batches: Iterable[tuple[range, Delayed]] = [(range(len(folds)), constant({}))]
        summaries = None
        if pipeline:
            summaries = self._summaries(folds, pipeline, cluster)
            planned = summaries.plan(2 * len(folds) - 1 if settings["combat"] else is_saved)
            axes, result.details["variances"] = summaries.temporal_axes(settings["components"])
            result.details["components"] = {domain: own[-1] for domain, own in axes.items()}
            batches = summaries.matrices(planned, axes, settings["components"])
            if settings["combat"]:
                batches = harmonized_matrices(summaries, axes, design.sites)

        shuffles = design.shuffles(self.tasks[-1].codes, folds) if first else np.empty(0)
        candidates = {row: list(own) for row, own in self.candidates.items()}
        fits, evidence = cross_validate(
            known, candidates, batches, shuffles, settings["seed"], cluster
        )
        for t, task in enumerate(self.tasks):
            if len(task.classes) == 2:
                result.details["positive"] = task.classes[task.control != 1]
            result.outcomes.append(_baseline(task, folds))
            chance = result.outcomes[-1].merit[: folds.n_training].mean()
            result.details.setdefault("chance", {})[task.name] = chance
            result.outcomes += [self._outcome(t, row, fits, folds) for row in self.rows]
        if first and summaries and summaries.whole:
            whole = dask.delayed(_distances)(evidence, min(summaries.whole))
            result.distances = cluster.client.compute(whole).result()
        if is_saved:
            self._finish(result, known, evidence, fits, summaries, cluster)
        return result

    def _summaries(self, folds: Folds, pipeline: Pipeline, cluster: Cluster) -> Summaries:
        models = {model for own in self.candidates.values() for model in own}
        whole = {m.domain for m in models if m.domain and m.reduction != "pca-t"}
        projected = {m.domain for m in models if m.domain and m.reduction == "pca-t"}
        assert self.design.sample.origin
        return Summaries(
            self.design.sample.origin.scans, pipeline, folds, whole, projected, cluster
        )

    def _outcome(self, t: int, row: Row, fits: Mapping[Model, Fits], folds: Folds) -> Outcome:
        names = self.candidates[row]
        chosen = list(enumerate(choices(fits, list(names), t)))
        scores = folds.join([fits[model].scores[fold][t] for fold, model in chosen])
        outcome = _outcome(self.tasks[t], row, winners(scores), scores, folds)
        outcome.settings = [
            {"chose": names[model].method, **fits[model].settings[fold][t]._asdict()}
            for fold, model in chosen
        ]
        outcome.null = null_counts(fits, list(names), t) / folds.n_training
        return outcome

    def _finish(
        self,
        result: Evaluation,
        known: Evidence,
        evidence: Delayed,
        fits: Mapping[Model, Fits],
        summaries: Summaries | None,
        cluster: Cluster,
    ) -> None:
        """Add the model to save, and the first task's maps."""
        names = self.candidates[self.design.saved_row(list(self.rows))]
        saved = [(choices(fits, list(names), t)[-1], t) for t in range(len(self.tasks))]
        drawn = {
            row.method: model
            for own in self.candidates.values()
            for model, row in own.items()
            if row.inputs == "imaging"
        }
        jobs = [
            (model, t, fits[model].settings[-1][t])
            for model, t in [*saved, *((m, 0) for m in drawn.values())]
        ]
        tasks = [dask.delayed(svm_final.fit_final)(evidence, constant(job)) for job in jobs]
        finals = cluster.compute(tasks, "Final fits")
        fitted, by_voxel, by_point = svm_final.finish(
            finals[: len(saved)],
            dict(zip(drawn, finals[len(saved) :], strict=True)),
            result.details.get("components", {}),
            summaries,
            known,
        )
        for (model, t), own, task in zip(saved, fitted, self.tasks, strict=True):
            n = known.folds.n_training
            scores = known.folds.join([fold[t] for fold in fits[model].scores])[:n]
            result.predictors[task.name] = svm_final.classifier(
                names[model], task.classes, own, scores, task.codes[:n]
            )
        if summaries and self.design.sample.origin:
            result.maps = as_images(by_voxel, summaries.pipeline, self.design.sample.origin)
            spectral = {name for name, model in drawn.items() if model.domain == SPECTRA}
            result.details["profiles"] = {
                k: v for k, v in by_point.items() if k.partition("_")[2] in spectral
            }


def _distances(evidence: Evidence, domain: str) -> np.ndarray:
    return evidence.distances[domain, None]


def _baseline(task: Task, folds: Folds) -> Outcome:
    majority = np.array(
        [np.bincount(task.codes[folds.train(i)]).argmax() for i in range(len(folds))]
    )
    no_ranking = np.zeros((len(task.codes), len(task.classes)))
    row = Row("baseline", "majority", "none")
    outcome = _outcome(task, row, majority[folds.of_row], no_ranking, folds)
    # Whichever class a test fold has more of, its training fold has less of, so this row can fall
    # far below chance. Other rows have to beat the whole cohort's commonest class instead.
    outcome.merit = 1.0 * (task.codes == np.bincount(task.codes[: folds.n_training]).argmax())
    return outcome


def _outcome(
    task: Task, row: Row, predicted: np.ndarray, scores: np.ndarray, folds: Folds
) -> Outcome:
    def metrics(rows: np.ndarray) -> dict[str, float]:
        values = task.codes[rows], predicted[rows], scores[rows], folds.of_row[rows]
        return classification_metrics(*values, task.control)

    classes = np.array(task.classes, dtype=object)
    columns = {"observed": classes[task.codes], "predicted": classes[predicted]}
    if len(classes) == 2:  # the SVM's own decision, positive for the second class or the patients
        columns["decision"] = margins(scores)[:, int(task.control != 1)]
    return Outcome(task.name, row, columns, 1.0 * (predicted == task.codes), metrics)
