"""Cut a correlation map into regions."""

import numpy as np
from numba import njit

from voxelgram.errors import VoxelgramError

MAX_REGIONS = 100


def find_regions(
    correlation: np.ndarray,
    *,
    max_regions: int = MAX_REGIONS,
    keep: float = 0.5,
    dip: float = 0.01,
    floor: float = 0.25,
) -> np.ndarray:
    """Label the watershed regions of a 3D correlation map: 1 has the highest peak, 0 is none.

    Every voxel climbs to a peak of |r| through face neighbours of its own sign. A peak joins a
    higher one if the pass between them lies less than the fraction `dip` below it. A region is
    the part of a basin that keeps the fraction `keep` of its peak, and the fraction `floor` of
    the map's highest. No rule counts voxels, so the resolution matters little.

    The labels are uint8 for up to 255 regions, else the next type that holds them.
    """
    if np.ndim(correlation) != 3 or not np.size(correlation):
        raise VoxelgramError(f"Expected a 3D correlation map, got shape {np.shape(correlation)}.")
    if max_regions < 1 or not all(0 <= value < 1 for value in (keep, dip, floor)):
        raise VoxelgramError("max_regions must be positive, and keep, dip and floor in [0, 1).")
    # A border of zeros spares the loops their bounds checks.
    padded = np.pad(np.asarray(correlation, np.float32), 1)
    highest = max(padded.max(), -padded.min())
    if not np.isfinite(highest):
        raise VoxelgramError("The correlation map holds NaN or infinity; use 0 for no correlation.")
    r, steps = padded.ravel(), (padded.shape[1] * padded.shape[2], padded.shape[2], 1)
    voxels = np.flatnonzero(np.abs(r) > floor * highest)
    basin, peaks = _climb(r, voxels, steps)
    pairs, heights = _passes(r, voxels, steps, basin, peaks * (1 - dip))
    owner = _merge(pairs[np.argsort(-heights, kind="stable")], -np.sort(-heights), peaks, dip)

    roots = np.flatnonzero(owner == np.arange(len(owner)))
    best = roots[np.argsort(-peaks[roots], kind="stable")[:max_regions]]
    names = np.zeros(len(peaks), np.min_scalar_type(max_regions))
    names[best] = np.arange(1, len(best) + 1)
    labels = np.zeros(padded.shape, names.dtype)
    _paint(labels.ravel(), r, voxels, basin, names[owner], keep * peaks[owner])
    return labels[1:-1, 1:-1, 1:-1].copy()


@njit(cache=True, nogil=True)
def _climb(
    r: np.ndarray, voxels: np.ndarray, steps: tuple[int, int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's basin, by steepest ascent (-1 below the floor), and each basin's peak."""
    basin = np.full(len(r), -1, np.int32)
    uphill = np.empty(len(r), np.int32)
    peaks = np.empty(len(voxels), np.float32)
    count = 0
    for v in voxels:
        sign = np.float32(1 if r[v] > 0 else -1)
        best, height = v, sign * r[v]
        for step in steps:
            for u in (v - step, v + step):
                higher = sign * r[u] > height
                best, height = (u if higher else best), max(height, sign * r[u])
        uphill[v] = best
        if best == v:
            basin[v], peaks[count] = count, height
            count += 1
    for v in voxels:
        top = v
        while basin[top] < 0:
            top = uphill[top]
        while basin[v] < 0:
            basin[v] = basin[top]
            v = uphill[v]
    return basin, peaks[:count]


@njit(cache=True, nogil=True)
def _passes(
    r: np.ndarray,
    voxels: np.ndarray,
    steps: tuple[int, int, int],
    basin: np.ndarray,
    lowest: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of touching basins and the height at which they touch, if it could join them."""
    pairs = np.empty((3 * len(voxels), 2), np.int32)
    heights = np.empty(3 * len(voxels), np.float32)
    count = 0
    for v in voxels:
        for step in steps:
            a, b = basin[v], basin[v + step]
            if a != b and b >= 0 and (r[v] > 0) == (r[v + step] > 0):
                height = min(abs(r[v]), abs(r[v + step]))
                if height >= min(lowest[a], lowest[b]):
                    pairs[count, 0], pairs[count, 1], heights[count] = a, b, height
                    count += 1
    return pairs[:count], heights[:count]


@njit(cache=True, nogil=True)
def _merge(pairs: np.ndarray, heights: np.ndarray, peaks: np.ndarray, dip: float) -> np.ndarray:
    """The basin that each ends up in, taking the passes from the highest down."""
    owner = np.arange(len(peaks))
    for i in range(len(pairs)):
        a, b = _root(owner, pairs[i, 0]), _root(owner, pairs[i, 1])
        low, high = (a, b) if peaks[a] < peaks[b] else (b, a)
        if heights[i] >= (1 - dip) * peaks[low]:
            owner[low] = high
    for a in range(len(owner)):
        owner[a] = _root(owner, a)
    return owner


@njit(cache=True, nogil=True)
def _root(owner: np.ndarray, a: int) -> int:
    while owner[a] != a:
        owner[a] = owner[owner[a]]
        a = owner[a]
    return a


@njit(cache=True, nogil=True)
def _paint(
    labels: np.ndarray,
    r: np.ndarray,
    voxels: np.ndarray,
    basin: np.ndarray,
    names: np.ndarray,
    lowest: np.ndarray,
) -> None:
    for v in voxels:
        if abs(r[v]) >= lowest[basin[v]]:
            labels[v] = names[basin[v]]
