"""Write a store from NumPy arrays or an xarray object."""

import re
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from voxelgram.cluster import open_console
from voxelgram.cohort.columns import CLASHING, as_label
from voxelgram.cohort.dataset import IMAGES, MOTION, SPACE, array_grid, even_step, open_cohort
from voxelgram.cohort.find import ONE_MAP
from voxelgram.cohort.grid import Grid
from voxelgram.cohort.ids import loose_id
from voxelgram.cohort.images import require_within_limits
from voxelgram.cohort.location import local
from voxelgram.cohort.manifest import Entry, Manifest
from voxelgram.cohort.scan import RawScan
from voxelgram.cohort.sidecars import plausible_tr
from voxelgram.cohort.sources import Problems
from voxelgram.cohort.table import Table, TableSource, read_table
from voxelgram.cohort.writer import Incoming, add_scans, existing_manifest, forget, with_rows
from voxelgram.errors import VoxelgramError, listing
from voxelgram.files import locked

# A plain array's dimensions, by their count and by whether it has a TR.
DIMENSIONS = {
    (4, True): (*SPACE, "time"),
    (2, True): ("time", "region"),
    (4, False): (*SPACE, "tissue"),
    (3, False): SPACE,
    (1, False): ("region",),
}


def from_arrays(
    scans: Any,
    *,
    out: str | Path,
    table: TableSource | None = None,
    id_column: str | None = None,
    subjects: Sequence[object] | None = None,
    tr: float | Sequence[float] | None = None,
    affine: np.ndarray | None = None,
    tissues: Sequence[str] | None = None,
    quiet: bool = False,
) -> xr.Dataset:
    """Write scans that are in memory, or lazy, into the store `out`, and open it.

    Calling it again adds subjects, and replaces the scans of those that the store has.

    Parameters
    ----------
    scans
        A mapping from IDs to arrays, or a list or array of them with `subjects`. With a `tr`, each
        is (x, y, z, time) or (time, region). Without, it is (x, y, z), (x, y, z, tissue) with
        `tissues`, or (region,). A DataArray has `subject` and those dimensions in any order, and
        may bring `tr` and `affine` itself. A Dataset also brings its table.
    subjects
        An ID for each scan. One that repeats is a subject with several scans.
    tr
        In seconds: one for all scans, or one for each.
    affine
        From voxels to mm, for scans on a voxel grid.
    """
    out, rows = local(out), None if table is None else read_table(table, id_column)
    if isinstance(scans, xr.Dataset):
        scans, rows = _images_of(scans), rows or _table_of(scans)
    arrays = _labelled(scans, subjects, tr, tissues)
    names = [as_label(own["subject"].item()) for own in arrays]
    people = [as_label(own.coords.get("participant", own["subject"]).item()) for own in arrays]
    counts, seen = Counter(names), Counter[str]()
    problems, incoming = Problems(), []
    with locked(out, "ingest"):
        manifest = existing_manifest(out)
        for name, person, array in zip(names, people, arrays, strict=True):
            seen[name] += 1
            name += f"_run-{seen[name]}" * (counts[name] > 1)
            with problems.noted():
                grid, maps = _kind(name, array, affine)
                manifest = manifest or Manifest(str(out), grid, maps)
                incoming.append(_incoming(name, person, array, grid, maps, manifest))
        problems.refuse()
        assert manifest
        rows, console = manifest.merged(rows), open_console(quiet)
        unmatched = with_rows([item.entry for item in incoming], rows, console)
        add_scans(manifest, incoming, rows, unmatched, console)
        written = [name for name, own in zip(names, people, strict=True) if own not in unmatched]
        if replaced := _replaced(manifest, incoming, written):
            forget(manifest, replaced)
    return open_cohort(out)


def _replaced(manifest: Manifest, incoming: Sequence[Incoming], given: Sequence[str]) -> list[str]:
    """The earlier arrays of IDs that now have another number of scans."""
    tokens, ids = {item.entry.source[0][1] for item in incoming}, set(map(loose_id, given))
    return [
        name
        for name, entry in manifest.entries.items()
        if entry.source[0][0] == "array"
        and entry.source[0][1] not in tokens
        and loose_id(re.sub(r"_run-\d+$", "", name)) in ids
    ]


def _images_of(cohort: xr.Dataset) -> xr.DataArray:
    names = [name for name, own in cohort.data_vars.items() if own.ndim > 1]
    if len(names) != 1:
        raise VoxelgramError(f"Expected one variable of scans, such as {IMAGES[0]}; found {names}.")
    facts = {name: cohort[name] for name in ("tr", MOTION) if name in cohort}
    return cohort[names[0]].assign_coords(facts).assign_attrs(cohort.attrs | cohort[names[0]].attrs)


def _table_of(cohort: xr.Dataset) -> Table | None:
    columns = {
        str(name).removesuffix(CLASHING): own.values
        for name, own in cohort.data_vars.items()
        if own.dims == ("subject",) and name not in ("tr", MOTION)
    }
    ids = map(as_label, cohort.coords.get("participant", cohort["subject"]).values)
    frame = pd.DataFrame({**columns, "participant_id": list(ids)})
    return read_table(frame, "participant_id") if columns else None


