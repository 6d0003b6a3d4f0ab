import nibabel as nib
import numpy as np
import pandas as pd
import plain
import pytest
from scipy.ndimage import binary_dilation, label

import voxelgram as vg
from voxelgram.simulate.atrophy import AgeingBrains, ThinningShapes

QUICK = {"target": "score", "folds": 3, "max_bags": 3, "quiet": True}
REGIONS = {**QUICK, "methods": "regions", "learners": "rvr"}
SHAPE = (13, 15, 12)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return vg.open_cohort(vg.simulate_atrophy(tmp_path_factory.mktemp("s") / "s.zarr", quiet=True))


def test_every_method_learner_and_input_has_a_row(heads, tmp_path):
    vg.regress(heads, phenotypes="guess", out=tmp_path / "out", **QUICK)
    summary = pd.read_csv(tmp_path / "out/summary.tsv", sep="\t")
    predictions = pd.read_csv(tmp_path / "out/predictions.tsv", sep="\t")
    assert len(summary) == 1 + 2 + 5 * 2 * 2 + 2
    assert set(summary["task"]) == {"regression"}
    for row in summary.query("method != 'baseline'").itertuples():
        own = predictions.query(
            "method == @row.method and learner == @row.learner and inputs == @row.inputs"
        )
        errors = own["predicted"] - own["observed"]
        assert row.r == pytest.approx(own["predicted"].corr(own["observed"]))
        assert (row.mse, row.mae) == pytest.approx(((errors**2).mean(), errors.abs().mean()))
        assert 0 <= row.vectors <= 30
        assert (own["sd"] > 0).all()
    assert summary.query("method == 'regions'")["r"].min() > 0.75


@pytest.mark.parametrize("options", [{}, {"rfe": True, "weighting": "performance", "average": 2}])
def test_the_streamed_study_equals_the_estimators_in_memory(heads, options):
    study = vg.regress(
        heads, tissues="gm,CSF", smooth_fwhm=20, fold_column="part", **REGIONS, **options
    )
    simulation = AgeingBrains(45, SHAPE)
    maps = (simulation.scan(i)[..., [2, 0]].astype(float) for i in range(45))
    smoothed = (plain.smooth(values, 20, np.diag(simulation.affine)[:3]) for values in maps)
    x = np.stack([plain.average(values, options.get("average", 1)) for values in smoothed])
    regions = vg.RegionalFeatures(x.shape[1:], rfe=options.get("rfe", False))
    model = vg.BaggedRegressor(regions, max_bags=3, weighting=options.get("weighting", "equal"))
    x, y, found = (
        x.reshape(45, -1),
        heads["score"].values,
        study.predictions.query("method == 'regions'"),
    )
    for fold in range(3):
        test = heads["part"].values == fold
        mean, sd = model.fit(x[~test], y[~test], np.flatnonzero(~test)).predict(x[test], True)
        np.testing.assert_allclose(found[["predicted", "sd"]][test], np.c_[mean, sd], rtol=1e-3)


def test_a_test_folds_targets_change_none_of_its_predictions(heads):
    wrong = heads.assign(score=heads["score"].where(heads["part"] != 1, -heads["score"]))
    options = {**QUICK, "fold_column": "part", "phenotypes": "guess"}
    before, after = (vg.regress(cohort, **options).predictions for cohort in (heads, wrong))
    same = (before[["predicted", "sd"]] == after[["predicted", "sd"]]).all(axis=1)
    assert list(same) == list(before["fold"] == "1")


