"""Scans as researchers have them give the clean file's values, or a message."""

import gzip
import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel.affines import from_matvec
from plain import AFFINE, save
from scipy import ndimage

import voxelgram as vg
from voxelgram.cohort.find import find_scans

SAMPLES = Path(nib.__file__).parent / "tests" / "data"
VALUES = np.random.default_rng(0).integers(0, 900, (4, 5, 3, 6)).astype(np.int16)


def ingest(folder, out="store", **options):
    return vg.ingest(folder / "scans", out=folder / out, quiet=True, **options)


def big_endian(values, affine):
    return nib.Nifti1Image(values, affine, nib.Nifti1Header(endianness=">"), dtype=values.dtype)


@pytest.mark.parametrize(
    ("kind", "ending", "shape"),
    [
        (nib.Nifti1Image, ".nii", VALUES.shape),
        (nib.Nifti1Image, ".NII", VALUES.shape),
        (nib.Nifti1Image, ".nii.gz", (*VALUES.shape, 1)),
        (nib.Nifti2Image, ".nii", VALUES.shape),
        (nib.Nifti2Image, ".nii.gz", VALUES.shape),
        (nib.Nifti1Pair, ".hdr", VALUES.shape),
        (nib.Spm2AnalyzeImage, ".hdr", VALUES.shape),
        (nib.MGHImage, ".mgh", VALUES.shape),
        (nib.MGHImage, ".mgz", VALUES.shape),
        (big_endian, ".nii.gz", VALUES.shape),
    ],
)
def test_every_format_gives_the_same_stored_scan(tmp_path, kind, ending, shape):
    save(tmp_path / "scans/clean.nii", VALUES)
    kind(VALUES.reshape(shape), AFFINE).to_filename(tmp_path / f"scans/other{ending}")
    (tmp_path / f"scans/._other{ending}").write_bytes(b"\0\5\x16\7")
    cohort = ingest(tmp_path, tr=2)
    assert list(cohort["subject"].values) == ["clean", "other"]
    assert len(set(cohort["digest"].values)) == 1


@pytest.mark.parametrize(
    "name",
    [
        "anatomical.nii",
        "functional.nii",
        "example_nifti2.nii.gz",
        "test.mgz",
        "resampled_anat_moved.nii",
        "formats/avg152T1.hdr.gz",
        "formats/zstat1.nii.gz",
    ],
)
def test_sample_files_read_as_nibabel_reads_them(request, tmp_path, name):
    path = request.getfixturevalue("real_data") / name if "/" in name else SAMPLES / name
    (tmp_path / "scans").mkdir()
    for part in path.parent.glob(path.name.partition(".")[0] + ".*"):
        shutil.copy(part, tmp_path / "scans")
    cohort, image = ingest(tmp_path, tr=2), nib.load(path)
    found = cohort["bold" if "bold" in cohort else "maps"].values
    np.testing.assert_allclose(found.squeeze(), np.nan_to_num(image.get_fdata().squeeze()), 1e-6)
    np.testing.assert_allclose(cohort.affine, image.affine)


def test_a_real_pair_flipped_left_to_right_is_one_image(real_data, tmp_path):
    cohort = vg.ingest(real_data / "formats/mni{subject}.nii.gz", out=tmp_path, quiet=True)
    np.testing.assert_array_equal(*cohort["maps"].values)


@pytest.mark.parametrize(("mm", "passes"), [(0.05, True), (0.2, False)])
def test_affines_may_differ_by_a_tenth_of_a_millimetre(tmp_path, mm, passes):
    for name, shift in (("a", 0), ("b", 0), ("c", mm)):
        save(
            tmp_path / f"scans/{name}.nii", VALUES, affine=from_matvec(3 * np.eye(3), [shift, 0, 0])
        )
    if passes:
        assert len(set(ingest(tmp_path)["digest"].values)) == 1
    else:
        with pytest.raises(vg.VoxelgramError, match=r"c\.nii has .* add --resample"):
            ingest(tmp_path)


