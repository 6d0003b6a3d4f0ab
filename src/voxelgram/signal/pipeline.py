"""All signal steps at once, from a stored scan to `Waves`, for any box of voxels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from voxelgram.cache import key_of
from voxelgram.cohort.scan import StoredScan
from voxelgram.signal.clock import Clock, clock
from voxelgram.signal.intensity import reciprocal, voxel_scale
from voxelgram.signal.space import Box, Resampling
from voxelgram.signal.timing import TimeGrid
from voxelgram.signal.waves import Frame, Waves, spectrum_frame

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
        self, scan: StoredScan, box: Box, rest: np.ndarray, everywhere: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fill `rest` for the box's voxels in the mask, and return their means and variances.

        With `everywhere`, the means and variances are those of all its voxels.
        """
        timing, inside = self.clock(scan), self.mask[box].ravel()
        samples, base = scan.read(*self.space.source_box(box)), None
        if not (self.space.is_identity and np.can_cast(samples.dtype, np.float32)):
            # Only the small offsets from the first volume may be rounded to float32.
            samples = samples[..., : len(timing.mean_weights)]
            base = self.space.apply(samples[..., 0].astype(float), box).ravel()
            exact = np.result_type(samples, np.float32)
            offsets = np.subtract(samples, samples[..., :1], dtype=exact)
            samples = self.space.apply(offsets.astype(np.float32, copy=False), box)
        rows = np.ascontiguousarray(samples).reshape(len(inside), -1)
        chosen = slice(None) if everywhere else inside
        means, squares = timing.split(rows, inside, everywhere, rest)[:, chosen]
        if base is not None:
            means += base[chosen]
        slope = scan.slope[0]
        if slope != 1:
            rest *= np.float32(slope)
        return means * slope + scan.intercept[0], squares * (slope**2 / len(timing.frame.axis))

    def normalized(
        self, means: np.ndarray, variances: np.ndarray, rest: np.ndarray, statistics: np.ndarray
    ) -> np.ndarray:
        """Normalise the `rest` of scans in place, and return the `level` that goes with it."""
        assert self.time
        if self.normalize == "zn2":
            scale = reciprocal(statistics[:, 1:])
            means = (means - statistics[:, :1]) * scale
        elif self.normalize != "none":
            scale, means = voxel_scale(self.normalize, means, variances), np.zeros_like(means)
        if self.normalize != "none":
            rest *= scale[..., None].astype(np.float32)
        return means * len(self.time.times) ** 0.5

    def by_frame(self, scans: Sequence[StoredScan]) -> np.ndarray:
        """An order in which the scans that share a frame stand together."""
        return np.argsort([s.tr if s.tr in self.common_trs else 0 for s in scans], kind="stable")

    def grouped(self, scans: Sequence[StoredScan], statistics: np.ndarray, box: Box) -> list[Waves]:
        """The masked voxels of a box, for each run of scans that share a frame."""
        runs = [list(run) for _, run in groupby(range(len(scans)), lambda i: self.frame(scans[i]))]
        return [self._waves([scans[i] for i in run], statistics[run], box) for run in runs]

    def _waves(self, scans: Sequence[StoredScan], statistics: np.ndarray, box: Box) -> Waves:
        frame, inside = self.frame(scans[0]), self.mask[box]
        if not self.time:
            level = np.stack([self.maps(scan, box, float).T.ravel() for scan in scans])
            return Waves(level, np.empty((*level.shape, 0), np.float32), frame)
        means, variances = np.empty((2, len(scans), np.count_nonzero(inside)))
        rest = np.empty((*means.shape, frame.basis.shape[1]), np.float32)
        for i, scan in enumerate(scans):
            means[i], variances[i] = self.series(scan, box, rest[i])
        return Waves(self.normalized(means, variances, rest, statistics), rest, frame)
