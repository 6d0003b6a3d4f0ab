import json
from collections import Counter
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import zarr
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from plain import AFFINE, load_folder, save

import voxelgram as vg
from voxelgram.cohort import shard, writer
from voxelgram.cohort.find import find_scans
from voxelgram.cohort.images import Header
from voxelgram.cohort.scan import RawScan, write_scan
from voxelgram.files import LOCK_NAME


def series(seed, volumes=6, dtype=np.int16):
    return np.random.default_rng(seed).uniform(0, 120, (4, 5, 3, volumes)).astype(dtype)


def ingest(tmp_path, scans="scans", **options):
    return vg.ingest(tmp_path / scans, out=tmp_path / "store", quiet=True, **options)


@pytest.fixture
def three(tmp_path):
    return [save(tmp_path / f"scans/sub-0{i}_bold.nii.gz", series(i)) for i in range(3)]


@pytest.fixture
def files_read(monkeypatch):
    counts, read = Counter(), Header.read

    def counted(header):
        counts[header.path.name] += 1
        return read(header)

    monkeypatch.setattr(Header, "read", counted)
    return counts


def test_the_store_holds_every_value_and_is_smaller_than_the_scans(simulated, cohort):
    scans = load_folder(simulated)
    values = cohort["bold"].values
    for row, (expected, _) in zip(values, scans, strict=True):
        np.testing.assert_array_equal(row[..., : expected.shape[-1]], expected)
        assert np.isnan(row[..., expected.shape[-1] :]).all()
    assert list(cohort["tr"].values) == [tr for _, tr in scans]
    assert len(set(cohort["tr"].values)) >= 4
    files = filter(Path.is_file, Path(cohort.store).rglob("*"))
    assert sum(file.stat().st_size for file in files) < sum(
        2 * expected.size for expected, _ in scans
    )


def test_plain_zarr_reads_the_store_and_int16_stays_int16(simulated, cohort):
    array = zarr.open_group(cohort.store, mode="r")["scans"][cohort["digest"].values[5]]
    assert array.dtype == np.int16
    np.testing.assert_array_equal(array[:], load_folder(simulated)[5][0])


@given(
    shape=st.tuples(*[st.integers(1, 9)] * 4),
    chunk_bytes=st.integers(1, 4000),
    dtype=st.sampled_from(["uint8", "int16", "float32", "float64"]),
    data=st.data(),
)
def test_any_box_of_any_chunking_agrees_with_zarr(
    tmp_path_factory, shape, chunk_bytes, dtype, data
):
    values = np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard, "CHUNK_BYTES", chunk_bytes)
        scan = write_scan(str(tmp_path_factory.mktemp("one")), "a", RawScan(values))
    starts = [data.draw(st.integers(0, size - 1)) for size in shape[:2]]
    xs, ys = (
        slice(a, data.draw(st.integers(a + 1, n))) for a, n in zip(starts, shape, strict=False)
    )
    np.testing.assert_array_equal(scan.read(xs, ys), values[xs, ys])
    np.testing.assert_array_equal(zarr.open_array(scan.path.parent, mode="r")[:], values)


def test_slices_of_the_dataset_are_slices_of_the_scans(tmp_path, three):
    bold, whole = ingest(tmp_path)["bold"], np.stack([series(i) for i in range(3)])
    for key in [(1, 2), (slice(None, None, -1), slice(3, 0, -2), 4), ([2, 0], slice(1, 3), ..., 5)]:
        np.testing.assert_array_equal(bold[key], whole[key])


def test_types_and_scaling_lose_nothing(tmp_path):
    save(tmp_path / "scans/sub-a.nii", series(0), scaling=(0.25, -3))
    save(tmp_path / "scans/sub-b.nii", series(1, dtype=float) + 1e-12)
    header = nib.Nifti1Header(endianness=">")
    header.set_data_dtype(">f4")
    big_endian = nib.Nifti1Image(series(2, dtype="f4"), AFFINE, header)
    big_endian.to_filename(tmp_path / "scans/sub-c.nii.gz")
    expected = [series(0) * 0.25 - 3, series(1, dtype=float) + 1e-12, series(2, dtype="f4")]
    np.testing.assert_array_equal(ingest(tmp_path, tr=2)["bold"], expected)


