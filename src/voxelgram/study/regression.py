"""One cross-validation of a regression study, from its passes to its outcomes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import dask
import numpy as np
from dask.delayed import Delayed

from voxelgram.cluster import Cluster, open_console, tracked
from voxelgram.learn.bagging import make_bags
from voxelgram.learn.distances import gram_distances
from voxelgram.reduce.graphs import constant, item
from voxelgram.reduce.survey import SERIES
from voxelgram.signal.pipeline import Pipeline
from voxelgram.study.design import Design, Evaluation
from voxelgram.study.ensembles import GRAM_METHODS, FoldFit, Problem, fit_method, fit_regions
from voxelgram.study.folds import Folds
from voxelgram.study.harmonized import harmonized_matrices
from voxelgram.study.imaging import as_images
from voxelgram.study.metrics import regression_metrics
from voxelgram.study.regions import RegionPasses
from voxelgram.study.summaries import Summaries
from voxelgram.study.tables import Outcome, Row

Fits = dict[Row, list[FoldFit]]


@dataclass(frozen=True)
class Regression:
    design: Design
    y: np.ndarray
    rows: Mapping[Row, Sequence[Row]]  # each with the rows that it chooses among

    def evaluate(
        self, folds: Folds, pipeline: Pipeline | None, cluster: Cluster, first: bool
    ) -> Evaluation:
        problem = self._problem(folds, first)
        run = _Run(self.design, pipeline, cluster)
        fits, painted = run.fit(problem)
        chosen = {row: _choices(fits, among) for row, among in self.rows.items()}
        result = Evaluation([_baseline(self.y, folds)])
        result.outcomes += [_outcome(row, self.y, folds, own) for row, own in chosen.items()]
        if not first:
            return result
        if len(shuffles := self.design.shuffles(self.y, folds)):
            nulls = self._permuted(
                replace(run, cluster=replace(cluster, console=open_console(True))),
                problem,
                shuffles,
                cluster,
            )
            for outcome, null in zip(result.outcomes[1:], nulls.T, strict=True):
                outcome.null = null
        result.details["widths"] = {
            row: [fit.width_errors for fit in own] for row, own in fits.items()
        }
        if run.distances:
            result.distances = cluster.client.compute(run.distances[0]).result()
        if painted is not None and pipeline and self.design.sample.origin:
            learners = [
                row.learner
                for row in problem.rows
                if (row.method, row.inputs) == ("regions", "imaging")
            ]
            kinds = ["frequency", *(f"direction_{learner}" for learner in learners)]
            maps = {kind: own[:, pipeline.mask].T for kind, own in zip(kinds, painted, strict=True)}
            result.maps = as_images(maps, pipeline, self.design.sample.origin)
        if regressor := chosen[self.design.saved_row(list(self.rows))][-1].regressor:
            result.predictors["regression"] = regressor
        return result

    def _problem(self, folds: Folds, first: bool) -> Problem:
        design, settings = self.design, self.design.settings
        bagging = settings["bag_size"], settings["max_bags"], settings["seed"]
        return Problem(
            self.y,
            folds,
            [make_bags(folds.units, folds.train(fold), *bagging) for fold in range(len(folds))],
            design.tables,
            next(iter(design.rivals), None),
            design.sites if settings["combat"] else None,
            list(dict.fromkeys(row for among in self.rows.values() for row in among)),
            self.rows[design.saved_row(list(self.rows))] if first and design.saves_model else [],
            settings["weighting"],
            settings["rfe"],
        )

    def _permuted(
        self, quiet: "_Run", problem: Problem, shuffles: np.ndarray, cluster: Cluster
    ) -> np.ndarray:
        """(permutations, rows): the negated MSE, with regions, embeddings and tuning made anew."""
        folds, nulls = problem.folds, []
        for order in tracked(shuffles, len(shuffles), "Permutations", cluster.console):
            fits, _ = quiet.fit(replace(problem, y=self.y[order], saved=[]))
            outcomes = (
                _outcome(row, self.y[order], folds, _choices(fits, own))
                for row, own in self.rows.items()
            )
            nulls.append([outcome.merit[: folds.n_training].mean() for outcome in outcomes])
        return np.array(nulls)


@dataclass
class _Run:
    """Keeps what does not depend on the target, for the next permutation."""

    design: Design
    pipeline: Pipeline | None
    cluster: Cluster
    passes: RegionPasses | None = None
    distances: Sequence[Delayed] = ()  # squared, for each fold

    def fit(self, problem: Problem) -> tuple[Fits, np.ndarray | None]:
        """Each row's fits, and the regions' maps."""
        cluster, origin, folds = self.cluster, self.design.sample.origin, range(len(problem.folds))
        methods = list(dict.fromkeys(row.method for row in problem.rows))
        needs_gram = not self.distances and any(method in GRAM_METHODS for method in methods)
        shared = cluster.client.persist(constant(problem))
        found: list[dict[Row, FoldFit]] = []
        painted = None
        if origin and self.pipeline and "regions" in methods:
            members = [own for own, _ in problem.bags]
            passes = self.passes = self.passes or RegionPasses(
                self.pipeline, origin.scans, members, cluster
            )

            def fit(fold: int, *regions: Delayed) -> Delayed:
                return dask.delayed(fit_regions)(shared, fold, *regions, passes.shape)

            shares_reads = needs_gram and problem.sites is None
            found, painted, gram = passes.run(problem.y, shares_reads, fit, cluster)
            if shares_reads:
                self.distances = [cluster.client.persist(dask.delayed(gram_distances)(gram))] * len(
                    folds
                )
        if origin and self.pipeline and needs_gram and not self.distances:
            self.distances = _distances(
                Summaries(origin.scans, self.pipeline, problem.folds, [SERIES], [], cluster),
                problem.sites,
            )
        others = [
            dask.delayed(fit_method)(
                shared, fold, method, self.distances[fold] if method in GRAM_METHODS else None
            )
            for method in methods
            if method != "regions"
            for fold in folds
        ]
        found += cluster.compute(others, "Fitting folds") if others else []
        return {row: [fits[row] for fits in found if row in fits] for row in problem.rows}, painted


def _distances(summaries: Summaries, sites: np.ndarray | None) -> list[Delayed]:
    planned = summaries.plan(0 if sites is None else 2 * len(summaries.folds) - 1)
    batches = (
        summaries.matrices(planned, {}, 0)
        if sites is None
        else harmonized_matrices(summaries, {}, sites)
    )
    found = []
    for folds, matrices in batches:
        squares = dask.delayed(np.asarray)(item(matrices, (SERIES, None)), float)
        found += [summaries.cluster.client.persist(squares)] * len(folds)
    return found


def _choices(fits: Fits, among: Sequence[Row]) -> list[FoldFit]:
    """Each fold's candidate with the least error on the subjects that its bags left out."""
    return [
        min(fold, key=lambda fit: fit.error)
        for fold in zip(*(fits[row] for row in among), strict=True)
    ]


def _baseline(y: np.ndarray, folds: Folds) -> Outcome:
    fits = []
    for fold in range(len(folds)):
        known, size = y[folds.train(fold)], len(folds.test(fold))
        fits.append(FoldFit(np.full(size, known.mean()), np.full(size, known.std(ddof=1))))
    return _outcome(Row("baseline", "mean", "none"), y, folds, fits)


def _outcome(row: Row, y: np.ndarray, folds: Folds, fits: Sequence[FoldFit]) -> Outcome:
    predicted = folds.join([fit.predicted for fit in fits])

    def metrics(rows: np.ndarray) -> dict[str, float]:
        found = regression_metrics(y[rows], predicted[rows])
        # A fold's mean falls as its own targets rise, so the baseline's r says nothing.
        return {**found, "r": np.nan} if row.method == "baseline" else found

    columns = {"observed": y, "predicted": predicted, "sd": folds.join([fit.sd for fit in fits])}
    settings = [fit.settings for fit in fits if fit.settings]
    return Outcome("regression", row, columns, -((predicted - y) ** 2), metrics, settings)
