"""The Gram matrix of any DataArray."""

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask.delayed import Delayed

from voxelgram.cluster import current_resources, one_blas_thread
from voxelgram.cohort.origin import Origin, trace
from voxelgram.errors import VoxelgramError
from voxelgram.reduce.gram import grams
from voxelgram.reduce.graphs import even_slices, item, tree_sum
from voxelgram.reduce.products import Views
from voxelgram.reduce.survey import SERIES, SPECTRA, survey
from voxelgram.signal.lazy import require_one_length
from voxelgram.signal.pipeline import Pipeline, common_trs
from voxelgram.signal.space import Resampling
from voxelgram.signal.timing import TimeGrid

VALUES_PER_PRODUCT = 8192


def gram(x: xr.DataArray) -> xr.DataArray:
    """The lazy float64 matrix of inner products between subjects, over all other dimensions.

    Its dimensions are `subject` and `other_subject`. Distances taken from it stay accurate when
    the subjects share a large mean. An array from a store, cut only along `subject` and changed
    only by the steps of `vg.signal`, is read directly, and never up-sampled.
    """
    if not isinstance(x, xr.DataArray) or "subject" not in x.dims:
        raise VoxelgramError("gram takes a DataArray with a `subject` dimension, like cohort.bold.")
    if "time" in x.dims:
        require_one_length(x)
    origin = trace(x)
    total = _from_store(origin) if origin else _from_array(x)
    n, subjects = x.sizes["subject"], x["subject"].values
    return xr.DataArray(
        da.from_delayed(total, (n, n), float),
        coords={"subject": subjects, "other_subject": subjects},
        dims=("subject", "other_subject"),
        name="gram",
    )


def _from_store(origin: Origin) -> Delayed:
    scans, steps, resources = origin.scans, origin.steps, current_resources()
    space = Resampling(origin.grid, steps.get("average", 1), steps.get("smooth", 0))
    time = steps.get("resample")
    if time is None and (tr := scans[0].tr):
        time = TimeGrid(tr * scans[0].shape[-1], tr)
    pipeline = Pipeline(
        space,
        steps.get("mask", np.ones(space.grid.shape, bool)),
        time,
        steps.get("normalize", "none"),
        common_trs(scans),
        tuple(range(len(origin.tissues or []))),
    )
    statistics = survey(pipeline, scans, np.zeros(len(scans), int), [], resources).statistics
    domain = SPECTRA if "spectrum" in steps else SERIES
    found, _ = grams(pipeline, scans, statistics, Views({(domain, None): None}), resources)
    return item(found, (domain, None))


def _from_array(x: xr.DataArray) -> Delayed:
    data = x.transpose("subject", ...).data
    if not isinstance(data, da.Array):
        data = da.from_array(data, chunks=-1, name=False)  # no name, so no hashing of the values
    data = data.rechunk((-1, *["auto"] * (data.ndim - 1)))
    return tree_sum([dask.delayed(gram_block)(block) for block in data.to_delayed().ravel()])


@one_blas_thread()
def gram_block(block: np.ndarray) -> np.ndarray:
    """Multiply the differences from a typical subject, and put the rest back in float64."""
    rows = block.reshape(len(block), -1)
    dtype = np.result_type(rows, np.float32)
    total = np.zeros((len(rows), len(rows)))
    for part in even_slices(rows.shape[1], VALUES_PER_PRODUCT):
        reference = np.median(rows[:3, part], axis=0).astype(dtype)
        differences = rows[:, part] - reference
        with_reference = (differences @ reference).astype(float)
        with_reference += np.square(reference, dtype=float).sum() / 2
        total += differences @ differences.T
        total += with_reference[:, None] + with_reference
    return total
