"""One RVR or SVR for each bag, with settings chosen on the subjects that the bags left out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxelgram.errors import VoxelgramError
from voxelgram.learn.distances import gaussian, gaussian_slope, squared_distances
from voxelgram.learn.sparse_bayes import fit_sparse_bayes
from voxelgram.learn.svm import fit_svr


class Inputs(NamedTuple):
    """What one bag knows of some subjects, a row each.

    `distances` stands in for `features`: squared, to every subject that the ensemble was given.
    """

    features: np.ndarray | None = None
    distances: np.ndarray | None = None
    phenotypes: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Inputs":
        """The same for fewer subjects."""
        return Inputs(*(None if part is None else part[rows] for part in self))


class Settings(NamedTuple):
    """All are relative, so one set suits every bag. The defaults are where the search starts."""

    width: float = 2.0
    """In root-mean-square distances between a bag's members."""
    phenotype_weight: float = 1.0
    """The phenotypes' part of the mean squared distance, over the images' part."""
    C: float = 1.0
    epsilon: float = 0.1
    """This and C are SVR's, in standard deviations of the target."""


# Each step tries one setting divided and multiplied by a factor: coarse first, then refined.
_STEPS = [
    ("width", 4), ("phenotype_weight", 4), ("C", 8), ("epsilon", 4),
    ("width", 2), ("phenotype_weight", 2), ("C", 3), ("width", 2**0.5),
]  # fmt: skip


@dataclass(frozen=True)
class Expansion:
    """One bag's kernel expansion."""

    width: float
    scales: np.ndarray  # of each part of the inputs' squared distances
    vectors: np.ndarray
    weights: np.ndarray
    intercept: float
    points: Inputs  # the vectors' own features and phenotypes

    def distances(self, inputs: Inputs) -> np.ndarray:
        return _mix(_parts(inputs, self.points, self.vectors), self.scales)

    def predict(self, inputs: Inputs) -> np.ndarray:
        return gaussian(self.distances(inputs), self.width) @ self.weights + self.intercept

    def direction(self, inputs: Inputs) -> np.ndarray:
        """The mean gradient over `inputs`, for a step of one standard deviation in a feature."""
        if inputs.features is None or self.points.features is None:
            return np.empty(0)
        pull = gaussian_slope(self.distances(inputs), self.width) * self.weights
        total = pull.sum(axis=1) @ inputs.features - pull.sum(axis=0) @ self.points.features
        return 2 * self.scales[0] * total / len(pull) * inputs.features.std(axis=0)


@dataclass(frozen=True)
class Ensemble:
    """The result of `fit_ensemble`."""

    models: list[Expansion]
    weights: np.ndarray
    settings: Settings
    errors: dict[Settings, float]
    """The mean squared error on the left-out subjects, for each setting tried."""
    directions: list[np.ndarray]
    """For each bag, how far its prediction moves per standard deviation of each feature."""
    layouts: list[tuple[int | None, ...]]

    @property
    def width_errors(self) -> dict[float, float]:
        """The least left-out error at each width tried."""
        worst_first = sorted(self.errors.items(), key=lambda item: (item[0].width, -item[1]))
        return {settings.width: error for settings, error in worst_first}

    @property
    def n_vectors(self) -> float:
        """The mean count of relevance or support vectors in a bag."""
        return float(np.mean([len(model.vectors) for model in self.models]))

    def predict(self, inputs: Sequence[Inputs]) -> tuple[np.ndarray, np.ndarray]:
        """Predictions and their standard deviations, from each bag's inputs for the same rows.

        The variance is the left-out error plus the bags' disagreement. RVR's own noise estimate
        would be too low, as the features were fitted to the same subjects.
        """
        if [_layout(bag) for bag in inputs] != self.layouts:
            raise VoxelgramError("Expected the same bags, inputs and columns as in the fit.")
        _check_finite(inputs)
        each = np.array(
            [model.predict(bag) for model, bag in zip(self.models, inputs, strict=True)]
        )
        mean = self.weights @ each
        return mean, np.sqrt(self.errors[self.settings] + self.weights @ (each - mean) ** 2)


