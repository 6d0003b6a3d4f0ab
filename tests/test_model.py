import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import plain
import pytest

import voxelgram as vg
from voxelgram.cli import main
from voxelgram.study import predictors

QUICK = {"folds": 3, "quiet": True}
FIXTURES = Path(__file__).parent / "formats" / "1"


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("voxelgram.report.page.render", lambda study: "")


def split(cohort, size):
    return cohort.isel(subject=slice(size)), cohort.isel(subject=slice(size, None))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"methods": "pca-t", "components": 3, "phenotypes": None, "site": None},
        {"methods": "fft+pca-t", "confounds": "age,sex"},
        {"methods": "pca-st", "st_components": 5, "normalize": "zscore"},
        {"methods": "fft", "average": 2, "smooth_fwhm": 25},
        {"methods": "kpca-st", "confounds": "age,site"},
        {"methods": "fft+kpca-st", "st_components": 8},
        {"preset": "sidhu2012", "model": "fft+kpca-st", "average": 1},
        {"methods": "fft", "model": "phenotypes"},
    ],
    ids=str,
)
def test_a_saved_classifier_repeats_the_holdout_evaluation(cohort, tmp_path, options):
    training, holdout = split(cohort, 38)
    settings = {
        "target": "diagnosis",
        "control": "control",
        "phenotypes": "age,sex,iq",
        "site": "site",
    }
    settings |= {"C": 3, "duration": 185, **QUICK, **options}
    study = vg.classify(training, holdout=holdout, out=tmp_path / "out", **settings)
    model = vg.load_model(tmp_path / "out")
    for task in study.tasks:
        expected, found = (
            study.headline(study.predictions, task, "holdout"),
            model.predict(holdout, task=task),
        )
        assert list(found["predicted"]) == list(expected["predicted"])
        assert found["probability"].between(0.5 if task == "two-class" else 1 / 3 - 1e-9, 1).all()

    # The decisions themselves, since most of ten labels could agree by chance.
    decisions = []
    with pytest.MonkeyPatch.context() as patch:
        vote = predictors.vote
        patch.setattr(
            "voxelgram.study.predictors.vote", lambda d, n: decisions.append(d) or vote(d, n)
        )
        model.predict(holdout)
        model.predict(holdout.isel(subject=[4]))
    expected = study.headline(study.predictions, "two-class", "holdout")["decision"].to_numpy()
    np.testing.assert_allclose(-decisions[0][:, 0], expected, atol=2e-3)
    np.testing.assert_allclose(decisions[1], decisions[0][[4]], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"methods": "auto"},
        {"methods": "regions", "tissues": "GM", "average": 2, "phenotypes": None},
        {"methods": "regions", "confounds": "part", "rfe": True},
        {"methods": "isomap", "learners": "svr"},
        {"methods": "lda", "confounds": "part"},
        {"methods": "voxels", "confounds": "part", "tissues": "CSF,GM"},
        {"methods": "baseline"},
    ],
    ids=str,
)
def test_a_saved_regressor_repeats_the_holdout_evaluation(heads, tmp_path, options):
    training, holdout = split(heads, 38)
    settings = {"target": "score", "phenotypes": "guess", "max_bags": 3, **QUICK, **options}
    study = vg.regress(training, holdout=holdout, out=tmp_path / "out", **settings)
    expected = study.headline(study.predictions, "regression", "holdout")[["predicted", "sd"]]
    model = vg.load_model(tmp_path / "out")
    np.testing.assert_allclose(model.predict(holdout)[["predicted", "sd"]], expected, rtol=1e-4)
    alone = model.predict(holdout.isel(subject=[2]))
    np.testing.assert_allclose(alone["predicted"], expected["predicted"].iloc[2], rtol=1e-4)


def test_probabilities_are_calibrated_and_rise_with_the_margin(tmp_path):
    def people(count, seed):
        ill = np.arange(count) % 2
        marker = np.random.default_rng(seed).normal(1.5 * ill)
        return pd.DataFrame({"id": range(count), "ill": ill, "marker": marker, "kit": "01"})

    training, new = people(400, 0), people(2000, 1)
    training.loc[0, "kit"] = "A"
    vg.classify(
        training,
        target="ill",
        phenotypes="marker,kit",
        categorical="kit",
        C=10,
        out=tmp_path / "out",
        **QUICK,
    )
    found = vg.predict(tmp_path / "out", new)
    exact = 1 / (1 + np.exp(-1.5 * np.abs(new["marker"] - 0.75)))
    assert np.abs(found["probability"] - exact).mean() < 0.04