def ramp(shape, affine):
    """Linear in space, so that any resampling must keep it."""
    points = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    return (points @ np.array([[1.0, 2], [-2, 1], [3, 5]]) + 500).astype(np.float32)


def test_scans_on_other_grids_are_resampled_when_asked(tmp_path):
    fine = from_matvec(np.array([[0, -1.5, 0], [1.5, 0, 0], [0, 0, 2]]), [30, -15, -14])
    for name, shape, affine in (
        ("a", (6, 7, 5), AFFINE),
        ("b", (6, 7, 5), AFFINE),
        ("c", (32, 32, 20), fine),
    ):
        save(tmp_path / f"scans/{name}.nii", ramp(shape, affine), affine=affine, scaling=(2, 1))
    values = ingest(tmp_path, resample=True)["bold"].values
    np.testing.assert_allclose(values[2], values[0], rtol=1e-5)
    like = ingest(tmp_path, "fine", resample=tmp_path / "scans/c.nii")["bold"].values
    assert like.shape == (3, 32, 32, 20, 2)
    np.testing.assert_allclose(like[0, 11:20, 11:19, 8:12], like[2, 11:20, 11:19, 8:12], rtol=1e-5)
    assert not like[0, :8].any()
    with pytest.raises(vg.VoxelgramError, match="Another grid needs another --out"):
        ingest(tmp_path, resample=tmp_path / "fine")


def test_a_holdout_in_another_axis_order_is_told_how_to_match(simulated, cohort, tmp_path):
    (tmp_path / "scans").mkdir()
    for path in sorted(simulated.rglob("*_bold.nii.gz"))[:4]:
        nib.load(path).as_reoriented([[0, -1], [2, 1], [1, 1]]).to_filename(
            tmp_path / "scans" / path.name
        )
    table, training = simulated / "participants.tsv", cohort.isel(subject=slice(4, None))
    with pytest.raises(vg.VoxelgramError, match=f"--resample {cohort.store}"):
        vg.classify(training, target="diagnosis", holdout=ingest(tmp_path, table=table))
    turned = ingest(tmp_path, "turned", resample=cohort.store)
    assert list(turned["digest"].values) == list(cohort["digest"].values[:4])


@pytest.mark.parametrize("volumes", [8, 1])
def test_shifted_and_cropped_scans_are_named_and_cut_nobodys_mask(tmp_path, volumes):
    random, x = np.random.default_rng(0), np.moveaxis(np.indices((30, 34, 28)), 0, -1)
    brain = np.square((x - [15, 17, 14]) / [10, 13, 9]).sum(axis=-1) < 1
    places = dict.fromkeys("abcdefgh", brain)
    places |= {"shifted": np.roll(brain, 4, 0), "nudged": np.roll(brain, 1, 1)}
    places |= {
        "cropped": brain & (x[..., 2] > 10),
        "turned": ndimage.rotate(brain, 90, reshape=False, order=0),
    }
    for name, inside in places.items():
        values = inside[..., None] * random.normal(800, 10, (*brain.shape, volumes))
        save(tmp_path / f"scans/{name}.nii", values.astype(np.int16))
    cohort = ingest(tmp_path, table=pd.DataFrame({"id": list(places), "y": [0, 1] * 6}))
    assert cohort.misplaced == {
        "cropped": "missing part of the brain",
        "shifted": "not aligned with the others",
        "turned": "not aligned with the others",
    }
    assert "Kept 2 (not aligned with the others): shifted, turned" in vg.info(cohort)
    if volumes > 1:
        study = vg.classify(cohort, target="y", folds=2, methods="fft", C=1, quiet=True)
        assert study.record["signal"]["voxels"] == brain.sum()
        assert study.record["misplaced"] == cohort.misplaced


