import json
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest

import voxelgram as vg
from voxelgram.cli import main
from voxelgram.cluster import connect


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_from_simulation_to_results_on_its_own_cluster(tmp_path, capsys):
    scans, store, out = (str(tmp_path / name) for name in ("scans", "store", "out"))
    assert main(["simulate", "fmri", "--out", scans, "--subjects", "30", "--shape", "5x5x5"]) == 0
    assert main(["ingest", scans, "--table", f"{scans}/participants.tsv", "--out", store]) == 0
    assert main(["info", store]) == 0
    assert "30 scans of 30 subjects" in capsys.readouterr().out
    options = ["--target", "diagnosis", "--relabel", "combined=inattentive", "--folds", "3"]
    done = run("-m", "voxelgram", "classify", store, "--out", out, *options)
    assert done.returncode == 0, done.stderr
    assert "Dashboard: http://127.0.0.1:" in done.stderr
    assert "100%" in done.stderr
    assert "fft+kpca-st" in done.stdout
    assert len(pd.read_csv(f"{out}/summary.tsv", sep="\t")) == 9


def test_an_error_on_a_worker_is_a_message_with_no_traceback(tmp_path):
    store = vg.simulate_fmri(tmp_path / "s.zarr", subjects=20, shape=(4, 4, 4), quiet=True)
    next(store.glob("scans/*/c.*")).unlink()
    options = ["--target", "sex", "--folds", "2", "--out", tmp_path / "out", "--quiet"]
    done = run("-m", "voxelgram", "classify", store, *options)
    assert done.returncode == 1
    assert done.stderr.startswith("error: Scan sub-")
    assert len(done.stderr.splitlines()) == 1


def test_help_imports_no_heavy_library():
    imported = run("-X", "importtime", "-m", "voxelgram", "classify", "--help")
    assert "--fold-column" in imported.stdout
    assert not any(name in imported.stderr for name in ("numpy", "dask", "sklearn"))


def test_a_bad_pair_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        main(["classify", "x", "--target", "y", "--out", "z", "--relabel", "2"])
    assert "OLD=NEW" in capsys.readouterr().err


def test_a_local_cluster_listens_on_loopback_only():
    with connect(workers=1, quiet=True):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = [socket for process in processes for socket in process.net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}


def test_a_timer_that_outlives_the_cluster_prints_nothing():
    script = """
from voxelgram.cluster import connect
with connect(quiet=True) as cluster:
    loop = cluster.client.loop.asyncio_loop
    for error in (TimeoutError("paced"), KeyError("real")):
        loop.create_future().set_exception(error)
"""
    said = run("-c", script).stderr
    assert "real" in said and "paced" not in said


def test_a_simulated_store_equals_the_ingested_files(tmp_path, cohort):
    options = {"subjects": 48, "shape": (8, 9, 7), "effect": 0.7, "quiet": True}
    direct = vg.open_cohort(vg.simulate_fmri(tmp_path / "direct.zarr", **options))
    np.testing.assert_array_equal(direct["bold"], cohort["bold"])
    np.testing.assert_array_equal(direct["iq"], cohort["iq"])
    with pytest.raises(vg.VoxelgramError, match="not empty"):
        vg.simulate_fmri(tmp_path, **options)


def test_lists_and_filters_that_are_given_twice_add_up(tmp_path):
    table = {"id": range(40), "dx": [0, 1] * 20, "a": range(40), "b": [1, 2, 3, 4] * 10}
    pd.DataFrame(table).to_csv(tmp_path / "table.csv", index=False)
    twice = ["--phenotypes=a", "--phenotypes=b", "--where=a < 8 or a > 15", "--where=a < 36"]
    study = ["classify", f"{tmp_path}/table.csv", "--target=dx", f"--out={tmp_path}/out"]
    assert main([*study, *twice, "--folds=2"]) == 0
    record = json.loads((tmp_path / "out/study.json").read_text())
    assert list(record["columns"]) == ["dx", "a", "b"] and len(record["left_out"]) == 12
