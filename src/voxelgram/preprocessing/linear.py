"""Rigid and affine registration: move an image until a linear model explains most of it.

The model is a reference volume for motion, the template for a T1, and the tissues for an EPI.
Each step solves the linearised problem exactly, as a canonical correlation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from nibabel.affines import from_matvec
from scipy.linalg import eigh, expm
from scipy.spatial.transform import Rotation

from voxelgram.preprocessing.volume import Volume, scattered

RADIUS_MM = 50.0  # a turn or a stretch counts as what it does to a point this far out
MOST_STEPS, LONGEST_STEP_MM = 40, 6.0
FEWEST_POINTS = 200
PITCHES = (0, -25, 25)  # degrees; heads nod in the scanner far more than they roll or turn

_UNITS = np.eye(12).reshape(12, 3, 4)  # each entry of a 3 x 4 matrix
_TURNS = _UNITS[[9, 2, 4]] - _UNITS[[6, 8, 1]]
RIGID = np.concatenate([_UNITS[[3, 7, 11]], _TURNS])
RIGID_AND_SIZE = np.concatenate([RIGID, [np.eye(3, 4)]])
AFFINE = _UNITS


@dataclass(frozen=True)
class Fit:
    matrix: np.ndarray  # from the model's world to the image's
    explained: float  # the share of the image's variance
    seen: float  # the share of the points that lie in the image

    def evidence(self) -> float:
        """The log-likelihood ratio, which a fit cannot raise by leaving the field of view."""
        return -self.seen * np.log(max(1 - self.explained, 1e-9))


@dataclass(frozen=True, eq=False)
class Target:
    points: np.ndarray
    features: np.ndarray  # (features, points)
    margin: float = 0.0  # voxels at the image's faces that are not trusted

    @classmethod
    def within(
        cls, region: Volume, count: int, features: Sequence[Volume], fwhm: float
    ) -> "Target":
        points = scattered(region, count)
        return cls(points, np.array([own.smoothed(fwhm).at(points) for own in features]))

    @cached_property
    def centre(self) -> np.ndarray:
        return self.points.mean(axis=0)

    @cached_property
    def _arms(self) -> np.ndarray:
        arms = np.ones((4, len(self.points)), np.float32)
        arms[:3] = (self.points - self.centre).T / RADIUS_MM
        return arms

    def starts(self, centre: np.ndarray, size: float = 1.0) -> list[np.ndarray]:
        """Matrices that put the points around `centre`, at each of `PITCHES`."""
        turns = size * Rotation.from_euler("x", np.c_[list(PITCHES)], degrees=True).as_matrix()
        return [from_matvec(turn, centre - turn @ self.centre) for turn in turns]

    def fit(self, image: Volume, start: np.ndarray, moves: np.ndarray, tolerance: float) -> Fit:
        """Step from `start` along `moves`, until a step is shorter than `tolerance` mm."""
        matrix, best = start, Fit(start, 0.0, 0.0)
        for _ in range(MOST_STEPS):
            fit, step = self._linearised(image, matrix, moves)
            best = max(best, fit, key=lambda own: own.explained)
            length = float(np.linalg.norm(step))
            if length < tolerance:
                return fit
            matrix = matrix @ self._as_matrix(step * min(1, LONGEST_STEP_MM / length), moves)
        return best

    def _linearised(
        self, image: Volume, matrix: np.ndarray, moves: np.ndarray
    ) -> tuple[Fit, np.ndarray]:
        sampled = image.with_slopes(self.points, matrix)
        weights = np.clip(sampled[4] - self.margin, 0, 1)  # points fade out, so the cost is smooth
        if weights.sum() < FEWEST_POINTS or not np.ptp(sampled[0][weights > 0]):
            return Fit(matrix, 0.0, 0.0), np.zeros(len(moves))
        changes = (sampled[1:4, None] * self._arms).reshape(12, -1)
        changes = moves.reshape(-1, 12).astype(np.float32) @ changes
        rows = np.vstack([sampled[0], changes, self.features])
        rows -= (rows @ weights / weights.sum())[:, None]
        rows *= np.sqrt(weights)
        products, n = (rows @ rows.T).astype(float), 1 + len(moves)
        total, cross = products[:n, :n], products[n:, :n]
        explained = cross.T @ np.linalg.lstsq(products[n:, n:], cross, rcond=1e-6)[0]
        ridge = 1e-5 * np.trace(total) * np.eye(n)
        direction = eigh(explained, total + ridge, subset_by_index=(n - 1, n - 1))[1][:, 0]
        fit = Fit(matrix, explained[0, 0] / total[0, 0], float(weights.mean()))
        return fit, direction[1:] / direction[0]

    def _as_matrix(self, step: np.ndarray, moves: np.ndarray) -> np.ndarray:
        change = np.zeros((4, 4))
        change[:3] = np.tensordot(step, moves, 1) / [RADIUS_MM, RADIUS_MM, RADIUS_MM, 1]
        change[:3, 3] -= change[:3, :3] @ self.centre
        return expm(change)
