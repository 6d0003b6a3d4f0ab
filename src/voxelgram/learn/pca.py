"""PCA over time (PCA-t), and the choice of how many components to keep."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from voxelgram.errors import VoxelgramError


def check_components(keep: float) -> None:
    if not (0 < keep < 1 or (keep >= 1 and keep % 1 == 0)):
        raise VoxelgramError(f"Components are a count or a share of variance below 1, not {keep}.")


def principal_axes(covariance: np.ndarray, keep: float) -> tuple[np.ndarray, np.ndarray]:
    """The leading eigenvectors as columns, and all eigenvalues, largest first.

    `keep` is a count, or below 1 the share of the variance to cover.
    """
    check_components(keep)
    values, vectors = np.linalg.eigh(covariance)
    values, vectors = np.maximum(values[::-1], 0), vectors[:, ::-1]
    count = keep if keep >= 1 else np.searchsorted(np.cumsum(values), keep * values.sum()) + 1
    axes = vectors[:, : int(count)]
    largest = np.take_along_axis(axes, np.abs(axes).argmax(axis=0)[None], axis=0)
    return axes * np.sign(largest), values


class TemporalPCA(TransformerMixin, BaseEstimator):
    """PCA-t: the principal components of all voxels' series, from all subjects together.

    It turns (subjects, voxels, time) into (subjects, voxels x components). `n_components` is a
    count, or below 1 the share of the variance to cover.
    """

    def __init__(self, n_components: float = 0.99) -> None:
        self.n_components = n_components

    def fit(self, X: np.ndarray, y: object = None) -> Self:
        X = validate_data(self, X, allow_nd=True)
        series = X.reshape(-1, X.shape[-1])
        self.mean_ = series.mean(axis=0, dtype=float)
        axes, variances = principal_axes(np.atleast_2d(np.cov(series.T)), self.n_components)
        self.components_ = axes.T
        self.explained_variance_ratio_ = variances[: axes.shape[1]] / variances.sum()
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, allow_nd=True, reset=False)
        return ((X - self.mean_) @ self.components_.T).reshape(len(X), -1)