def test_other_axis_orders_land_on_the_same_grid(tmp_path, three):
    turned = nib.load(three[2]).as_reoriented([[1, -1], [2, 1], [0, 1]])
    save(three[2], np.asarray(turned.dataobj), affine=turned.affine)
    np.testing.assert_array_equal(ingest(tmp_path)["bold"][2], series(2))


def test_maps_of_several_tissues(tmp_path):
    for subject in range(2):
        for i, tissue in enumerate(["GM", "WM"]):
            values = series(subject)[..., i]
            save(tmp_path / f"s{subject}/{tissue}.nii.gz", values, scaling=(i + 1, 0))
    maps = ingest(tmp_path, "s{subject}/{tissue}.nii.gz")["maps"]
    np.testing.assert_array_equal(maps.sel(subject="1", tissue="WM"), 2 * series(1)[..., 1])
    (tmp_path / "s1/WM.nii.gz").unlink()
    with pytest.raises(vg.VoxelgramError, match="1 has GM; expected GM, WM"):
        ingest(tmp_path, "s{subject}/{tissue}.nii.gz")


def test_several_scans_of_a_subject_get_their_own_visits(tmp_path):
    for i, name in enumerate(["sub-01_ses-1", "sub-01_ses-2", "sub-02_ses-1"]):
        save(tmp_path.joinpath("scans", *name.split("_"), f"func/{name}_bold.nii"), series(i))
    table = pd.DataFrame({"id": [1, 1, 2], "session": [2, 1, 1], "age": [11, 10, 30]})
    cohort = ingest(tmp_path, table=table)
    assert list(cohort["subject"].values) == ["sub-01_ses-1", "sub-01_ses-2", "sub-02_ses-1"]
    assert list(cohort["participant"].values) == ["1", "1", "2"]
    assert list(cohort["age"].values) == [10, 11, 30]


def test_unmatched_scans_and_rows_are_listed(tmp_path):
    for number in (10001, 10002, 20003):
        save(tmp_path / f"scans/sfnwmrda00{number}_rest_1.nii", series(number))
    cohort = ingest(tmp_path, table=pd.DataFrame({"ScanDir ID": [10001, 20003, 7], "DX": 0}))
    assert list(cohort["subject"].values) == ["10001", "20003"]
    assert cohort.attrs["left_out"] == {"0010002": "no row in the table", "7": "no scan"}


def test_ingest_again_reads_only_what_is_new_or_changed(tmp_path, three, files_read):
    ingest(tmp_path, table=pd.DataFrame({"id": [0, 1, 2], "age": [5, 6, 7]}))
    assert list(files_read.values()) == [1, 1, 1]
    files_read.clear()
    save(tmp_path / "scans/sub-03_bold.nii.gz", series(3))
    save(three[1], series(11, volumes=8))
    cohort = ingest(tmp_path, table=pd.DataFrame({"id": [2, 3], "Age": [70, 8]}))
    assert files_read == {"sub-01_bold.nii.gz": 1, "sub-03_bold.nii.gz": 1}
    assert list(cohort["Age"].values) == [5, 6, 70, 8]
    np.testing.assert_array_equal(cohort["bold"][1], series(11, volumes=8))
    assert len(list((tmp_path / "store/scans").glob("*/zarr.json"))) == 4


def test_a_later_table_keeps_other_visits_and_columns(tmp_path):
    for visit in (1, 2):
        save(tmp_path / f"scans/sub-1_ses-{visit}.nii", series(visit))
        ingest(tmp_path, table=pd.DataFrame({"id": [1], "session": [visit], "score": [10 * visit]}))
    cohort = ingest(tmp_path, table=pd.DataFrame({"id": ["sub-01"], "iq": [99]}))
    assert (list(cohort["score"].values), list(cohort["iq"].values)) == ([10, 20], [99, 99])


