"""The rows of a classification study, and the kernel that each one's SVM sees."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxelgram.learn import kernels
from voxelgram.learn.confounds import DistanceCleaner
from voxelgram.learn.distances import rbf
from voxelgram.learn.phenotypes import Phenotypes
from voxelgram.learn.svm import class_scores
from voxelgram.reduce.gram import Matrices
from voxelgram.reduce.survey import SERIES, SPECTRA
from voxelgram.study.folds import Folds
from voxelgram.study.labels import Task
from voxelgram.study.tables import Row

# Each method's domain, and how it is reduced.
IMAGING_METHODS = {
    "pca-t": (SERIES, "pca-t"),
    "pca-st": (SERIES, "pca-st"),
    "kpca-st": (SERIES, "kpca-st"),
    "fft": (SPECTRA, None),
    "fft+pca-t": (SPECTRA, "pca-t"),
    "fft+pca-st": (SPECTRA, "pca-st"),
    "fft+kpca-st": (SPECTRA, "kpca-st"),
}
METHODS_FOR_MAPS = ("pca-st", "kpca-st")

# Where settings score the same the first wins, so the plainest come first.
CS = (0.1, 1.0, 10.0, 100.0)
WIDTHS = (1.0, 2.0, 0.5)  # times the median distance between training subjects
WEIGHTS = (0.5, 0.1, 0.9)  # imaging's share of the variance, beside phenotypes


FINAL_TOLERANCE = 1e-4  # tighter than the search's, so that rounding seldom moves a prediction


class Setting(NamedTuple):
    width: float | None
    weight: float | None
    C: float


@dataclass(frozen=True)
class Evidence:
    """All that the fits need. It lives on the workers."""

    distances: Matrices  # squared
    tables: dict[str, Phenotypes]
    tasks: list[Task]
    folds: Folds


@dataclass(frozen=True)
class SVMOptions:
    C: float | None = None
    sigma: float | None = None
    imaging_weight: float | None = None
    st_components: float | None = None
    as_published: bool = False  # the paper's kPCA projection, and features that are not rescaled


@dataclass(frozen=True)
class Model:
    """Rows that come to the same model, such as `fft` and `fft+pca-st`, are fitted once."""

    options: SVMOptions
    domain: str | None = None
    reduction: str | None = None
    table: str | None = None

    @classmethod
    def of(cls, row: Row, options: SVMOptions, rival: str | None) -> "Model":
        if row.inputs == "phenotypes":
            return cls(options, table=row.method)
        domain, reduction = IMAGING_METHODS[row.method]
        # With all its components, PCA only turns the data, which a linear SVM does not notice.
        if reduction == "pca-st" and options.st_components is None:
            reduction = None
        return cls(options, domain, reduction, rival if row.inputs == "both" else None)

    @property
    def is_kernel(self) -> bool:
        return self.reduction == "kpca-st"

    @property
    def settings(self) -> list[Setting]:
        given = self.options
        widths = WIDTHS if self.is_kernel and given.sigma is None else [None]
        weights: Sequence[float | None] = [None]
        if self.domain and self.table:
            weights = (
                [given.imaging_weight] if given.imaging_weight or given.as_published else WEIGHTS
            )
        Cs = CS if given.C is None else [given.C]
        return [Setting(*values) for values in itertools.product(widths, weights, Cs)]

    def scores(
        self,
        evidence: Evidence,
        fold: int,
        train: np.ndarray,
        tasks: Sequence[Task],
        settings: Sequence[Setting],
        tolerance: float,
    ) -> list[np.ndarray]:
        """For each task, (settings, all subjects, classes) from SVMs fitted on `train`."""
        runs = [
            (key, [s.C for s in run]) for key, run in itertools.groupby(settings, lambda s: s[:2])
        ]
        found: list[list[np.ndarray]] = [[] for _ in tasks]
        mixes = self.kernels(evidence, fold, train, [key for key, _ in runs])
        for kernel, (_, Cs) in zip(mixes, runs, strict=True):
            for task, own in zip(tasks, found, strict=True):
                labels = task.codes[train]
                own.append(class_scores(kernel, train, labels, len(task.classes), Cs, tolerance))
        return [np.concatenate(own) for own in found]

    def kernels(
        self, evidence: Evidence, fold: int, train: np.ndarray, mixes: Sequence[tuple]
    ) -> Iterator[np.ndarray]:
        """One for each (width, weight)."""
        if self.table:
            features = evidence.tables[self.table].features(train).astype(np.float32)
            table = self._scaled(features @ features[train].T, train)
        if not self.domain:
            yield table
            return
        squares, _ = self.squares(evidence, fold, train)
        unit = self.sigma(squares, train) if self.is_kernel else 0
        for width, run in itertools.groupby(mixes, lambda mix: mix[0]):
            if self.is_kernel:
                imaging = self.reduced(rbf(squares, unit * (width or 1)), train)
            else:
                imaging = self.reduced(np.multiply(squares, -0.5, out=squares), train)
            for _, weight in run:
                if not self.table:
                    yield imaging
                else:  # imaging + table, or weight * imaging + (1 - weight) * table
                    mixed = table * (1 / weight - 1 if weight else 1)
                    mixed += imaging
                    mixed *= weight or 1
                    yield mixed

    def squares(
        self, evidence: Evidence, fold: int, train: np.ndarray
    ) -> tuple[np.ndarray, DistanceCleaner | None]:
        """Squared distances to the training scans, with any confounds taken out."""
        assert self.domain
        view = self.domain, fold if self.reduction == "pca-t" else None
        squares = evidence.distances[view].take(train, axis=1)
        if (confounds := evidence.tables.get("confounds")) is None:
            return squares, None
        cleaner = DistanceCleaner.fit(squares, confounds, train)
        return cleaner.transform(squares, confounds.values), cleaner

    def sigma(self, squares: np.ndarray, train: np.ndarray) -> float:
        """At a width of one."""
        return self.options.sigma or kernels.median_distance(squares, train)

    def reduced(self, kernel: np.ndarray, train: np.ndarray) -> np.ndarray:
        """The inner products of the component scores."""
        if self.options.st_components and self.reduction in ("pca-st", "kpca-st"):
            scores = kernels.component_scores(kernel, train, self.options.st_components)
            kernel = scores @ scores[train].T
        if self.options.as_published and self.is_kernel:
            kernel = kernels.centered(kernel, train)
            kernel = kernel @ kernel[train]  # the paper does not divide by the eigenvalues' roots
        return self._scaled(kernel, train)

    def scale(self, kernel: np.ndarray, train: np.ndarray) -> float:
        """What makes the variances of the kernel's features add up to one."""
        if self.options.as_published and not self.options.imaging_weight:
            return 1
        variance = kernels.total_variance(kernel, train)
        return 1 / variance if variance > 0 else 1

    def _scaled(self, kernel: np.ndarray, train: np.ndarray) -> np.ndarray:
        return np.multiply(kernel, self.scale(kernel, train), out=kernel)
