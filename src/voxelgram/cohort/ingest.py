"""Check a set of scans and a table, and write them into a store."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack

import pandas as pd
import xarray as xr
from rich.console import Console

from voxelgram.cluster import ClusterOptions, connect, open_console
from voxelgram.cohort.columns import as_numbers, find_column
from voxelgram.cohort.dataset import open_cohort
from voxelgram.cohort.find import ScanFiles, find_scans, require_one_kind, require_plain_repeats
from voxelgram.cohort.grid import Grid
from voxelgram.cohort.ids import match_ids
from voxelgram.cohort.images import read_header
from voxelgram.cohort.location import is_url, local
from voxelgram.cohort.manifest import Entry, Manifest
from voxelgram.cohort.sidecars import Sidecars
from voxelgram.cohort.sources import (
    Expected,
    Problems,
    Source,
    commonest_grid,
    read_headers,
    usual_tissues,
)
from voxelgram.cohort.table import Table, TableSource, read_table, table_files
from voxelgram.cohort.writer import Incoming, add_scans, existing_manifest, with_rows
from voxelgram.errors import VoxelgramError, grouped, listing
from voxelgram.files import locked


def ingest(
    scans: str | Path | None = None,
    *,
    out: str | Path,
    table: TableSource | None = None,
    id_column: str | None = None,
    tr: float | None = None,
    tr_column: str | None = None,
    select: Mapping[str, str] | None = None,
    resample: bool | str | Path = False,
    time_axis: str | None = None,
    keep_flagged: bool = False,
    **where_to_run: Unpack[ClusterOptions],
) -> xr.Dataset:
    """Read scans and a phenotype table into the store `out`, and open it.

    Running it again adds new scans, finishes or repairs others, and applies a corrected table.

    Parameters
    ----------
    scans
        A BIDS or fMRIPrep folder, a flat folder, or a pattern with `{subject}` and optionally
        `{session}`, `{tissue}` and `*`. Without it, `table` is applied to the store.
    table
        A CSV, TSV or xlsx file, several of them, or a DataFrame. Scans without a row are listed
        and left out.
    id_column
        The table's column of subject IDs, where its name does not say so.
    tr, tr_column
        The repetition time in seconds, of all scans or of each, in place of sidecars and headers.
    select
        BIDS entities that choose among files, such as `{"task": "rest"}`.
    resample
        True to resample scans that are on another grid than most. An image or a store gives the
        grid for all.
    time_axis
        Whether the volumes are the "rows" or the "columns" of text files, if they do not show it.
    keep_flagged
        Also take the scans that `preprocess` flagged.
    """
    console = open_console(where_to_run.get("quiet", False))
    if scans is None:
        if any((tr, tr_column, select, resample, time_axis, keep_flagged)):
            raise VoxelgramError("--tr, --tr-column and the other options of scans need SCANS too.")
        return _apply_table(local(out), table, id_column, console)
    if not isinstance(scans, str | Path):
        raise VoxelgramError("ingest takes a folder or a pattern. For arrays, use vg.from_arrays.")
    out, sidecars = local(out), Sidecars()
    existing_manifest(out)  # refuses a folder that holds something else, before anything is made
    rows = None if table is None else read_table(table, id_column)
    ids = [] if rows is None else rows.cells.index
    found = find_scans(scans, ids, select or {}, table_files(table))
    with locked(out, "ingest"):
        held = existing_manifest(out)
        rows, earlier = (held.merged(rows), held.entries) if held else (rows, {})
        unmatched = set(with_rows(found, rows, console))
        name_of = {entry.source[0][0]: name for name, entry in earlier.items()}
        # A file that is stored keeps its name and its given TR, however it is found this time.
        names = {
            s.first: name_of.get(str(s.first), s.name) for s in found if s.subject not in unmatched
        }
        require_one_kind([*map(Path, name_of), *names])
        flagged = {} if keep_flagged else _flagged(names, sidecars, console)
        found = [scan for scan in found if scan.first in names and names[scan.first] not in flagged]
        stored = [earlier.get(name_of.get(str(scan.first), "")) for scan in found]
        given = _from_column(found, rows, tr_column, tr) if tr_column else [tr] * len(found)
        trs = [
            old.given_tr if old and new is None else new
            for old, new in zip(stored, given, strict=True)
        ]
        sources, expected = _sources(found, trs, held, resample, time_axis, sidecars)
        _say_what_changes(sources, console)
        manifest = held or Manifest(str(out), expected.grid, expected.tissues)
        # A flag takes out a stored scan only if it is of that very file.
        own = {name_of.get(str(path)) for path in names}
        manifest.entries = {k: e for k, e in earlier.items() if k not in flagged or k not in own}
        manifest.flagged = {k: v for k, v in manifest.flagged.items() if k not in names.values()}
        manifest.flagged |= {k: why for k, why in flagged.items() if k not in manifest.entries}
        incoming = []
        for scan, source, old, own_tr in zip(found, sources, stored, trs, strict=True):
            entry = Entry((old or scan).subject, scan.session, source.signature(), given_tr=own_tr)
            incoming.append(Incoming(names[scan.first], entry, source.load, is_stored=bool(old)))
        with connect(**where_to_run) as cluster:
            add_scans(manifest, incoming, rows, unmatched, cluster)
    cohort = open_cohort(out)
    for reason, who in grouped(cohort.attrs["misplaced"]).items():
        console.print(f"Kept, but {reason}: {listing(who)}")
    return cohort


def _apply_table(
    out: Path, table: TableSource | None, id_column: str | None, console: Console
) -> xr.Dataset:
    if table is None or not existing_manifest(out):
        raise VoxelgramError("Give SCANS, or a --table for a store that exists.")
    rows = read_table(table, id_column)
    with locked(out, "ingest"):
        manifest = Manifest.load(out)
        if absent := with_rows([*manifest.entries.values()], rows, open_console(quiet=True)):
            console.print(f"Not in this table, so kept as they were: {listing(absent)}")
        before, manifest.table = manifest.table, manifest.merged(rows)
        manifest.save()
    if before:
        counts = (f"{name} ({count})" for name, count in before.changes(rows).items() if count)
        console.print(f"Changed cells: {listing(counts, 20) or 'none'}")
    return open_cohort(out)


def _flagged(names: Mapping[Path, str], sidecars: Sidecars, console: Console) -> dict[str, str]:
    found = {name: "; ".join(own) for path, name in names.items() if (own := sidecars.flags(path))}
    notes = [f"Left out, because {why}: {listing(who)}" for why, who in grouped(found).items()]
    if len(found) == len(names):
        raise VoxelgramError(
            "\n".join([*notes, "That is every scan. See qc.html, or add --keep-flagged."])
        )
    for note in notes:
        console.print(note)
    return found


def _from_column(
    scans: Sequence[ScanFiles], table: Table | None, column: str, tr: float | None
) -> list[float | None]:
    """A scan with an empty cell takes `tr`, or its file's own."""
    if table is None:
        raise VoxelgramError("--tr-column needs a --table.")
    ids = match_ids((scan.subject for scan in scans), table.cells.index)
    rows = table.rows_of((ids[scan.subject], scan.session) for scan in scans)
    numbers = as_numbers(rows[find_column(column, rows)])
    return [tr if pd.isna(own) else float(own) for own in numbers]


