"""Against a real one-node SLURM on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from cluster_support import (
    CLASSIFY,
    REGRESS,
    assert_same_predictions,
    finish,
    start,
    wait_for_line,
    wait_until,
)

import voxelgram as vg
from voxelgram.cluster import connect

DEPLOY = Path(__file__).parents[1] / "deploy"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not shutil.which("slurmctld") or os.geteuid(), reason="needs SLURM and root"
    ),
]


@pytest.fixture(scope="module", autouse=True)
def slurm():
    # Not pytest's folder, whose name is too long for munge's socket.
    with tempfile.TemporaryDirectory() as state, pytest.MonkeyPatch.context() as patch:
        subprocess.run([DEPLOY / "local-slurm", "start", state], check=True)
        patch.setenv("SLURM_CONF", f"{state}/slurm.conf")
        patch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        try:
            yield
        finally:
            subprocess.run([DEPLOY / "local-slurm", "stop", state], check=True)


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        options = {"scheduler": "slurm", "jobs": 2, "cores": 1, "memory": "3GB", "interface": "lo"}
        folders = {"log_directory": f"{tmp_path}/logs", "shared_temp_directory": f"{tmp_path}/keys"}
        path = tmp_path / "cluster.yaml"
        path.write_text(yaml.safe_dump({**options, **folders, "walltime": "00:10:00", **changes}))
        return path

    yield write
    wait_until(lambda: not jobs(), 30)


def jobs(*options):
    return subprocess.check_output(
        ["squeue", "--noheader", "--format=%i", *options], text=True
    ).split()


def test_each_command_gives_the_same_through_sbatch(
    config, simulated, cohort, undisturbed, tmp_path
):
    cluster = f"--cluster={config()}"
    ingest = ["ingest", simulated, f"--table={simulated}/participants.tsv", "--out=store"]
    driver = ["sbatch", "--wait", f"--output={tmp_path}/driver.log", DEPLOY / "driver.sbatch"]
    done = subprocess.run([*driver, *ingest, cluster], cwd=tmp_path, timeout=120, check=False)
    assert done.returncode == 0, (tmp_path / "driver.log").read_text()
    np.testing.assert_array_equal(vg.open_cohort(tmp_path / "store")["bold"], cohort["bold"])
    finish("classify", "store", *CLASSIFY, "--out=classify", cluster, cwd=tmp_path)
    adaptive = f"--cluster={config(jobs=[1, 2])}"
    finish("regress", undisturbed / "maps", *REGRESS, "--out=regress", adaptive, cwd=tmp_path)
    for study in ("classify", "regress"):
        assert_same_predictions(tmp_path / study, undisturbed / study)
    assert len(list((tmp_path / "logs").glob("*.err"))) >= 3
    assert not list((tmp_path / "keys").iterdir())


def test_a_cancelled_job_is_replaced(config, cohort, undisturbed, tmp_path):
    out, cluster = tmp_path / "out", f"--cluster={config(jobs=1)}"
    driver = start("classify", cohort.store, *CLASSIFY, f"--out={out}", cluster)
    wait_for_line(driver, "Gram matrices")
    (job,) = jobs()
    subprocess.run(["scancel", job], check=True)
    wait_until(lambda: set(jobs()) - {job})
    said = driver.communicate(timeout=120)[1]
    assert driver.returncode == 0, said
    assert_same_predictions(out, undisturbed / "classify")


def test_workers_use_tls_and_retire_before_their_walltime(config):
    with connect(cluster=config(jobs=1, walltime="00:00:12"), quiet=True) as cluster:
        (first,) = cluster.client.nthreads()
        assert first.startswith("tls://")
        worker = psutil.Process(cluster.client.submit(os.getpid).result())
        listening = {s.laddr.ip for s in worker.net_connections() if s.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        wait_until(lambda: first not in cluster.client.nthreads(), 12)
        wait_until(cluster.client.nthreads)


def test_a_queue_that_gives_no_workers_says_so(config, cohort, tmp_path):
    cluster = f"--cluster={config(queue='closed')}"
    driver = start("classify", cohort.store, *CLASSIFY, f"--out={tmp_path}/out", cluster)
    wait_for_line(driver, "has given no workers yet")
    assert len(jobs()) == 2
    driver.send_signal(signal.SIGTERM)
    assert "Interrupted" in driver.communicate(timeout=30)[1]


def test_a_refused_job_is_an_error(config, cohort):
    with pytest.raises(vg.VoxelgramError, match="invalid partition"):
        vg.classify(cohort, target="sex", cluster=config(queue="absent"), quiet=True)


def test_the_jobs_of_a_killed_driver_end(config, cohort, tmp_path):
    cluster = f"--cluster={config(death_timeout=10)}"
    driver = start("classify", cohort.store, *CLASSIFY, f"--out={tmp_path}/out", cluster)
    wait_for_line(driver, "Plan:")
    assert jobs("--states=RUNNING")
    driver.kill()
    driver.communicate()
    wait_until(lambda: not jobs(), 60)
