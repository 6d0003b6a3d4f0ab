import os
import shutil

import numpy as np
import pandas as pd
import plain
import pytest

import voxelgram as vg
from voxelgram import cache as cache_module
from voxelgram.cache import Cache

FIXED = {"target": "diagnosis", "folds": 3, "C": 10, "sigma": 60, "quiet": True}


def assert_same_as_without(cohort, cache, **options):
    kept, fresh = (vg.classify(cohort, **{**FIXED, **options}, cache=c) for c in (cache, "none"))
    pd.testing.assert_frame_equal(kept.predictions, fresh.predictions, atol=1e-3)
    pd.testing.assert_frame_equal(kept.summary, fresh.summary)


@pytest.fixture(scope="module")
def warm(cohort, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache") / "kept"
    vg.classify(cohort, cache=folder, **FIXED)
    return folder


def test_a_second_study_reads_only_to_project_on_new_folds(cohort, warm, voxels_read):
    vg.classify(cohort, cache=warm, phenotypes="age", imaging_weight=0.5, **FIXED)
    some_unknown = cohort.assign(sex=cohort["sex"].where(np.arange(48) % 7 > 0))
    other = {**FIXED, "target": "sex", "cache": warm}
    vg.classify(some_unknown, methods="pca-st,kpca-st,fft,fft+kpca-st", **other)
    vg.regress(cohort, target="age", folds=2, methods="voxels", cache=warm, quiet=True)
    assert not voxels_read
    vg.classify(cohort, **other)
    assert 0 < sum(voxels_read) <= 48 * 8 * 9 * 7
    assert_same_as_without(some_unknown, warm, target="sex")


@pytest.mark.parametrize(
    "change",
    [
        {"normalize": "zscore"},
        {"duration": 100},
        {"sample_period": 1},
        {"average": 2},
        {"smooth_fwhm": 30},
        {"components": 3},
        {"seed": 1},
        {"mask": np.indices((8, 9, 7))[0] > 3},
    ],
)
def test_a_changed_setting_is_never_served_an_old_result(cohort, warm, change):
    assert_same_as_without(cohort, warm, **change)


def test_a_changed_scan_is_never_served_an_old_result(simulated, warm, tmp_path):
    scans = shutil.copytree(simulated, tmp_path / "scans")
    options = {"table": scans / "participants.tsv", "out": tmp_path / "store", "quiet": True}
    before = vg.classify(vg.ingest(scans, **options), cache=warm, **FIXED).summary
    values, tr = plain.load_folder(scans)[0]
    affine = vg.open_cohort(tmp_path / "store").affine
    plain.save(sorted(scans.rglob("*_bold.nii.gz"))[0], values[::-1, ::-1], tr, np.array(affine))
    changed = vg.ingest(scans, **options)
    assert not vg.classify(changed, cache=warm, **FIXED).summary.equals(before)
    assert_same_as_without(changed, warm)


def test_a_damaged_or_unwritable_cache_changes_nothing(cohort, warm, tmp_path):
    damaged = shutil.copytree(warm, tmp_path / "damaged")
    for i, path in enumerate(sorted(damaged.iterdir())):
        data = path.read_bytes()
        path.write_bytes([data, data[:-8] + b"12345678", b""][i % 3])
    assert_same_as_without(cohort, damaged)
    (tmp_path / "file").touch()
    assert_same_as_without(cohort, tmp_path / "file/below")


def test_a_study_never_writes_to_the_store_and_the_cache_is_private(cohort, warm, tmp_path):
    def snapshot():
        return {top: (os.stat(top).st_mtime_ns, names) for top, _, names in os.walk(cohort.store)}  # noqa: PTH116

    before = snapshot()
    vg.classify(cohort, cache=tmp_path / "new", **FIXED)
    assert snapshot() == before
    assert warm.stat().st_mode & 0o077 == 0


def test_trimming_drops_only_its_own_least_recently_used_files(tmp_path, monkeypatch):
    cache = Cache(tmp_path)
    (tmp_path / "thesis.tex").write_text("x" * 9000)
    for age, key in enumerate("abc"):
        cache.put(key, np.zeros(100))
        os.utime(tmp_path / f"{key}.voxelgram", (age, age))
    assert cache.get("a") is not None
    monkeypatch.setattr(cache_module, "MOST_BYTES", 2000)
    cache.trim()
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "thesis"]
