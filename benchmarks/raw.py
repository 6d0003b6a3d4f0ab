"""Preprocessing, on the real scans in ../shared/data/raw. Each side has one thread.

`anatomy` needs VOXELGRAM_ANTS_PYTHON, the Python of an environment with antspyx.
"""

import json
import os
import subprocess
import sys
import time
from itertools import combinations
from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from dipy.align import imaffine, transforms
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation
from threadpoolctl import threadpool_limits

import voxelgram as vg
from benchmarks.harness import measure, report, require
from voxelgram.preprocessing.anatomy import Anatomy
from voxelgram.preprocessing.motion import Motion, Series
from voxelgram.preprocessing.template import Template
from voxelgram.preprocessing.volume import Volume, centres

RAW = Path(__file__).parents[2] / "shared" / "data" / "raw"
LPS = np.diag([-1.0, -1, 1, 1])


def _shaken(path, count, random):
    """The file's first volume, then copies moved by up to 3 mm and 3 degrees on each axis."""
    image = nib.load(path)
    first, affine = image.get_fdata().reshape(*image.shape[:3], -1)[..., 0], image.affine
    head = Volume(first.astype(np.float32), affine).bright_points()
    truth, centre = [np.eye(4)], head.mean(axis=0)
    for turn in Rotation.from_euler("xyz", random.uniform(-3, 3, (count, 3)), degrees=True):
        shift = centre - turn.apply(centre) + random.uniform(-3, 3, 3)
        truth.append(from_matvec(turn.as_matrix(), shift))
    in_voxels = np.linalg.inv(affine) @ np.linalg.inv(truth) @ affine
    values = np.stack(
        [ndimage.affine_transform(first, own, mode="nearest") for own in in_voxels], -1
    )
    values += random.normal(0, 0.02 * np.percentile(first, 90), values.shape)
    return np.asfortranarray(values, np.float32), affine, np.array(truth), head


def _ours(values, affine):
    matrices = Motion.of(Series(values, affine)).matrices
    return (matrices @ np.linalg.inv(matrices[0]))[1:]


def _dipy(values, affine):
    """At its default settings."""
    search = imaffine.AffineRegistration(level_iters=[1000, 500, 100], verbosity=0)
    grids = {"static_grid2world": affine, "moving_grid2world": affine}
    return [
        search.optimize(values[..., 0], own, transforms.RigidTransform3D(), None, **grids).affine
        for own in np.moveaxis(values, -1, 0)[1:]
    ]


def _simpleitk(values, affine):
    """Mean squares on a fifth of the voxels, at two levels."""
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    affine, images, found = LPS @ affine, [], []
    for own in values.T:
        images.append(image := sitk.GetImageFromArray(own))
        image.SetSpacing(spacing := np.linalg.norm(affine[:3, :3], axis=0))
        image.SetDirection((affine[:3, :3] / spacing).ravel())
        image.SetOrigin(affine[:3, 3])
    centre = apply_affine(affine, np.array(values.shape[:3]) / 2)
    for image in images[1:]:
        search, move = sitk.ImageRegistrationMethod(), sitk.Euler3DTransform(centre)
        search.SetMetricAsMeanSquares()
        search.SetMetricSamplingStrategy(search.REGULAR)
        search.SetMetricSamplingPercentage(0.2, 1)
        search.SetInterpolator(sitk.sitkLinear)
        search.SetOptimizerAsRegularStepGradientDescent(1.0, 1e-3, 200)
        search.SetOptimizerScalesFromPhysicalShift()
        search.SetShrinkFactorsPerLevel([2, 1])
        search.SetSmoothingSigmasPerLevel([4, 2])
        search.SetInitialTransform(move)
        search.Execute(images[0], image)
        turn = np.reshape(move.GetMatrix(), (3, 3))
        found.append(LPS @ from_matvec(turn, move.TransformPoint((0, 0, 0))) @ LPS)
    return found


@threadpool_limits.wrap(1)
def motion(scratch):
    random = np.random.default_rng(7)
    seconds, errors = ({own: [] for own in (_ours, _dipy, _simpleitk)} for _ in range(2))
    for path in [*sorted(RAW.glob("dcmqa*")), RAW / "niivue_fmri.nii.gz"]:
        values, affine, truth, head = _shaken(path, 20, random)
        _ours(values[..., :2], affine)  # numba compiles
        for side, count in ((_ours, 20), (_dipy, 3), (_simpleitk, 20)):
            start, found = time.perf_counter(), side(values[..., : count + 1], affine)
            seconds[side].append((time.perf_counter() - start) / count)
            errors[side] += [
                np.linalg.norm(apply_affine(own - true, head), axis=1).max()
                for own, true in zip(found, truth[1:], strict=False)
            ]
    require(max(errors[_ours]) < 0.2, "the motion was not recovered")
    for side, name in ((_dipy, "dipy"), (_simpleitk, "SimpleITK")):
        note = "; ".join(
            f"{label} is off by {np.median(errors[own]):.2f} mm at the worst voxel of a typical volume, and {max(errors[own]):.2f} of any"
            for label, own in (("voxelgram", _ours), (name, side))
        )
        report(
            "Motion of 1,000 volumes",
            1000 * np.mean(seconds[_ours]),
            1000 * np.mean(seconds[side]),
            name,
            note,
        )


