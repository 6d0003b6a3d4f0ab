"""Read an image file: first its header, then its values as they are stored."""

import json
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import array_from_file

from voxelgram.cohort.find import entities, stem
from voxelgram.cohort.grid import Grid
from voxelgram.errors import VoxelgramError

MAX_AXIS, MAX_VOLUMES, MAX_BYTES = 2048, 20_000, 32 * 2**30
TR_RANGE = (0.02, 20.0)  # seconds; outside it the unit is wrong
SECONDS_PER_UNIT = {"sec": 1.0, "unknown": 1.0, "msec": 1e-3, "usec": 1e-6}
UNREADABLE: tuple[Any, ...] = (
    OSError,
    EOFError,
    ImageFileError,
    HeaderDataError,
    zlib.error,
    isal_zlib.error,
)

# Each folder's JSON files by subject, so that a large folder is listed only once.
SidecarListings = dict[Path, dict[str | None, list[Path]]]


@dataclass(frozen=True)
class Header:
    """What is known of an image before its values are read."""

    path: Path
    data_path: Path
    grid: Grid
    volumes: int
    dtype: np.dtype
    offset: int
    slope: float
    intercept: float
    tr: float | None  # as the header states it, in seconds

    def read(self) -> np.ndarray:
        """The unscaled values, as (x, y, z, volume)."""
        opener: Any = igzip.open if self.data_path.suffix in (".gz", ".mgz") else open
        shape = (*self.grid.shape, self.volumes)
        try:
            with opener(self.data_path, "rb") as file:
                values = array_from_file(shape, self.dtype, file, self.offset, mmap=False)
                file.read(1)  # gzip checks its CRC only at the end
        except UNREADABLE as error:
            reason = str(error).partition("\n")[0]
            raise VoxelgramError(f"{self.path} is cut short or damaged ({reason}).") from None
        return values.astype(self.dtype.newbyteorder("="), copy=False)


def read_header(path: Path) -> Header:
    if path.is_symlink() and not path.exists():
        raise VoxelgramError(f"{path} is a broken link. In a DataLad set, run `datalad get`.")
    try:
        image: Any = nib.load(path)
    except UNREADABLE as error:
        raise VoxelgramError(f"{path} is not a readable image ({error}).") from None
    if not hasattr(image, "affine") or image.get_data_dtype().kind not in "iuf":
        raise VoxelgramError(f"{path} does not hold real numbers on a voxel grid.")
    x, y, z, volumes, *extra = (*map(int, image.shape), 1, 1, 1)
    proxy = image.dataobj
    if math.prod(extra) != 1 or min(x, y, z, volumes) < 1:
        raise VoxelgramError(f"{path} has the shape {image.shape}; expected 3D or 4D.")
    size = x * y * z * volumes * proxy.dtype.itemsize
    if max(x, y, z) > MAX_AXIS or volumes > MAX_VOLUMES or size > MAX_BYTES:
        raise VoxelgramError(
            f"{path} claims the shape {image.shape}. The limits are {MAX_AXIS} voxels an axis, "
            f"{MAX_VOLUMES} volumes and 32 GiB a scan."
        )
    if not np.isfinite(image.affine).all() or np.linalg.det(image.affine) == 0:
        raise VoxelgramError(f"{path} has no valid affine, so its voxels have no place.")
    if not (data_path := Path(image.file_map["image"].filename)).exists():
        raise VoxelgramError(f"{path} has no {data_path.name} beside it.")
    return Header(
        path,
        data_path,
        Grid((x, y, z), np.array(image.affine, dtype=float)),
        volumes,
        proxy.dtype,
        int(proxy.offset),
        float(proxy.slope),
        float(proxy.inter),
        _header_tr(image) if volumes > 1 else None,
    )


def _header_tr(image: Any) -> float | None:
    step = float(image.header.get_zooms()[3])
    if isinstance(image, nib.MGHImage):
        return step / 1000
    unit = image.header.get_xyzt_units()[1] if isinstance(image, nib.Nifti1Pair) else "unknown"
    # A step of 1 with no unit is what writers leave when they were told nothing.
    if unit not in SECONDS_PER_UNIT or (unit, step) == ("unknown", 1.0):
        return None
    return step * SECONDS_PER_UNIT[unit]


def repetition_time(header: Header, given: float | None, listings: SidecarListings) -> float:
    """The TR in seconds: as given, else from a BIDS sidecar, else from the header."""
    tr = given if given is not None else _sidecar_tr(header.path, listings) or header.tr
    if not tr or not TR_RANGE[0] <= tr <= TR_RANGE[1]:
        found = f"a TR of {tr:g} s, which is not plausible" if tr else "no TR"
        raise VoxelgramError(
            f"{header.path} has {found}. Give RepetitionTime in a JSON sidecar, or --tr SECONDS."
        )
    return round(tr, 5)  # headers hold float32


def _sidecar_tr(path: Path, listings: SidecarListings) -> float | None:
    """By BIDS inheritance: the nearest sidecar whose entities are all the scan's own."""
    own, suffix = entities(path), stem(path).rpartition("_")[2]
    sidecars = [path.with_name(f"{stem(path)}.json")]
    for folder in path.parents[:4] if "sub" in own else []:
        if folder not in listings:
            listings[folder] = {}
            for file in folder.glob("*.json"):
                listings[folder].setdefault(entities(file).get("sub"), []).append(file)
        fitting = [
            file
            for subject in (own["sub"], None)
            for file in listings[folder].get(subject, [])
            if stem(file).rpartition("_")[2] == suffix and entities(file).items() <= own.items()
        ]
        sidecars += sorted(fitting, key=lambda file: -len(entities(file)))
        if not folder.name.startswith(("func", "sub-", "ses-")):  # the top of the data set
            break
    for sidecar in filter(Path.is_file, sidecars):
        try:
            fields = json.loads(sidecar.read_bytes())
            if "RepetitionTime" in fields:
                return float(fields["RepetitionTime"])
        except (ValueError, TypeError) as error:
            raise VoxelgramError(f"{sidecar} is not a valid sidecar ({error}).") from None
    return None