def test_aligned_cohorts_and_lesion_maps_are_not_named(cohort, heads, tmp_path):
    for i in range(8):
        save(tmp_path / f"scans/{i}.nii", np.roll(np.pad(np.ones((4, 4, 4)), 6), 2 * i, i % 3))
    assert cohort.misplaced == heads.misplaced == ingest(tmp_path).misplaced == {}


@pytest.mark.parametrize(
    ("header", "unit", "sidecar", "expected"),
    [
        (2000, "msec", None, 2.0),
        (2000, "sec", 2.5, 2.5),
        (3, "sec", 0.72, 0.72),
        (0, "sec", 2, 2.0),
        (2000, "sec", None, "TR of 2000 s"),
        (2, "sec", 2000, "TR of 2000 s"),
        (0, "sec", None, "no TR"),
        (1, "unknown", None, "no TR"),
    ],
)
def test_a_tr_is_never_guessed(tmp_path, header, unit, sidecar, expected):
    save(tmp_path / "scans/a.nii.gz", VALUES, header, unit=unit)
    if sidecar:
        (tmp_path / "scans/a.json").write_text(json.dumps({"RepetitionTime": sidecar}))
    if isinstance(expected, str):
        with pytest.raises(vg.VoxelgramError, match=rf"a\.nii\.gz has.* {expected}.*--tr"):
            ingest(tmp_path)
    else:
        assert ingest(tmp_path)["tr"].item() == expected


def test_each_scan_may_take_its_tr_from_the_table(tmp_path):
    for name in "abc":
        save(tmp_path / f"scans/{name}.nii", VALUES, 3)
    table = pd.DataFrame({"id": list("abc"), "TR": ["1,5", "2", "n/a"]})
    assert list(ingest(tmp_path, table=table, tr_column="tr")["tr"].values) == [1.5, 2, 3]