def _sources(
    scans: Sequence[ScanFiles],
    trs: Sequence[float | None],
    held: Manifest | None,
    resample: bool | str | Path,
    time_axis: str | None,
    sidecars: Sidecars,
) -> tuple[list[Source], Expected]:
    """Read every header and report all problems together, before any values are read."""
    like = None if isinstance(resample, bool) else _grid_of(resample)
    if like and held and not like.matches(held.grid):
        raise VoxelgramError(f"{held.store} has {held.grid}. Another grid needs another --out.")
    grid, problems, sources = held.grid if held else like, Problems(), []
    headers = read_headers(scans, time_axis, grid, problems)
    tissues = held.tissues if held else usual_tissues(scans, [*headers.values()])
    if tissues:
        require_plain_repeats(scans)
    grid = grid or commonest_grid([*headers.values()])
    expected = Expected(grid, tissues, bool(resample), sidecars)
    for scan, tr in zip(scans, trs, strict=True):
        if all(path in headers for path in scan.files.values()):
            with problems.noted():
                sources.append(expected.source(scan, headers, tr))
    problems.refuse()
    return sources, expected


def _grid_of(source: str | Path) -> Grid:
    if is_url(source) or local(source).is_dir():
        return Manifest.load(source).grid
    return read_header(local(source)).grid


def _say_what_changes(sources: Sequence[Source], console: Console) -> None:
    if overruled := [
        f"{header.path.name} ({header.tr:g} s, not {source.tr:g} s)"
        for source in sources
        for header in source.headers
        if source.tr and header.tr and abs(header.tr - source.tr) > 1e-3
    ]:
        console.print(f"The sidecar or --tr overrules the header of: {listing(overruled, 3)}")
    if moved := [source.headers[0].path.name for source in sources if source.is_resampled]:
        console.print(f"Resampled to {sources[0].grid}: {listing(moved, 3)}")
