"""Open a store, or a table alone, as a lazy xarray Dataset."""

import warnings
from dataclasses import dataclass
from itertools import groupby
from typing import TypeAlias

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.base import tokenize

from voxelgram.cohort.columns import CLASHING, interpret
from voxelgram.cohort.grid import Grid
from voxelgram.cohort.ids import match_ids
from voxelgram.cohort.manifest import FORMAT_VERSION, Manifest
from voxelgram.cohort.origin import Origin, mark, trace
from voxelgram.cohort.outline import misplaced
from voxelgram.cohort.scan import StoredScan
from voxelgram.cohort.table import Table, TableSource, is_table, read_table
from voxelgram.errors import VoxelgramError, listing

CohortSource: TypeAlias = TableSource | xr.Dataset

IMAGES = ("bold", "maps")
SPACE = ("x", "y", "z")
MOTION = "mean_fd"
OF_A_SCAN = ("subject", "participant", "scan_session", "tr", "n_volumes", "digest")
RESERVED = (*IMAGES, *SPACE, "time", "tissue", *OF_A_SCAN)


def open_cohort(source: CohortSource, *, id_column: str | None = None) -> xr.Dataset:
    """Open a store or a table as a lazy Dataset, with one `subject` entry for each scan.

    ==============  ===========================  ==================================================
    `bold`          subject, x, y, z, time       4D series, NaN past the end of each scan
    `maps`          subject, x, y, z, tissue     3D maps, in place of `bold`
    `subject`       coordinate                   the ID, plus session and run if anyone has several
    `participant`   coordinate on subject        the ID, as the table writes it
    `scan_session`  coordinate on subject        the session in the file's name, or ""
    `tr`            coordinate on subject        seconds between volumes
    `n_volumes`     coordinate on subject        the scan's length
    `digest`        coordinate on subject        a hash of the scan's content
    `region`        coordinate on x              its name, for scans with no voxel grid
    `mean_fd`       variable on subject          mean framewise displacement in mm, where known
    other columns   variables on subject         floats or text, NaN where missing
    ==============  ===========================  ==================================================

    `attrs` holds the `affine`, who was `left_out`, and which scans look `misplaced`. `.sel()` and
    `.isel()` on `subject` make sub-cohorts. A column whose name is taken gets the suffix `_column`.
    """
    if isinstance(source, xr.Dataset):
        if "subject" not in source.dims or "participant" not in source.coords:
            raise VoxelgramError(
                "Expected a Dataset from open_cohort, with its subject dimension. "
                "vg.from_arrays makes one from your own."
            )
        return source
    if is_table(source):
        return _from_table(read_table(source, id_column))
    return _from_store(Manifest.load(str(source)))


def phenotype_table(cohort: xr.Dataset) -> pd.DataFrame:
    """Every variable and coordinate that has one value a scan."""
    names = [name for name, variable in cohort.variables.items() if variable.dims == ("subject",)]
    return pd.DataFrame({name: cohort[name].values for name in names})


def stored_scans(cohort: xr.Dataset) -> Origin | None:
    """The scans behind a cohort, or None for a table alone."""
    name = next((name for name in IMAGES if name in cohort), None)
    if name is None:
        return None
    origin = trace(cohort[name])
    if origin is None or origin.steps:
        raise VoxelgramError(
            f"`{name}` was changed after open_cohort, and a study reads the store itself. "
            "Select subjects with .sel() or .isel(), and voxels or time with the study's options, "
            "or write the changed scans to a store with vg.from_arrays."
        )
    return origin


