"""PCA-st and kPCA-st from a Gram matrix.

A kernel here has a row for every subject and a column for each training subject, so that nothing
is ever fitted on a row outside `train`.
"""

import numpy as np

from voxelgram.learn.pca import principal_axes


def centered(kernel: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Move the origin to the training subjects' mean."""
    kernel = kernel - kernel[train].mean(axis=0)
    kernel -= kernel.mean(axis=1, keepdims=True)
    return kernel


def squared_distances(gram: np.ndarray, train: np.ndarray) -> np.ndarray:
    norms = np.diag(gram)
    return np.maximum(norms[:, None] + norms[train] - 2 * gram.take(train, axis=1), 0)


def median_distance(squares: np.ndarray, train: np.ndarray) -> float:
    """Between training subjects that differ."""
    among = squares[train][np.tri(len(train), k=-1, dtype=bool)]
    among = among[among > 0]
    return float(np.sqrt(np.median(among))) if among.size else 1.0


def rbf(squares: np.ndarray, sigma: float) -> np.ndarray:
    """Less one, which centring removes anyway, so that a wide kernel keeps its digits."""
    return np.expm1(squares * (-0.5 / sigma**2))


def unit_variance(kernel: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Scale a centred kernel so that its features' variances add up to one."""
    variance = kernel[train, np.arange(len(train))].mean()
    return kernel / variance if variance > 0 else kernel


def component_scores(kernel: np.ndarray, train: np.ndarray, keep: float) -> np.ndarray:
    """Every subject's principal component scores, from a centred kernel."""
    axes, variances = principal_axes(kernel[train], keep)
    real = min(axes.shape[1], np.count_nonzero(variances > 1e-10 * variances[0]))
    return kernel @ (axes[:, :real] / np.sqrt(variances[:real]))


def pca_scores(
    gram: np.ndarray,
    train: np.ndarray,
    *,
    sigma: float | None = None,
    n_components: float | None = None,
) -> np.ndarray:
    """PCA-st scores of all subjects, fitted on the positions `train` of a Gram matrix.

    With `sigma`, the scores of kPCA-st with an RBF kernel of that width. `n_components` is a
    count or a share of the variance; the default keeps all.
    """
    gram = np.asarray(gram, dtype=float)
    train = np.arange(len(gram))[train]
    kernel = gram[:, train] if sigma is None else rbf(squared_distances(gram, train), sigma)
    return component_scores(centered(kernel, train), train, n_components or len(train))
