"""A scan in the store: how it is written, and how any box of it is read back."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voxelgram.cohort import shard
from voxelgram.cohort.location import open_file, require_visible
from voxelgram.errors import VoxelgramError, listing
from voxelgram.files import write_whole

ALL = slice(None)


@dataclass(frozen=True)
class RawScan:
    """Unscaled values as (x, y, z, volume or tissue), with one scaling or one for each tissue."""

    values: np.ndarray
    tr: float | None = None
    slope: tuple[float, ...] = (1.0,)
    intercept: tuple[float, ...] = (0.0,)
    mean_fd: float | None = None  # mean framewise displacement, in mm


@dataclass(frozen=True)
class StoredScan:
    """Everything needed to read a scan; the manifest holds all but `store` and `name`."""

    store: str
    name: str
    digest: str  # of the content, and the name of its array
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: str
    tr: float | None
    slope: tuple[float, ...]
    intercept: tuple[float, ...]
    has_nan: bool
    size: int  # of its shard, in bytes

    @property
    def path(self) -> Path:
        return Path(self.store, "scans", self.digest, shard.SHARD_NAME)

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    def read_raw(self, xs: slice = ALL, ys: slice = ALL) -> np.ndarray:
        try:
            with open_file(self.store, f"scans/{self.digest}/{shard.SHARD_NAME}") as file:
                return shard.decode(file, self.shape, self.chunks, self.dtype, xs, ys)
        except (FileNotFoundError, shard.DamagedShard) as error:
            require_visible(self.store)
            reason = error if isinstance(error, shard.DamagedShard) else "its file is missing"
            raise VoxelgramError(
                f"Scan {self.name} in {self.store} cannot be read: {reason}. "
                "Run ingest again to repair it."
            ) from None

    def read(self, xs: slice = ALL, ys: slice = ALL) -> np.ndarray:
        """Unscaled values, with 0 for voxels that hold NaN, which marks them as outside."""
        values = self.read_raw(xs, ys)
        if self.has_nan:
            outside = np.isnan(values)
            values[outside.any(axis=-1) if self.tr else outside] = 0
        return values

    def scaled(self, values: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
        if set(self.slope) == {1} and set(self.intercept) == {0}:
            return values.astype(dtype, copy=False)
        return (values * np.array(self.slope) + np.array(self.intercept)).astype(dtype, copy=False)

    def is_intact(self) -> bool:
        try:
            for x in range(0, self.shape[0], self.chunks[0]):
                self.read_raw(slice(x, x + 1))
        except VoxelgramError:
            return False
        return self.path.with_name("zarr.json").is_file()


def write_scan(store: str, name: str, raw: RawScan) -> StoredScan:
    """Write a scan under its digest. Each file appears whole, so writers never collide."""
    values = raw.values
    has_nan = check_values(values, name, is_series=raw.tr is not None)
    if raw.tr is None:
        _require_contrast(raw, name)
    chunks = shard.chunk_shape(values.shape, values.itemsize)
    data = shard.encode(values, chunks)
    facts = (values.shape, chunks, values.dtype.name, raw.tr, raw.slope, raw.intercept)
    digest = hashlib.sha256(repr(facts).encode())
    digest.update(data)
    scan = StoredScan(store, name, digest.hexdigest()[:24], *facts, has_nan, len(data))
    metadata = shard.metadata(values.shape, chunks, values.dtype, "time" if raw.tr else "tissue")
    scan.path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(scan.path, data)
    write_whole(scan.path.with_name("zarr.json"), metadata)
    return scan


def check_values(values: np.ndarray, name: str, is_series: bool) -> bool:
    """Refuse values that no study can use. Returns whether any are NaN."""
    has_nan = False
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        if np.isinf(values).any():
            raise VoxelgramError(f"Scan {name} holds infinite values. Replace them with NaN or 0.")
        has_nan = True
    if has_nan and is_series:
        _require_few_gaps(np.isnan(values), name)
    if is_series and not any(
        ((volume > values[..., 0]) | (volume < values[..., 0])).any()
        for volume in np.moveaxis(values, -1, 0)[1:]
    ):
        raise VoxelgramError(f"Scan {name} is empty or never changes over time.")
    return has_nan


def _require_contrast(raw: RawScan, name: str) -> None:
    """An empty map may be true, as for a subject without a lesion; any other constant is not."""
    values = raw.values.reshape(-1, raw.values.shape[-1], order="A")
    level = values[0] * np.array(raw.slope) + np.array(raw.intercept)
    if len(values) > 1 and ((values == values[0]).all(axis=0) & (level != 0)).any():
        raise VoxelgramError(f"Scan {name} has a map with one value everywhere.")


def _require_few_gaps(missing: np.ndarray, name: str) -> None:
    """One NaN takes a voxel's whole series out, which suits only the edge of a realigned image."""
    gaps, whole = missing.any(axis=-1) & ~missing.all(axis=-1), ~missing.any(axis=-1)
    is_list = missing.shape[1:3] == (1, 1)
    if gaps.sum() > (0 if is_list else whole.sum() / 2):
        volumes = np.flatnonzero(missing[gaps].any(axis=0)) + 1
        raise VoxelgramError(
            f"Scan {name} has missing values in volume {listing(volumes, 4)}. "
            "Interpolate over them, since a series cannot have gaps."
        )
