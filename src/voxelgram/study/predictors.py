"""Fitted classifiers and regressors, as a saved model holds them."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from voxelgram.learn.confounds import DistanceCleaner, FeatureCleaner
from voxelgram.learn.distances import rbf
from voxelgram.learn.embedding import Embedding
from voxelgram.learn.ensemble import Ensemble, Inputs
from voxelgram.learn.phenotypes import Scaler
from voxelgram.learn.regions import Selection
from voxelgram.learn.svm import margins, vote, winners
from voxelgram.reduce.linear import Space
from voxelgram.reduce.survey import SERIES
from voxelgram.study.subjects import Subjects
from voxelgram.study.tables import Row


@dataclass(frozen=True)
class LinearTerm:
    space: Space
    weights: np.ndarray  # (pairs, voxels, points or components)
    cleaner: FeatureCleaner | None

    def decisions(self, subjects: Subjects) -> np.ndarray:
        found = subjects.responses(self.space, self.weights)
        return self.cleaner.transform(found, subjects.table("confounds")) if self.cleaner else found


@dataclass(frozen=True)
class KernelTerm:
    space: Space
    sigma: float
    weights: np.ndarray  # (pairs, training scans)
    cleaner: DistanceCleaner | None

    def decisions(self, subjects: Subjects) -> np.ndarray:
        squares = subjects.distances(self.space)
        if self.cleaner:
            squares = self.cleaner.transform(squares, subjects.table("confounds"))
        return rbf(squares, self.sigma) @ self.weights.T


@dataclass(frozen=True)
class TableTerm:
    role: str
    scaler: Scaler
    weights: np.ndarray  # (pairs, columns)

    def decisions(self, subjects: Subjects) -> np.ndarray:
        return self.scaler.transform(subjects.table(self.role)) @ self.weights.T


@dataclass(frozen=True)
class Classifier:
    row: Row
    classes: list[str]
    terms: list[LinearTerm | KernelTerm | TableTerm]  # the table's first: it fails soonest
    biases: np.ndarray  # for each pair of classes
    slope: float  # of `chance_of_being_right`

    def predict(self, subjects: Subjects) -> dict[str, np.ndarray]:
        decisions = self.biases + sum(term.decisions(subjects) for term in self.terms)
        scores = vote(decisions, len(self.classes))
        return {
            "predicted": np.array(self.classes, object)[winners(scores)],
            "probability": chance_of_being_right(scores, self.slope),
        }


def chance_of_being_right(scores: np.ndarray, slope: float) -> np.ndarray:
    """A logistic curve in the winner's lead over the next class, from even odds at no lead."""
    own, rows, best = margins(scores), np.arange(len(scores)), winners(scores)
    lead = own[rows, best].copy()
    own[rows, best] = -np.inf
    return expit(slope * np.maximum(lead - own.max(axis=1), 0) - np.log(scores.shape[1] - 1))


@dataclass(frozen=True)
class BagFeatures:
    """How one bag turns regional sums, or squared distances to the training scans, into inputs."""

    members: np.ndarray  # boolean, over the study's rows
    cleaner: FeatureCleaner | DistanceCleaner | None = None
    reducer: Selection | Embedding | None = None

    def cleaned(self, values: np.ndarray, confounds: np.ndarray | None) -> np.ndarray:
        if self.cleaner is None or confounds is None:
            return values
        if isinstance(self.cleaner, FeatureCleaner):
            return self.cleaner.transform(values, confounds)
        result = np.zeros_like(values)  # only distances to members are ever used
        result[:, self.members] = self.cleaner.transform(values[:, self.members], confounds)
        return result

    def inputs(self, cleaned: np.ndarray) -> Inputs:
        return (
            Inputs(self.reducer.transform(cleaned)) if self.reducer else Inputs(distances=cleaned)
        )


@dataclass(frozen=True)
class Regressor:
    row: Row
    ensemble: Ensemble
    bags: list[BagFeatures]  # empty for phenotypes alone
    role: str | None
    scalers: list[Scaler]  # of each bag's phenotypes
    regions: tuple[np.ndarray, np.ndarray] | None = None  # voxel positions, and each bag's labels

    def predict(self, subjects: Subjects) -> dict[str, np.ndarray]:
        table = subjects.table(self.role) if self.role else None
        inputs = [Inputs()] * len(self.ensemble.models)
        if self.bags:
            confounds = subjects.table("confounds") if self.bags[0].cleaner else None
            if self.regions:
                values = list(subjects.regional_sums(*self.regions))
            else:
                squares = subjects.distances(Space(SERIES))
                spare = len(self.bags[0].members) - squares.shape[1]  # the study's holdout
                values = [np.pad(squares, ((0, 0), (0, spare)))] * len(self.bags)
            inputs = [
                bag.inputs(bag.cleaned(v, confounds))
                for bag, v in zip(self.bags, values, strict=True)
            ]
        mean, sd = self.ensemble.predict(with_phenotypes(inputs, self.scalers, table))
        return {"predicted": mean, "sd": sd}


def with_phenotypes(
    inputs: list[Inputs], scalers: list[Scaler], table: np.ndarray | None
) -> list[Inputs]:
    if table is None:
        return inputs
    return [x._replace(phenotypes=s.transform(table)) for x, s in zip(inputs, scalers, strict=True)]
