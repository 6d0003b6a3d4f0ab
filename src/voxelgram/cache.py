"""Arrays kept between studies, under a hash of all that they were computed from."""

import hashlib
import io
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import google_crc32c
import numpy as np
from platformdirs import user_cache_dir

from voxelgram.files import write_whole

MOST_BYTES = 5 * 2**30
WORTH_SAVING = 20e6  # bytes of result for each second of work, at most
SUFFIX = ".voxelgram"
_parsing = threading.Lock()  # np.load uses `ast`, which two threads can crash in early Python 3.11


@cache
def source_hash() -> str:
    """Tells versions of voxelgram apart, released or not, so no result outlives its code."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def key_of(*parts: object) -> str:
    """Of arrays, and of values whose `repr` is complete."""
    digest = hashlib.sha256(f"{source_hash()} {np.__version__}".encode())
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(part.tobytes())
            part = part.shape, part.dtype
        digest.update(repr(part).encode() + b"\0")
    return digest.hexdigest()[:32]


@dataclass(frozen=True)
class Cache:
    """Only ever a saving: an entry that is damaged, or cannot be written, is computed again."""

    folder: Path | None = None

    @classmethod
    def at(cls, place: str | Path | None) -> "Cache":
        place = place or os.environ.get("VOXELGRAM_CACHE") or user_cache_dir("voxelgram")
        return cls(None if place == "none" else Path(place).expanduser().absolute())

    def get(self, key: str) -> np.ndarray | None:
        arrays = self._read(key)
        return arrays[0] if arrays else None

    def put(self, key: str, *arrays: np.ndarray) -> None:
        if self.folder and sum(array.nbytes for array in arrays) < MOST_BYTES / 4:
            buffer = io.BytesIO()
            for array in arrays:
                np.save(buffer, array, allow_pickle=False)
            data = buffer.getvalue()
            with suppress(OSError):
                self.folder.mkdir(0o700, parents=True, exist_ok=True)  # it describes patients
                write_whole(self.folder / f"{key}{SUFFIX}", _checksum(data), data)

    def resumable(self, key: str, compute: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
        """A part of a pass, saved if it took much longer than saving does."""
        if arrays := self._read(key):
            return arrays
        start, arrays = time.monotonic(), compute()
        if sum(array.nbytes for array in arrays) < WORTH_SAVING * (time.monotonic() - start):
            self.put(key, *arrays)
        return arrays

    def keys(self, prefix: str = "") -> Iterator[str]:
        return (path.stem for path in self._paths(prefix))

    def discard(self, prefix: str) -> None:
        with suppress(OSError):  # another study may be deleting too
            for path in self._paths(prefix):
                path.unlink()

    def trim(self) -> None:
        """Drop the entries used longest ago."""
        with suppress(OSError):
            files, kept = [(path.stat(), path) for path in self._paths("")], 0
            for stat, path in sorted(files, key=lambda file: -file[0].st_mtime):
                kept += stat.st_size
                if kept > MOST_BYTES:
                    path.unlink()

    def _paths(self, prefix: str) -> list[Path]:
        return list(self.folder.glob(f"{prefix}*{SUFFIX}")) if self.folder else []

    def _read(self, key: str) -> list[np.ndarray]:
        arrays = []
        if self.folder:
            with suppress(OSError), (self.folder / f"{key}{SUFFIX}").open("rb") as file:
                checksum, data = file.read(4), file.read()
                buffer, intact = io.BytesIO(data), checksum == _checksum(data)
                while intact and buffer.tell() < len(data):
                    with _parsing:
                        arrays.append(np.load(buffer))
                os.utime(file.name)
        return arrays


NO_CACHE = Cache()


def _checksum(data: bytes) -> bytes:
    return google_crc32c.value(data).to_bytes(4, "little")
