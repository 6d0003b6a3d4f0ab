"""Small pieces that every pass's graph is built from."""

import math
import uuid
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from operator import add, getitem
from typing import Any, TypeVar

import dask
import numpy as np
from dask.delayed import Delayed

from voxelgram.signal.space import Box

T = TypeVar("T")

FAN_IN = 2


def constant(value: object) -> Delayed:
    """One copy in the graph, however many tasks use it, and not searched for Dask objects."""
    return dask.delayed(value, name=f"inputs-{uuid.uuid4().hex}", traverse=False)


def item(container: Delayed, key: object) -> Delayed:
    return dask.delayed(getitem)(container, key)


def tree_sum(parts: Sequence[Delayed]) -> Delayed:
    task = dask.delayed(add_up)
    while len(parts) > 1:
        parts = [task(*parts[i : i + FAN_IN]) for i in range(0, len(parts), FAN_IN)]
    return parts[0]


def add_up(*parts: Any) -> Any:
    return reduce(add, parts)


def even_slices(size: int, most: float) -> list[slice]:
    """The fewest nearly equal slices that cover `size` with at most `most` in each."""
    edges = np.linspace(0, size, math.ceil(size / max(1, int(most))) + 1).round().astype(int)
    return [slice(int(a), int(b)) for a, b in pairwise(edges)]


def batches(items: Sequence[T], count: int, sizes: Sequence | None = None) -> list[Sequence[T]]:
    """Up to `count` runs of `items`, of nearly equal size."""
    weights = np.ones(len(items)) if sizes is None else np.array(sizes)
    batch = (np.cumsum(weights) - weights / 2) * count // weights.sum()
    edges = [0, *(np.flatnonzero(np.diff(batch)) + 1), len(items)]
    return [items[a:b] for a, b in pairwise(edges)]


def boxes(mask: np.ndarray, voxels: int) -> list[Box]:
    """Cover the mask with boxes of about `voxels` each, in the order of `mask.nonzero()`."""
    columns = mask.sum(axis=2)
    found: list[Box] = []
    held = voxels
    for x in np.flatnonzero(columns.any(axis=1)).tolist():
        ys, count = np.flatnonzero(columns[x]), int(columns[x].sum())
        if held + count <= voxels:
            xs, rows = found.pop()
            rows = slice(min(rows.start, int(ys[0])), max(rows.stop, int(ys[-1]) + 1))
            found.append((slice(xs.start, x + 1), rows))
            held += count
            continue
        pieces = math.ceil(count / voxels)
        piece_of = (np.cumsum(columns[x, ys]) - 1) * pieces // count
        for piece in np.unique(piece_of):
            own = ys[piece_of == piece]
            found.append((slice(x, x + 1), slice(int(own[0]), int(own[-1]) + 1)))
        held = count if pieces == 1 else voxels
    return found
