"""Region series, CIFTI, and cohorts from arrays."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from nibabel import cifti2
from plain import AFFINE, distances, normalize, save, spectrum

import voxelgram as vg

RANDOM = np.random.default_rng(0)
SERIES = RANDOM.normal(0, 9, (2, 7, 4)).round(3)  # subject, time, region
NAMES = ["2001", "2002", "2101", "2102"]


def lines(values, mark, before=None):
    starts = before or [[]] * len(values)
    return "".join(
        mark.join([*own, *map(str, row)]) + "\n" for own, row in zip(starts, values, strict=True)
    )


def athena(values):
    header = "File\tSub-brick\t" + "\t".join(f"Mean_{name}  " for name in NAMES)
    return header + "\n" + lines(values, "\t", [["a_rest_1.nii.gz", f"{i}[?]"] for i in range(7)])


TEXTS = {
    "abide.1D": lambda v: "#" + "\t#".join(NAMES) + "\n" + lines(v, "\t"),
    "counted.1D": lambda v: "#1\t#2\t#3\t#4\n" + lines(v, "\t"),
    "athena.1D": athena,
    "numpy.txt": lambda v: "# " + " ".join(NAMES) + "\n" + lines(v, " "),
    "afni.1D": lambda v: (
        "# made by a tool\n# a b c d\n" + lines(v, "   ", [[""]] * 7).replace("\n", " \n")
    ),
    "units.csv": lambda v: (
        "Series of one child\na,b,c,d\n-,-,au,au\n" + lines(v, ",").replace("-", "\u2212")
    ),
    "labels.csv": lambda v: ",".join(NAMES) + "\n" + lines(v, ","),
    "pandas.csv": lambda v: pd.DataFrame(v, columns=list("abcd")).to_csv(),
    "timed.tsv": lambda v: pd.DataFrame(v, np.arange(7) * 2.5, NAMES).to_csv(
        sep="\t", index_label="Time"
    ),
    "tidy.csv": lambda v: (
        pd.DataFrame(v, columns=NAMES).assign(subject=7, t=np.arange(7) ** 2).to_csv(index=False)
    ),
    "r.txt": lambda v: '"a" "b" "c" "d"\n' + lines(v, " ", [[f'"{i + 1}"'] for i in range(7)]),
    "excel.csv": lambda v: (
        "\ufeffa;b;c;d\r\n" + lines(v, ";").replace(".", ",").replace("\n", "\r\n") + ";;;\r\n"
    ),
    "across.csv": lambda v: pd.DataFrame(v.T, list("abcd")).to_csv(),
    "bare_across.tsv": lambda v: lines(v.T, "\t", [[name] for name in "abcd"]),
}


def ingest_texts(folder, texts, ending=".txt", **options):
    (folder / "scans").mkdir(exist_ok=True)
    for i, text in enumerate(texts):
        (folder / f"scans/Pitt_005000{i}_rois_cc200{ending}").write_bytes(text.encode())
    table = folder / "scans" / f"phenotypes{ending}"
    table.write_text("SUB_ID,age\n50000,7\n50001,8\n")
    return vg.ingest(folder / "scans", table=table, out=folder / "store", quiet=True, **options)


def as_given(cohort):
    return cohort["bold"].values[:, :, 0, 0].transpose(0, 2, 1)


@pytest.mark.parametrize("name", TEXTS)
def test_region_series_as_tools_save_them_read_alike(tmp_path, name):
    cohort = ingest_texts(tmp_path, map(TEXTS[name], SERIES), name[name.index(".") :], tr=2)
    np.testing.assert_array_equal(as_given(cohort), SERIES)
    assert list(cohort["age"].values) == [7, 8]
    assert cohort["region"].values[0] in ("2001", "Mean_2001", "a", "1")


def test_bare_numbers_are_read_only_when_their_time_axis_is_clear(tmp_path):
    with pytest.raises(vg.VoxelgramError, match=r"7 rows of 4 numbers.*--time-axis"):
        ingest_texts(tmp_path, [lines(own, " ") for own in SERIES], tr=2)
    told = ingest_texts(tmp_path, [lines(own.T, ",") for own in SERIES], tr=2, time_axis="columns")
    np.testing.assert_array_equal(as_given(told), SERIES)
    for turn in (np.array, np.transpose):
        (folder := tmp_path / turn.__name__).mkdir()
        texts = [lines(turn(own), "\t") for own in (SERIES[0], SERIES[1, :5])]
        np.testing.assert_array_equal(
            as_given(ingest_texts(folder, texts, tr=2))[:, :5], SERIES[:, :5]
        )


@pytest.mark.parametrize(("named", "message"), [(True, "has 11 regions"), (False, "--time-axis")])
def test_a_file_that_lacks_a_region_does_not_turn_the_cohort(tmp_path, named, message):
    frames = [pd.DataFrame(RANDOM.normal(size=(9, n))).add_prefix("Mean_") for n in (12, 11)]
    with pytest.raises(vg.VoxelgramError, match=message):
        ingest_texts(tmp_path, [own.to_csv(index=False, header=named) for own in frames], tr=2)


@pytest.mark.parametrize(
    ("change", "tr", "message"),
    [
        (lambda text: text, None, "has no TR"),
        (lambda text: text.replace("2002", "2003"), 2, "region 200. in place of 200."),
        (lambda text: text + "1\t2\n", 2, "not in row 8"),
        (lambda text: text + "1\t2\tbad\t4\n", 2, "'bad' among its numbers"),
        (lambda text: text.replace(str(SERIES[1, 0, 2]), "bad"), 2, "'bad' among its numbers"),
        (lambda text: text.replace(str(SERIES[1, 0, 3]), "bad"), 2, "'bad' among its numbers"),
        (lambda text: text.replace(str(SERIES[1, 0, 0]), "#DIV/0!"), 2, "'#DIV/0!' among"),
        (lambda text: text.replace(str(SERIES[1, 2, 1]), "1,012"), 2, "'1,012' among"),
        (lambda text: "", 2, "does not hold rows of numbers"),
    ],
)
def test_unclear_region_files_are_named(tmp_path, change, tr, message):
    first, second = map(TEXTS["abide.1D"], SERIES)
    with pytest.raises(vg.VoxelgramError, match=f"Pitt_0050001.* {message}"):
        ingest_texts(tmp_path, [first, change(second)], tr=tr)


def test_cifti_dense_series_keep_their_values_tr_and_structures(tmp_path):
    places = cifti2.BrainModelAxis.from_surface(np.arange(3), 9, "cortex_left")
    places += cifti2.BrainModelAxis.from_mask(np.ones((1, 1, 1)), "thalamus_left", AFFINE)
    for i, values in enumerate(SERIES):
        name = tmp_path / f"scans/sub-{i}/func/sub-{i}_task-rest"
        save(
            name.with_name(f"{name.name}_space-MNI_desc-preproc_bold.nii"), values.T[:, None, None]
        )
        image = cifti2.Cifti2Image(values, (cifti2.SeriesAxis(0, 0.72, 7), places))
        image.to_filename(f"{name}_space-fsLR_den-91k_bold.dtseries.nii")
    cohort = vg.ingest(
        tmp_path / "scans", out=tmp_path / "store", select={"space": "fsLR"}, quiet=True
    )
    np.testing.assert_array_equal(as_given(cohort), SERIES)
    assert list(cohort["tr"].values) == [0.72, 0.72]
    assert list(cohort["region"].values) == ["CORTEX_LEFT"] * 3 + ["THALAMUS_LEFT"]
    assert "4 grayordinates" in vg.info(cohort)


def test_cifti_parcels_and_single_maps_are_read_and_matrices_refused(tmp_path):
    places = cifti2.BrainModelAxis.from_surface(np.arange(4), 9, "cortex_left")
    parcels = cifti2.ParcelsAxis.from_brain_models([(n, places[[i]]) for i, n in enumerate(NAMES)])
    files = {
        "ptseries": (SERIES[0], (cifti2.SeriesAxis(0, 2, 7), parcels)),
        "dscalar": (SERIES[0, :1], (cifti2.ScalarAxis(["thickness"]), places)),
        "dconn": (SERIES[0, :4], (places, places)),
    }
    for kind, (values, axes) in files.items():
        (tmp_path / kind).mkdir()
        cifti2.Cifti2Image(values, axes).to_filename(tmp_path / kind / f"sub-1.{kind}.nii")
    series = vg.ingest(tmp_path / "ptseries", out=tmp_path / "series", quiet=True)
    np.testing.assert_array_equal(as_given(series), SERIES[:1])
    assert list(series["region"].values) == NAMES and series["tr"].item() == 2
    maps = vg.ingest(tmp_path / "dscalar", out=tmp_path / "maps", quiet=True)
    np.testing.assert_array_equal(maps["maps"].values.ravel(), SERIES[0, 0])
    with pytest.raises(vg.VoxelgramError, match="neither a time series nor a single map"):
        vg.ingest(tmp_path / "dconn", out=tmp_path / "matrix")


def test_a_full_size_cifti_series_is_within_the_limits(tmp_path):
    places = cifti2.BrainModelAxis.from_surface(np.arange(91282), 91282, "cortex_left")
    values = RANDOM.normal(size=(3, 5, 91282)).astype(np.float32)
    for i, own in enumerate(values):
        image = cifti2.Cifti2Image(own, (cifti2.SeriesAxis(0, 2, 5), places))
        image.to_filename(tmp_path / f"{i}.dtseries.nii")
    cohort = vg.ingest(tmp_path / "{subject}.dtseries.nii", out=tmp_path / "store", quiet=True)
    flat = values.reshape(3, -1).astype(float)
    np.testing.assert_allclose(distances(vg.gram(cohort["bold"])), distances(flat @ flat.T), 1e-5)


@pytest.fixture(scope="module")
def regions(tmp_path_factory):
    """Patients have a rhythm in region `f3`, and the regions differ 100-fold in amplitude."""
    random, patient = np.random.default_rng(1), np.arange(30) % 2
    values = random.normal(size=(30, 40, 12)) * np.r_[np.ones(9), 0.01, 0.01, 0.01]
    values[:, :, 3] += 2 * patient[:, None] * np.sin(np.arange(40) + random.uniform(0, 6, (30, 1)))
    table = pd.DataFrame(
        {"id": range(30), "patient": patient, "score": patient + random.random(30)}
    )
    frames = {
        i: pd.DataFrame(own, columns=[f"f{k}" for k in range(12)]) for i, own in enumerate(values)
    }
    out = tmp_path_factory.mktemp("regions")
    return values, vg.from_arrays(frames, tr=2, table=table, out=out, quiet=True)


def test_a_study_of_regions_uses_them_all_and_saves_maps_and_a_model(regions, tmp_path):
    values, cohort = regions
    study = vg.classify(cohort, target="patient", methods="fft", folds=5, out=tmp_path, quiet=True)
    assert study.record["signal"]["regions"] == 12
    assert study.summary.set_index("method").loc["fft", "accuracy"] > 0.9
    pattern = pd.read_csv(tmp_path / "maps/pattern_fft.tsv", sep="\t", index_col="region")
    assert pattern.iloc[:, 0].abs().idxmax() == "f3"
    assert "12 regions" in (tmp_path / "report.html").read_text()
    predicted = vg.predict(tmp_path, cohort, quiet=True)["predicted"].astype(int)
    assert list(predicted) == list(cohort["patient"].values)
    order = cohort["subject"].values.astype(int)
    plain = np.array([spectrum(normalize(own.T, "zn2")).ravel() for own in values[order]])
    found = vg.gram(vg.signal.spectrum(vg.signal.normalize(cohort["bold"])))
    np.testing.assert_allclose(distances(found), distances(plain @ plain.T), 1e-5)


def test_what_needs_a_voxel_grid_says_so(regions):
    cohort, mask = regions[1], nib.Nifti1Image(np.ones((3, 3, 3)), AFFINE)
    for options in ({"average": 2}, {"smooth_fwhm": 8}, {"mask": mask}, {"methods": "regions"}):
        with pytest.raises(vg.VoxelgramError, match=r"needs a voxel grid.* 12 regions"):
            vg.regress(cohort, target="score", quiet=True, **options)
    with pytest.raises(vg.VoxelgramError, match="needs a voxel grid"):
        vg.signal.smooth(cohort["bold"], 8)
    study = vg.classify(cohort, target="patient", methods="fft", mask=np.arange(12) < 3, quiet=True)
    assert study.record["signal"]["regions"] == 3


def test_one_value_a_region_can_be_regressed(tmp_path):
    values = RANDOM.normal(size=(40, 6))
    table = pd.DataFrame({"id": range(40), "score": values[:, :3].sum(axis=1)})
    cohort = vg.from_arrays(
        values, subjects=table["id"], table=table, out=tmp_path / "store", quiet=True
    )
    study = vg.regress(cohort, target="score", folds=4, out=tmp_path / "out", quiet=True)
    assert study.summary.set_index("method").loc["voxels", "r"].max() > 0.9


def test_a_cohort_written_again_from_its_dataset_is_the_same(cohort, heads, tmp_path):
    for i, own in enumerate((cohort.isel(subject=slice(9)), heads.isel(subject=slice(9)))):
        again = vg.from_arrays(own, out=tmp_path / str(i), quiet=True)
        own = own.isel(time=slice(again.sizes.get("time")), missing_dims="ignore")
        xr.testing.assert_allclose(again.drop_vars("digest"), own.drop_vars("digest")[list(again)])
        assert again.affine == own.affine


def test_dimensions_go_by_name_and_a_crop_moves_the_affine(heads, tmp_path):
    maps = heads["maps"].isel(subject=[0, 1], x=slice(2, None, 2), tissue=[2, 0])
    again = vg.from_arrays(
        maps.transpose("z", "tissue", "x", "subject", "y"), out=tmp_path, quiet=True
    )
    np.testing.assert_array_equal(again["maps"], maps.sel(tissue=["CSF", "WM"]))
    np.testing.assert_allclose(
        np.dot(again.affine, [1, 0, 0, 1]), np.dot(heads.affine, [4, 0, 0, 1])
    )


def test_repeated_ids_are_one_subject_and_a_second_call_replaces_and_adds(tmp_path):
    first = vg.from_arrays(
        [*SERIES, SERIES[0]], subjects=["a", "a", "b"], tr=2, out=tmp_path, quiet=True
    )
    assert list(first["participant"].values) == ["a", "a", "b"]
    second = vg.from_arrays({"b": SERIES[1], "c": SERIES[0]}, tr=[2, 3], out=tmp_path, quiet=True)
    np.testing.assert_array_equal(as_given(second), SERIES[[0, 1, 1, 0]])
    copy = vg.from_arrays(second, out=tmp_path / "copy", quiet=True)
    assert list(copy["participant"].values) == ["a", "a", "b", "c"]
    third = vg.from_arrays({"a": SERIES[1]}, tr=2, out=tmp_path, quiet=True)
    np.testing.assert_array_equal(as_given(third), SERIES[[1, 1, 0]])


def test_an_array_that_is_left_out_replaces_nothing(tmp_path):
    vg.from_arrays({"a": SERIES[0]}, tr=2, out=tmp_path, quiet=True)
    scans, table = {"a": SERIES[1], "b": SERIES[1]}, pd.DataFrame({"id": ["b"], "age": [9]})
    cohort = vg.from_arrays(scans, tr=2, table=table, out=tmp_path, quiet=True)
    np.testing.assert_array_equal(as_given(cohort), SERIES)


def test_every_other_volume_has_twice_the_tr(cohort, tmp_path):
    one = cohort["bold"].isel(subject=[0])
    for i, own in enumerate((one, vg.signal.resample(one, sample_period=0.5))):
        thinned = own.isel(time=slice(None, None, 2))
        again = vg.from_arrays(thinned, out=tmp_path / str(i), quiet=True)
        assert again["tr"].item() == 2 * own["tr"].item()
    with pytest.raises(vg.VoxelgramError, match="gaps along time"):
        vg.from_arrays(one.isel(time=[0, 1, 5]), out=tmp_path / "scrubbed")


def test_coordinates_in_mm_do_not_move_the_affine(tmp_path):
    places = {dim: [10, 12, 14] for dim in "xyz"}
    maps = xr.DataArray(RANDOM.random((1, 3, 3, 3)), {"subject": ["a"], **places})
    cohort = vg.from_arrays(maps, affine=AFFINE, out=tmp_path, quiet=True)
    np.testing.assert_array_equal(cohort.affine, AFFINE)


@pytest.mark.parametrize(
    ("scans", "options", "message"),
    [
        (np.ones((2, 3, 3, 3)), {}, "Give subjects="),
        ({"a": np.ones((3, 3, 3))}, {}, "needs affine="),
        ({"a": np.ones((3, 3, 3))}, {"affine": np.eye(3)}, "4 x 4"),
        ({"a": np.ones((3, 3, 3, 9))}, {"affine": AFFINE}, "With tr="),
        ({"a": SERIES[0]}, {"tr": 2000}, "not plausible"),
        ({"a": SERIES[0], "b": SERIES[1].T}, {"tr": 2}, "b has 7 regions, where the others have 4"),
        ({"a": np.ones((7, 4))}, {"tr": 2}, "never changes"),
        ({"a": np.where(SERIES[0] == SERIES[0, 2, 1], np.nan, SERIES[0])}, {"tr": 2}, "volume 3"),
        ({"a": np.ones((3, 3, 3, 4)) * [1, np.nan, 2, 3]}, {"tr": 2, "affine": AFFINE}, "volume 2"),
        (xr.DataArray(SERIES, {"subject": ["a", "b"]}, ("subject", "time", "roi")), {}, "no TR"),
    ],
)
def test_unclear_arrays_are_refused(tmp_path, scans, options, message):
    with pytest.raises(vg.VoxelgramError, match=message):
        vg.from_arrays(scans, out=tmp_path, quiet=True, **options)
