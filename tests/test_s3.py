import fsspec
import numpy as np
import pytest
from moto.server import ThreadedMotoServer

import voxelgram as vg

FIXED = {"target": "sex", "folds": 3, "methods": "pca-t,fft", "C": 1, "quiet": True}


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    files = fsspec.filesystem("s3")
    files.mkdir("cohorts")
    yield files
    files.clear_instance_cache()
    server.stop()


def test_a_store_on_s3_gives_the_same_study(bucket, cohort, simulated):
    bucket.put(cohort.store, "cohorts/adhd.zarr", recursive=True)
    remote = vg.open_cohort("s3://cohorts/adhd.zarr/")
    np.testing.assert_array_equal(remote["bold"][:2], cohort["bold"][:2])
    assert vg.classify(remote, **FIXED).predictions.equals(vg.classify(cohort, **FIXED).predictions)
    bucket.rm(f"cohorts/adhd.zarr/scans/{cohort['digest'].values[3]}", recursive=True)
    with pytest.raises(vg.VoxelgramError, match="Scan sub-00004"):
        vg.classify(remote, **FIXED)
    with pytest.raises(vg.VoxelgramError, match="not a store"):
        vg.open_cohort("s3://cohorts/other.zarr")
    with pytest.raises(vg.VoxelgramError, match="Copy it to s3://"):
        vg.ingest(simulated, out="s3://cohorts/new.zarr")
