"""Where the head lies in a scan, and which scans lie elsewhere than the rest."""

import base64
from collections.abc import Mapping

import numpy as np

from voxelgram.cohort.scan import RawScan

VOLUMES_SEEN = 16
SAMPLES = 16  # on each axis, at most
PLAINLY = 0.1  # of the usual outline
TIMES_USUAL = 3
SPARSE = 0.05  # of the grid; maps that fill less, such as lesions, have no common outline
MISALIGNED, CROPPED = "not aligned with the others", "missing part of the brain"
SCATTERED = "the heads lie in different places, as if not in template space"


def foreground(series: np.ndarray, slope: float = 1.0, intercept: float = 0.0) -> np.ndarray:
    """The voxels of one (x, y, z, time) scan that vary and stand out from the box's edges.

    A voxel's strength is its root mean square: its mean in a raw scan, its noise in a de-meaned.
    """
    seen = series[..., :: max(1, series.shape[-1] // VOLUMES_SEEN)].astype(np.float32)
    seen = np.nan_to_num(seen, copy=False)
    varying = (seen != seen[..., :1]).any(axis=-1)
    seen = seen * np.float32(slope) + np.float32(intercept)
    strength = np.sqrt(np.einsum("xyzt,xyzt->xyz", seen, seen) / seen.shape[-1])
    if not varying.any() or varying.shape[1:] == (1, 1):  # a list of regions has no air
        return varying
    faces = sum(np.isin(axis, (0, axis.max())) for axis in np.indices(strength.shape, sparse=True))
    air, brain = np.median(strength[faces >= 2]), np.percentile(strength[varying], 95)
    if brain < 2 * air:  # no background to speak of
        return varying
    # Padding with zeros hides the air's level, so a tenth of the brain's mean counts as air too.
    floor = 0.1 * np.percentile(np.abs(seen.mean(axis=-1))[varying], 95)
    return varying & (strength > max(np.sqrt(air * brain), floor))


def outline_of(raw: RawScan) -> str:
    """A bit for each of a few thousand voxels, which is set inside the head."""
    steps = [-(-size // SAMPLES) for size in raw.values.shape[:3]]
    some = raw.values[tuple(slice(step // 2, None, step) for step in steps)]
    if raw.tr:
        inside = foreground(some, raw.slope[0], raw.intercept[0])
    else:
        maps = np.nan_to_num(some * np.array(raw.slope) + np.array(raw.intercept))
        strength = np.abs(maps).sum(axis=-1)
        is_signed = maps.min() < -0.1 * maps.max()  # a statistic is near zero in the brain too
        inside = strength > (0 if is_signed else 0.1 * np.percentile(strength, 99))
    return base64.b64encode(np.packbits(inside).tobytes()).decode()


def misplaced(outlines: Mapping[str, str]) -> dict[str, str]:
    """The scans whose outline is plainly not the usual one, each with what is wrong."""
    if len(outlines) < 3:
        return {}
    packed = [np.frombuffer(base64.b64decode(own), np.uint8) for own in outlines.values()]
    inside = np.unpackbits(np.array(packed), axis=1).view(bool)
    usual = inside.mean(axis=0) >= 0.5
    if usual.mean() < SPARSE:
        return {}
    missing, extra = ((own.sum(axis=1) / usual.sum()) for own in (usual & ~inside, inside & ~usual))
    moved = np.minimum(missing, extra)
    if np.median(moved) > PLAINLY:
        return {name: SCATTERED for name, own in zip(outlines, moved, strict=True) if own > PLAINLY}
    names, found = np.array(list(outlines), object), dict[str, str]()
    for reason, shares in ((CROPPED, missing), (MISALIGNED, moved)):
        found |= dict.fromkeys(
            names[shares > max(PLAINLY, TIMES_USUAL * np.median(shares))], reason
        )
    return found