def test_a_stored_scan_keeps_its_given_tr_and_is_never_stored_twice(tmp_path, three):
    ingest(tmp_path, tr=3)
    assert list(ingest(tmp_path, "scans/sub-{subject}_*.nii.gz")["tr"].values) == [3, 3, 3]
    three[0].rename(tmp_path / "scans/sub-00_run-1_bold.nii.gz")
    assert ingest(tmp_path, tr=3).sizes["subject"] == 3


def test_another_task_does_not_join_a_store(tmp_path):
    for run, task in enumerate(["rest", "nback"]):
        save(tmp_path / f"scans/sub-1_task-{task}_run-{run}_bold.nii", series(run))
    ingest(tmp_path, select={"run": 0})
    with pytest.raises(vg.VoxelgramError, match="task=nback or rest"):
        ingest(tmp_path, select={"task": "nback"})


def test_ids_with_underscores_and_files_that_are_passed_over(tmp_path):
    for name in ("002_S_0295_GM", "002_S_0295_WM", "002_S_0413_GM", "002_S_0413_WM"):
        save(tmp_path / f"scans/{name}.nii", series(0)[..., 0])
    cohort = ingest(tmp_path, "scans/{subject}_{tissue}.nii")
    assert list(cohort["subject"].values) == ["002_S_0295", "002_S_0413"]
    save(tmp_path / "scans/sub-1.nii", series(0)[..., 0])
    with pytest.warns(UserWarning, match="Not read.*002_S_0295_GM"):
        find_scans(tmp_path / "scans", [], {})


def test_an_interrupted_ingest_leaves_no_zeros_and_resumes(tmp_path, three, monkeypatch):
    def full_disk(store, name, raw):
        if name == "sub-01":
            raise OSError("No space left on device")
        return write_scan(store, name, raw)

    three[1].rename(tmp_path / "later.nii.gz")
    ingest(tmp_path)
    (tmp_path / "later.nii.gz").rename(three[1])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(writer, "write_scan", full_disk)
        ingest(tmp_path)
    with pytest.warns(UserWarning, match="left out: sub-01"):
        assert list(vg.open_cohort(tmp_path / "store")["subject"].values) == ["sub-00", "sub-02"]
    np.testing.assert_array_equal(ingest(tmp_path)["bold"][1], series(1))


@pytest.mark.parametrize("damage", ["missing", "cut", "altered"])
def test_a_damaged_scan_is_named_and_repaired(tmp_path, three, damage):
    cohort = ingest(tmp_path)
    path = tmp_path / "store/scans" / cohort["digest"].values[1] / shard.SHARD_NAME
    data = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(data[:-9] if damage == "cut" else data[:40] + b"??" + data[42:])
    with pytest.raises(vg.VoxelgramError, match=r"Scan sub-01 .* Run ingest again"):
        cohort["bold"].compute()
    np.testing.assert_array_equal(ingest(tmp_path)["bold"][1], series(1))


def test_bad_values_are_reported_together_and_the_rest_are_kept(tmp_path, three):
    save(tmp_path / "scans/sub-03_bold.nii", np.zeros_like(series(0)))
    save(tmp_path / "scans/sub-04_bold.nii", np.where(series(0) > 9, 1, np.inf))
    long = save(tmp_path / "scans/sub-05_bold.nii.gz", series(5, volumes=900))
    long.write_bytes(long.read_bytes()[:-200])
    with pytest.raises(vg.VoxelgramError, match=r"(?s)3 of 6.*cut short.*never changes.*infinite"):
        ingest(tmp_path)
    for number in "345":
        next((tmp_path / "scans").glob(f"sub-0{number}*")).unlink()
    assert ingest(tmp_path).attrs["left_out"] == {}


