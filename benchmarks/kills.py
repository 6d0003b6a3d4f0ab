"""Kill drivers and workers at random moments, and count the results that end wrong or lost."""

import shutil
import subprocess
import sys
import time
import warnings
from collections import Counter
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil

import voxelgram as vg

KILLS = 50


def start(arguments):
    command = [sys.executable, "-m", "voxelgram", *map(str, arguments), "--quiet"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def state(out, expected):
    """absent, partial (a store that says so), right or wrong."""
    if not (expected / "zarr.json").exists():
        if not out.exists():
            return "absent"
        found, right = (pd.read_csv(own / "predictions.tsv", sep="\t") for own in (out, expected))
        numbers = found.select_dtypes("number").columns
        same = found.drop(columns=numbers).equals(right.drop(columns=numbers))
        same &= sorted(p.name for p in out.rglob("*")) == sorted(
            p.name for p in expected.rglob("*")
        )
        return (
            "right"
            if same
            and np.allclose(found[numbers], right[numbers], rtol=1e-4, atol=1e-3, equal_nan=True)
            else "wrong"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            found, right = vg.open_cohort(out)["bold"], vg.open_cohort(expected)["bold"]
    except vg.VoxelgramError:
        return "absent"
    if not found.equals(right.sel(subject=found["subject"], time=found["time"])):
        return "wrong"
    return "right" if found.shape == right.shape else "partial"


def kill_one(driver, rng, with_workers):
    """Returns what was killed, if it was still running."""
    with suppress(psutil.Error, ValueError):
        victim = psutil.Process(driver.pid)
        if with_workers:
            workers = [p for p in victim.children() if "spawn_main" in " ".join(p.cmdline())]
            victim = workers[rng.integers(len(workers))]
        if driver.poll() is None:
            victim.kill()
            return "worker" if with_workers else "driver"
    return None


def kills(scratch):
    scans = vg.simulate_fmri(
        scratch / "scans", subjects=150, shape=(19, 22, 16), effect=0.5, quiet=True
    )
    maps = vg.simulate_atrophy(scratch / "maps.zarr", subjects=60, shape=(40, 48, 40), quiet=True)
    cache, out = scratch / "cache", scratch / "out"
    commands = {
        "ingest": ["ingest", scans, f"--table={scans}/participants.tsv"],
        "classify": [
            "classify",
            scratch / "ingest",
            "--target=diagnosis",
            "--folds=3",
            f"--cache={cache}",
        ],
        "regress": [
            "regress",
            maps,
            "--target=score",
            "--folds=3",
            "--learners=rvr",
            f"--cache={cache}",
        ],
    }
    seconds = {}
    for name, arguments in commands.items():
        began = time.monotonic()
        start([*arguments, f"--out={scratch / name}"]).wait()
        seconds[name] = time.monotonic() - began

    rng, killed, faults = np.random.default_rng(0), Counter(), 0
    while killed.total() < KILLS:
        name = rng.choice(list(commands))
        arguments = [*commands[name], f"--out={out}"]
        for folder in (cache, out):
            shutil.rmtree(folder, ignore_errors=True)
        for _ in range(min(4, KILLS - killed.total())):  # each run resumes the one killed before
            driver = start(arguments)
            time.sleep(rng.uniform(0.15, 1) * seconds[name])
            victim = kill_one(driver, rng, with_workers=False)
            driver.wait()
            killed.update([f"{name} {victim}"] * bool(victim))
            faults += state(out, scratch / name) == "wrong"
        shutil.rmtree(out if name != "ingest" else cache, ignore_errors=True)
        driver = start([*arguments, "--workers=2"])
        time.sleep(rng.uniform(0.5, 1.2) * seconds[name])
        if killed.total() < KILLS and (victim := kill_one(driver, rng, with_workers=True)):
            killed[f"{name} {victim}"] += 1
        if (ending := (driver.wait(300), state(out, scratch / name))) != (0, "right"):
            faults += 1
            print(f"{name} ended as {ending}", flush=True)
    print(
        f"| {KILLS} kills | {faults} results wrong or lost | | | {dict(sorted(killed.items()))} |"
    )
