"""Each fault ends in the predictions of an undisturbed run, or in a clear error."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from cluster_support import (
    CLASSIFY,
    REGRESS,
    all_ended,
    assert_same_predictions,
    finish,
    start,
    wait_for_line,
    wait_until,
)
from distributed import LocalCluster, WorkerPlugin

import voxelgram as vg
from voxelgram.cli import main
from voxelgram.cluster import connect

pytestmark = pytest.mark.slow

LOOPBACK = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
SLOWLY = """
import time, voxelgram.{module} as module
def slowly(*arguments, function=module.{name}):
    with open({log!r}, "a") as log:
        log.write("x")
    time.sleep({seconds})
    return function(*arguments)
module.{name} = slowly
"""


@pytest.fixture
def scheduler():
    with connect(workers=2, quiet=True) as cluster:
        yield cluster.client


def test_a_worker_is_killed_in_each_phase(scheduler, simulated, undisturbed, tmp_path):
    phases = ["ingest_scan", "find_brain", "survey_scans", "temporal_components", "gram_blocks"]
    phases += ["assemble_grams", "innerfit", "fit_fold", "read_block", "correlate_block"]
    phases += ["watershed", "sum_regions", "fit_regions", "fit_method"]
    (killed := tmp_path / "killed").mkdir()

    class DieOnceInEachPhase(WorkerPlugin):
        def transition(self, key, start, finish, **_):
            for phase in phases:
                if finish == "executing" and phase in str(key) and not (killed / phase).exists():
                    (killed / phase).touch()
                    os.kill(os.getpid(), signal.SIGKILL)

    scheduler.register_plugin(DieOnceInEachPhase())
    there, store = f"--scheduler={scheduler.scheduler.address}", f"{tmp_path}/store"
    table = f"--table={simulated}/participants.tsv"
    assert main(["ingest", str(simulated), table, f"--out={store}", there]) == 0
    assert main(["classify", store, *CLASSIFY, f"--out={tmp_path}/classify", there]) == 0
    assert (
        main(["regress", f"{undisturbed}/maps", *REGRESS, f"--out={tmp_path}/regress", there]) == 0
    )
    assert sorted(path.name for path in killed.iterdir()) == sorted(phases)
    for study in ("classify", "regress"):
        assert_same_predictions(tmp_path / study, undisturbed / study)


def complete_scans(store):
    if not (store / "zarr.json").exists():
        return []
    entries = json.loads((store / "zarr.json").read_text())["attributes"]["voxelgram"]["scans"]
    return [name for name, entry in entries.items() if entry["scan"]]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_ingest_resumes_and_keeps_out_a_second(simulated, cohort, tmp_path, how):
    store, log = tmp_path / "store", tmp_path / "calls"
    ingest = ["ingest", simulated, f"--table={simulated}/participants.tsv", f"--out={store}"]
    slowly = {"module": "cohort.writer", "name": "write_scan", "log": str(log)}
    first = start(*ingest, before=SLOWLY.format(**slowly, seconds=0.5))
    wait_until(lambda: complete_scans(store))
    with pytest.raises(vg.VoxelgramError, match="Another ingest"):
        vg.ingest(simulated, out=store)
    first.send_signal(how)
    assert "Traceback" not in first.communicate(timeout=30)[1]
    done = complete_scans(store)
    assert 0 < len(done) < 48
    with pytest.warns(UserWarning, match="Not written"):
        part = vg.open_cohort(store)["bold"]
    np.testing.assert_array_equal(
        part, cohort["bold"].sel(subject=part["subject"], time=part["time"])
    )
    log.unlink()
    finish(*ingest, before=SLOWLY.format(**slowly, seconds=0))
    assert len(log.read_text()) == 48 - len(done)
    np.testing.assert_array_equal(vg.open_cohort(store)["bold"], cohort["bold"])


@pytest.mark.parametrize(
    ("study", "module", "name"),
    [("classify", "reduce.gram", "_sum_blocks"), ("regress", "study.regions", "correlations")],
)
def test_a_killed_study_skips_the_finished_parts_of_its_pass(
    cohort, undisturbed, tmp_path, study, module, name
):
    cache, log, out = tmp_path / "cache", tmp_path / "calls", tmp_path / "out"
    inputs = [cohort.store, *CLASSIFY] if study == "classify" else [undisturbed / "maps", *REGRESS]
    arguments = [study, *inputs, f"--out={out}", f"--cache={cache}"]
    small_blocks = "import voxelgram.reduce.gram as gram; gram.BLOCK_VOXELS = (40, 40)"
    slowly = small_blocks + SLOWLY.format(module=module, name=name, log=str(log), seconds=1.5)
    finish(*arguments[:-2], f"--out={tmp_path}/whole", before=slowly)
    parts = len(log.read_text())
    first = start(*arguments, before=slowly)
    wait_until(lambda: list(cache.glob("part-*")))
    first.kill()
    first.communicate()
    saved = len(list(cache.glob("part-*")))
    assert not out.exists()
    log.unlink()
    finish(*arguments, before=slowly)
    assert len(log.read_text()) == parts - saved
    assert_same_predictions(out, undisturbed / study)
    assert not list(cache.glob("part-*"))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_driver_leaves_no_process_behind(cohort, tmp_path, how):
    driver = start("classify", cohort.store, *CLASSIFY, f"--out={tmp_path}/out", "--workers=2")
    wait_for_line(driver, "Plan:")
    workers = psutil.Process(driver.pid).children(recursive=True)
    assert len(workers) >= 2
    driver.send_signal(how)
    said = driver.communicate(timeout=30)[1]
    wait_until(lambda: all_ended(workers), 30)
    assert not list(tmp_path.iterdir())
    assert how == signal.SIGKILL or said.endswith("The same command resumes.\n")


def test_writes_that_fail_lose_nothing(simulated, cohort, undisturbed, tmp_path):
    def limited(size):
        return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    ingest = [
        "ingest",
        simulated,
        f"--table={simulated}/participants.tsv",
        f"--out={tmp_path}/store",
    ]
    assert "File too large" in finish(*ingest, code=1, preexec_fn=limited(60_000))
    finish(*ingest)
    np.testing.assert_array_equal(vg.open_cohort(tmp_path / "store")["bold"], cohort["bold"])
    out = shutil.copytree(undisturbed / "classify", tmp_path / "out")
    study = ["classify", cohort.store, *CLASSIFY, f"--out={out}", f"--cache={tmp_path}/cache"]
    assert "File too large" in finish(*study, code=1, preexec_fn=limited(20_000))
    assert_same_predictions(out, undisturbed / "classify")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "out", "store"]


def test_a_full_disk_is_named_and_ingest_resumes_once_there_is_room(simulated, cohort, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=False
    ).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        ingest = ["ingest", simulated, f"--out={disk}/store"]
        assert "No space left" in finish(*ingest, code=1)
        subprocess.run(["mount", "-o", "remount,size=20m", disk], check=True)
        finish(*ingest)
        np.testing.assert_array_equal(vg.open_cohort(disk / "store")["bold"], cohort["bold"])
    finally:
        subprocess.run(["umount", disk], check=True)


def test_two_studies_at_once_on_one_store_client_and_cache(cohort, tmp_path):
    def study(target, cache=tmp_path):
        return vg.classify(cohort, target=target, folds=3, cache=cache, quiet=True).predictions

    targets = ["diagnosis", "sex", "diagnosis"]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(study, targets))
    for target, found in zip(targets, together, strict=True):
        pd.testing.assert_frame_equal(found, study(target, "none"), atol=1e-3)


def external_worker(cluster, *prefix, **options):
    worker = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
    flags = ["--no-nanny", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--nthreads=1"]
    return subprocess.Popen([*prefix, *worker, *flags], stderr=subprocess.DEVNULL, **options)


@pytest.mark.parametrize("fault", ["version", "store"])
def test_a_worker_with_other_code_or_without_the_store_is_named(cohort, simulated, tmp_path, fault):
    store, prefix, environment = tmp_path / "private/store", [], dict(os.environ)
    shutil.copytree(cohort.store, store)
    if fault == "version":
        other = shutil.copytree(Path(vg.__file__).parent, tmp_path / "other/voxelgram")
        (other / "errors.py").write_text((other / "errors.py").read_text() + "# changed\n")
        environment["PYTHONPATH"], message = str(other.parent), "Another version of voxelgram"
    else:
        hide = f'mount -t tmpfs tmpfs {store.parent} && exec "$@"'
        prefix, message = ["unshare", "--mount", "sh", "-c", hide, "sh"], "cannot see the folder"
        if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
            pytest.skip("hiding a folder from a worker needs root")
    with LocalCluster(n_workers=0, silence_logs=50, **LOOPBACK) as cluster:
        worker = external_worker(cluster, *prefix, env=environment)
        try:
            with pytest.raises(vg.VoxelgramError, match=message):
                vg.classify(store, target="sex", folds=3, scheduler=cluster.scheduler_address)
            with pytest.raises(vg.VoxelgramError, match=message):
                vg.ingest(
                    simulated, out=store.with_name("new"), scheduler=cluster.scheduler_address
                )
        finally:
            worker.kill()
            worker.wait()
