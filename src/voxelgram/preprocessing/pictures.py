"""Slices through the template's space, with outlines, to judge a scan by eye."""

import io

import numpy as np
from matplotlib.image import imsave
from scipy.ndimage import binary_erosion

from voxelgram.preprocessing.volume import Volume

# For each slice: the axis that it cuts, and where, as a share of the brain's extent.
CUTS = [(0, 0.3), (0, 0.55), (1, 0.35), (1, 0.6), (2, 0.35), (2, 0.55), (2, 0.75)]
PIXEL_MM, SIDE_MM = 1.0, 200
RED, CYAN = (1.0, 0.25, 0.2), (0.1, 0.85, 0.95)
TISSUE_COLOURS = np.array([[0.85, 0.45, 0.1], [0.95, 0.95, 0.9], [0.1, 0.4, 0.8]])


def slice_points(bounds: np.ndarray) -> np.ndarray:
    """(rows, columns, 3): the slices side by side, with the subject's left on the left."""
    steps = np.arange(-SIDE_MM / 2, SIDE_MM / 2, PIXEL_MM)
    slices = []
    for axis, share in CUTS:
        across, up = (other for other in range(3) if other != axis)
        wide = steps[np.abs(steps) < np.ptp(bounds[:, across]) / 2 + 10]
        points = np.tile(bounds.mean(axis=0), (len(steps), len(wide), 1))
        points[..., axis] = bounds[0, axis] + share * np.ptp(bounds[:, axis])
        points[..., across] += wide
        points[..., up] -= steps[:, None]
        slices.append(points)
    return np.hstack(slices).astype(np.float32)


def outlined(values: np.ndarray, brain: np.ndarray, white: np.ndarray) -> np.ndarray:
    """In grey, under the outlines of the brain and of the white matter."""
    top = np.percentile(values[brain > 0.5], 99) or 1
    pixels = np.clip(values / top, 0, 1)[..., None].repeat(3, axis=-1)
    for inside, colour in ((white > 0.5, RED), (brain > 0.5, CYAN)):
        edge = inside & ~binary_erosion(inside)
        pixels[edge] = 0.3 * pixels[edge] + 0.7 * np.array(colour)
    return pixels


def painted(tissues: list[Volume], points: np.ndarray) -> np.ndarray:
    return np.clip(np.stack([own.at(points) for own in tissues], axis=-1) @ TISSUE_COLOURS, 0, 1)


def as_png(*rows: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    imsave(buffer, np.vstack(rows), format="png", pil_kwargs={"compress_level": 3})
    return buffer.getvalue()
