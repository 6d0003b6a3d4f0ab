"""The SVMs of the whole training cohort, as a model to save and as brain maps, in one more pass."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import dask
import numpy as np
from dask.delayed import Delayed
from scipy.optimize import minimize_scalar
from sklearn.utils.extmath import randomized_svd

from voxelgram.cluster import one_blas_thread
from voxelgram.learn.confounds import DistanceCleaner, FeatureCleaner
from voxelgram.learn.distances import rbf
from voxelgram.learn.svm import pair_weights, winners
from voxelgram.reduce.graphs import constant
from voxelgram.reduce.linear import Space, combine, responses
from voxelgram.reduce.sweep import Part, sweep
from voxelgram.study.methods import FINAL_TOLERANCE, Evidence, Model, Setting
from voxelgram.study.predictors import (
    Classifier,
    KernelTerm,
    LinearTerm,
    TableTerm,
    chance_of_being_right,
)
from voxelgram.study.summaries import Summaries
from voxelgram.study.tables import Row

SENSITIVITY_RANK, MOST_GRADIENTS = 8, 1000


@dataclass(frozen=True)
class FinalFit:
    """All weights are (pairs of classes, ...)."""

    model: Model
    biases: np.ndarray
    table: TableTerm | None
    weights: np.ndarray | None = None  # on the training scans' columns of the imaging kernel
    decisions: np.ndarray | None = None  # the training scans', from imaging
    sigma: float | None = None
    cleaner: DistanceCleaner | None = None
    gradients: np.ndarray | None = None  # a kernel model's, as weights on the training scans

    def on_scans(self, weights: np.ndarray) -> np.ndarray:
        return self.cleaner.on_scans(weights) if self.cleaner else weights


@one_blas_thread()
def fit_final(evidence: Evidence, job: tuple[Model, int, Setting]) -> FinalFit:
    (model, task, setting), fold = job, len(evidence.folds) - 1
    train, codes = evidence.folds.train(fold), evidence.tasks[task].codes
    (kernel,) = model.kernels(evidence, fold, train, [setting[:2]])
    duals, biases = pair_weights(
        kernel, train, codes[train], codes.max() + 1, [setting.C], FINAL_TOLERANCE
    )
    duals, biases, table = duals[0], biases[0], None
    if model.table:
        phenotypes = evidence.tables[model.table]
        features = phenotypes.features(train)[train]
        scale = model.scale(features @ features.T, np.arange(len(train))) * (
            1 - (setting.weight or 0)
        )
        table = TableTerm(model.table, phenotypes.scaler(train), scale * duals @ features)
    if not model.domain:
        return FinalFit(model, biases, table)

    squares, cleaner = model.squares(evidence, fold, train)
    squares, rows = squares[: len(train)], np.arange(len(train))
    sigma = model.sigma(squares, rows) * (setting.width or 1) if model.is_kernel else None
    raw = rbf(squares, sigma) if sigma else squares / -2
    weights, offsets = _on_raw_kernel(model, raw, duals * (setting.weight or 1))
    decisions = np.array([np.einsum("ij,j->i", raw, own) for own in weights]) + offsets[:, None]
    fit = FinalFit(model, biases + offsets, table, weights, decisions, sigma, cleaner)
    if not sigma:
        return replace(fit, biases=biases + decisions.mean(axis=1))
    # The gradient at a scan is a weighted sum of its differences from the others.
    at = rows[:: math.ceil(len(rows) * len(weights) / MOST_GRADIENTS)]
    pulls = (raw[at] + 1) * weights[:, None, :] / sigma**2
    pulls[:, np.arange(len(at)), at] -= pulls.sum(axis=2)
    rank = min(SENSITIVITY_RANK, len(at))
    _, sizes, directions = randomized_svd(pulls.reshape(-1, len(train)), rank, random_state=0)
    return replace(fit, gradients=sizes[:, None] * directions * np.sqrt(rank / pulls[..., 0].size))


def _on_raw_kernel(
    model: Model, raw: np.ndarray, duals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Weights and offsets on the kernel as it is before reduction and scaling."""
    rows = np.arange(len(raw))
    if not (model.options.st_components or model.options.as_published):
        return duals * model.scale(raw, rows), np.zeros(len(duals))
    # Those steps are affine in a kernel's row, so unit rows and a zero row reveal them.
    probes = np.vstack([raw, np.eye(len(raw)), np.zeros(len(raw))])
    seen = model.reduced(probes, rows)[len(raw) :] @ duals.T
    return (seen[:-1] - seen[-1]).T, seen[-1]


@dataclass(frozen=True)
class _Request:
    """Weighted sums of the training scans: to keep whole, or to draw."""

    space: Space
    coefficients: np.ndarray
    keep: bool


