"""Check a set of scans and a table, and write them into a store."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np
import xarray as xr
from nibabel.orientations import apply_orientation
from rich.console import Console

from voxelgram.cluster import ClusterOptions, connect, open_console
from voxelgram.cohort.dataset import open_cohort
from voxelgram.cohort.find import ScanFiles, find_scans, require_one_kind
from voxelgram.cohort.grid import Grid
from voxelgram.cohort.ids import match_ids
from voxelgram.cohort.images import Header, SidecarListings, read_header, repetition_time
from voxelgram.cohort.location import local
from voxelgram.cohort.manifest import Entry, Manifest
from voxelgram.cohort.scan import RawScan
from voxelgram.cohort.table import Table, TableSource, read_table
from voxelgram.cohort.writer import Incoming, add_scans, existing_manifest, locked
from voxelgram.errors import VoxelgramError, listing


def ingest(
    scans: str | Path,
    *,
    out: str | Path,
    table: TableSource | None = None,
    id_column: str | None = None,
    tr: float | None = None,
    select: Mapping[str, str] | None = None,
    **where_to_run: Unpack[ClusterOptions],
) -> xr.Dataset:
    """Read scans and a phenotype table into the store `out`, and open it.

    Running it again adds new scans, finishes or repairs others, and applies a corrected table.

    Parameters
    ----------
    scans
        A BIDS or fMRIPrep folder, a flat folder, or a pattern with `{subject}` and optionally
        `{session}`, `{tissue}` and `*`.
    table
        A CSV, TSV or xlsx file or a DataFrame. Scans without a row are listed and left out.
    id_column
        The table's column of subject IDs, where its name does not say so.
    tr
        The repetition time of every scan in seconds, in place of sidecars and headers.
    select
        BIDS entities that choose among files, such as `{"task": "rest"}`.
    """
    out = local(out)
    console = open_console(where_to_run.get("quiet", False))
    existing_manifest(out)  # refuses a folder that holds something else, before anything is made
    rows = None if table is None else read_table(table, id_column)
    found = find_scans(
        scans,
        [] if rows is None else rows.cells.index,
        {k: str(v) for k, v in (select or {}).items()},
    )
    with locked(out):
        manifest = existing_manifest(out)
        held = manifest.table if manifest else None
        rows = held.updated(rows) if held and rows else rows or held
        found, unmatched = _with_rows(found, rows, console)
        earlier = manifest.entries if manifest else {}
        name_of = {entry.source[0][0]: name for name, entry in earlier.items()}
        require_one_kind([*map(Path, name_of), *(scan.first for scan in found)])
        # A file that is stored keeps its name and its given TR, however it is found this time.
        names = [name_of.get(str(scan.first)) for scan in found]
        trs = [earlier[name].given_tr if tr is None and name else tr for name in names]
        sources, grid, tissues = _check(found, trs, manifest, console)
        manifest = manifest or Manifest(str(out), grid, tissues)
        stored_ids = sorted({entry.subject for entry in earlier.values()})
        # What is stored stands until the scans show that these IDs are the same people.
        others = rows and rows.without(stored_ids)
        manifest.table = held.updated(others) if held and others else others
        same_person = match_ids((scan.subject for scan in found), stored_ids)
        incoming = []
        for scan, source, name, given in zip(found, sources, names, trs, strict=True):
            subject = earlier[name].subject if name else same_person.get(scan.subject, scan.subject)
            entry = Entry(subject, scan.session, source.signature(), given_tr=given)
            incoming.append(Incoming(name or subject + scan.tag, entry, source.load))
        written = {scan.subject for scan in found}
        manifest.unmatched = sorted({*manifest.unmatched, *unmatched} - written)
        with connect(**where_to_run) as cluster:
            add_scans(manifest, incoming, cluster)
        manifest.table = rows
        manifest.save()
    return open_cohort(out)


@dataclass(frozen=True)
class _Source:
    """A scan's files, and the turn that puts each on the cohort's grid."""

    headers: list[Header]
    turns: list[np.ndarray]
    tr: float | None

    def signature(self) -> list[list]:
        """Changes when the scan must be read again."""
        stats = [header.data_path.stat() for header in self.headers]
        return [
            [str(header.path), stat.st_size, stat.st_mtime_ns, self.tr]
            for header, stat in zip(self.headers, stats, strict=True)
        ]

    def load(self) -> RawScan:
        parts = [
            apply_orientation(h.read(), t) for h, t in zip(self.headers, self.turns, strict=True)
        ]
        return RawScan(
            parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1),
            self.tr,
            tuple(header.slope for header in self.headers),
            tuple(header.intercept for header in self.headers),
        )


def _with_rows(
    found: list[ScanFiles], table: Table | None, console: Console
) -> tuple[list[ScanFiles], list[str]]:
    """The scans that have a row in the table, and the IDs of those that do not."""
    if table is None:
        return found, []
    ids = list(dict.fromkeys(scan.subject for scan in found))
    matches = match_ids(ids, table.cells.index)
    if not matches:
        raise VoxelgramError(
            f"No scan matches a row of the table. The scans' IDs are {listing(ids, 3)}; the "
            f"table's are {listing(table.cells.index, 3)}. Check --id-column, or give a pattern "
            "with {subject}."
        )
    if unmatched := [name for name in ids if name not in matches]:
        console.print(f"Left out, with no row in the table: {listing(unmatched)}")
    if len(spare := table.cells.index.difference(list(matches.values()))):
        console.print(f"Rows with none of these scans: {listing(spare)}")
    found = [scan for scan in found if scan.subject in matches]
    if strays := [
        s.subject + s.tag for s in found if table.lacks_visit(matches[s.subject], s.session)
    ]:
        console.print(f"No row of the table has the session of: {listing(strays)}")
    return found, unmatched


def _check(
    found: Sequence[ScanFiles],
    trs: Sequence[float | None],
    manifest: Manifest | None,
    console: Console,
) -> tuple[list[_Source], Grid, list[str] | None]:
    """Read every header and report all problems together, before any values are read."""
    problems, headers = [], {}
    for path in (path for scan in found for path in scan.files.values()):
        try:
            headers[path] = read_header(path)
        except VoxelgramError as error:
            problems.append(str(error))
    _refuse(problems if not headers else [])
    if manifest:
        grid, tissues = manifest.grid, manifest.tissues
    else:
        grids = {str(header.grid): header.grid for header in headers.values()}
        grid = grids[Counter(str(header.grid) for header in headers.values()).most_common(1)[0][0]]
        series = 2 * sum(header.volumes > 1 for header in headers.values()) > len(headers)
        tissues = None if series else sorted({tissue for scan in found for tissue in scan.files})
    sources = []
    listings: SidecarListings = {}
    for scan, tr in zip(found, trs, strict=True):
        if all(path in headers for path in scan.files.values()):
            try:
                own = {tissue: headers[path] for tissue, path in sorted(scan.files.items())}
                sources.append(_source(scan.subject, own, grid, tissues, tr, listings))
            except VoxelgramError as error:
                problems.append(str(error))
    _refuse(problems)
    if overruled := [
        f"{header.path.name} ({header.tr:g} s, not {source.tr:g} s)"
        for source in sources
        for header in source.headers
        if source.tr and header.tr and abs(header.tr - source.tr) > 1e-3
    ]:
        console.print(f"The sidecar or --tr overrules the header of: {listing(overruled, 3)}")
    return sources, grid, tissues


def _source(
    subject: str,
    headers: dict[str, Header],
    grid: Grid,
    tissues: list[str] | None,
    tr: float | None,
    listings: SidecarListings,
) -> _Source:
    if tissues is None and len(headers) > 1:
        raise VoxelgramError(f"{subject} has several series; {{tissue}} is for 3D maps.")
    if tissues is not None and list(headers) != tissues:
        raise VoxelgramError(f"{subject} has {listing(headers)}; expected {listing(tissues)}.")
    turns = []
    for header in headers.values():
        if (header.volumes > 1) != (tissues is None):
            kind = "3D maps" if tissues else "4D series"
            raise VoxelgramError(f"{header.path} has {header.volumes} volumes, among {kind}.")
        turn = header.grid.orientation_to(grid)
        if turn is None:
            raise VoxelgramError(
                f"{header.path} has {header.grid}; the cohort has {grid}. Resample it to that grid."
            )
        turns.append(turn)
    files = list(headers.values())
    return _Source(files, turns, None if tissues else repetition_time(files[0], tr, listings))


def _refuse(problems: list[str]) -> None:
    if problems:
        raise VoxelgramError(
            f"Nothing was written. Mend these {len(problems)} first:\n"
            + listing(problems, 50, "\n")
        )