def _dice(a, b):
    """For each label that both have."""
    first, second, both = (np.bincount(own.ravel(), minlength=256)[1:] for own in (a, b, a[a == b]))
    shared = (first > 0) & (second > 0)
    return 2 * both[shared] / (first + second)[shared]


@threadpool_limits.wrap(1)
def anatomy(scratch):
    template, ours, theirs, labels, tissues, kept = Template.bundled(), [], [], {}, [], []
    template.t1.to_image().to_filename(scratch / "template.nii.gz")
    paths, grid = sorted(RAW.glob("IXI*_ds.nii.gz")), template.t1.grid
    Anatomy.of(Volume.read(paths[0]), template)  # imports, and numba compiles
    for path in paths:
        start, found = time.perf_counter(), Anatomy.of(Volume.read(path), template)
        maps, least = found.densities(grid)
        ours.append(time.perf_counter() - start)
        require(least > 0, "a warp folds")
        kept += [
            a.values.sum() * a.voxel_ml / (b.values.sum() * b.voxel_ml) - 1
            for a, b in zip(maps, found.tissues, strict=True)
        ]
        found.brain.to_image().to_filename(scratch / "mask.nii.gz")
        found.registration.forward.to_image().to_filename(scratch / "warp.nii.gz")
        atlas = nib.load(str(path).replace("_ds.", "_ds_DLMUSE."))
        files = [scratch / "template.nii.gz", path, scratch / "mask.nii.gz", atlas.get_filename()]
        command = [os.environ["VOXELGRAM_ANTS_PYTHON"], Path(__file__).with_name("with_ants.py")]
        output = subprocess.check_output(
            [*command, *files, scratch / "warp.nii.gz", scratch],
            env=os.environ | {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1"},
        )
        theirs.append(json.loads(output))
        moved = {
            name: np.asarray(nib.load(scratch / f"{name}.nii.gz").dataobj).astype(int)
            for name in ("ours", "affine", "default", "correlation", "atropos")
        }
        hard = np.argmax([found.tissues[i].values for i in (2, 0, 1)], axis=0) + 1
        tissues.append(_dice(hard * (found.brain.values > 0), moved.pop("atropos")))
        voxels = apply_affine(
            np.linalg.inv(atlas.affine) @ found.registration.matrix, centres(grid)
        )
        moved["our affine"] = ndimage.map_coordinates(
            np.asarray(atlas.dataobj), voxels.T, order=0
        ).T
        for name, own in moved.items():
            labels.setdefault(name, []).append(own)
    dice = {
        name: np.mean([_dice(*pair).mean() for pair in combinations(own, 2)])
        for name, own in labels.items()
    }
    each = {name: np.mean([own[name] for own in theirs]) for name in theirs[0]}
    for name in ("default", "correlation"):
        note = (
            f"Dice {dice['ours']:.3f} against {dice[name]:.3f}; SyN alone takes {each[name]:.1f} s"
        )
        report(
            "One T1",
            np.mean(ours),
            each["n4"] + each["atropos"] + each[name],
            f"N4, Atropos and SyN ({name})",
            note,
        )
    print(
        f"Dice after the affine step: {dice['our affine']:.3f}; ANTs': {dice['affine']:.3f}. "
        f"Maps are off their native volume by at most {np.abs(kept).max():.2%}. "
        f"Dice with Atropos for CSF, GM and WM: {np.mean(tissues, axis=0).round(2)}."
    )


def _command(bids, out):
    subprocess.run(
        [sys.executable, "-m", "voxelgram", "preprocess", bids, "--out", out, "--quiet"],
        check=True,
        stdout=subprocess.DEVNULL,
    )


def _function(bids, out):
    return vg.preprocess(bids, out=out, quiet=True)


def whole_subjects(scratch):
    """Real scans made to the usual size: a T1 of 1 mm, and 200 volumes. Both cores are used."""
    t1, random = nib.load(RAW / "niivue_T1_head_ext2.nii.gz"), np.random.default_rng(0)
    fine = np.pad(ndimage.zoom(t1.get_fdata(), 1.6, order=1), [(0, 10), (0, 16), (0, 43)])
    values, affine, *_ = _shaken(RAW / "dcmqa_ax_asc_35sl_6.nii.gz", 199, random)
    series = nib.Nifti1Image(values.astype(np.int16), affine)
    series.header["pixdim"][4] = 3
    for count in (1, 8):
        bids = scratch / f"raw{count}"
        for subject in (f"sub-{i}" for i in range(count)):
            for name, image in (
                (
                    f"anat/{subject}_T1w",
                    nib.Nifti1Image(
                        fine.astype(np.int16), t1.affine @ np.diag([1 / 1.6] * 3 + [1])
                    ),
                ),
                (f"func/{subject}_task-rest_bold", series),
            ):
                (bids / subject / name).parent.mkdir(parents=True)
                image.to_filename(bids / subject / f"{name}.nii.gz")
        python, command = (measure(own, bids, bids / own.__name__) for own in (_function, _command))
        require((python.result["status"] == "ok").all(), "a scan was flagged")
        again = measure(_command, bids, bids / "_command")
        print(
            f"| {count} subjects | {python.seconds:.1f} s, {python.gigabytes:.1f} GB | The command: {command.seconds:.1f} s | | Again: {again.seconds:.1f} s |"
        )