def fit_ensemble(
    inputs: Sequence[Inputs],
    y: np.ndarray,
    members: np.ndarray,
    left_out: np.ndarray,
    *,
    learner: str = "rvr",
    weighting: str = "equal",
) -> Ensemble:
    """Fit each bag on its members, at the settings that best predict the bags' left-out subjects.

    `members` and `left_out` are boolean (bags, subjects). Other rows are ignored, and their targets
    may be NaN. A bag is fitted 7 times for RVR and 13 for SVR; 4 more with images and phenotypes.
    """
    if learner not in ("rvr", "svr") or weighting not in ("equal", "performance"):
        raise VoxelgramError(
            "Expected the learner 'rvr' or 'svr' and the weighting 'equal' or 'performance', "
            f"got {learner!r} and {weighting!r}."
        )
    y, members, left_out = (
        np.asarray(y, float),
        np.asarray(members, bool),
        np.asarray(left_out, bool),
    )
    _check_bags(inputs, y, members, left_out)
    bags = list(
        zip(inputs, map(np.flatnonzero, members), map(np.flatnonzero, left_out), strict=True)
    )
    fixed = set() if learner == "svr" else {"C", "epsilon"}
    if inputs[0].phenotypes is None or sum(part is not None for part in inputs[0]) == 1:
        fixed.add("phenotype_weight")

    best, counts = Settings(), left_out.sum(axis=1)
    fits: dict[Settings, list[tuple[Expansion, float]]] = {}
    errors: dict[Settings, float] = {}
    for name, factor in _STEPS:
        if name in fixed:
            continue
        value = getattr(best, name)
        around = [best, *(best._replace(**{name: v}) for v in (value * factor, value / factor))]
        new = [settings for settings in around if settings not in errors]
        results = [_fit_bag(*bag, y, learner, new) for bag in bags]
        for settings, fit in zip(new, zip(*results, strict=True), strict=True):
            fits[settings] = list(fit)
            errors[settings] = float(np.average([error for _, error in fit], weights=counts))
        best = min(around, key=errors.__getitem__)
        fits = {best: fits[best]}

    models, weights = [model for model, _ in fits[best]], np.ones(len(bags))
    if weighting == "performance" and errors[best] > 0:
        # Adding the pooled error stops a bag with a few easy subjects from taking over.
        weights /= [error + errors[best] for _, error in fits[best]]
    directions = [m.direction(x.take(rows)) for m, (x, rows, _) in zip(models, bags, strict=True)]
    layouts = [_layout(bag) for bag in inputs]
    return Ensemble(models, weights / weights.sum(), best, errors, directions, layouts)


def _fit_bag(
    inputs: Inputs,
    members: np.ndarray,
    left_out: np.ndarray,
    y: np.ndarray,
    learner: str,
    candidates: list[Settings],
) -> list[tuple[Expansion, float]]:
    """A model and its left-out error for each candidate. They share the distances."""
    inside, outside = inputs.take(members), inputs.take(left_out)
    parts = _parts(inside, inside, members)
    spreads = np.array([0.0 if part is None else part.mean() for part in parts])
    results = []
    for settings in candidates:
        shares = np.array([1, 1, settings.phenotype_weight]) * (spreads > 0)
        scales = np.divide(shares, spreads * shares.sum(), out=np.zeros(3), where=shares > 0)
        kernel = gaussian(_mix(parts, scales), settings.width)
        kept, weights, intercept = _solve(kernel, y[members], learner, settings)
        points = inside._replace(distances=None).take(kept)
        model = Expansion(settings.width, scales, members[kept], weights, intercept, points)
        results.append((model, float(np.mean((model.predict(outside) - y[left_out]) ** 2))))
    return results


def _solve(
    kernel: np.ndarray, y: np.ndarray, learner: str, settings: Settings
) -> tuple[np.ndarray, np.ndarray, float]:
    """The vectors, their weights and the intercept."""
    if np.ptp(y) == 0 or not kernel.any():
        return np.empty(0, int), np.empty(0), float(y.mean())
    if learner == "rvr":
        fit = fit_sparse_bayes(kernel, y)
        return fit.active, fit.weights, fit.intercept
    mean, sd = y.mean(), y.std()
    weights, intercept = fit_svr(kernel, (y - mean) / sd, settings.C, settings.epsilon)
    support = np.flatnonzero(weights)
    return support, weights[support] * sd, float(intercept * sd + mean)


def _parts(inputs: Inputs, points: Inputs, columns: np.ndarray) -> list[np.ndarray | None]:
    """Squared distances to the subjects `columns`, whose own inputs are `points`, part by part."""

    def between(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
        return None if a is None or b is None else squared_distances(a, b)

    given = None if inputs.distances is None else inputs.distances[:, columns]
    return [
        between(inputs.features, points.features),
        given,
        between(inputs.phenotypes, points.phenotypes),
    ]


def _mix(parts: list[np.ndarray | None], scales: np.ndarray) -> np.ndarray:
    first, *rest = (scale * p for p, scale in zip(parts, scales, strict=True) if p is not None)
    return sum(rest, first)


def _layout(inputs: Inputs) -> tuple[int | None, ...]:
    return tuple(None if part is None else part.shape[-1] for part in inputs)


def _check_finite(inputs: Sequence[Inputs]) -> None:
    if not all(part is None or np.isfinite(part).all() for bag in inputs for part in bag):
        raise VoxelgramError("The features, distances or phenotypes hold NaN or infinity.")


def _check_bags(
    inputs: Sequence[Inputs], y: np.ndarray, members: np.ndarray, left_out: np.ndarray
) -> None:
    if not inputs or not members.shape == left_out.shape == (len(inputs), len(y)):
        raise VoxelgramError(
            f"Expected members and left_out of shape {(len(inputs), len(y))} (bags, subjects), "
            f"got {members.shape} and {left_out.shape}."
        )
    for bag in inputs:
        rows = {part.shape[:-1] for part in bag if part is not None}
        if rows != {y.shape} or _layout(bag)[1] not in (None, len(y)):
            raise VoxelgramError(
                f"Every bag needs inputs with {len(y)} rows, and distances as many columns."
            )
    if (members & left_out).any() or not (members.any(axis=1) & left_out.any(axis=1)).all():
        raise VoxelgramError("Every bag needs members and left-out subjects, with none in both.")
    if not np.isfinite(y[(members | left_out).any(axis=0)]).all():
        raise VoxelgramError("Every member and left-out subject needs a finite target.")
    _check_finite(inputs)
