"""What a saved model and its maps need of the scans, as functions for `sweep`."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from voxelgram.reduce.sweep import Part
from voxelgram.signal.waves import Waves


@dataclass(frozen=True)
class Space:
    """A domain, or its projection on PCA-t's (points x m) axes."""

    domain: str
    axes: np.ndarray | None = None

    def project(self, values: np.ndarray) -> np.ndarray:
        return values if self.axes is None else values @ self.axes.astype(values.dtype)

    def restore(self, values: np.ndarray) -> np.ndarray:
        return values if self.axes is None else values @ self.axes.T.astype(values.dtype)


def combine(part: Part, groups: list[Waves], coefficients: np.ndarray) -> np.ndarray:
    """(sums, voxels, points): weighted sums of the scans, with no up-sampling of each."""
    total = 0
    for group, rows in zip(groups, part.members(groups), strict=True):
        own = coefficients[:, rows]
        rest = np.tensordot(own.astype(np.float32), group.rest, 1)
        total += Waves(own @ group.level, rest, group.frame).expanded(float)
    return np.asarray(total)


def responses(part: Part, groups: list[Waves], weights: np.ndarray) -> np.ndarray:
    """(scans, weights): each scan's inner product with each (voxels, points) image."""
    found = np.empty((len(part.order), len(weights)))
    for group, rows in zip(groups, part.members(groups), strict=True):
        of_rest = (weights @ group.frame.basis).astype(np.float32).reshape(len(weights), -1)
        found[rows] = group.level @ (weights @ group.frame.axis).T
        found[rows] += group.rest.reshape(len(rows), -1) @ of_rest.T
    return found


def apply_weights(parts: Iterable[Part], space: Space, weights: np.ndarray) -> np.ndarray:
    return np.sum(
        [responses(p, p.waves(space.domain), space.restore(weights[:, p.voxels])) for p in parts], 0
    )


def distances_to_training(parts: Iterable[Part], space: Space, n_training: int) -> np.ndarray:
    """Squared, from the scans after the first `n_training` to those."""
    total = 0
    for part in parts:
        values = space.project(part.values(space.domain))
        rows = values.reshape(len(values), -1)
        rows -= np.median(rows[: min(3, n_training)], axis=0)
        norms = np.einsum("ij,ij->i", rows, rows, dtype=float)
        total += (
            norms[n_training:, None]
            + norms[:n_training]
            - 2 * rows[n_training:] @ rows[:n_training].T
        )
    return np.asarray(total)
