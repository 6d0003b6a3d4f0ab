"""Write files so that readers see all or nothing, and writers never meet."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from voxelgram.errors import VoxelgramError

LOCK_NAME = ".voxelgram.lock"


def write_whole(path: Path, *parts: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial(folder: Path) -> None:
    """Delete what killed writers left half written."""
    for partial in folder.rglob(".*.partial"):
        partial.unlink(missing_ok=True)


def is_unused(folder: Path) -> bool:
    """Whether it is absent, or holds only what a command that was killed at once leaves."""
    if not folder.is_dir():
        return not folder.exists()
    return all(
        path.name.endswith((LOCK_NAME, ".partial", ".DS_Store")) for path in folder.iterdir()
    )


@contextmanager
def locked(folder: Path, command: str) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / LOCK_NAME, blocking=False):
            yield
    except Timeout:
        raise VoxelgramError(
            f"Another {command} is writing to {folder}. Wait for it to end."
        ) from None
