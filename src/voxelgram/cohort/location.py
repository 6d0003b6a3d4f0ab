"""A store is a folder on this machine, or anywhere that an fsspec URL reaches."""

import socket
from pathlib import Path
from typing import BinaryIO

import fsspec

from voxelgram.errors import VoxelgramError

READ_AHEAD = 2**20


def is_url(store: str | Path) -> bool:
    return "://" in str(store)


def absolute(store: str | Path) -> str:
    """So that workers in other folders find it."""
    return str(store).rstrip("/") if is_url(store) else str(Path(store).expanduser().absolute())


def local(store: str | Path) -> Path:
    if is_url(store):
        raise VoxelgramError(f"A store is written to a folder. Copy it to {store} afterwards.")
    return Path(absolute(store))


def open_file(store: str, name: str) -> BinaryIO:
    if not is_url(store):
        return Path(store, name).open("rb")
    try:
        files, root = fsspec.url_to_fs(store)
    except (ImportError, ValueError) as error:
        raise VoxelgramError(f"Cannot open {store}: {error}") from None
    files.invalidate_cache()  # ingest may have changed the store since it was last listed
    return files.open(f"{root}/{name}", "rb", block_size=READ_AHEAD)


def require_visible(store: str, name: str = "zarr.json") -> None:
    """Called on a worker, which may lack the driver's file system."""
    try:
        open_file(store, name).close()
    except OSError:
        raise VoxelgramError(
            f"The worker on {socket.gethostname()} cannot see the folder {store}. "
            "Keep it on a file system that all workers share."
        ) from None
