"""Add scans to a store in parallel, recording each as it becomes complete."""

import shutil
import time
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console

from voxelgram.cluster import Cluster, tracked
from voxelgram.cohort.ids import loose_id, match_ids
from voxelgram.cohort.location import require_visible
from voxelgram.cohort.manifest import Entry, Manifest
from voxelgram.cohort.outline import outline_of
from voxelgram.cohort.scan import RawScan, write_scan
from voxelgram.cohort.table import Table
from voxelgram.errors import VoxelgramError, listing
from voxelgram.files import is_unused, remove_partial

SECONDS_BETWEEN_SAVES = 2


@dataclass(frozen=True)
class Incoming:
    name: str
    entry: Entry
    load: Callable[[], RawScan]
    is_stored: bool = False  # the store has this file, under this name


def existing_manifest(out: Path) -> Manifest | None:
    """The store's manifest, or None if `out` is free for a new store."""
    return None if is_unused(out) else Manifest.load(out)


def with_rows(scans: Sequence[Any], table: Table | None, console: Console) -> list[str]:
    """Say which scans and rows lack each other, and return the IDs of those scans."""
    if table is None:
        return []
    ids = list(dict.fromkeys(scan.subject for scan in scans))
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
    if strays := [
        f"{scan.subject} ({scan.session})"
        for scan in scans
        if scan.subject in matches and table.lacks_visit(matches[scan.subject], scan.session)
    ]:
        console.print(f"No row of the table has the session of: {listing(strays)}")
    return unmatched


def add_scans(
    manifest: Manifest,
    incoming: Sequence[Incoming],
    table: Table | None,
    unmatched: Collection[str],
    where: Cluster | Console,
) -> None:
    """Write what is new, changed or damaged. One bad scan does not stop the others.

    With a console in place of a cluster, the scans are written by this process.
    """
    stored = sorted({entry.subject for entry in manifest.entries.values()})
    incoming = _as_stored([i for i in incoming if i.entry.subject not in unmatched], stored)
    written = {loose_id(item.entry.subject) for item in incoming}
    manifest.unmatched = sorted(
        name for name in {*manifest.unmatched, *unmatched} if loose_id(name) not in written
    )
    # What is stored stands until the scans show that these IDs are the same people.
    manifest.table = manifest.merged(table and table.without(stored))
    for name, entry in list(manifest.entries.items()):
        if not entry.scan and not Path(entry.source[0][0]).exists():  # given up on, and deleted
            del manifest.entries[name]
    earlier = [manifest.entries.setdefault(item.name, item.entry) for item in incoming]
    manifest.save()
    problems, saved = [], time.monotonic()
    try:
        with closing(_written(manifest.store, incoming, earlier, where)) as outcomes:
            for name, outcome in outcomes:
                if isinstance(outcome, Entry):
                    manifest.entries[name] = outcome
                else:
                    problems.append(outcome)
                    manifest.entries[name].problem = outcome
                if time.monotonic() - saved > SECONDS_BETWEEN_SAVES:
                    manifest.save()
                    saved = time.monotonic()
        manifest.table = manifest.table if problems else table
    finally:
        manifest.save()
    forget(manifest, _renamed(manifest, incoming))
    if problems:
        raise VoxelgramError(
            f"{len(problems)} of {len(incoming)} scans were not written. The others are in the "
            "store; mend these and run ingest again.\n" + listing(sorted(problems), 20, "\n")
        )


def _as_stored(incoming: Sequence[Incoming], stored: Sequence[str]) -> list[Incoming]:
    """With each ID spelt as the store already has it."""
    spelt = match_ids((item.entry.subject for item in incoming if not item.is_stored), stored)
    found = []
    for item in incoming:
        subject = spelt.get(item.entry.subject, item.entry.subject)
        name = item.name.replace(item.entry.subject, subject, 1)
        found.append(replace(item, name=name, entry=replace(item.entry, subject=subject)))
    return found


def _written(
    store: str, incoming: Sequence[Incoming], earlier: Sequence[Entry], where: Cluster | Console
) -> Generator[tuple[str, Entry | str]]:
    title = "Writing scans"
    if isinstance(where, Console):
        for item, held in tracked(zip(incoming, earlier, strict=True), len(incoming), title, where):
            yield item.name, ingest_scan(store, item, held)
        return
    stores = [store] * len(incoming)
    futures = where.client.map(ingest_scan, stores, incoming, earlier, pure=False)
    names = {future.key: item.name for future, item in zip(futures, incoming, strict=True)}
    try:
        for future, outcome in where.finished(futures, title):
            yield names[future.key], outcome
    finally:
        where.client.cancel(futures)


def ingest_scan(store: str, item: Incoming, earlier: Entry) -> Entry | str:
    """The scan's complete entry, or what is wrong with it."""
    require_visible(store)  # or the scan would go to a disk of this worker's own
    held = earlier.scan
    if held and earlier.source == item.entry.source and held.is_intact():
        return replace(earlier, given_tr=item.entry.given_tr)
    try:
        raw = item.load()
        scan = write_scan(store, item.name, raw)
    except VoxelgramError as error:
        return str(error)
    # A file that changed in place is a correction; another file may be another person.
    old, new = earlier.source[0][0], item.entry.source[0][0]
    if held and held.digest != scan.digest and old != new:
        return f"{new} is not the scan that the store holds for {item.name}, from {old}."
    return replace(item.entry, scan=scan, mean_fd=raw.mean_fd, outline=outline_of(raw))


def _renamed(manifest: Manifest, incoming: Sequence[Incoming]) -> list[str]:
    """A scan that came again under another name is not a second scan of its subject."""
    names = {item.name for item in incoming}
    came = {(e.subject, e.scan.digest) for e in map(manifest.entries.__getitem__, names) if e.scan}
    return [
        name
        for name, entry in manifest.entries.items()
        if entry.scan and name not in names and (entry.subject, entry.scan.digest) in came
        if not Path(entry.source[0][0]).exists()
    ]


def forget(manifest: Manifest, names: Sequence[str]) -> None:
    """Delete these scans, replaced ones, and whatever a killed ingest left half written."""
    for name in names:
        del manifest.entries[name]
    manifest.save()
    listed = {entry.scan.digest for entry in manifest.entries.values() if entry.scan}
    for folder in Path(manifest.store, "scans").glob("[0-9a-f]" * 24):
        if folder.name not in listed:
            shutil.rmtree(folder)
    remove_partial(Path(manifest.store))
