"""Take from every feature what a linear fit of the confounds, on the training rows, explains."""

from dataclasses import dataclass

import numpy as np

from voxelgram.learn.phenotypes import Phenotypes, Scaler


def _design(scaler: Scaler, confounds: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(confounds)), scaler.transform(confounds)])


def _fit(confounds: Phenotypes, train: np.ndarray) -> tuple[Scaler, np.ndarray, np.ndarray]:
    scaler = confounds.scaler(train)
    design = _design(scaler, confounds.values[train])
    return scaler, design, np.linalg.pinv(design, 1e-10)


@dataclass(frozen=True)
class FeatureCleaner:
    scaler: Scaler
    slopes: np.ndarray

    @classmethod
    def fit(
        cls, features: np.ndarray, confounds: Phenotypes, train: np.ndarray
    ) -> "FeatureCleaner":
        scaler, _, inverse = _fit(confounds, train)
        return cls(scaler, inverse @ features[train])

    def transform(self, features: np.ndarray, confounds: np.ndarray) -> np.ndarray:
        return features - _design(self.scaler, confounds) @ self.slopes


@dataclass(frozen=True)
class DistanceCleaner:
    """The same, exactly, from squared distances to the training rows in place of features.

    A residual is a scan less a weighted mean of training scans, so distances determine it.
    """

    scaler: Scaler
    design: np.ndarray  # of the training rows
    inverse: np.ndarray
    fitted: np.ndarray  # the slopes' inner products with the training scans
    norms: np.ndarray  # of the training residuals, squared

    @classmethod
    def fit(
        cls, squares: np.ndarray, confounds: Phenotypes, train: np.ndarray
    ) -> "DistanceCleaner":
        scaler, design, inverse = _fit(confounds, train)
        fitted = inverse @ squares[train] / -2
        return cls(scaler, design, inverse, fitted, _norms(design, fitted.T, fitted @ inverse.T))

    def transform(self, squares: np.ndarray, confounds: np.ndarray) -> np.ndarray:
        design, slopes = _design(self.scaler, confounds), self.fitted @ self.inverse.T
        with_slopes = squares @ self.inverse.T / -2
        change = design @ self.fitted + (with_slopes - design @ slopes) @ self.design.T
        cleaned = squares + 2 * change + _norms(design, with_slopes, slopes)[:, None] + self.norms
        return np.maximum(cleaned, 0).astype(squares.dtype)

    def on_scans(self, weights: np.ndarray) -> np.ndarray:
        """From weights on the training residuals to the same sum's weights on the scans."""
        return weights - weights @ self.design @ self.inverse


def _norms(design: np.ndarray, with_slopes: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    return np.einsum("ip,ip->i", design, design @ slopes - 2 * with_slopes)
