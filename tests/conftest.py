import os
from pathlib import Path

import numpy as np
import pytest
from cluster_support import CLASSIFY, REGRESS
from distributed import Client
from hypothesis import settings

import voxelgram as vg
from voxelgram.cli import main
from voxelgram.cohort.scan import StoredScan

os.environ["VOXELGRAM_CACHE"] = "none"
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def client():
    """Studies use the active client, so the tests start one cluster and not hundreds."""
    address = "127.0.0.1:0"
    with Client(
        processes=False,
        n_workers=1,
        threads_per_worker=2,
        dashboard_address=address,
        worker_dashboard_address=address,
        silence_logs=50,
    ) as client:
        yield client


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """A folder of 48 simulated scans at five TRs, with a weak effect, so that errors are made."""
    out = tmp_path_factory.mktemp("simulated")
    return vg.simulate_fmri(out, subjects=48, shape=(8, 9, 7), effect=0.7, quiet=True)


@pytest.fixture(scope="session")
def cohort(simulated, tmp_path_factory):
    out = tmp_path_factory.mktemp("store") / "cohort.zarr"
    return vg.ingest(simulated, table=simulated / "participants.tsv", out=out, quiet=True)


@pytest.fixture(scope="session")
def heads(tmp_path_factory):
    """Three tissue maps of 45 heads, with an age as `score` and a rough `guess` of it."""
    out = tmp_path_factory.mktemp("heads")
    scans = vg.simulate_atrophy(out / "scans", subjects=45, shape=(13, 15, 12), quiet=True)
    cohort = vg.ingest(scans, table=scans / "participants.tsv", out=out / "store", quiet=True)
    noise = np.random.default_rng(0).normal(0, 15, 45)
    return cohort.assign(guess=cohort["score"] + noise, part=("subject", np.arange(45) % 3))


@pytest.fixture
def voxels_read(monkeypatch):
    """The number of voxels in each read of a store."""
    counts, read = [], StoredScan.read_raw

    def counted(scan, *box):
        values = read(scan, *box)
        counts.append(values[..., 0].size)
        return values

    monkeypatch.setattr(StoredScan, "read_raw", counted)
    return counts


@pytest.fixture(scope="session")
def undisturbed(cohort, tmp_path_factory):
    """A folder with a store of `maps`, and the results of `classify` and `regress`."""
    folder = tmp_path_factory.mktemp("undisturbed")
    vg.simulate_atrophy(folder / "maps", subjects=40, shape=(16, 18, 16), store=True, quiet=True)
    assert main(["classify", cohort.store, *CLASSIFY, f"--out={folder}/classify"]) == 0
    assert main(["regress", f"{folder}/maps", *REGRESS, f"--out={folder}/regress"]) == 0
    return folder
