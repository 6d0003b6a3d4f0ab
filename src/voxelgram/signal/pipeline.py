"""All signal steps at once, from a stored scan to `Waves`, for any box of voxels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voxelgram.cache import key_of
from voxelgram.cohort.scan import StoredScan
from voxelgram.signal.intensity import reciprocal, voxel_scale
from voxelgram.signal.space import Box, Resampling
from voxelgram.signal.timing import TimeGrid
from voxelgram.signal.waves import Clock, Frame, Waves, clock, spectrum_frame

MOST_FRAMES = 6  # every pair of frames costs a product, so rare TRs go onto the common grid


def common_trs(scans: Sequence[StoredScan]) -> frozenset[float]:
    counts = Counter(sorted(scan.tr for scan in scans if scan.tr))
    return frozenset(tr for tr, _ in counts.most_common(MOST_FRAMES))


@dataclass(frozen=True, eq=False)
class Pipeline:
    space: Resampling
    mask: np.ndarray  # on `space.grid`
    time: TimeGrid | None = None  # None for 3D maps
    normalize: str = "none"
    common_trs: frozenset[float] = frozenset()
    tissues: tuple[int, ...] = ()

    @cached_property
    def key(self) -> str:
        """Changes with anything that changes the values."""
        space = self.space
        grid = space.source.shape, space.source.affine, int(space.average), float(space.smooth_fwhm)
        return key_of(*grid, self.mask, self.time, self.normalize, self.tissues)

    @property
    def needs_whole_scans(self) -> bool:
        """Whether normalising takes a pass of its own."""
        return self.normalize in ("zn2", "psc")

    def clock(self, scan: StoredScan) -> Clock:
        assert self.time and scan.tr
        return clock(self.time, scan.tr, scan.tr in self.common_trs)

    def frame(self, scan: StoredScan) -> Frame:
        return self.clock(scan).frame if self.time else spectrum_frame(1)

    def maps(self, scan: StoredScan, box: Box, dtype: type = np.float32) -> np.ndarray:
        """(tissues, voxels in the mask)."""
        raw, inside = scan.read(*self.space.source_box(box)), self.mask[box]
        scaled = scan.scaled(raw, dtype)
        return np.stack(
            [
                self.space.apply(np.ascontiguousarray(scaled[..., i]), box)[inside]
                for i in self.tissues
            ]
        )

    def series(
        self, scan: StoredScan, box: Box, voxels: np.ndarray | None, out: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean and `rest`, before normalisation, of all of a box or of its chosen `voxels`."""
        timing = self.clock(scan)
        raw = scan.read(*self.space.source_box(box))[..., : len(timing.mean_weights)]
        if voxels is not None and self.space.is_identity:
            raw, voxels = raw[voxels], None
        # Taking the first sample away is exact, and leaves constant voxels exactly zero.
        first = raw[..., 0].astype(float)
        offsets: np.ndarray = np.empty(raw.shape, np.float32)
        exact = np.result_type(raw, np.float32)
        np.subtract(raw, raw[..., :1], out=offsets, dtype=exact, casting="same_kind")
        first, offsets = self.space.apply(first, box), self.space.apply(offsets, box)
        if voxels is not None:
            first, offsets = first[voxels], offsets[voxels]
        offsets = offsets.reshape(-1, offsets.shape[-1])
        drift = offsets @ timing.mean_weights
        if timing.to_rest is None:
            rest = np.subtract(offsets, drift[:, None], out=out)
        else:
            rest = np.matmul(offsets, timing.to_rest, out=out)
        if scan.slope[0] != 1:
            rest *= np.float32(scan.slope[0])
        return (first.ravel() + drift) * scan.slope[0] + scan.intercept[0], rest

    def variances(self, rest: np.ndarray) -> np.ndarray:
        assert self.time
        return np.einsum("vt,vt->v", rest, rest) / len(self.time.times)

    def normalized(self, means: np.ndarray, rest: np.ndarray, statistics: np.ndarray) -> np.ndarray:
        """Normalise `rest` in place, and return the `level` that goes with it."""
        assert self.time
        if self.normalize == "zn2":
            scale = reciprocal(statistics[1])
            rest *= scale.astype(np.float32)
            means = (means - statistics[0]) * scale
        elif self.normalize != "none":
            rest *= voxel_scale(self.normalize, means, self.variances(rest))[:, None].astype(
                np.float32
            )
            means = np.zeros_like(means)
        return means * len(self.time.times) ** 0.5

    def waves(self, scans: Sequence[StoredScan], statistics: np.ndarray, box: Box) -> Waves:
        """The masked voxels of a box, for scans that share a frame."""
        frame, inside = self.frame(scans[0]), self.mask[box]
        if not self.time:
            level = np.stack([self.maps(scan, box, float).ravel() for scan in scans])
            return Waves(level, np.empty((*level.shape, 0), np.float32), frame)
        level = np.empty((len(scans), np.count_nonzero(inside)))
        rest = np.empty((*level.shape, frame.basis.shape[1]), np.float32)
        for i, scan in enumerate(scans):
            level[i] = self.normalized(*self.series(scan, box, inside, rest[i]), statistics[i])
        return Waves(level, rest, frame)
