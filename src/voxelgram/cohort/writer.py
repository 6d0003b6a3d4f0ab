"""Add scans to a store in parallel, recording each as it becomes complete."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from voxelgram.cluster import Cluster
from voxelgram.cohort.location import require_visible
from voxelgram.cohort.manifest import Entry, Manifest
from voxelgram.cohort.scan import RawScan, StoredScan, write_scan
from voxelgram.errors import VoxelgramError, listing

LOCK_NAME = ".ingest.lock"
SECONDS_BETWEEN_SAVES = 2


@dataclass(frozen=True)
class Incoming:
    name: str
    entry: Entry
    load: Callable[[], RawScan]


def existing_manifest(out: Path) -> Manifest | None:
    """The store's manifest, or None if `out` is free for a new store."""
    leftovers = (LOCK_NAME, ".partial")  # of an ingest that was killed at its very start
    if not out.exists() or (
        out.is_dir() and all(p.name.endswith(leftovers) for p in out.iterdir())
    ):
        return None
    return Manifest.load(out)


@contextmanager
def locked(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / LOCK_NAME, blocking=False):
            yield
    except Timeout:
        raise VoxelgramError(f"Another ingest is writing to {out}. Wait for it to end.") from None


def add_scans(manifest: Manifest, incoming: Sequence[Incoming], cluster: Cluster) -> None:
    """Write what is new, changed or damaged. One bad scan does not stop the others."""
    for name, entry in list(manifest.entries.items()):
        if not entry.scan and not Path(entry.source[0][0]).exists():  # given up on, and deleted
            del manifest.entries[name]
    earlier = [manifest.entries.setdefault(item.name, item.entry) for item in incoming]
    manifest.save()
    stores = [manifest.store] * len(incoming)
    futures = cluster.client.map(ingest_scan, stores, incoming, earlier, pure=False)
    items = {future.key: item for future, item in zip(futures, incoming, strict=True)}
    problems, saved = [], time.monotonic()
    try:
        for future, outcome in cluster.finished(futures, "Writing scans"):
            item = items[future.key]
            if isinstance(outcome, StoredScan):
                item.entry.scan = outcome
                manifest.entries[item.name] = item.entry
            else:
                problems.append(outcome)
                manifest.entries[item.name].problem = outcome
            if time.monotonic() - saved > SECONDS_BETWEEN_SAVES:
                manifest.save()
                saved = time.monotonic()
    finally:
        cluster.client.cancel(futures)
        manifest.save()
    _forget_renamed(manifest, incoming)
    _remove_unlisted(manifest)
    if problems:
        raise VoxelgramError(
            f"{len(problems)} of {len(incoming)} scans were not written. The others are in the "
            "store; mend these and run ingest again.\n" + listing(sorted(problems), 20, "\n")
        )


def ingest_scan(store: str, item: Incoming, earlier: Entry) -> StoredScan | str:
    """The stored scan, or what is wrong with it."""
    require_visible(store)  # or the scan would go to a disk of this worker's own
    held = earlier.scan
    if held and earlier.source == item.entry.source and held.is_intact():
        return held
    try:
        scan = write_scan(store, item.name, item.load())
    except VoxelgramError as error:
        return str(error)
    # A file that changed in place is a correction; another file may be another person.
    old, new = earlier.source[0][0], item.entry.source[0][0]
    if held and held.digest != scan.digest and old != new:
        return f"{new} is not the scan that the store holds for {item.name}, from {old}."
    return scan


def _forget_renamed(manifest: Manifest, incoming: Sequence[Incoming]) -> None:
    """A scan that came again under another name is not a second scan of its subject."""
    names = {item.name for item in incoming}
    came = {(i.entry.subject, i.entry.scan.digest) for i in incoming if i.entry.scan}
    for name, entry in list(manifest.entries.items()):
        is_copy = entry.scan and name not in names and (entry.subject, entry.scan.digest) in came
        if is_copy and not Path(entry.source[0][0]).exists():
            del manifest.entries[name]
    manifest.save()


def _remove_unlisted(manifest: Manifest) -> None:
    """Delete replaced scans, and whatever a killed ingest left half written."""
    listed = {entry.scan.digest for entry in manifest.entries.values() if entry.scan}
    for folder in Path(manifest.store, "scans").glob("[0-9a-f]" * 24):
        if folder.name not in listed:
            shutil.rmtree(folder)
    for partial in Path(manifest.store).rglob(".*.partial"):
        partial.unlink()
