import json
import shutil
import sys
from itertools import combinations

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel.affines import apply_affine
from plain import save
from raw_heads import SPOT, Head, template
from scipy import ndimage

import voxelgram as vg
from voxelgram.cli import main
from voxelgram.preprocessing.layout import find_raw
from voxelgram.preprocessing.volume import Volume, centres
from voxelgram.preprocessing.warp import Warp, affine_to

slow = pytest.mark.slow
GOOD = [f"sub-0{i}" for i in range(6)]
COARSE = {"bold_mm": 6, "map_mm": 4, "quiet": True}


def t1_of(root, subject):
    return root / subject / "anat" / f"{subject}_T1w.nii.gz"


def series_of(root, subject):
    return root / subject / "func" / f"{subject}_task-rest_bold.nii.gz"


def one(folder, pattern):
    (path,) = folder.rglob(pattern)
    return path


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.nii.gz")}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """Six simulated subjects, one whose head lies back to front, and three that must fail."""
    root = tmp_path_factory.mktemp("raw")
    for i, subject in enumerate([*GOOD, "sub-reversed"]):
        head = Head(i, size=0.84 + 0.02 * i)
        head.save_t1(t1_of(root, subject))
        head.save_series(series_of(root, subject), motion=0.1 + 2 * (i == 5))
    image = nib.load(t1_of(root, "sub-reversed"))
    save(t1_of(root, "sub-reversed"), np.asarray(image.dataobj)[:, ::-1], affine=image.affine)
    save(t1_of(root, "sub-empty"), np.zeros(image.shape, np.int16), affine=image.affine)
    for subject in ("sub-empty", "sub-<b>"):
        Head(0).save_series(series_of(root, subject), volumes=2)
    table = {"participant_id": [*GOOD, "sub-reversed"], "size": range(7), "group": list("abababa")}
    pd.DataFrame(table).to_csv(root / "participants.tsv", sep="\t", index=False)
    return root


@pytest.fixture(scope="module")
def done(raw):
    out = raw / "derivatives" / "voxelgram"
    return out, vg.preprocess(raw, out=out, **COARSE).set_index("scan")


@slow
def test_failures_are_reported_first_and_the_others_finish(done):
    out, table = done
    assert list(table["status"]) == ["failed"] * 3 + ["flagged"] * 2 + ["ok"] * 12
    assert table["problem"][:3].to_dict() == {
        "sub-<b>_task-rest_bold": "Its subject has no T1w scan.",
        "sub-empty_T1w": "The image is empty.",
        "sub-empty_task-rest_bold": "Its T1 failed.",
    }
    assert table["problem"][3:5].str.contains("does not match the template").all()
    assert table.index[5] == "sub-05_task-rest_bold"  # the one that moves
    page = (out / "qc.html").read_text()
    assert "<b>" not in page
    assert page.index("sub-&lt;b&gt;") < page.index("sub-reversed") < page.index("sub-05")
    assert page.count("<img") == len(list(out.rglob("*.png"))) == 14


@slow
def test_the_warp_is_the_true_one_and_keeps_each_tissues_volume(done):
    out, table = done
    brain = template().brain.bright_points()[::20]
    for i, subject in enumerate(GOOD):
        places = Warp.read(one(out / subject, "*xfm.nii.gz"))(brain)
        back = Head(i, size=0.84 + 0.02 * i).in_template(places)
        assert np.linalg.norm(back - brain, axis=1).mean() < 1.5
        for tissue in ("GM", "WM", "CSF"):
            image = nib.load(one(out / subject, f"*label-{tissue}_desc-modulated*.nii.gz"))
            native = table.loc[f"{subject}_T1w", f"{tissue}_ml"]
            assert image.get_fdata().sum() * 4**3 / 1000 == pytest.approx(native, rel=0.02)


@slow
@pytest.mark.filterwarnings("ignore:No scan like")
def test_series_go_through_ingest_and_a_study(raw, done, tmp_path):
    out, table = done
    cohort = vg.ingest(out, table=raw / "participants.tsv", out=tmp_path / "store", quiet=True)
    assert list(cohort["subject"].values) == GOOD
    assert list(cohort.left_out) == ["sub-reversed"]
    np.testing.assert_allclose(cohort["mean_fd"], table["mean_fd"].dropna().sort_index()[:6], 1e-4)
    for series in cohort["bold"].values:
        blink = series[..., 1::2].mean(axis=-1) - series[..., ::2].mean(axis=-1)
        blink *= ndimage.binary_erosion(series.min(axis=-1) > 400, iterations=2)
        peak = np.unravel_index(blink.argmax(), blink.shape)
        assert np.abs(apply_affine(cohort.affine, peak) - SPOT).max() <= 6
    options = {"target": "group", "folds": 2, "methods": "fft", "C": 1, "quiet": True}
    study = vg.classify(cohort, where="mean_fd < 1", confounds="mean_fd", **options)
    assert set(study.summary["n"]) == {5}
    assert not study.record["settings"]["smooth_fwhm"]
    kept = vg.ingest(out, out=tmp_path / "store", keep_flagged=True, quiet=True)
    assert kept.sizes["subject"] == 7 and not kept.left_out


@slow
def test_maps_go_through_ingest_and_a_study(raw, done, tmp_path):
    arguments = ["--table", f"{raw}/participants.tsv", "--select", "suffix=probseg"]
    assert main(["ingest", str(done[0]), *arguments, "--out", f"{tmp_path}/store"]) == 0
    cohort = vg.open_cohort(tmp_path / "store")
    assert list(cohort["tissue"].values) == ["CSF", "GM", "WM"]
    assert list(cohort["subject"].values) == GOOD
    study = vg.regress(cohort, target="size", folds="loo", methods="voxels", quiet=True)
    assert study.summary["r"].max() > 0.8  # the heads grow with it, which only modulation keeps


@slow
def test_a_second_run_does_only_what_is_missing_and_gives_the_same_bytes(raw, done, tmp_path):
    out, before = tmp_path / "out", done[0]
    shutil.copytree(before, out)
    lost = [one(out / "sub-01", "*GM_desc-modulated*.gz"), one(out / "sub-02", "*_bold.nii.gz")]
    lost[0].unlink()
    lost[1].write_bytes(b"cut short")
    earlier = stamps(out)
    vg.preprocess(raw, out=out, workers=2, **COARSE)
    redone = {path.parent for path, time in stamps(out).items() if earlier.get(path) != time}
    assert redone == {path.parent for path in lost}
    for path in stamps(out):
        assert path.read_bytes() == (before / path.relative_to(out)).read_bytes()


@slow
@pytest.mark.filterwarnings("ignore:No scan like")
def test_earlier_results_outlive_raw_files_that_are_dropped_or_go_bad(raw, done, tmp_path, capsys):
    for subject in GOOD[:2]:
        shutil.copytree(raw / subject, tmp_path / "raw" / subject)
    shutil.copytree(done[0], tmp_path / "out")
    t1, earlier = t1_of(tmp_path / "raw", "sub-00"), stamps(tmp_path / "out")
    t1.write_bytes(t1.read_bytes()[:5000])
    for path in (t1_of(tmp_path / "raw", "sub-01"), series_of(tmp_path / "raw", "sub-01")):
        path.unlink()
        path.symlink_to("../../.git/annex/objects/dropped")
    sizes = ["--bold-mm=6", "--map-mm=4"]
    assert main(["preprocess", f"{tmp_path}/raw", f"--out={tmp_path}/out", *sizes]) == 1
    assert "cut short" in capsys.readouterr().err
    assert stamps(tmp_path / "out") == earlier
    for kind in ("bold", "probseg"):
        cohort = vg.ingest(
            tmp_path / "out", out=tmp_path / kind, select={"suffix": kind}, quiet=True
        )
        assert list(cohort["subject"].values) == GOOD[1:]
        assert "earlier run" in cohort.left_out["sub-00"]
    with pytest.raises(vg.VoxelgramError, match=r"was made with bold_mm 6\.0, map_mm 4\.0"):
        vg.preprocess(tmp_path / "raw", out=tmp_path / "out")


@slow
@pytest.mark.filterwarnings("ignore:No scan like")
def test_a_given_tr_holds_and_a_renamed_scan_is_not_a_second_one(raw, done, tmp_path):
    shutil.copytree(raw / "sub-00", tmp_path / "raw" / "sub-00")
    out = shutil.copytree(done[0], tmp_path / "out")
    series = series_of(tmp_path / "raw", "sub-00")
    series.rename(series.with_name("sub-00_task-rest_run-1_bold.nii.gz"))
    for tr in (1.25, None):
        table = vg.preprocess(tmp_path / "raw", out=out, tr=tr, **COARSE)
    assert list(table["status"]) == ["flagged"] * 2 + ["ok"] * 12  # the failed ones are gone too
    cohort = vg.ingest(out, out=tmp_path / "store", quiet=True)
    assert list(cohort["tr"].values) == [1.25] + [2] * 5


@slow
def test_another_template_may_have_a_scalp_and_a_place_of_its_own(raw, tmp_path):
    own = Head(40, size=0.8)
    other = own.save_t1(tmp_path / "tpl-Child_T1w.nii.gz")
    options = {"template": other, "select": {"sub": 3}, "anat_only": True, **COARSE}
    assert list(vg.preprocess(raw, out=tmp_path / "out", **options)["status"]) == ["ok"]
    brain = Volume.read(one(tmp_path, "*space-Child*T1w.nii.gz")).bright_points()
    places = Warp.read(one(tmp_path, "*to-Child*xfm.nii.gz"))(brain)
    errors = Head(3, size=0.9).in_template(places) - own.in_template(brain)
    assert np.linalg.norm(errors, axis=1).mean() < 2


def overlap(labels):
    """The mean Dice coefficient over labels and pairs of subjects."""
    return np.mean(
        [
            2 * np.sum((a == k) & (b == k)) / (np.sum(a == k) + np.sum(b == k))
            for a, b in combinations(labels, 2)
            for k in np.intersect1d(a, b)[1:]
        ]
    )


@slow
def test_real_heads_land_on_the_template(real_data, tmp_path):
    patterns = ("IXI*_ds.nii.gz", "ds114*", "niivue_T1*")
    found = sorted(path for own in patterns for path in (real_data / "raw").glob(own))
    files = {f"sub-{path.name[:6].strip('_')}": path for path in found}
    for subject, path in files.items():
        t1_of(tmp_path, subject).parent.mkdir(parents=True)
        t1_of(tmp_path, subject).symlink_to(path)
    table = vg.preprocess(tmp_path, out=tmp_path / "out", quiet=True).set_index("subject")
    assert list(table["status"]) == ["ok"] * 7
    assert table["least_stretch"].min() > 0
    affine, warped, points = [], [], centres(template().t1.grid)[template().distance < 4]
    for subject, path in files.items():
        for tissue in ("GM", "WM", "CSF"):
            image = nib.load(one(tmp_path / "out" / subject, f"*{tissue}_desc-modulated*.gz"))
            native = table.loc[subject, f"{tissue}_ml"]
            assert image.get_fdata().sum() * 8 / 1000 == pytest.approx(native, rel=0.02)
        if "IXI" in subject:
            labels = nib.load(str(path).replace("_ds.", "_ds_DLMUSE."))
            for found, places in (
                (affine, apply_affine(affine_to(Volume.read(path), template()), points)),
                (warped, Warp.read(one(tmp_path / "out" / subject, "*xfm.nii.gz"))(points)),
            ):
                voxels = apply_affine(np.linalg.inv(labels.affine), places)
                found.append(ndimage.map_coordinates(np.asarray(labels.dataobj), voxels.T, order=0))
    assert overlap(warped) > max(overlap(affine) + 0.05, 0.6)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_a_series_takes_its_sessions_t1_or_else_its_subjects(tmp_path):
    t1s = [f"sub-a/ses-{n}/anat/sub-a_ses-{n}_T1w.nii" for n in (1, 2)]
    runs = [f"sub-a/ses-{n}/func/sub-a_ses-{n}_task-rest_bold.nii.gz" for n in (2, 3)]
    others = ["func/sub-b_task-x_part-phase_bold.nii", "anat/sub-b_T2w.nii", "anat/._sub-b_T1w.nii"]
    touch(tmp_path, *t1s, *runs, *(f"sub-b/{name}" for name in others))
    with pytest.warns(UserWarning, match="No T1w or bold scan for sub-b"):
        found = find_raw(tmp_path, tmp_path / "out", {"task": "rest"})
    pairs = {scan.name[6:]: t1.name[6:] for scan, t1 in found.items()}
    assert pairs == {
        "ses-1_T1w": "ses-1_T1w",
        "ses-2_T1w": "ses-2_T1w",
        "ses-2_task-rest_bold": "ses-2_T1w",
        "ses-3_task-rest_bold": "ses-1_T1w",
    }


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["scan.nii"], "not a raw BIDS folder"),
        (["sub-a/anat/sub-a_desc-preproc_T1w.nii"], "not raw scans"),
        (["sub-a/anat/sub-b_T1w.nii"], "Not named after"),
        (["sub-a/anat/sub-a_T1w.nii", "sub-a/anat/sub-a_T1w.nii.gz"], "Keep one"),
        (["sub-a/anat/sub-a_T1w.nii", "out/notes.txt"], "holds other files"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, names, message):
    touch(tmp_path, *names)
    with pytest.raises(vg.VoxelgramError, match=message):
        vg.preprocess(tmp_path, out=tmp_path / "out")


def test_wrong_headers_fail_without_any_work(tmp_path):
    save(t1_of(tmp_path, "sub-a"), np.ones((64, 64, 21), np.int16), affine=np.eye(4))
    save(series_of(tmp_path, "sub-a"), np.ones((64, 64, 21, 3), np.int16), tr=2000)
    table = vg.preprocess(tmp_path, out=tmp_path / "out", quiet=True)
    assert "not the size of a head" in table["problem"][0]
    assert "TR of 2000 s" in table["problem"][1]
    description = json.loads((tmp_path / "out" / "dataset_description.json").read_text())
    assert description["DatasetType"] == "derivative"


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "dipy", None)
    with pytest.raises(vg.VoxelgramError, match=r"needs dipy.*\[preprocess\]"):
        vg.preprocess(tmp_path, out=tmp_path / "out")