@pytest.fixture
def models(cohort, tmp_path):
    """A linear and a kernel model, trained on a store of their own."""
    store = shutil.copytree(cohort.store, tmp_path / "training")
    for method in ("fft", "kpca-st"):
        options = {"methods": method, "phenotypes": "age", "C": 3, "duration": 185, **QUICK}
        vg.classify(store, target="diagnosis", out=tmp_path / method, **options)
    return tmp_path


def new_subject(folder, cohort, tr=0.8, volumes=240, shape=(8, 9, 7), columns=("age",)):
    values = np.random.default_rng(0).normal(1000, 20, (*shape, volumes)).astype("f4")
    plain.save(folder / "new/sub-x_bold.nii", values, tr, np.array(cohort.affine))
    table = pd.DataFrame({"id": ["x"], **dict.fromkeys(columns, 9)})
    return vg.ingest(folder / "new", table=table, out=folder / "new.zarr", quiet=True)


def test_one_subject_at_a_new_tr_and_the_training_store_that_a_kernel_needs(
    models, cohort, simulated, capsys
):
    store, out = new_subject(models, cohort).store, models / "predicted.tsv"
    expected = vg.predict(models / "kpca-st", store)
    (models / "training").rename(models / "moved")
    assert main(["predict", f"{models}/fft", store, f"--out={out}"]) == 0
    assert list(pd.read_csv(out, sep="\t")) == ["subject", "scan", "predicted", "probability"]
    assert main(["predict", f"{models}/kpca-st", store, f"--out={out}"]) == 1
    assert "--training-store" in capsys.readouterr().err
    assert vg.predict(models / "kpca-st", store, training_store=models / "moved").equals(expected)
    other = vg.simulate_fmri(models / "other.zarr", subjects=3, shape=(8, 9, 7), seed=1, quiet=True)
    with pytest.raises(vg.VoxelgramError, match="48 of them are changed or absent"):
        vg.predict(models / "kpca-st", store, training_store=other)
    with pytest.raises(vg.VoxelgramError, match="something other than predictions"):
        vg.predict(models / "fft", store, out=models / "fft/summary.tsv")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": (8, 9, 8)}, "have 8 x 9 x 7 .* --resample"),
        ({"volumes": 100}, r"shorter than 185 s: x \(80 s\)"),
        ({"columns": ["weight"]}, "No column 'age'"),
    ],
)
def test_a_subject_that_does_not_fit_the_model_is_refused(models, cohort, change, message):
    with pytest.raises(vg.VoxelgramError, match=message):
        vg.predict(models / "fft", new_subject(models, cohort, **change))


def test_a_newer_damaged_or_pickled_model_is_refused(models):
    folder = models / "fft/model"
    assert sorted(path.name for path in folder.iterdir()) == ["arrays.npz", "model.json"]
    np.savez(folder / "arrays.npz", **{str(i): np.array([print], object) for i in range(9)})
    with pytest.raises(vg.VoxelgramError, match="not hold a whole voxelgram model"):
        vg.load_model(folder)
    (folder / "model.json").write_text(json.dumps({"format": 2, "model": "of another kind"}))
    with pytest.raises(vg.VoxelgramError, match="Upgrade voxelgram"):
        vg.load_model(folder)


@pytest.mark.parametrize("name", ["linear", "kernel", "regions", "isomap"])
def test_stores_and_models_of_format_1_still_open(name):
    """These files never change. A new format gets a folder of its own, beside them."""
    store = FIXTURES / ("series.zarr" if name in ("linear", "kernel") else "maps.zarr")
    expected = pd.read_csv(FIXTURES / name / "predicted.tsv", sep="\t")
    found = vg.predict(FIXTURES / name, store, training_store=store)
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4, check_dtype=False)
