"""Inner products between scans over a block of voxels, in NumPy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from voxelgram.reduce.survey import SERIES
from voxelgram.signal.waves import Frame, Waves, spectra, spectrum_frame

LEVELS_PER_PRODUCT = 384  # fewer, and adding to the total costs more than multiplying

View = tuple[str, int | None]  # a domain, and which projection of it if not the whole


@dataclass(frozen=True, eq=False)
class Views:
    """The matrices that one pass makes, each with the (points x m) axes that it projects on."""

    axes: dict[View, np.ndarray | None]

    @property
    def keys(self) -> list[View]:
        return sorted(self.axes, key=lambda view: (view[0], view[1] is not None))

    def projections(self, domain: str) -> list[np.ndarray]:
        return [own for view, own in self.axes.items() if view[0] == domain and own is not None]

    def of(self, series: list[Waves]) -> Iterator[list[Waves]]:
        """The scans as each view sees them, in the order of `keys`."""
        for domain in sorted({domain for domain, _ in self.axes}):
            groups = series if domain == SERIES else [spectra(series)]
            if (domain, None) in self.axes:
                yield groups
            if self.projections(domain):
                yield from ([scores] for scores in self._project(domain, groups))

    def _project(self, domain: str, groups: list[Waves]) -> Iterator[Waves]:
        sizes = [axes.shape[1] for axes in self.projections(domain)]
        level = np.concatenate([group.level for group in groups])
        # With voxels last, each projection's scores are one run of memory for each scan.
        scores = np.empty((len(level), sum(sizes), level.shape[1]), np.float32)
        for group, rows in zip(groups, _rows(groups), strict=True):
            of_level, of_rest = _loadings(self, domain, group.frame)
            np.matmul(of_rest, group.rest.swapaxes(1, 2), out=scores[rows])
        for first, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True):
            leading = level * of_level[first] + scores[:, first]
            yield Waves(leading, scores[:, first + 1 : first + size], spectrum_frame(size))


@lru_cache(maxsize=16)
def _loadings(views: Views, domain: str, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """Each set of axes, turned within its span so that only its first sees the large `level`."""
    turned = [
        axes @ np.linalg.qr((frame.axis @ axes)[:, None], mode="complete").Q
        for axes in views.projections(domain)
    ]
    stacked = np.hstack(turned).T
    return stacked @ frame.axis, (stacked @ frame.basis).astype(np.float32)


def _rows(groups: Sequence[Waves]) -> list[slice]:
    ends = np.cumsum([len(group.level) for group in groups])
    return [slice(end - len(group.level), end) for group, end in zip(groups, ends, strict=True)]


class ProductSum:
    """Adds to `total` the inner products of one tile's scans with another's, or with its own."""

    def __init__(self, total: np.ndarray) -> None:
        self.total = total
        self._levels: list[list[np.ndarray]] = []

    def add(self, sides: Sequence[list[Waves]]) -> None:
        _add_rest_products(self.total, sides[0], sides[-1])
        self._levels.append([np.concatenate([group.level for group in side]) for side in sides])
        if sum(levels[0].shape[1] for levels in self._levels) >= LEVELS_PER_PRODUCT:
            self.flush()

    def flush(self) -> None:
        if self._levels:
            sides = [np.hstack(parts) for parts in zip(*self._levels, strict=True)]
            self.total += sides[0] @ sides[-1].T
            self._levels.clear()


def _add_rest_products(total: np.ndarray, left: list[Waves], right: list[Waves]) -> None:
    symmetric = left is right
    for i, (a, rows) in enumerate(zip(left, _rows(left), strict=True)):
        for j, (b, columns) in enumerate(zip(right, _rows(right), strict=True)):
            if a.rest.size and not (symmetric and j < i):
                block = _rest_products(a, b)
                total[rows, columns] += block
                if symmetric and j > i:
                    total[columns, rows] += block.T


def _rest_products(a: Waves, b: Waves) -> np.ndarray:
    if a.frame is b.frame:
        return _flat(a.rest) @ _flat(b.rest).T
    if _cost_of_moving(a, b) > _cost_of_moving(b, a):
        return _rest_products(b, a).T
    return _flat(a.rest @ _change_of_frame(a.frame, b.frame)) @ _flat(b.rest).T


def _cost_of_moving(a: Waves, b: Waves) -> int:
    """Multiplications a voxel, to express `a` in the frame of `b` and take their products."""
    return len(a.rest) * b.rest.shape[2] * (a.rest.shape[2] + len(b.rest))


@lru_cache(maxsize=64)
def _change_of_frame(source: Frame, target: Frame) -> np.ndarray:
    return (source.basis.T @ target.basis).astype(np.float32)


def _flat(rest: np.ndarray) -> np.ndarray:
    return rest.reshape(len(rest), -1)
