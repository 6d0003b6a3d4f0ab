"""PCA, LDA and ISOMAP of whole images, from their squared distances (`gram_distances`) alone.

All three rest on classical scaling: PCA scales the distances, ISOMAP the shortest paths, and LDA
turns the PCA scores.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh
from scipy.sparse import csgraph, csr_array
from scipy.stats import rankdata

from voxelgram.errors import VoxelgramError


@dataclass(frozen=True)
class Embedding:
    """The result of `fit_embedding`."""

    members: np.ndarray
    mean: np.ndarray
    axes: np.ndarray
    paths: np.ndarray | None
    n_neighbors: int

    def transform(self, distances: np.ndarray) -> np.ndarray:
        """Scores for any rows of squared distances to the subjects that the fit was given."""
        if distances.shape[1:] != self.members.shape:
            raise VoxelgramError(
                f"Expected distances to {len(self.members)} subjects, got shape {distances.shape}."
            )
        squared = distances[:, self.members]
        if self.paths is not None:
            rows, shortest = np.arange(len(squared)), np.full(squared.shape, np.inf)
            for via in _nearest(squared, self.n_neighbors).T:
                shortest = np.minimum(shortest, np.sqrt(squared[rows, via, None]) + self.paths[via])
            squared = shortest**2
        centred = squared - self.mean
        return (centred - centred.mean(axis=1, keepdims=True)) @ self.axes


def fit_embedding(
    method: str,
    distances: np.ndarray,
    y: np.ndarray,
    members: np.ndarray,
    *,
    n_components: int | None = None,
    n_bins: int = 5,
    n_neighbors: int = 10,
) -> Embedding:
    """Fit "pca", "lda" or "isomap" to the subjects that the boolean `members` marks.

    `n_components` is by default a third of the members, up to 100 for PCA and 10 for ISOMAP. LDA
    separates `n_bins` equally full ranges of `y` within that many principal components.
    """
    if method not in ("pca", "lda", "isomap"):
        raise VoxelgramError(f"Expected the method 'pca', 'lda' or 'isomap', got {method!r}.")
    members, y = np.asarray(members), np.asarray(y, float)
    if members.dtype != bool or not members.any() or distances.shape != members.shape + y.shape:
        raise VoxelgramError(
            "Expected square distances, a target and a boolean for each row, and some members; "
            f"got shapes {distances.shape}, {y.shape} and {members.shape}."
        )
    squared, y = distances[np.ix_(members, members)], y[members]
    if not np.isfinite(squared).all() or (method == "lda" and not np.isfinite(y).all()):
        raise VoxelgramError("The members' distances or targets hold NaN or infinity.")
    if n_components is None:
        n_components = min(len(y) // 3 or 1, 10 if method == "isomap" else 100)
    if min(n_components, n_neighbors, n_bins - 1) < 1:
        raise VoxelgramError("Expected at least 1 component, 1 neighbour and 2 bins.")

    paths = None
    if method == "isomap":
        paths = _shortest_paths(squared, n_neighbors)
        squared = paths**2
    mean = squared.mean(axis=0)
    inner = -0.5 * (squared - mean - mean[:, None] + mean.mean())
    values, vectors = eigh(inner, subset_by_index=(max(len(y) - n_components, 0), len(y) - 1))
    # Smaller components are below the rounding of a Gram of float32 scans.
    kept = np.flatnonzero(values > 1e-7 * values.max(initial=0))[::-1]
    values, vectors = values[kept], vectors[:, kept]
    axes = -0.5 * vectors / np.sqrt(values)
    if method == "lda":
        axes = axes / np.sqrt(values) @ _discriminants(vectors, y, n_bins)
    return Embedding(members, mean, axes, paths, n_neighbors)


def _discriminants(whitened: np.ndarray, y: np.ndarray, n_bins: int) -> np.ndarray:
    """Fisher's directions, each as long as its canonical correlation with the bins."""
    bins = ((rankdata(y) - 0.5) * n_bins // len(y)).astype(int)  # equal targets share a bin
    one_hot = bins == np.unique(bins)[:, None]
    between = one_hot @ whitened / np.sqrt(one_hot.sum(axis=1, keepdims=True))
    _, strength, directions = np.linalg.svd(between, full_matrices=False)
    return (directions.T * strength)[:, : len(one_hot) - 1]


def _nearest(squared: np.ndarray, count: int) -> np.ndarray:
    return np.argpartition(squared, min(count, squared.shape[1]) - 1, axis=1)[:, :count]


def _shortest_paths(squared: np.ndarray, n_neighbors: int) -> np.ndarray:
    lengths = np.sqrt(squared) + 1e-150  # to csgraph, 0 between duplicates would mean no edge
    linked = np.zeros(squared.shape, bool)
    np.put_along_axis(linked, _nearest(squared, n_neighbors + 1), True, axis=1)
    n_islands, island = csgraph.connected_components(csr_array(linked), directed=False)
    if n_islands > 1:  # as with repeated visits; join them by the shortest bridges
        a, b = csgraph.minimum_spanning_tree(csr_array(lengths)).nonzero()
        linked[a, b] |= island[a] != island[b]
    return csgraph.shortest_path(csr_array(lengths * linked), method="D", directed=False)