def test_bad_headers_are_reported_together_before_any_read(tmp_path, three, files_read):
    save(tmp_path / "scans/sub-03_bold.nii", series(0), tr=2000)
    save(tmp_path / "scans/sub-04_bold.nii", series(0), affine=AFFINE * [[2], [1], [1], [1]])
    save(tmp_path / "scans/sub-05_bold.nii", series(0), tr=1, unit="unknown")
    (tmp_path / "scans/sub-06_bold.nii").symlink_to("nowhere")
    (tmp_path / "scans/._sub-07_bold.nii").write_text("a resource fork")
    with pytest.raises(vg.VoxelgramError) as error:
        ingest(tmp_path)
    for part in ["these 4", "TR of 2000 s", "6 x 3 x 3 mm", "05_bold.nii has no TR", "broken link"]:
        assert part in str(error.value)
    assert not files_read


def test_tr_comes_from_the_nearest_sidecar_and_then_the_header(tmp_path):
    for name in ("sub-1", "sub-2"):
        save(tmp_path / f"scans/{name}/func/{name}_task-rest_bold.nii", series(0), 800, unit="msec")
    assert list(ingest(tmp_path)["tr"].values) == [0.8, 0.8]
    (tmp_path / "scans/task-rest_bold.json").write_text('{"RepetitionTime": 2.5}')
    (tmp_path / "scans/task-other_bold.json").write_text('{"RepetitionTime": 9}')
    (tmp_path / "scans/sub-2/func/sub-2_task-rest_bold.json").write_text('{"RepetitionTime": 1.5}')
    assert list(ingest(tmp_path)["tr"].values) == [2.5, 1.5]


def test_nan_outside_the_brain_reads_as_zero(tmp_path):
    values = series(0, dtype="f4")
    values[0], values[1, 1, 1, 2] = np.nan, np.nan
    save(tmp_path / "scans/sub-1.nii", values)
    values[0], values[1, 1, 1] = 0, 0
    np.testing.assert_array_equal(ingest(tmp_path)["bold"][0], values)


def test_another_persons_scan_never_replaces_a_stored_one(tmp_path, three):
    ingest(tmp_path)
    save(tmp_path / "site2/sub-1_bold.nii", series(9))
    with pytest.raises(vg.VoxelgramError, match="not the scan that the store holds for sub-01"):
        ingest(tmp_path, "site2", table=pd.DataFrame({"id": [1], "age": [99]}))
    cohort = vg.open_cohort(tmp_path / "store")
    np.testing.assert_array_equal(cohort["bold"][1], series(1))
    assert "age" not in cohort or cohort["age"].isnull().all()


def test_other_folders_newer_stores_and_second_writers_are_refused(tmp_path, three):
    with pytest.raises(vg.VoxelgramError, match="not a store"):
        vg.ingest(tmp_path / "scans", out=tmp_path / "scans")
    assert len(list((tmp_path / "scans").iterdir())) == 3
    ingest(tmp_path)
    with (
        FileLock(tmp_path / "store" / LOCK_NAME),
        pytest.raises(ValueError, match="Another"),
    ):
        ingest(tmp_path)
    root = json.loads((tmp_path / "store/zarr.json").read_text())
    root["attributes"]["voxelgram"]["format"] += 1
    (tmp_path / "store/zarr.json").write_text(json.dumps(root))
    with pytest.raises(vg.VoxelgramError, match="Upgrade"):
        vg.open_cohort(tmp_path / "store")


def test_mixed_kinds_of_scan_list_the_choices(tmp_path):
    for name in ["space-A_desc-preproc_bold", "space-B_desc-preproc_bold", "space-A_boldref"]:
        save(tmp_path / f"scans/sub-1/func/sub-1_task-rest_{name}.nii", series(len(name)))
    with pytest.raises(vg.VoxelgramError, match="--select: space=A or B"):
        ingest(tmp_path)
    assert ingest(tmp_path, select={"space": "B"}).sizes["subject"] == 1


def test_a_real_fmriprep_tree_gives_its_preprocessed_runs(tmp_path, real_data):
    for line in (real_data / "tables/fmriprep_layout.txt").read_text().splitlines():
        (tmp_path / line).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / line).touch()
    scans = find_scans(tmp_path / "ds000001-fmriprep", [], {})
    assert Counter(scan.tag for scan in scans) == {"_run-1": 4, "_run-2": 4, "_run-3": 4}
    assert all("desc-preproc_bold" in scan.files["map"].name for scan in scans)
