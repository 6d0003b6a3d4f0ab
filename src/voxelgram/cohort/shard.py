"""One scan as a zarr v3 array in a single shard of compressed, checksummed chunks.

zarr writes the metadata and can read the result. The chunks are packed and read here, because a
pass makes many thousands of small reads and zarr spends 1 ms on each, holding the GIL.
"""

import itertools
import math
from typing import BinaryIO

import google_crc32c
import numpy as np
import zarr
from numcodecs import blosc
from zarr.codecs import BloscCodec, Crc32cCodec

SHARD_NAME = "c.0.0.0.0"
CHUNK_BYTES = 2**17
CRC_BYTES, ENTRY_BYTES = 4, 16  # an index entry is a chunk's offset and length

Shape = tuple[int, ...]


class DamagedShard(Exception):
    pass


def chunk_shape(shape: Shape, itemsize: int) -> Shape:
    """Whole z columns with all their volumes; several x planes, or an even part of one."""
    x, y, z, volumes = shape
    plane = y * z * volumes * itemsize
    rows = math.ceil(y / math.ceil(plane / CHUNK_BYTES))
    return (min(x, max(1, CHUNK_BYTES // plane)), rows, z, volumes)


def _chunk_counts(shape: Shape, chunks: Shape) -> list[int]:
    return [math.ceil(size / step) for size, step in zip(shape, chunks, strict=True)]


def metadata(shape: Shape, chunks: Shape, dtype: np.dtype, last_axis: str) -> bytes:
    """The array's `zarr.json`."""
    files: dict = {}
    zarr.create_array(
        files,
        shape=shape,
        dtype=dtype,
        chunks=chunks,
        shards=tuple(np.multiply(_chunk_counts(shape, chunks), chunks).tolist()),
        compressors=[BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"), Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=("x", "y", "z", last_axis),
    )
    return files["zarr.json"].to_bytes()


def _signed(payload: bytes) -> bytes:
    return payload + google_crc32c.value(payload).to_bytes(CRC_BYTES, "little")


def _read_signed(file: BinaryIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    payload = file.read(length - CRC_BYTES)
    if file.read(CRC_BYTES) != google_crc32c.value(payload).to_bytes(CRC_BYTES, "little"):
        raise DamagedShard("a checksum does not match")
    return payload


def encode(values: np.ndarray, chunks: Shape) -> bytes:
    """The shard that holds `values`."""
    across, down = _chunk_counts(values.shape, chunks)[:2]
    padded = np.zeros((across * chunks[0], down * chunks[1], *chunks[2:]), values.dtype)
    # Files come with x running fastest. A slice at a time, the transposition stays in the cache.
    for z in range(values.shape[2]):
        padded[: values.shape[0], : values.shape[1], z] = values[:, :, z]
    blocks = padded.reshape(across, chunks[0], down, *chunks[1:])
    pieces = [
        _signed(blosc.compress(np.ascontiguousarray(blocks[i, :, j]), b"lz4", 5, blosc.SHUFFLE))
        for i, j in np.ndindex(across, down)
    ]
    lengths = np.array([len(piece) for piece in pieces])
    index = np.column_stack([np.cumsum(lengths) - lengths, lengths]).astype("<u8")
    return b"".join([*pieces, _signed(index.tobytes())])


def decode(
    file: BinaryIO, shape: Shape, chunks: Shape, dtype: str, xs: slice, ys: slice
) -> np.ndarray:
    """`values[xs, ys]`, from the chunks that hold it."""
    across, down = _chunk_counts(shape, chunks)[:2]
    length = across * down * ENTRY_BYTES + CRC_BYTES
    start = file.seek(0, 2) - length
    if start < 0:
        raise DamagedShard("its file is cut short")
    index = np.frombuffer(_read_signed(file, start, length), "<u8").reshape(across, down, 2)
    (x0, x1, _), (y0, y1, _) = xs.indices(shape[0]), ys.indices(shape[1])
    cx, cy = chunks[:2]
    rows, columns = range(x0 // cx, math.ceil(x1 / cx)), range(y0 // cy, math.ceil(y1 / cy))
    blocks = np.empty((len(rows), len(columns), *chunks), dtype)
    for (a, i), (b, j) in itertools.product(enumerate(rows), enumerate(columns)):
        blosc.decompress(_read_signed(file, *index[i, j].tolist()), blocks[a, b])
    box = blocks.swapaxes(1, 2).reshape(len(rows) * cx, len(columns) * cy, *chunks[2:])
    return box[x0 % cx :, y0 % cy :][: x1 - x0, : y1 - y0]
