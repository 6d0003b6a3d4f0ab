"""Simulated raw scans: the template, bent and turned, with a scalp, shading and noise."""

from functools import cache

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from plain import save
from scipy import ndimage
from scipy.spatial.transform import Rotation

from voxelgram.preprocessing.template import Template

template = cache(Template.bundled)


def rigid(random, mm, degrees, centre=(0, 0, 0)):
    turn = Rotation.from_euler("xyz", random.uniform(-degrees, degrees, 3), degrees=True)
    turn = turn.as_matrix()
    return from_matvec(turn, centre - turn @ centre + random.uniform(-mm, mm, 3))


def world(shape, affine):
    return apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


def centred(shape, mm):
    return from_matvec(np.diag(mm), np.array([0, -15, 0]) - np.multiply(shape, mm) / 2)


def moved_by(volume, affine, matrix):
    """The volume after the head has moved by `matrix`, by cubic splines."""
    in_voxels = np.linalg.inv(affine) @ np.linalg.inv(matrix) @ affine
    return ndimage.affine_transform(volume.astype(float), in_voxels, order=3, mode="nearest")


def apart(a, b, points):
    return np.linalg.norm(apply_affine(a, points) - apply_affine(b, points), axis=-1)


class Head:
    def __init__(self, seed, size=0.92):
        self.random = np.random.default_rng(seed)
        self.pose = rigid(self.random, 10, 12) @ np.diag([size, size, size, 1])
        self.phases = self.random.uniform(0, 6, 3)

    def in_template(self, points):
        points = apply_affine(np.linalg.inv(self.pose), points)
        return points + 3 * np.sin(points[..., [1, 2, 0]] / 20 + self.phases)

    def tissues(self, points):
        """Grey matter, white matter, CSF and scalp."""
        own, points = template(), self.in_template(points)
        scalp = own.t1.holding((own.distance > 7) & (own.distance < 12))
        grey, white, brain, scalp = (v.at(points) for v in (*own.priors[:2], own.brain, scalp))
        return np.array(
            [grey * brain, white * brain, np.maximum(1 - grey - white, 0) * brain, scalp]
        )

    def image(self, points, contrast):
        values = np.tensordot(contrast, self.tissues(points), 1) * np.exp(points[..., 2] / 300)
        return np.abs(values + self.random.normal(0, 10, values.shape)).astype(np.int16)

    def save_t1(self, path, shape=(72, 88, 80)):
        affine = centred(shape, [2.5] * 3)
        return save(path, self.image(world(shape, affine), [500, 800, 150, 900]), affine=affine)

    def save_series(self, path, volumes=12, motion=1.0, shape=(48, 52, 40)):
        """With a bright spot at `SPOT` in the template that blinks."""
        affine, offset = centred(shape, [4.0] * 3), rigid(self.random, 4, 4)
        series = []
        for time in range(volumes):
            points = apply_affine(offset @ rigid(self.random, motion, motion), world(shape, affine))
            spot = np.exp(-np.square(self.in_template(points) - SPOT).sum(axis=-1) / 50)
            series.append(self.image(points, [900, 700, 1200, 100]) + 150 * spot * (time % 2))
        return save(path, np.stack(series, axis=-1).astype(np.int16), affine=affine)


SPOT = np.array([-36.0, -21.0, 42.0])
