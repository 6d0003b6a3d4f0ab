"""The mask and the brain maps, in slices."""

from typing import Any

import nibabel as nib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from voxelgram.report.figures import WIDTH, Figures
from voxelgram.report.findings import Findings


def _slices(
    axes: list[Axes],
    values: np.ndarray,
    outline: np.ndarray,
    cuts: np.ndarray,
    aspect: float,
    **style: Any,
) -> Any:
    for own, z in zip(axes, cuts, strict=True):
        own.imshow(outline[:, :, z].T, cmap="Greys", vmin=0, vmax=5, origin="lower", aspect=aspect)
        shown = np.ma.masked_equal(values[:, :, z].T, 0)
        image = own.imshow(shown, origin="lower", aspect=aspect, interpolation="nearest", **style)
        own.set_axis_off()
    return image


def brain_maps(study: Findings) -> Figures:
    if not isinstance(mask := study.details.get("mask"), nib.Nifti1Image):
        return

    def upright(image: Any) -> tuple[np.ndarray, np.ndarray]:
        turned = nib.as_closest_canonical(image)
        thinnest = int(np.argmin(turned.shape)) if 1 in turned.shape else 2
        return np.moveaxis(np.asarray(turned.dataobj), thinnest, 2), np.delete(
            turned.header.get_zooms(), thinnest
        )

    outline, mm = upright(mask)
    inside = np.flatnonzero(outline.any(axis=(0, 1)))
    cuts = np.unique(np.quantile(inside, np.linspace(0.15, 0.85, 7), method="nearest"))
    images = {"mask": outline, **{name: upright(image)[0] for name, image in study.maps.items()}}
    # A mask of everything says nothing, and fft+pca-st's maps may be those of fft.
    distinct = {values.tobytes(): name for name, values in reversed(images.items())}
    images = {
        k: v for k, v in images.items() if k in distinct.values() and not (k == "mask" and v.all())
    }
    if not images:
        return
    across = 1 if len(cuts) > 1 else 4  # maps that are one slice thick stand side by side
    down = -(-len(images) // across)
    figure = Figure((WIDTH, down * (1.45 if across == 1 else 2.1)), layout="constrained")
    for place, (name, values) in zip(
        figure.subfigures(down, across, squeeze=False).flat, images.items(), strict=False
    ):
        axes, top = (
            list(place.subplots(1, len(cuts), squeeze=False)[0]),
            float(np.abs(values).max()) or 1,
        )
        low = float(np.min(values[values != 0], initial=top))
        style = (
            {"cmap": "RdBu_r", "vmin": -top}
            if low < 0
            else {"cmap": "inferno", "vmin": min(low, top / 2)}
        )
        if name == "mask":
            style = {"cmap": "Blues", "vmin": -1}
        image = _slices(axes, values, outline, cuts, mm[1] / mm[0], vmax=top, **style)
        place.suptitle(name.replace("_", " "), fontsize=9, x=0.01, ha="left")
        bar = place.colorbar(image, ax=axes, shrink=0.8, aspect=10, format="%8.2g")
        bar.ax.tick_params(labelsize=7)
        bar.ax.set_visible(name != "mask")
    meaning = (
        "Frequency is the share of bags that selected a voxel; direction is how the prediction "
        "moves with more tissue."
        if "regression" in study.tasks
        else "Weights are what a linear model multiplies by, noise cancellation included. A "
        "pattern (Haufe et al. 2014) "
        "shows where the scans vary with its decision. Sensitivity is the size of a kernel "
        "model's gradient."
    )
    yield (
        figure,
        "Slices from the bottom up, with the subject's left on the left. "
        f"{meaning * bool(study.maps)}",
    )
