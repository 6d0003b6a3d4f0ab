"""Which voxels are brain: from a given image, or from the scans without their labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed
from scipy.ndimage import affine_transform

from voxelgram.cohort.grid import Grid
from voxelgram.cohort.images import read_header
from voxelgram.cohort.outline import foreground
from voxelgram.cohort.scan import StoredScan
from voxelgram.errors import VoxelgramError
from voxelgram.signal.space import Resampling

MaskSource = Any  # a path, a nibabel image, or an array on the scans' grid or the averaged one

MOST_VOTERS = 32


def voters(keys: Sequence[str]) -> list[int]:
    """Which scans vote on the mask. Their keys are hashes, so the first few are a fair sample."""
    return sorted(range(len(keys)), key=list(keys).__getitem__)[:MOST_VOTERS]


def stored_votes(scans: Sequence[StoredScan]) -> list[Delayed]:
    """The `foreground` of each voter."""
    return [dask.delayed(find_brain)(scans[i]) for i in voters([scan.digest for scan in scans])]


def find_brain(scan: StoredScan) -> np.ndarray:
    return foreground(scan.read(), scan.slope[0], scan.intercept[0])


def majority(foregrounds: Sequence[np.ndarray]) -> np.ndarray:
    return np.mean(foregrounds, axis=0) >= 0.5


def coarsen_mask(mask: np.ndarray, space: Resampling) -> np.ndarray:
    """A mask on the averaged grid: the blocks that are at least half inside."""
    if mask.shape != space.grid.shape:
        mask = Resampling(space.source, space.average).apply_whole(mask.astype(float)) > 0.5 - 1e-9
    if not mask.any():
        raise VoxelgramError("The mask holds no voxel of the scans. Check --mask and --average.")
    return mask


def given_mask(source: MaskSource, space: Resampling) -> np.ndarray:
    """The voxels above zero. An image on another grid is resampled by its nearest voxel."""
    if isinstance(source, str | Path) or hasattr(source, "dataobj"):
        space.source.require_voxels("A mask image")
    if isinstance(source, str | Path):
        header = read_header(Path(source).expanduser())
        values, grid = header.read() * header.slope + header.intercept, header.grid
    elif hasattr(source, "dataobj"):
        values, grid = np.asarray(source.dataobj), Grid(source.shape[:3], source.affine)
    else:
        values = np.asarray(source)
        values = values[:, None, None] if space.source.parts and values.ndim == 1 else values
        if values.shape not in (space.source.shape, space.grid.shape):
            raise VoxelgramError(f"The mask is {values.shape}; the scans are {space.source.shape}.")
        return coarsen_mask(values > 0, space)
    if values.size != np.prod(grid.shape):
        raise VoxelgramError(f"The mask must be one volume, and has the shape {values.shape}.")
    inside = affine_transform(
        (values > 0).reshape(grid.shape),
        np.linalg.inv(grid.affine) @ space.source.affine,
        output_shape=space.source.shape,
        order=0,
        mode="grid-constant",
    )
    return coarsen_mask(inside, space)
