"""3D maps as blocks of all scans by some voxels, for passes that look at every voxel alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxelgram.cluster import Resources, one_blas_thread
from voxelgram.cohort.scan import StoredScan
from voxelgram.reduce.graphs import boxes
from voxelgram.signal.pipeline import Pipeline
from voxelgram.signal.space import Box

FEWEST_BLOCKS = 4


@dataclass(frozen=True)
class Block:
    """Only the voxels that differ between scans: the others tell no two subjects apart."""

    values: np.ndarray  # (scans, voxels)
    positions: np.ndarray  # in the flattened (tissue, x, y, z) array


def plan_blocks(
    pipeline: Pipeline, scans: int, bytes_per_value: float, resources: Resources
) -> list[Box]:
    """Boxes of whole planes where they fit, since smoothing reads a margin around each."""
    per_voxel = scans * len(pipeline.tissues) * bytes_per_value
    column = pipeline.mask.sum(axis=2).max()
    resources.require(2 * column * per_voxel, "the smallest block", "raise --average")
    voxels = min(resources.bytes_per_thread / 2 / per_voxel, pipeline.mask.sum() / FEWEST_BLOCKS)
    return boxes(pipeline.mask, max(1, int(voxels)))


@one_blas_thread()
def read_block(pipeline: Pipeline, scans: Sequence[StoredScan], box: Box) -> Block:
    inside = pipeline.mask[box]
    values = np.empty((len(scans), len(pipeline.tissues) * np.count_nonzero(inside)), np.float32)
    varies = np.zeros(values.shape[1], bool)
    for row, scan in zip(values, scans, strict=True):
        row[:] = pipeline.maps(scan, box).ravel()
        varies |= row != values[0]
    x, y, z = inside.nonzero()
    voxels = np.ravel_multi_index((x + box[0].start, y + box[1].start, z), pipeline.mask.shape)
    positions = (np.arange(len(pipeline.tissues))[:, None] * pipeline.mask.size + voxels).ravel()
    return Block(values.compress(varies, axis=1), positions[varies])
