"""Arrays kept between studies, under a hash of all that they were computed from."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import google_crc32c
import numpy as np
from platformdirs import user_cache_dir

from voxelgram.files import write_whole

MOST_BYTES = 5 * 2**30
SUFFIX = ".voxelgram"


@cache
def _code() -> bytes:
    """No result outlives the code that made it."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(
        b"".join(map(Path.read_bytes, sources)) + np.__version__.encode()
    ).digest()


def key_of(*parts: object) -> str:
    """Of arrays, and of values whose `repr` is complete."""
    digest = hashlib.sha256(_code())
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
        if self.folder:
            with suppress(OSError), (self.folder / f"{key}{SUFFIX}").open("rb") as file:
                checksum, data = file.read(4), file.read()
                if data and checksum == _checksum(data):
                    os.utime(file.name)
                    return np.load(io.BytesIO(data))
        return None

    def put(self, key: str, array: np.ndarray) -> None:
        if self.folder and array.nbytes < MOST_BYTES / 4:
            buffer = io.BytesIO()
            np.save(buffer, array, allow_pickle=False)
            data = buffer.getvalue()
            with suppress(OSError):
                self.folder.mkdir(0o700, parents=True, exist_ok=True)  # it describes patients
                write_whole(self.folder / f"{key}{SUFFIX}", _checksum(data), data)

    def keys(self, prefix: str = "") -> Iterator[str]:
        return (
            (path.stem for path in self.folder.glob(f"{prefix}*{SUFFIX}"))
            if self.folder
            else iter(())
        )

    def trim(self) -> None:
        """Drop the entries used longest ago."""
        with suppress(OSError):  # another study may be trimming too
            files = (
                [(path.stat(), path) for path in self.folder.glob(f"*{SUFFIX}")]
                if self.folder
                else []
            )
            kept = 0
            for stat, path in sorted(files, key=lambda file: -file[0].st_mtime):
                kept += stat.st_size
                if kept > MOST_BYTES:
                    path.unlink()


def _checksum(data: bytes) -> bytes:
    return google_crc32c.value(data).to_bytes(4, "little")