def array_grid(scans: xr.DataArray) -> Grid:
    """Of an array with the dimensions x, y and z."""
    if "region" in scans.coords:
        runs = groupby(scans["region"].values.tolist())
        return Grid.of_parts([(name, len(list(run))) for name, run in runs])
    affine = np.array(scans.attrs.get("affine", np.eye(4)), dtype=float)
    if affine.shape != (4, 4):
        raise VoxelgramError(f"An affine is a 4 x 4 matrix, and this has the shape {affine.shape}.")
    for axis, dim in enumerate(SPACE):
        if scans[dim].attrs.get("units") == "voxels":  # it may have been cropped or strided since
            affine[:, 3] += affine[:, axis] * scans[dim].values[0]
            affine[:, axis] *= even_step(scans[dim])
    return Grid(tuple(scans.sizes[dim] for dim in SPACE), affine)


def voxel_coordinates(grid: Grid) -> dict[str, tuple]:
    sizes = zip(SPACE, grid.shape, strict=True)
    return {dim: (dim, np.arange(size), {"units": "voxels"}) for dim, size in sizes}


def even_step(coordinate: xr.DataArray) -> float:
    steps = np.diff(coordinate) if coordinate.size > 1 else np.ones(1)
    if not np.allclose(steps, steps[0]):
        raise VoxelgramError(f"The scans have gaps along {coordinate.name}. Keep even steps.")
    return float(steps[0])


def visit_table(cohort: xr.Dataset) -> pd.DataFrame:
    """A row for each visit of the cohort's subjects, whether or not it has a scan."""
    if not (session := cohort.attrs.get("session_column")):
        raise VoxelgramError("Visits need a table with a row for each, and a column session_id.")
    scans = phenotype_table(cohort)
    if "store" not in cohort.attrs:
        return scans
    manifest = Manifest.load(cohort.attrs["store"])
    assert manifest.table
    stored = phenotype_table(_from_store(manifest).sel(subject=cohort["subject"]))
    if changed := [
        name for name in stored if name in scans and not stored[name].equals(scans[name])
    ]:
        raise VoxelgramError(
            f"Visits come from the store's table, so changes to {listing(changed)} would be lost. "
            "Ingest again with the changed table."
        )
    visits = phenotype_table(_from_table(manifest.table))
    return visits[visits["participant"].isin(scans["participant"]) & visits[session].notna()]


def _variable_name(column: str) -> str:
    return column + CLASHING if column in RESERVED else column


def _dataset(
    labels: list[str],
    participants: list[str],
    sessions: list[str],
    cells: pd.DataFrame,
    table: Table,
) -> xr.Dataset:
    columns = {
        _variable_name(name): ("subject", interpret(cells[name]).to_numpy()) for name in cells
    }
    texts = {"subject": labels, "participant": participants, "scan_session": sessions}
    coords = {name: ("subject", np.array(values, dtype=object)) for name, values in texts.items()}
    cohort = xr.Dataset(columns, coords, {"left_out": {}})
    if table.session_column:
        cohort.attrs["session_column"] = _variable_name(table.session_column)
    return cohort


def _from_table(table: Table) -> xr.Dataset:
    labels = participants = list(table.cells.index)
    sessions = list(table.cells.get(table.session_column, [""] * len(labels)))
    if not table.cells.index.is_unique:
        labels = ["_".join(pair) for pair in zip(participants, sessions, strict=True)]
    return _dataset(labels, participants, sessions, table.cells.reset_index(drop=True), table)


