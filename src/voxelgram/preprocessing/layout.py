"""Which raw scans there are, and what their derivatives are called."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from voxelgram.cohort.names import entities, images_among, is_selected, stem, suffix
from voxelgram.errors import VoxelgramError, listing

NOT_MAGNITUDE = ("phase", "real", "imag")


@dataclass(frozen=True)
class Scan:
    path: Path
    out: Path  # the top of the derivatives
    folder: Path  # such as sub-01/ses-1/anat

    @property
    def name(self) -> str:
        return stem(self.path)

    @property
    def subject(self) -> str:
        return self.folder.parts[0]

    def derived(self, ending: str) -> Path:
        return self.out / self.folder / f"{self.name.rpartition('_')[0]}_{ending}"

    def figure(self, ending: str) -> Path:
        return self.out / self.subject / "figures" / f"{self.name}{ending}"


def find_raw(root: Path, out: Path, select: Mapping[str, str]) -> dict[Scan, Scan | None]:
    """The T1s, and each series with its T1: the first of its session, else of its subject."""
    files = (path for pattern in ("sub-*/*/*", "sub-*/ses-*/*/*") for path in root.glob(pattern))
    scans = [
        Scan(path, out, path.parent.relative_to(root))
        for path in images_among(files)
        if suffix(path) in ("T1w", "bold") and entities(path).get("part") not in NOT_MAGNITUDE
    ]
    if not scans:
        raise VoxelgramError(
            f"{root} is not a raw BIDS folder: it has no file like "
            "sub-01/anat/sub-01_T1w.nii.gz or sub-01/func/sub-01_task-rest_bold.nii.gz."
        )
    _refuse_unclear(scans)
    t1s: dict[str, list[Scan]] = defaultdict(list)
    for scan in (scan for scan in scans if suffix(scan.path) == "T1w"):
        t1s[scan.subject].append(scan)
    found: dict[Scan, Scan | None] = {}
    for scan in (scan for scan in scans if is_selected(scan.path, select)):
        own = sorted(t1s[scan.subject], key=lambda t1: t1.folder.parent != scan.folder.parent)
        found[scan] = scan if scan in own else next(iter(own), None)
    if not found:
        raise VoxelgramError(f"No scan in {root} has {dict(select)}.")
    subjects = {folder.name for folder in root.glob("sub-*") if folder.is_dir()}
    if bare := subjects - {scan.subject for scan in scans}:
        warnings.warn(f"No T1w or bold scan for {listing(sorted(bare))}.", stacklevel=3)
    return {t1: t1 for t1 in found.values() if t1} | found


def alike_in(root: Path, scan: Scan) -> set[str]:
    """The names of the raw scans with this one's subject, session and suffix."""
    paths = images_among((root / scan.subject).rglob(f"*_{suffix(scan.path)}.*"))
    session = entities(scan.path).get("ses")
    return {stem(path) for path in paths if entities(path).get("ses") == session}


def _refuse_unclear(scans: list[Scan]) -> None:
    if derived := [
        scan.path.name for scan in scans if {"space", "desc"} & set(entities(scan.path))
    ]:
        raise VoxelgramError(f"These are not raw scans, so ingest them: {listing(derived, 3)}.")
    if strays := [str(s.path) for s in scans if not s.name.startswith(f"{s.subject}_")]:
        raise VoxelgramError(f"Not named after their subject's folder: {listing(strays, 3)}.")
    paths = defaultdict(list)
    for scan in scans:
        paths[scan.name].append(scan.path)
    if twice := [path for own in paths.values() if len(own) > 1 for path in own]:
        raise VoxelgramError(f"One scan has several files. Keep one: {listing(twice, 4)}.")