def finish(
    saved: Sequence[FinalFit],
    drawn: Mapping[str, FinalFit],
    axes: Mapping[str, np.ndarray],
    summaries: Summaries | None,
    known: Evidence,
) -> tuple[list[tuple[list, np.ndarray]], dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each saved fit's terms and biases; each drawn one's values by voxel, and by point."""
    requests: dict[int | str, _Request] = {}

    def space_of(fit: FinalFit) -> Space:
        assert fit.model.domain
        return Space(
            fit.model.domain, axes[fit.model.domain] if fit.model.reduction == "pca-t" else None
        )

    for i, fit in enumerate(saved):
        if fit.weights is not None and not fit.sigma:
            requests[i] = _Request(space_of(fit), fit.on_scans(fit.weights), keep=True)
    toward_positive = 1 if known.tasks[0].control == 1 else -1  # as `decision` points
    for name, fit in drawn.items():
        assert fit.weights is not None and fit.decisions is not None
        pattern = fit.decisions - fit.decisions.mean(axis=1, keepdims=True)
        pattern /= pattern.shape[1]
        kinds = (
            {"weights": fit.weights, "pattern": pattern}
            if fit.gradients is None
            else {"sensitivity": fit.gradients}
        )
        for kind, coefficients in kinds.items():
            coefficients = coefficients * toward_positive
            requests[f"{kind}_{name}"] = _Request(
                space_of(fit), fit.on_scans(coefficients), keep=False
            )
    found = _gather(requests, summaries, known.folds.n_training) if summaries and requests else {}

    models = []
    for i, fit in enumerate(saved):
        terms: list = [fit.table] if fit.table else []
        biases = fit.biases
        if fit.sigma and fit.weights is not None:
            terms.append(KernelTerm(space_of(fit), fit.sigma, fit.weights, fit.cleaner))
        elif i in found:
            weights, seen = found[i]
            cleaner = None
            if confounds := known.tables.get("confounds"):
                cleaner = FeatureCleaner.fit(seen, confounds, np.arange(len(seen)))
            terms.append(LinearTerm(space_of(fit), weights, cleaner))
            biases = biases if cleaner else biases - seen.mean(axis=0)  # a cleaner centres too
        models.append((terms, biases))
    images = {name: own for name, own in found.items() if isinstance(name, str)}
    return (
        models,
        {k: own[0][0, :, 0] for k, own in images.items()},
        {k: np.sqrt(own[1]) for k, own in images.items()},
    )


def _gather(
    requests: Mapping[int | str, _Request], summaries: Summaries, n: int
) -> dict[int | str, tuple[np.ndarray, np.ndarray]]:
    cluster = summaries.cluster
    statistics: Delayed = dask.delayed(np.take)(summaries.statistics, np.arange(n), axis=0)
    source = summaries.pipeline, summaries.scans[:n], statistics, cluster.resources
    parts = cluster.compute(sweep(weigh_scans, *source, constant(requests)), "Model and maps")
    return {name: _joined([part[name] for part in parts]) for name in requests}


def _joined(parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    by_voxel, totals = zip(*parts, strict=True)
    return np.concatenate(by_voxel, axis=1), np.sum(totals, axis=0)


def weigh_scans(
    parts: Iterable[Part], requests: Mapping[int | str, _Request]
) -> dict[int | str, tuple[np.ndarray, np.ndarray]]:
    """To keep: the sums, and the scans' responses. To draw: their size by voxel and point."""
    found: dict[int | str, list] = {name: [] for name in requests}
    for part in parts:
        for domain in {request.space.domain for request in requests.values()}:
            groups = part.waves(domain)
            own = {name: r for name, r in requests.items() if r.space.domain == domain}
            sums = combine(part, groups, np.concatenate([r.coefficients for r in own.values()]))
            ends = np.cumsum([len(request.coefficients) for request in own.values()])[:-1]
            for (name, request), images in zip(own.items(), np.split(sums, ends), strict=True):
                kept = request.space.project(images).astype(np.float32)
                images = request.space.restore(kept.astype(float))
                if request.keep:
                    found[name].append((kept, responses(part, groups, images)))
                else:
                    size = np.sqrt(np.mean(images**2, axis=(0, 2), keepdims=True))
                    # One value a voxel keeps its sign.
                    signed = images.shape[0] == images.shape[2] == 1
                    found[name].append((images if signed else size, np.sum(images**2, axis=(0, 1))))
    return {name: _joined(own) for name, own in found.items()}


def classifier(
    row: Row,
    classes: list[str],
    fitted: tuple[list, np.ndarray],
    scores: np.ndarray,
    codes: np.ndarray,
) -> Classifier:
    """Its probability is fitted to how often this model was right in cross-validation."""
    # Platt's soft targets keep the fit finite when the model was always right.
    right = np.where(winners(scores) == codes, len(codes) + 1, 1) / (len(codes) + 2)

    def surprise(log_slope: float) -> float:
        p = np.clip(chance_of_being_right(scores, np.exp(log_slope)), 1e-12, 1 - 1e-12)
        return -np.mean(right * np.log(p) + (1 - right) * np.log1p(-p))

    slope = np.exp(minimize_scalar(surprise, bounds=(-8, 8), method="bounded").x)
    return Classifier(row, classes, *fitted, float(slope))
