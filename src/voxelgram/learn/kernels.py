"""PCA-st and kPCA-st from the distances between subjects.

A kernel here has a row for every subject and a column for each training subject, so that nothing
is ever fitted on a row outside `train`. Half the squared distance, negated, serves as the linear
kernel: it differs from the inner product only by what centring or an SVM's bias takes away.
"""

import numpy as np

from voxelgram.learn.distances import gram_distances, rbf
from voxelgram.learn.pca import principal_axes


def centered(kernel: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Move the origin to the training subjects' mean."""
    kernel = kernel - kernel[train].mean(axis=0, dtype=float)
    kernel -= kernel.mean(axis=1, keepdims=True)
    return kernel


def median_distance(squares: np.ndarray, train: np.ndarray) -> float:
    """Between training subjects that differ."""
    among = squares[train][np.tri(len(train), k=-1, dtype=bool)]
    among = among[among > 0]
    return float(np.sqrt(np.median(among, overwrite_input=True))) if among.size else 1.0


def total_variance(kernel: np.ndarray, train: np.ndarray) -> float:
    """Of the kernel's features, over the training subjects."""
    diagonal = kernel[train, np.arange(len(train))]
    return float(diagonal.mean(dtype=float) - kernel.mean(axis=1)[train].mean(dtype=float))


def component_scores(kernel: np.ndarray, train: np.ndarray, keep: float) -> np.ndarray:
    """Every subject's principal component scores."""
    kernel = centered(kernel, train)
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
    train = np.arange(len(gram))[train]
    squares = gram_distances(gram)[:, train]
    kernel = -squares / 2 if sigma is None else rbf(squares, sigma)
    return component_scores(kernel, train, n_components or len(train) - 1)
