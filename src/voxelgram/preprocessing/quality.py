"""What is measured of each scan, and which values mean that it failed."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from voxelgram.files import write_whole

# The least that passes, and what less means.
LIMITS = {
    "template_match": (0.6, "the T1 does not match the template"),
    "least_stretch": (0.0, "the warp folds"),
    "t1_match": (0.25, "the series does not match its T1"),
    "coverage": (0.8, "part of the brain is outside the field of view"),
}
RESTLESS_MM = 0.5  # of mean displacement; it only sorts the page


@dataclass
class Record:
    """How a scan went. It is saved last, so it also says that the scan's files are complete."""

    subject: str
    scan: str
    key: str  # of all that the files were made from
    measures: dict[str, float] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    error: str = ""
    files: dict[str, int] = field(default_factory=dict)  # with their sizes
    displacement: list[float] = field(default_factory=list)
    given_tr: float | None = None  # from --tr, which holds until another is given

    @classmethod
    def load(cls, path: Path) -> "Record | None":
        try:
            return cls(**json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(asdict(self)).encode())

    def is_complete(self, out: Path) -> bool:
        paths = {out / name: size for name, size in self.files.items()}
        return not self.error and all(p.is_file() and p.stat().st_size == paths[p] for p in paths)

    @property
    def status(self) -> str:
        return "failed" if self.error else "flagged" if self.flags else "ok"

    @property
    def problem(self) -> str:
        return self.error or "; ".join(self.flags)

    def rank(self) -> tuple[int, float]:
        """Lowest for the worst: by status, then by the measure that is nearest its limit."""
        matches = [name for name in self.measures if name in LIMITS and LIMITS[name][0]]
        room = [(self.measures[n] - LIMITS[n][0]) / (1 - LIMITS[n][0]) for n in matches]
        room.append(1 - self.measures.get("mean_fd", 0) / RESTLESS_MM)
        return ("failed", "flagged", "ok").index(self.status), min(room)


def flags_of(measures: Mapping[str, float]) -> list[str]:
    return [text for name, (least, text) in LIMITS.items() if not measures.get(name, 1) > least]