def _from_store(manifest: Manifest) -> xr.Dataset:
    entries = {name: entry for name, entry in sorted(manifest.entries.items()) if entry.scan}
    scans = tuple(entry.scan for entry in entries.values() if entry.scan)
    left_out = {name: e.problem for name, e in manifest.entries.items() if not e.scan}
    if not scans:
        raise VoxelgramError(f"{manifest.store} has no complete scan. Run ingest again.")
    if left_out:
        message = f"Not written, so left out: {listing(left_out)}. Run ingest again."
        warnings.warn(message, stacklevel=3)

    table = manifest.table or Table(pd.DataFrame())
    table_id = match_ids((entry.subject for entry in manifest.entries.values()), table.cells.index)
    participants = [table_id.get(entry.subject, entry.subject) for entry in entries.values()]
    sessions = [entry.session for entry in entries.values()]
    labels = participants if len(set(participants)) == len(participants) else list(entries)
    cells = table.rows_of(zip(participants, sessions, strict=True))
    cohort = _dataset(labels, participants, [session or "" for session in sessions], cells, table)

    left_out |= dict.fromkeys(manifest.unmatched, "no row in the table")
    left_out |= manifest.flagged
    flagged = match_ids({name.partition("_")[0] for name in manifest.flagged}, table.cells.index)
    spare = table.cells.index.difference([*table_id.values(), *flagged.values()])
    left_out |= dict.fromkeys(spare, "no scan")
    affine = manifest.grid.affine.tolist()
    cohort.attrs.update(
        store=manifest.store, format=FORMAT_VERSION, affine=affine, left_out=left_out
    )
    outlines = {k: e.outline for k, e in zip(labels, entries.values(), strict=True) if e.outline}
    cohort.attrs["misplaced"] = misplaced(outlines)
    motion = np.array([entry.mean_fd for entry in entries.values()], float)
    if MOTION not in cohort and np.isfinite(motion).any():  # a column of the table's own stands
        cohort[MOTION] = ("subject", motion, {"units": "mm"})
    cohort.coords["digest"] = ("subject", np.array([scan.digest for scan in scans], dtype=object))
    values = _lazy_values(scans)
    cohort.coords.update(voxel_coordinates(manifest.grid))
    if manifest.grid.parts:
        cohort = cohort.rename({"region": "region" + CLASHING} if "region" in cohort else {})
        cohort.coords["region"] = ("x", np.array(manifest.grid.names, dtype=object))
    if manifest.tissues:
        name, last = "maps", "tissue"
        cohort.coords["tissue"] = manifest.tissues
    else:
        name, last = "bold", "time"
        cohort.coords["time"] = ("time", np.arange(values.shape[-1]), {"units": "volumes"})
        cohort.coords["tr"] = ("subject", [scan.tr for scan in scans], {"units": "s"})
        cohort.coords["n_volumes"] = ("subject", [scan.shape[-1] for scan in scans])
    cohort[name] = (("subject", *SPACE, last), values, {"affine": affine})
    cohort[name] = mark(cohort[name], Origin(scans, manifest.grid, manifest.tissues))
    return cohort


@dataclass(frozen=True)
class _PaddedScans:
    """The scans as one array, for Dask to slice."""

    scans: tuple[StoredScan, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    ndim: int = 5

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        # Dask may push steps and single positions down to here, so read the enclosing box.
        picked = [np.arange(size)[part] for size, part in zip(self.shape, key, strict=True)]
        subjects, xs = np.atleast_1d(picked[0]), np.atleast_1d(picked[1])
        out = np.full((len(subjects), len(xs), *self.shape[2:]), np.nan, self.dtype)
        for row, subject in zip(out, subjects if len(xs) else [], strict=False):
            scan = self.scans[subject]
            box = scan.read(slice(xs.min(), xs.max() + 1))[xs - xs.min()]
            row[..., : scan.shape[-1]] = scan.scaled(box, self.dtype)
        return out[(*(slice(None) if np.ndim(part) else 0 for part in picked[:2]), *key[2:])]


def _lazy_values(scans: tuple[StoredScan, ...]) -> da.Array:
    dtype = np.result_type(np.float32, *{scan.dtype for scan in scans})
    shape = (len(scans), *scans[0].shape[:3], max(scan.shape[-1] for scan in scans))
    return da.from_array(
        _PaddedScans(scans, shape, dtype),
        chunks=(1, "auto", -1, -1, -1),
        name=f"scans-{tokenize(scans[0].store, [scan.digest for scan in scans])}",
        fancy=False,
        meta=np.empty((0,) * 5, dtype),
    )