def test_a_holdout_is_predicted_like_a_fold(heads):
    heads = heads.assign(part=("subject", np.arange(45) // 15))
    options = {**QUICK, "methods": "regions,voxels", "learners": "rvr", "fold_column": "part"}
    as_fold = vg.regress(heads, **options).predictions.query("fold == '2'")
    training, holdout = heads.isel(subject=slice(30)), heads.isel(subject=slice(30, None))
    as_holdout = vg.regress(training, holdout=holdout, **options).predictions.query(
        "split == 'holdout'"
    )
    np.testing.assert_allclose(as_holdout["predicted"], as_fold["predicted"], rtol=1e-5)


def test_order_and_memory_change_nothing_and_bags_add_no_reads(heads, monkeypatch, voxels_read):
    options = {**REGIONS, "methods": "regions,pca", "smooth_fwhm": 0}
    expected = vg.regress(heads, **options)
    assert sum(voxels_read) == 45 * np.prod(SHAPE)
    shuffled = heads.isel(subject=np.random.default_rng(0).permutation(45))
    voxels_read.clear()
    monkeypatch.setattr("voxelgram.study.regions.BAGS_AT_ONCE", 6)
    monkeypatch.setattr("voxelgram.study.regions.SHARE_FOR_BLOCKS", 0)
    monkeypatch.setattr("voxelgram.reduce.blocks.FEWEST_BLOCKS", 40)
    found = vg.regress(shuffled, **options)
    assert sum(voxels_read) == 4 * 45 * np.prod(SHAPE)  # two passes for each of two batches
    pd.testing.assert_frame_equal(found.predictions, expected.predictions, rtol=1e-4)
    for name, image in expected.maps.items():
        np.testing.assert_allclose(found.maps[name].dataobj, image.dataobj, atol=1e-3)


def test_the_papers_simulation_and_its_maps(shapes, tmp_path):
    study = vg.regress(shapes, out=tmp_path / "out", **{**REGIONS, "folds": "loo"})
    assert (study.predictions.groupby("fold")["subject"].nunique() == 1).all()
    assert study.summary["r"].iloc[1] > 0.9
    planted = ThinningShapes().planted
    direction = nib.load(tmp_path / "out/maps/direction_rvr_GM.nii.gz").get_fdata()
    frequency = nib.load(tmp_path / "out/maps/frequency_GM.nii.gz").get_fdata()
    regions, count = label(planted)
    assert count == 3
    assert all(direction[regions == i].mean() > 0 for i in (1, 2, 3))
    assert all(frequency[regions == i].max() > 0.9 for i in (1, 2, 3))
    near = binary_dilation(planted, iterations=6)  # smoothing reaches this far
    assert np.abs(direction[near]).sum() > 0.8 * np.abs(direction).sum()
    assert near.mean() < 0.25


def test_maps_lie_on_the_inputs_grid(heads):
    maps = vg.regress(heads, average=2, **REGIONS).maps
    assert set(maps) == {
        f"{k}_{t}" for k in ("frequency", "direction_rvr") for t in ("GM", "WM", "CSF")
    }
    np.testing.assert_allclose(maps["frequency_GM"].affine, heads.affine, rtol=1e-6)
    planted = AgeingBrains(1, SHAPE).planted
    assert maps["direction_rvr_GM"].get_fdata()[planted].mean() < 0
    assert maps["direction_rvr_CSF"].get_fdata()[planted].mean() > 0


def test_with_a_shuffled_target_no_method_beats_the_mean(shapes):
    shuffled = np.random.default_rng(0).permutation(shapes["score"].values)
    summary = vg.regress(shapes.assign(score=("subject", shuffled)), **QUICK).summary
    assert summary["mse"][1:].min() > 0.97 * summary["mse"][0]


def test_the_preset_is_leave_one_out_around_leave_ten_out(heads):
    few = heads.isel(subject=slice(22))
    study = vg.regress(few, target="score", preset="wang2010", learners="rvr", quiet=True)
    assert study.predictions["fold"].nunique() == 22
    assert list(study.summary["method"]) == ["baseline", "regions", "pca", "lda", "isomap"]
    assert (study.record["settings"]["bag_size"], study.record["settings"]["smooth_fwhm"]) == (
        10,
        8,
    )


def test_series_are_regressed_from_their_gram(cohort):
    study = vg.regress(cohort, **{**QUICK, "target": "TR", "learners": "rvr"})
    assert list(study.summary["method"]) == ["baseline", "pca", "lda", "isomap", "voxels", "auto"]
    assert study.summary["r"].max() > 0.5  # the TR belongs to the site, and so does a bias field


@pytest.fixture
def visits():
    """Subject i scores 30 - i at baseline, and loses i points a year."""
    rows = [
        {"id": i, "visit": name, "years": years, "age": 70 + i + years, "score": 30 - i - i * years}
        | {"date": str((pd.Timestamp("2020-01-01") + pd.Timedelta(days=365.25 * years)).date())}
        for i in range(12)
        for name, years in [("m48", 4), ("bl", 0), ("m6", 0.5)]
    ]
    return pd.DataFrame(rows)


@pytest.mark.parametrize("sessions", [[""], ["_ses-bl", "_ses-m48"]])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"visits": "mean"}, 30 - 2.5 * np.arange(12)),
        ({"visits": "change"}, -4 * np.arange(12)),
        ({"visits": "rate", "visit_time": "years"}, -np.arange(12)),
        ({"visits": "rate", "visit_time": "date"}, -np.arange(12)),
    ],
)
def test_targets_from_visits_go_with_the_baseline_scan(
    tmp_path, visits, sessions, options, expected
):
    for i in range(12):
        for session in sessions:
            values = np.random.default_rng([i, len(session)]).random((3, 3, 3))
            plain.save(tmp_path / f"scans/sub-{i}{session}.nii", values)
    cohort = vg.ingest(tmp_path / "scans", table=visits, out=tmp_path / "store", quiet=True)
    for source in (cohort, visits):
        study = vg.regress(source, phenotypes="age", methods="baseline", **QUICK, **options)
        rows = study.predictions.query("method == 'baseline'").sort_values(
            "subject", key=pd.to_numeric
        )
        np.testing.assert_allclose(rows["observed"], expected, rtol=1e-3, atol=1e-9)
        assert not rows["scan"].str.contains("m48").any()
        assert study.record["columns"]["age"] == "numbers from 70 to 81"
    with pytest.raises(vg.VoxelgramError, match="changes to age would be lost"):
        vg.regress(cohort.assign(age=cohort["age"].fillna(0) + 1), **QUICK, **options)


def test_visit_labels_give_an_order_only_where_it_is_plain(visits):
    options = {"phenotypes": "age", "visits": "change", **QUICK}
    signed = vg.regress(visits.replace({"bl": "-6", "m6": "-3", "m48": "0"}), **options)
    assert signed.predictions["observed"].min() == -44
    with pytest.raises(vg.VoxelgramError, match="Cannot order"):
        vg.regress(visits.replace({"m48": "y4"}), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "date"}, "use classify"),
        ({"where": "score == 30"}, "nothing to predict"),
        ({"visits": "rate"}, "--visit-time"),
        ({"visits": "mean", "visit_time": "visit"}, "Cannot order"),
        ({"learners": "forest"}, "--learners"),
        ({"bag_size": 99}, "Cannot leave out 99"),
        ({"methods": "regions"}, "No method regions"),
        ({"preset": "sidhu2012"}, "wang2010"),
    ],
)
def test_bad_requests_name_the_cause(visits, options, message):
    with pytest.raises(vg.VoxelgramError, match=message):
        vg.regress(visits, **{**QUICK, "phenotypes": "age", **options})
