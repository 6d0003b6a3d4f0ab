"""How far it goes: full resolution, many subjects, more workers, and very small work."""

import shutil
import subprocess
import sys
import time

import numpy as np

from benchmarks import ours
from benchmarks.cohorts import fmri_store
from benchmarks.harness import measure, report, require
from voxelgram.study.methods import IMAGING_METHODS

FIXED = {"methods": list(IMAGING_METHODS), "C": 10.0, "sigma": 1500.0}
FULL_SHAPE, FULL_VOXELS = (57, 67, 50), 96_889


def load_block(subjects):
    return (np.random.default_rng(0).standard_normal((subjects, 200_000), dtype=np.float32),)


def bare_products(block):
    for _ in range(10):
        block @ block.T


def full_resolution(scratch):
    if shutil.disk_usage(scratch).free < 30e9:
        raise SystemExit(f"The full-resolution cohort needs 30 GB free in {scratch}.")
    store = fmri_store(scratch, shape=FULL_SHAPE)
    files = [path for path in store.rglob("*") if path.is_file()]
    run = measure(ours.study, store, {"memory": "4GB"})
    shutil.rmtree(store)
    bare = measure(bare_products, 668, load=load_block).seconds * FULL_VOXELS * (370 + 185) / 2e6
    note = f"{run.seconds / bare:.2f} times as long; {run.gigabytes:.1f} GB; {len(files)} files"
    report("Full resolution, tuned, in 4 GB", run.seconds, bare, "bare X @ X.T", note)


def many_subjects(scratch):
    run = measure(
        ours.study,
        fmri_store(scratch, 10_000, (10, 11, 8)),
        {**FIXED, "sigma": 100.0, "memory": "8GB"},
    )
    require(run.result["subject"].nunique() == 10_000, "not every subject has a prediction")
    print(
        f"| 10,000 subjects, 10 x 11 x 8, in 8 GB | {run.seconds:.0f} s | | | {run.gigabytes:.1f} GB |"
    )


def growth(scratch):
    options = {**FIXED, "memory": "4GB"}
    small, large = (fmri_store(scratch, 120, shape) for shape in ((26, 31, 24), FULL_SHAPE))
    few, many = (measure(ours.study, store, options) for store in (small, large))
    note = f"{many.seconds / few.seconds:.1f} times as long; {many.gigabytes:.1f} GB against {few.gigabytes:.1f}"
    report("Ten times the voxels, 120 subjects", many.seconds, few.seconds, "a tenth", note)
    one, two = (measure(ours.study, large, {**options, "workers": count}) for count in (1, 2))
    require(one.result["predicted"].equals(two.result["predicted"]), "with two workers")
    report("The same on two worker processes", two.seconds, one.seconds, "one")
    shutil.rmtree(large)


def start_cluster():
    with ours.connect(quiet=True):
        pass


def small_work(scratch):
    def command(*arguments):
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "voxelgram", *arguments], check=True, capture_output=True
        )
        return time.perf_counter() - start

    store = fmri_store(scratch, 40)
    run, start = measure(ours.study, store, {"folds": 5}), measure(start_cluster)
    whole = command(
        "classify",
        store,
        "--target=diagnosis",
        "--folds=5",
        "--cache=none",
        f"--out={scratch}/small",
    )
    note = (
        f"the cluster takes {start.seconds:.1f} s of it; the command, with imports, {whole:.1f} s"
    )
    print(f"| 40 subjects, tuned | {run.seconds:.1f} s | | | {note} |")
    print(f"| `--help` | {command('--help'):.2f} s | | | |")
