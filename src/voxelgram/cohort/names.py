"""What a file's name says: its kind, and its BIDS entities."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from voxelgram.cohort.ids import loose_id

IMAGE_ENDINGS = (".nii", ".nii.gz", ".hdr", ".hdr.gz", ".mgh", ".mgz")
TEXT_ENDINGS = (".1d", ".txt", ".csv", ".tsv")


def stem(path: Path) -> str:
    return re.sub(
        r"(?i)(\.[dp](tseries|scalar))?\.(nii|hdr|img|mg[hz]|json|1d|txt|[ct]sv)(\.gz)?$",
        "",
        path.name,
    )


def suffix(path: Path) -> str:
    return stem(path).rpartition("_")[2]


def entities(path: Path) -> dict[str, str]:
    """The `key-value` parts of a BIDS file name."""
    return dict(re.findall(r"(?:^|_)([a-z]+)-([^_]+)", stem(path)))


def is_selected(path: Path, select: Mapping[str, str]) -> bool:
    """`run=1` is also `run-01`, and `suffix` is the last word of the name."""
    own = entities(path) | {"suffix": suffix(path)}
    return all(key in own and loose_id(own[key]) == loose_id(str(select[key])) for key in select)


def images_among(paths: Iterable[Path]) -> list[Path]:
    return sorted(p for p in paths if p.name.lower().endswith(IMAGE_ENDINGS) and p.name[0] != ".")


def is_text(path: Path) -> bool:
    return path.suffix.lower() in TEXT_ENDINGS
