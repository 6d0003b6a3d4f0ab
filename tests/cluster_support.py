"""Real processes for the fault tests."""

import subprocess
import sys
import time

import pandas as pd
import psutil

CLASSIFY = ["--target=diagnosis", "--folds=3", "--phenotypes=age,sex"]
REGRESS = ["--target=score", "--folds=3", "--max-bags=3", "--learners=rvr"]


def command(*arguments, before=""):
    """`before` is Python to run in the same process first."""
    script = (
        f"{before}\nimport sys, voxelgram.cli\nif __name__ == '__main__': "
        "sys.exit(voxelgram.cli.main())"
    )
    return [sys.executable, "-c", script, *map(str, arguments)]


def start(*arguments, before="", **options):
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command(*arguments, before=before), **pipes, **options)


def finish(*arguments, code=0, **options):
    """What the command wrote to standard error."""
    process = start(*arguments, **options)
    try:
        said = process.communicate(timeout=240)[1]
    finally:
        process.kill()
    assert process.returncode == code, said
    assert "Traceback" not in said
    return said


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def wait_for_line(process, text):
    said = ""
    while text not in said:
        line = process.stderr.readline()
        assert line, said
        said += line
    return said


def all_ended(processes):
    return not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


def assert_same_predictions(found, expected):
    tables = (pd.read_csv(folder / "predictions.tsv", sep="\t") for folder in (found, expected))
    pd.testing.assert_frame_equal(*tables, rtol=1e-4, atol=1e-3)
