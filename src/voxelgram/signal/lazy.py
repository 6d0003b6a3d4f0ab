"""Each signal step on its own, lazily, from a DataArray to a DataArray."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import dask
import numpy as np
import scipy.fft
import xarray as xr

from voxelgram.cohort.dataset import SPACE, array_grid, voxel_coordinates
from voxelgram.cohort.grid import Grid
from voxelgram.cohort.origin import mark, trace
from voxelgram.cohort.outline import foreground
from voxelgram.errors import VoxelgramError
from voxelgram.signal import intensity, masking
from voxelgram.signal.space import Resampling
from voxelgram.signal.timing import TimeGrid, frequency_bins

# The order in which a pass applies the steps. Resampling in time commutes with averaging.
STAGES = {"smooth": 0, "average": 1, "resample": 1, "normalize": 2, "mask": 3, "spectrum": 4}


def smooth(scans: xr.DataArray, fwhm: float) -> xr.DataArray:
    """Gaussian smoothing, with the full width at half maximum in mm."""
    space = Resampling(_grid(scans), smooth_fwhm=fwhm)
    return _traced(scans, _resampled(scans, space), "smooth", fwhm)


def average(scans: xr.DataArray, k: int) -> xr.DataArray:
    """The means of k x k x k blocks, without the partial blocks at the far edges."""
    return _traced(scans, _resampled(scans, Resampling(_grid(scans), k)), "average", k)


def resample(
    scans: xr.DataArray, *, duration: float | None = None, sample_period: float | None = None
) -> xr.DataArray:
    """Cut every series to `duration` and interpolate it linearly, holding the last sample.

    The default duration is the shortest scan's. The default period is the TR where all scans
    share one, else 0.5 s. `scans` needs the coordinate `tr`, and `n_volumes` if it is padded.
    """
    _require_array(scans)
    if "tr" not in scans.coords or "time" not in scans.dims:
        raise VoxelgramError("Resampling needs a `time` dimension and a `tr` coordinate.")
    trs = np.atleast_1d(scans["tr"]).tolist()
    lengths = np.broadcast_to(scans.coords.get("n_volumes", scans.sizes["time"]), len(trs))
    lengths = np.minimum(lengths, scans.sizes["time"]).tolist()
    time = TimeGrid.common(trs, lengths, duration, sample_period)
    time.require_long_enough(np.atleast_1d(scans["subject"]).tolist(), trs, lengths)

    def interpolate(series: np.ndarray, tr: float) -> np.ndarray:
        weights = time.interpolation(tr)
        return series[..., : weights.shape[1]] @ weights.T

    core = [dim for dim in scans.dims if dim not in ("subject", "time")]
    result = _each_scan(interpolate, scans, [*core, "time"], {"time": len(time.times)}, scans["tr"])
    result = result.assign_coords(
        time=("time", time.times, {"units": "s"}),
        tr=xr.full_like(scans["tr"], time.period),
        n_volumes=xr.full_like(scans["tr"], len(time.times), dtype=int),
    )
    return _traced(scans, result, "resample", time)


def normalize(scans: xr.DataArray, method: str = "zn2") -> xr.DataArray:
    """`zn2`: z-score each whole scan; `zscore`: each voxel; `psc`: percent signal change."""
    intensity.check_normalization(method)
    require_one_length(scans)
    if method == "none":
        return scans

    def rescale(series: np.ndarray, name: str) -> np.ndarray:
        offsets = series - series[..., :1]  # exactly zero in constant voxels
        means, variances = series[..., 0] + offsets.mean(axis=-1), offsets.var(axis=-1)
        if method == "zn2":
            mean, deviation = intensity.scan_statistics(means, variances)
            return (series - mean) * intensity.reciprocal(deviation)
        if method == "psc":
            intensity.require_baseline(name, means, variances)
        return (series - means[..., None]) * intensity.voxel_scale(method, means, variances)[
            ..., None
        ]

    core = [dim for dim in scans.dims if dim not in ("subject", "time")]
    result = _each_scan(rescale, scans, [*core, "time"], {}, scans["subject"])
    return _traced(scans, result, "normalize", method)


def apply_mask(scans: xr.DataArray, mask: masking.MaskSource = None) -> xr.DataArray:
    """Keep the brain's voxels, along a dimension `voxel` with the coordinates x, y and z.

    `mask` is a file, an image or an array. Without one it is found from up to 32 of the scans,
    which are read at once; where they come from a store, as they were before any step.
    """
    space, origin = Resampling(_grid(scans)), trace(scans)
    if origin:
        space = Resampling(origin.grid, origin.steps.get("average", 1))
    if mask is not None:
        inside = masking.given_mask(mask, space)
    elif "time" not in scans.dims:
        raise VoxelgramError("An automatic mask needs series. Give a mask for 3D maps.")
    else:
        votes = masking.stored_votes(origin.scans) if origin else _array_votes(scans)
        inside = masking.coarsen_mask(masking.majority(dask.compute(*votes)), space)
    last = [dim for dim in scans.dims if dim not in ("subject", *SPACE)]
    sizes = {"voxel": int(inside.sum())}
    result = _each_scan(lambda v: v[inside], scans, [*SPACE, *last], sizes, out=["voxel", *last])
    result.coords.update({d: ("voxel", i) for d, i in zip(SPACE, inside.nonzero(), strict=True)})
    return _traced(scans, result, "mask", inside)


def spectrum(scans: xr.DataArray) -> xr.DataArray:
    """FFT magnitudes along `time`, from DC up: 370 points give 185 bins of `frequency`."""
    require_one_length(scans)
    points = scans.sizes["time"]
    bins = frequency_bins(points)
    result = _each_scan(
        lambda series: np.abs(scipy.fft.rfft(series)[..., :bins]),
        scans,
        ["time"],
        {"frequency": bins},
        out=["frequency"],
    )
    if "tr" in scans.coords:
        hertz = scipy.fft.rfftfreq(points, float(scans["tr"].max()))[:bins]
        result.coords["frequency"] = ("frequency", hertz, {"units": "Hz"})
    return _traced(scans, result, "spectrum", True)


def require_one_length(scans: xr.DataArray) -> None:
    _require_array(scans)
    if "time" not in scans.dims:
        raise VoxelgramError("This step needs series, with a `time` dimension.")
    padded = "n_volumes" in scans.coords and (scans["n_volumes"] < scans.sizes["time"]).any()
    if padded or ("tr" in scans.coords and np.ptp(scans["tr"].values) > 0):
        raise VoxelgramError("The scans differ in length or TR. Call vg.signal.resample first.")


def _require_array(scans: object) -> None:
    if not isinstance(scans, xr.DataArray):
        raise VoxelgramError(
            f"Expected a DataArray such as cohort.bold, not a {type(scans).__name__}."
        )


def _grid(scans: xr.DataArray) -> Grid:
    _require_array(scans)
    if not set(SPACE) <= set(scans.dims):
        raise VoxelgramError(f"This step needs the dimensions x, y and z, not {scans.dims}.")
    return array_grid(scans)


def _resampled(scans: xr.DataArray, space: Resampling) -> xr.DataArray:
    last = [dim for dim in scans.dims if dim not in ("subject", *SPACE)]
    sizes = dict(zip(SPACE, space.grid.shape, strict=True))
    result = _each_scan(space.apply_whole, scans, [*SPACE, *last], sizes)
    result.coords.update(voxel_coordinates(space.grid))
    return result.assign_attrs(affine=space.grid.affine.tolist())


def _array_votes(scans: xr.DataArray) -> list:
    scans = scans.transpose("subject", *SPACE, "time")
    lengths = scans.coords.get(
        "n_volumes", xr.full_like(scans["subject"], scans.sizes["time"], int)
    )
    keys = [dask.base.tokenize(str(name)) for name in scans["subject"].values]
    vote = dask.delayed(foreground)
    return [vote(scans.data[i, ..., : int(lengths[i])]) for i in masking.voters(keys)]


def _each_scan(
    step: Callable[..., np.ndarray],
    scans: xr.DataArray,
    core: list[Any],
    new_sizes: dict[str, int],
    *per_scan: xr.DataArray,
    out: list[Any] | None = None,
) -> xr.DataArray:
    """Apply `step` in float64 to the `core` dimensions, which become `out`."""
    dtype = np.result_type(scans.dtype, np.float32)

    def on_block(block: np.ndarray, *values: np.ndarray) -> np.ndarray:
        if not per_scan and len(core) == 1:
            return step(block.astype(float)).astype(dtype)
        outer = block.shape[: block.ndim - len(core)]
        results = [
            step(block[i].astype(float), *(np.broadcast_to(v, outer)[i] for v in values)).astype(
                dtype
            )
            for i in np.ndindex(outer)
        ]
        return np.reshape(results, (*outer, *results[0].shape))

    result = xr.apply_ufunc(
        on_block,
        scans.copy(data=scans.variable.chunk(dict.fromkeys(core, -1)).data),  # coords stay loaded
        *(xr.Variable(values.dims, np.array(values.values.tolist())) for values in per_scan),
        input_core_dims=[core, *[[]] * len(per_scan)],
        output_core_dims=[out or core],
        exclude_dims=set(new_sizes) & set(core),
        dask="parallelized",
        dask_gufunc_kwargs={"output_sizes": new_sizes, "meta": np.empty(0, dtype)},
    )
    return result.assign_attrs(scans.attrs)


def _traced(before: xr.DataArray, after: xr.DataArray, step: str, setting: object) -> xr.DataArray:
    """Record the step, so that `gram` can still read the store directly."""
    origin = trace(before)
    if origin and step not in origin.steps and all(STAGES[s] <= STAGES[step] for s in origin.steps):
        return mark(after, replace(origin, steps={**origin.steps, step: setting}))
    return after
