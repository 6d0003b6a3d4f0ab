"""Trace a lazy array back to the stored scans that it was made from.

Passes read the store directly, so they must know that an array still is what the store holds.
The trace rides in the array's encoding, and counts only while Dask's graph confirms it.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import dask.array as da
import xarray as xr

from voxelgram.cohort.grid import Grid
from voxelgram.cohort.scan import StoredScan

KEY = "voxelgram_origin"
SELECTIONS = ("getitem-", "shuffle-", "rechunk-")


@dataclass(frozen=True, repr=False)
class Origin:
    scans: tuple[StoredScan, ...]
    grid: Grid
    tissues: list[str] | None
    steps: dict[str, Any] = field(default_factory=dict)  # the signal steps applied since, in order
    layers: frozenset[str] = frozenset()
    axes: dict[str, Any] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict) -> "Origin":
        return self  # xarray copies encodings freely


def _axes(array: xr.DataArray) -> dict[str, Any]:
    return {str(dim): array.get_index(dim) for dim in array.dims if dim != "subject"}


def mark(array: xr.DataArray, origin: Origin) -> xr.DataArray:
    array.encoding[KEY] = replace(
        origin, layers=frozenset(array.data.dask.layers), axes=_axes(array)
    )
    return array


def trace(array: xr.DataArray) -> Origin | None:
    """The origin of `array`, if it was only cut along `subject` since it was marked."""
    origin = array.encoding.get(KEY)
    if origin is None or not isinstance(array.data, da.Array) or "digest" not in array.coords:
        return None
    layers, axes = set(array.data.dask.layers), _axes(array)
    unchanged = (
        "subject" in array.dims
        and layers >= origin.layers
        and all(name.startswith(SELECTIONS) for name in layers - origin.layers)
        and axes.keys() == origin.axes.keys()
        and all(index.equals(origin.axes[dim]) for dim, index in axes.items())
    )
    if not unchanged:
        return None
    by_digest = {scan.digest: scan for scan in origin.scans}
    return replace(origin, scans=tuple(by_digest[digest] for digest in array["digest"].values))
