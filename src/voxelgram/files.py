"""Write a file so that readers see all of it or none."""

import uuid
from pathlib import Path


def write_whole(path: Path, *parts: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
