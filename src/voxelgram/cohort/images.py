"""Read an image file: first its header, then its values as they are stored."""

import math
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import array_from_file

from voxelgram.cohort.grid import Grid
from voxelgram.errors import VoxelgramError
from voxelgram.files import write_whole

MAX_AXIS, MAX_REGIONS, MAX_VOLUMES, MAX_BYTES = 2048, 2_000_000, 20_000, 32 * 2**30
MOST_DEFLATED = 1032  # times smaller than its content that a gzip file can be
CIFTI_EXTENSION = 32
POINTERS = (b"/annex/objects/", b"version https://git-lfs", b"../", b".git/annex/")
SECONDS_PER_UNIT = {"sec": 1.0, "unknown": 1.0, "msec": 1e-3, "usec": 1e-6}
UNREADABLE: tuple[Any, ...] = (
    OSError,
    EOFError,
    ValueError,
    KeyError,
    MemoryError,  # an extension that claims to be huge
    ElementTree.ParseError,
    ImageFileError,
    HeaderDataError,
    zlib.error,
    isal_zlib.error,
)


class NotFetched(VoxelgramError):
    """DataLad and Git LFS leave a broken link, or a pointer, in place of a file."""


@dataclass(frozen=True)
class Header:
    """What is known of an image before its values are read."""

    path: Path
    data_path: Path
    grid: Grid
    volumes: int
    dtype: np.dtype
    offset: int = 0
    slope: float = 1.0
    intercept: float = 0.0
    tr: float | None = None  # as the header states it, in seconds
    time_first: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.grid.shape) * self.volumes * self.dtype.itemsize

    @property
    def is_gzipped(self) -> bool:
        return self.data_path.suffix.lower() in (".gz", ".mgz")

    def read(self) -> np.ndarray:
        """The unscaled values, as (x, y, z, volume)."""
        opener: Any = igzip.open if self.is_gzipped else open
        shape = (*self.grid.shape, self.volumes)
        order: Literal["C", "F"] = "C" if self.time_first else "F"
        try:
            with opener(self.data_path, "rb") as file:
                values = array_from_file(shape, self.dtype, file, self.offset, order, False)
                file.read(1)  # gzip checks its CRC only at the end
        except UNREADABLE as error:
            reason = str(error).partition("\n")[0]
            raise VoxelgramError(f"{self.path} is cut short or damaged ({reason}).") from None
        return values.astype(self.dtype.newbyteorder("="), copy=False)


def read_header(path: Path) -> Header:
    require_fetched(path)
    try:
        # CIFTI is read as the NIfTI-2 that holds it: nibabel's own parser takes half a second.
        is_nifti2 = nib.Nifti2Image.path_maybe_image(path)[0]
        image: Any = nib.Nifti2Image.from_filename(path) if is_nifti2 else nib.load(path)
        extensions = image.header.extensions if is_nifti2 else []
        cifti = [ElementTree.XML(own.content) for own in extensions if own.code == CIFTI_EXTENSION]
    except UNREADABLE as error:
        raise VoxelgramError(f"{path} is not a readable image ({error}).") from None
    if not hasattr(image, "affine") or image.get_data_dtype().kind not in "iuf":
        raise VoxelgramError(f"{path} does not hold real numbers on a voxel grid.")
    grid, volumes, tr = (
        _surface_layout(image, cifti[0], path) if cifti else _voxel_layout(image, path)
    )
    proxy, data_path = image.dataobj, Path(image.file_map["image"].filename)
    require_within_limits(path, grid, volumes, proxy.dtype.itemsize)
    if not data_path.exists():
        raise VoxelgramError(f"{path} has no {data_path.name} beside it.")
    stored = proxy.dtype, int(proxy.offset), float(proxy.slope), float(proxy.inter)
    header = Header(path, data_path, grid, volumes, *stored, tr, bool(cifti))
    if header.offset + header.size > data_path.stat().st_size * MOST_DEFLATED**header.is_gzipped:
        raise VoxelgramError(f"{path} is cut short: it cannot hold the shape {image.shape}.")
    return header


def require_fetched(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise NotFetched(f"{path} is a broken link. In a DataLad set, run `datalad get`.")
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(POINTERS):
        raise NotFetched(f"{path} is only a pointer. Run `datalad get` or `git lfs pull`.")


def require_within_limits(name: object, grid: Grid, volumes: int, itemsize: int) -> None:
    longest = MAX_REGIONS if grid.parts else MAX_AXIS
    size = math.prod(grid.shape) * volumes * itemsize
    if max(grid.shape) > longest or volumes > MAX_VOLUMES or size > MAX_BYTES:
        raise VoxelgramError(
            f"{name} claims the shape {(*grid.shape, volumes)}. The limits are {MAX_AXIS} voxels "
            f"an axis or {MAX_REGIONS} regions, {MAX_VOLUMES} volumes and 32 GiB a scan."
        )
    affine = grid.affine
    if affine.shape != (4, 4) or not np.isfinite(affine).all() or np.linalg.det(affine) == 0:
        raise VoxelgramError(f"{name} has no valid affine, so its voxels have no place.")


def _voxel_layout(image: Any, path: Path) -> tuple[Grid, int, float | None]:
    x, y, z, volumes, *extra = (*map(int, image.shape), 1, 1, 1)
    if math.prod(extra) != 1 or min(x, y, z, volumes) < 1:
        raise VoxelgramError(f"{path} has the shape {image.shape}; expected 3D or 4D.")
    grid = Grid((x, y, z), np.array(image.affine, dtype=float))
    return grid, volumes, _header_tr(image) if volumes > 1 else None


def _surface_layout(
    image: Any, cifti: ElementTree.Element, path: Path
) -> tuple[Grid, int, float | None]:
    """Dense or parcellated, and a series or one map."""
    first, places = (f"Matrix/MatrixIndicesMap[@AppliesToMatrixDimension='{i}']" for i in (0, 1))
    with suppress(KeyError, ValueError):
        volumes, size = map(int, image.shape[4:])
        parts = [(own.attrib["Name"], 1) for own in cifti.findall(f"{places}/Parcel")] or [
            (own["BrainStructure"].removeprefix("CIFTI_STRUCTURE_"), int(own["IndexCount"]))
            for own in (model.attrib for model in cifti.findall(f"{places}/BrainModel"))
        ]
        clock, tr = cifti.find(f"{first}[@SeriesUnit='SECOND']"), None
        if clock is not None:
            tr = float(clock.attrib["SeriesStep"]) * 10 ** float(clock.attrib["SeriesExponent"])
        if size == sum(count for _, count in parts) and (tr is not None or volumes == 1):
            return Grid.of_parts(parts), volumes, tr
    raise VoxelgramError(f"{path} is CIFTI, but neither a time series nor a single map.")


def _header_tr(image: Any) -> float | None:
    step = float(image.header.get_zooms()[3])
    if isinstance(image, nib.MGHImage):
        return step / 1000
    unit = image.header.get_xyzt_units()[1] if isinstance(image, nib.Nifti1Pair) else "unknown"
    # A step of 1 with no unit is what writers leave when they were told nothing.
    if unit not in SECONDS_PER_UNIT or (unit, step) == ("unknown", 1.0):
        return None
    return step * SECONDS_PER_UNIT[unit]


def write_image(path: Path, image: nib.Nifti1Image, tr: float | None = None) -> None:
    """As .nii.gz, with the same bytes for the same image."""
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = tr or 1
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, igzip.compress(image.to_bytes(), compresslevel=1, mtime=0))
