"""Check the headers of a set of scans, and say how each gets onto the cohort's grid."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from nibabel.orientations import apply_orientation

from voxelgram.cohort.find import ScanFiles
from voxelgram.cohort.grid import Grid
from voxelgram.cohort.images import Header, read_header
from voxelgram.cohort.names import is_text
from voxelgram.cohort.regions import TextHeader, read_text_header, time_is_in_rows
from voxelgram.cohort.scan import RawScan, check_values
from voxelgram.cohort.sidecars import Sidecars, mean_displacement, motion_file
from voxelgram.errors import VoxelgramError, listing


@dataclass(frozen=True)
class Source:
    """A scan's files. Each is turned onto `grid` by swapping and flipping axes, or resampled."""

    headers: list[Header]
    grid: Grid
    tr: float | None
    motion: Path | None

    @property
    def is_resampled(self) -> bool:
        return any(header.grid.orientation_to(self.grid) is None for header in self.headers)

    def signature(self) -> list[list]:
        """Changes when the scan must be read again."""
        files = {header.path: header.data_path for header in self.headers}
        files |= {self.motion: self.motion} if self.motion else {}
        stats = {path: data.stat() for path, data in files.items()}
        return [[str(path), s.st_size, s.st_mtime_ns, self.tr] for path, s in stats.items()]

    def load(self) -> RawScan:
        parts, slopes, intercepts = zip(*map(self._on_grid, self.headers), strict=True)
        values = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
        mean_fd = mean_displacement(self.motion) if self.motion else None
        return RawScan(values, self.tr, slopes, intercepts, mean_fd)

    def _on_grid(self, header: Header) -> tuple[np.ndarray, float, float]:
        values = header.read()
        if (turn := header.grid.orientation_to(self.grid)) is not None:
            return apply_orientation(values, turn), header.slope, header.intercept
        check_values(values, header.path.name, bool(self.tr))  # resampling would hide gaps
        scaled = values * np.float32(header.slope) + np.float32(header.intercept)
        return header.grid.resampled(scaled, self.grid), 1.0, 0.0


@dataclass
class Problems:
    """Gathers what is wrong, so that it is all reported together."""

    found: list[str] = field(default_factory=list)

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except VoxelgramError as error:
            self.found.append(str(error))

    def refuse(self) -> None:
        if distinct := dict.fromkeys(self.found):
            raise VoxelgramError(
                f"Nothing was written. Mend these {len(distinct)} first:\n"
                + listing(distinct, 50, "\n")
            )


def read_headers(
    scans: Sequence[ScanFiles], time_axis: str | None, held: Grid | None, problems: Problems
) -> dict[Path, Header]:
    headers: dict[Path, Header] = {}
    for path in (path for scan in scans for path in scan.files.values()):
        with problems.noted():
            headers[path] = read_text_header(path) if is_text(path) else read_header(path)
    if not headers:
        problems.refuse()
    texts = [header for header in headers.values() if isinstance(header, TextHeader)]
    if texts and not time_is_in_rows(texts, time_axis, held):
        headers |= {header.path: header.turned() for header in texts}
    return headers


def commonest_grid(headers: Sequence[Header]) -> Grid:
    """Of the grids that most scans share in some axis order, the commonest."""
    alike = defaultdict(list)
    for header in headers:
        alike[str(header.grid), header.grid.parts].append(header.grid)
    groups = sorted(alike.values(), key=len, reverse=True)

    def sharing(grid: Grid) -> int:
        return sum(len(own) for own in groups if own[0].orientation_to(grid) is not None)

    return max((own[0] for own in groups[:4]), key=sharing)


def usual_tissues(scans: Sequence[ScanFiles], headers: Sequence[Header]) -> list[str] | None:
    """None where most files are series."""
    if 2 * sum(header.volumes > 1 for header in headers) > len(headers):
        return None
    return sorted({tissue for scan in scans for tissue in scan.files})


@dataclass(frozen=True)
class Expected:
    """What every scan of a store must be."""

    grid: Grid
    tissues: list[str] | None
    may_resample: bool
    sidecars: Sidecars

    def source(self, scan: ScanFiles, headers: dict[Path, Header], tr: float | None) -> Source:
        tissues, own = self.tissues, [headers[scan.files[name]] for name in sorted(scan.files)]
        if tissues is None and len(own) > 1:
            raise VoxelgramError(f"{scan.subject} has several series; {{tissue}} is for 3D maps.")
        if tissues is not None and sorted(scan.files) != tissues:
            found = listing(sorted(scan.files))
            raise VoxelgramError(f"{scan.subject} has {found}; expected {listing(tissues)}.")
        for header in own:
            self._require_fitting(header)
        if tissues:
            return Source(own, self.grid, None, None)
        tr = self.sidecars.repetition_time(scan.first, own[0].tr, tr)
        return Source(own, self.grid, tr, motion_file(scan.first))

    def _require_fitting(self, header: Header) -> None:
        if (header.volumes > 1) != (self.tissues is None):
            kind = "3D maps" if self.tissues else "series"
            raise VoxelgramError(f"{header.path} has {header.volumes} volumes, among {kind}.")
        are_voxels = not (header.grid.parts or self.grid.parts)
        if header.grid.orientation_to(self.grid) is None and not (are_voxels and self.may_resample):
            mend = " Preprocess raw scans; for those in one template space, add --resample."
            found = header.grid.unlike(self.grid)
            raise VoxelgramError(f"{header.path} has {found}.{mend * are_voxels}")
