"""The time grid that scans share, and the matrices that take a series onto it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxelgram.errors import VoxelgramError, listing

MIXED_TR_PERIOD = 0.5
MAX_POINTS = 20_000
SLACK = 1e-6  # of a sample, for products such as 95 * 1.96


@dataclass(frozen=True)
class TimeGrid:
    duration: float
    period: float

    @classmethod
    def common(
        cls,
        trs: Sequence[float],
        lengths: Sequence[int],
        duration: float | None = None,
        period: float | None = None,
    ) -> "TimeGrid":
        """By default as long as the shortest scan, at the scans' own rate if they have just one."""
        if duration is None:
            duration = min(tr * length for tr, length in zip(trs, lengths, strict=True))
        if period is None:
            period = trs[0] if len(set(trs)) == 1 else MIXED_TR_PERIOD
        if not (period > 0 and 2 <= duration / period + SLACK < MAX_POINTS + 1):
            raise VoxelgramError(
                f"{duration:g} s at a sample period of {period:g} s must give between 2 and "
                f"{MAX_POINTS} points. Change --duration or --sample-period."
            )
        return cls(float(duration), float(period))

    @property
    def times(self) -> np.ndarray:
        return np.arange(math.floor(self.duration / self.period + SLACK)) * self.period

    def samples(self, tr: float) -> int:
        """How many of a scan's volumes start within the duration."""
        return math.ceil(self.duration / tr - SLACK)

    def require_long_enough(
        self,
        names: Sequence[str],
        trs: Sequence[float],
        lengths: Sequence[int],
        mend: str = "Leave them out, or lower --duration.",
    ) -> None:
        if short := [
            f"{name} ({length * tr:g} s)"
            for name, tr, length in zip(names, trs, lengths, strict=True)
            if length < self.samples(tr)
        ]:
            raise VoxelgramError(
                f"These scans are shorter than {self.duration:g} s: {listing(short)}. {mend}"
            )

    def interpolation(self, tr: float) -> np.ndarray:
        """(points x samples) weights of linear interpolation that holds the last sample."""
        samples = np.arange(self.samples(tr))
        positions = np.minimum(self.times * (1 / tr), samples[-1]).round(9)
        return np.maximum(1 - np.abs(positions[:, None] - samples), 0)


def frequency_bins(points: int) -> int:
    """From DC up to, but without, the Nyquist frequency."""
    return (points + 1) // 2
