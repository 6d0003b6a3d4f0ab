"""Squared distances, and the Gaussian kernel that the ensemble builds on them."""

import numpy as np

from voxelgram.errors import VoxelgramError


def squared_distances(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Between each row of `rows` and each row of `columns`, by BLAS."""
    origin = columns[0] if len(columns) else 0.0  # keeps a large common mean out of the product
    a, b = rows - origin, columns - origin
    return _distances(a @ b.T, np.einsum("ij,ij->i", a, a), np.einsum("ij,ij->i", b, b))


def gram_distances(gram: np.ndarray) -> np.ndarray:
    """Squared distances from inner products, all taken about one origin."""
    gram = np.asarray(gram, float)
    if gram.shape != (len(gram),) * 2:
        raise VoxelgramError(f"Expected a square Gram matrix, got the shape {gram.shape}.")
    return _distances(gram, np.diag(gram), np.diag(gram))


def _distances(gram: np.ndarray, row_norms: np.ndarray, column_norms: np.ndarray) -> np.ndarray:
    distances = np.multiply(gram, -2, dtype=float)
    distances += row_norms[:, None]
    distances += column_norms
    return np.maximum(distances, 0, out=distances)


def rbf(distances: np.ndarray, width: float) -> np.ndarray:
    """`exp(-d² / 2 width²)` less one: a bias absorbs that, and a wide kernel keeps its digits."""
    kernel = distances * float(-0.5 / width**2)
    return np.expm1(kernel, out=kernel)


def gaussian(distances: np.ndarray, width: float) -> np.ndarray:
    """`rbf`, scaled to be -1 at d = 1, so that SVR's C means the same at every width."""
    kernel = rbf(distances, width)
    kernel /= -np.expm1(-0.5 / width**2)
    return kernel


def gaussian_slope(distances: np.ndarray, width: float) -> np.ndarray:
    """The derivative of `gaussian` in the squared distance."""
    rate = -0.5 / width**2
    return rate * np.exp(rate * distances) / -np.expm1(rate)