def _labelled(
    scans: Any, subjects: Sequence[object] | None, tr: Any, tissues: Sequence[str] | None
) -> list[xr.DataArray]:
    """Each scan with named dimensions, its `subject` and any `tr`."""
    if isinstance(scans, xr.DataArray):
        if "subject" not in scans.dims:
            raise VoxelgramError(f"The array needs a dimension `subject`, and has {scans.dims}.")
        subjects = scans.coords["subject"].values if "subject" in scans.coords else subjects
        scans = scans.transpose("subject", ...)
    elif isinstance(scans, Mapping):
        subjects, scans = list(scans), list(scans.values())
    if subjects is None or not 0 < len(subjects) == len(scans):
        raise VoxelgramError(f"Give subjects=, with an ID for each of the {len(scans)} scans.")
    if np.size(tr) not in (1, len(scans)):
        raise VoxelgramError(f"Give one tr, or one for each of the {len(scans)} scans.")
    found = []
    for subject, scan, own in zip(subjects, scans, np.broadcast_to(tr, len(scans)), strict=True):
        if isinstance(scan, pd.DataFrame):
            scan = xr.DataArray(scan, dims=("time", "region"))
        elif not isinstance(scan, xr.DataArray):
            dims = DIMENSIONS.get((np.ndim(scan), own is not None))
            if not dims or ("tissue" in dims and len(tissues or ()) != np.shape(scan)[-1]):
                raise VoxelgramError(
                    f"Scan {subject} has the shape {np.shape(scan)}. With tr=, it must be "
                    "(x, y, z, time) or (time, region); without, (x, y, z), (region,), or "
                    "(x, y, z, tissue) with a name for each in tissues=."
                )
            scan = xr.DataArray(scan, dims=dims)
        if own is None and "time" in scan.coords and "tr" in scan.coords:  # it may be strided
            units = {"volumes": scan["tr"].item(), "s": 1}.get(scan["time"].attrs.get("units", ""))
            own = units and units * even_step(scan["time"])
        facts = {"tr": own, "tissue": list(tissues) if tissues and "tissue" in scan.dims else None}
        given = {name: value for name, value in facts.items() if value is not None}
        found.append(scan.assign_coords(given | {"subject": subject}))
    return found


def _kind(name: str, scan: xr.DataArray, affine: Any) -> tuple[Grid, list[str] | None]:
    """The scan's grid, and its tissues unless it is a series."""
    space = [dim for dim in scan.dims if dim not in ("time", "tissue")]
    if {"time", "tissue"} <= set(scan.dims) or not (len(space) == 1 or set(space) == set(SPACE)):
        raise VoxelgramError(
            f"Scan {name} has {scan.dims}; expected x, y, z or one dimension of regions, "
            "and either time or tissue."
        )
    if scan.dtype.kind not in "biuf":
        raise VoxelgramError(f"Scan {name} holds {scan.dtype}, not real numbers.")
    if len(space) == 1:
        grid = Grid.of_regions([as_label(own) for own in scan[space[0]].values.tolist()])
    elif affine is None and not ("affine" in scan.attrs or "region" in scan.coords):
        raise VoxelgramError(f"Scan {name} needs affine=, the 4 x 4 matrix from voxels to mm.")
    else:
        grid = array_grid(scan if affine is None else scan.assign_attrs(affine=affine))
    require_within_limits(f"Scan {name}", grid, scan.sizes.get("time", 1), scan.dtype.itemsize)
    if "time" in scan.dims:
        return grid, None
    return grid, sorted(map(str, scan["tissue"].values)) if "tissue" in scan.dims else [ONE_MAP]


def _incoming(
    name: str, person: str, scan: xr.DataArray, grid: Grid, maps: list[str] | None, held: Manifest
) -> Incoming:
    if not grid.matches(held.grid):
        raise VoxelgramError(f"Scan {name} has {grid.unlike(held.grid)}.")
    if maps != held.tissues:
        found, wanted = (listing(own or ["a series"]) for own in (maps, held.tissues))
        raise VoxelgramError(f"Scan {name} has {found}; expected {wanted}.")
    facts = {key: own.item() for key, own in scan.coords.items() if not own.ndim}
    tr = None if maps else plausible_tr(facts.get("tr"), f"Scan {name}", "tr= in seconds")
    if "tissue" in scan.dims:
        scan = scan.isel(tissue=np.argsort([str(own) for own in scan["tissue"].values]))
    elif "time" in scan.dims:
        scan = scan.isel(time=slice(facts.get("n_volumes")))
    # No file says whether an array has changed, so it is always written.
    entry = Entry(person, facts.get("scan_session") or None, [["array", uuid.uuid4().hex]])
    return Incoming(name, entry, partial(_raw, scan, grid, tr, facts.get(MOTION)))


def _raw(scan: xr.DataArray, grid: Grid, tr: float | None, mean_fd: float | None) -> RawScan:
    order = (*SPACE, ..., "time", "tissue")
    values = scan.transpose(*order, missing_dims="ignore").values.reshape(*grid.shape, -1)
    exact = np.promote_types(values.dtype, np.float32 if values.dtype.kind == "f" else np.uint8)
    while tr and values.shape[-1] > 1 and np.isnan(values[..., -1]).all():  # it was padded
        values = values[..., :-1]
    return RawScan(
        values.astype(exact, copy=False), tr, mean_fd=None if pd.isna(mean_fd) else mean_fd
    )