def test_unfetched_and_cut_files_are_named_together(tmp_path):
    good = save(tmp_path / "scans/good.nii", VALUES)
    good.with_name("annexed.nii.gz").write_text("/annex/objects/MD5E-s1--abc.nii.gz\n")
    good.with_name("lfs.nii.gz").write_text("version https://git-lfs.github.com/spec/v1\n")
    good.with_name("link.nii.gz").symlink_to("../.git/annex/objects/x")
    good.with_name("short.nii").write_bytes(good.read_bytes()[:-10])
    good.with_name("void.nii.gz").touch()
    with pytest.raises(vg.VoxelgramError) as error:
        ingest(tmp_path)
    causes = ["datalad get", "git lfs pull", "broken link", "cut short", "not a readable image"]
    for line, cause in zip(str(error.value).splitlines()[1:], causes, strict=True):
        assert cause in line


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_headers_that_claim_too_much_are_refused_under_a_memory_cap(tmp_path):
    (tmp_path / "scans").mkdir()
    claims = {"wide": (30000,) * 3, "long": (64, 64, 64, 30000), "vast": (2000, 2000, 2000, 100)}
    for name, shape in {**claims, "hollow": (1000, 1000, 1000, 7)}.items():
        header = nib.Nifti1Header()
        header.set_data_shape(shape)
        header.set_data_offset(352)
        (tmp_path / f"scans/{name}.nii.gz").write_bytes(
            gzip.compress(header.binaryblock + bytes(99))
        )
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2**33)

    def refusal(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "voxelgram", "ingest", "scans", "--out=store", *arguments],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
            cwd=tmp_path,
            env={"OPENBLAS_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        ).stderr

    lines = refusal().splitlines()
    assert ["hollow" in lines[1], "cut short" in lines[1]] == [True, True]
    assert ["The limits are" in line for line in lines[2:]] == [True] * 3
    assert "over the limit of 200 MiB" in refusal("--table=big.csv")


def layout(real_data, name, folder):
    for line in (real_data / "tables" / f"{name}_layout.txt").read_text().splitlines():
        (folder / line).parent.mkdir(parents=True, exist_ok=True)
        (folder / line).touch()
    return next(folder.iterdir())


def test_a_tree_with_sessions_and_acquisitions_lists_its_choices(real_data, tmp_path):
    root = layout(real_data, "multisession", tmp_path)
    with pytest.raises(vg.VoxelgramError, match="--select: acq=fullbrain or prefrontal"):
        find_scans(root, [], {})
    with pytest.raises(vg.VoxelgramError, match="acq is fullbrain, prefrontal"):
        find_scans(root, [], {"acq": "whole"})
    scans = find_scans(root, [], {"acq": "fullbrain", "ses": "01"})
    assert [scan.name for scan in scans[:2]] == ["sub-01_ses-1_run-1", "sub-01_ses-1_run-2"]


def test_other_spaces_and_the_tissue_maps_of_an_fmriprep_tree_can_be_chosen(real_data, tmp_path):
    root = layout(real_data, "fmriprep", tmp_path)
    aroma = find_scans(root, [], {"space": "MNI152NLin6Asym", "run": "2"})
    assert len(aroma) == 4 and all("AROMA" in scan.first.name for scan in aroma)
    maps = find_scans(root, [], {"suffix": "probseg"})
    assert [sorted(scan.files) for scan in maps] == [["CSF", "GM", "WM"]] * 4
    assert all("space-MNI" in scan.first.name for scan in maps)


def test_mean_displacement_comes_from_fmripreps_confounds(tmp_path):
    for run, ending in ((1, "timeseries"), (2, "regressors"), (3, None)):
        name = f"scans/sub-a/func/sub-a_task-rest_run-{run}"
        save(tmp_path / f"{name}_space-MNI_desc-preproc_bold.nii.gz", VALUES + run)
        if ending:
            text = f"csf\tframewise_displacement\n5\tn/a\n6\t0.{run}\n7\t0.5\n"
            (tmp_path / f"{name}_desc-confounds_{ending}.tsv").write_text(text)
    np.testing.assert_allclose(ingest(tmp_path)["mean_fd"], [0.3, 0.35, np.nan])


def test_a_star_does_not_turn_tissues_into_visits(tmp_path):
    for name in ("mwp1a", "mwp2a", "mwp1b", "mwp2b"):
        save(tmp_path / f"{name}_T1.nii", VALUES[..., 0])
        save(tmp_path / f"{name[4]}/{name[:4]}.nii", VALUES[..., 0])
    with pytest.raises(vg.VoxelgramError, match=r"write \{tissue\} or \{session\}"):
        vg.ingest(tmp_path / "{subject}/mwp*.nii", out=tmp_path / "store")
    cohort = vg.ingest(tmp_path / "mwp{tissue}{subject}_T1.nii", out=tmp_path / "store", quiet=True)
    assert cohort["maps"].shape == (2, 4, 5, 3, 2)


def test_a_corrected_table_needs_no_scans(tmp_path, voxels_read, capsys):
    for name in ("sub-01", "sub-02"):
        save(tmp_path / f"scans/{name}.nii", VALUES)
    ingest(tmp_path, table=pd.DataFrame({"id": [1, 2], "age": [9, 99], "sex": ["F", "M"]}))
    shutil.rmtree(tmp_path / "scans")
    cohort = vg.ingest(table=pd.DataFrame({"id": ["sub-02"], "Age": [11]}), out=tmp_path / "store")
    assert list(cohort["Age"].values) == [9, 11] and list(cohort["sex"].values) == ["F", "M"]
    assert not voxels_read
    said = capsys.readouterr().err
    assert "kept as they were: sub-01" in said and "Age (1)" in said and "sex" not in said
    vg.ingest(table=pd.DataFrame({"id": [1, 2], "age": [9.0, 11.0]}), out=tmp_path / "store")
    assert "Changed cells: none" in capsys.readouterr().err
    with pytest.raises(vg.VoxelgramError, match="need SCANS too"):
        vg.ingest(table=pd.DataFrame({"id": [1]}), tr=3, out=tmp_path / "store")
    with pytest.raises(vg.VoxelgramError, match="No scan matches"):
        vg.ingest(table=pd.DataFrame({"id": [7], "age": [1]}), out=tmp_path / "store")


@pytest.mark.parametrize(
    ("name", "pattern"), [("{}_rest", "{subject}*.nii"), ("swra{}", "*{subject}.nii")]
)
def test_a_star_never_takes_part_of_an_id(tmp_path, name, pattern):
    ids = [str(i) for i in range(1, 13)]
    for own in ids:
        (tmp_path / f"{name.format(own)}.nii").touch()
    found = {scan.subject: scan.first.stem for scan in find_scans(tmp_path / pattern, ids, {})}
    assert found == {own: name.format(own) for own in ids}


def test_a_name_with_two_numbers_that_are_ids_is_refused(tmp_path):
    for name in ("P1_day12.nii", "P2_day3.nii"):
        (tmp_path / name).touch()
    with pytest.raises(vg.VoxelgramError, match="P1_day12, the ID could be 12 or 1"):
        find_scans(tmp_path, [str(i) for i in range(20)], {})


def test_a_pattern_may_name_the_img_of_a_pair(tmp_path):
    nib.Nifti1Pair(VALUES[..., 0], AFFINE).to_filename(tmp_path / "a.img")
    cohort = vg.ingest(tmp_path / "{subject}.img", out=tmp_path / "store", quiet=True)
    np.testing.assert_array_equal(cohort["maps"][0, ..., 0], VALUES[..., 0])


@pytest.mark.parametrize("ending", ["bold.json", "desc-confounds_timeseries.tsv"])
def test_unfetched_files_beside_a_scan_are_not_passed_over(tmp_path, ending):
    scan = save(tmp_path / "scans/sub-a_task-rest_bold.nii", VALUES)
    scan.with_name(f"sub-a_task-rest_{ending}").symlink_to("../.git/annex/objects/x")
    with pytest.raises(vg.VoxelgramError, match=f"{ending} is a broken link"):
        ingest(tmp_path)


def test_a_flag_takes_out_only_the_file_that_has_it(tmp_path):
    for i, name in enumerate(("scans/sub-1", "scans/sub-2", "later/sub-1", "later/sub-3")):
        save(tmp_path / f"{name}.nii", VALUES + i)
    ingest(tmp_path)
    for folder, kept in (("later", ["sub-1", "sub-2", "sub-3"]), ("scans", ["sub-2", "sub-3"])):
        (tmp_path / folder / "sub-1.json").write_text('{"QualityFlags": ["it is bad"]}')
        cohort = vg.ingest(tmp_path / folder, out=tmp_path / "store", quiet=True)
        assert list(cohort["subject"].values) == kept
        assert ("sub-1" in cohort.left_out) != ("sub-1" in kept)


def test_a_map_may_be_empty_but_not_otherwise_constant(tmp_path):
    for name, values in (("a", VALUES[..., 0]), ("b", 0 * VALUES[..., 0])):
        save(tmp_path / f"scans/{name}.nii", values)
    assert ingest(tmp_path).sizes["subject"] == 2
    save(tmp_path / "scans/c.nii", 0 * VALUES[..., 0], scaling=(1, 0.5))
    with pytest.raises(vg.VoxelgramError, match="c has a map with one value everywhere"):
        ingest(tmp_path)


def test_resampling_does_not_hide_a_gap(tmp_path):
    like = save(tmp_path / "like.nii", VALUES, affine=AFFINE @ np.diag([2, 2, 2, 1]))
    save(tmp_path / "scans/a.nii", VALUES * np.array([1, 1, np.nan, 1, 1, 1]))
    with pytest.raises(vg.VoxelgramError, match="missing values in volume 3"):
        ingest(tmp_path, resample=like)
