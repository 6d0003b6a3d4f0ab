import json
import shlex
from collections import Counter

import numpy as np
import pandas as pd
import plain
import pytest
from scipy import stats

import voxelgram as vg
from voxelgram.study import methods

QUICK = {"target": "diagnosis", "folds": 3, "quiet": True}
FIXED = {**QUICK, "C": 10, "sigma": 60, "imaging_weight": 0.5}
KEYS = ["task", "method", "learner", "inputs", "split"]


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    ill = np.arange(60) % 2
    return pd.DataFrame(
        {
            "id": [f"p{i:02d}" for i in range(60)],
            "diagnosis": np.where(ill, "ill", "well"),
            "score": rng.normal(ill, 1).round(2),
            "Site": np.arange(60) % 3 + 1,
            "family": np.arange(60) // 5,
        }
    )


def test_a_study_has_every_row_on_the_same_stratified_folds(cohort, tmp_path):
    options = {"phenotypes": ["age", "sex"], "site": "site", "control": "control"}
    study = vg.classify(cohort, out=tmp_path / "out", **options, **QUICK)
    summary = pd.read_csv(tmp_path / "out/summary.tsv", sep="\t")
    predictions = pd.read_csv(tmp_path / "out/predictions.tsv", sep="\t")
    assert Counter(summary["inputs"]) == {"imaging": 16, "both": 16, "phenotypes": 4, "none": 2}
    assert (predictions.groupby("subject")["fold"].nunique() == 1).all()
    one_row = predictions.query("task == 'multi-class' and method == 'baseline'")
    assert (np.ptp(pd.crosstab(one_row["observed"], one_row["fold"]).to_numpy(), axis=1) <= 1).all()
    hits = (predictions["observed"] == predictions["predicted"]).groupby(
        [predictions[k] for k in KEYS]
    )
    np.testing.assert_allclose(summary.set_index(KEYS)["accuracy"].sort_index(), hits.mean())
    record = json.loads((tmp_path / "out/study.json").read_text())
    assert record["signal"]["sample_period"] == 0.5
    assert record["columns"]["sex"] == "2 categories: F, M"
    assert "fft+kpca-st" in repr(study)
    assert "<table" in study._repr_html_()


def test_a_test_folds_labels_change_none_of_its_predictions(cohort):
    cohort = cohort.assign(part=("subject", np.arange(48) % 3))
    wrong = cohort["diagnosis"].where(cohort["part"] != 1, "inattentive")
    options = {**QUICK, "fold_column": "part", "phenotypes": "age,iq", "control": "control"}
    before, after = (
        vg.classify(c, **options).predictions for c in (cohort, cohort.assign(diagnosis=wrong))
    )
    same = before["predicted"] == after["predicted"]
    assert same[before["fold"] == "1"].all()
    assert not same.all()


@pytest.mark.filterwarnings("ignore:.*Check its unit")
def test_other_test_subjects_change_no_prediction(cohort):
    """So no scaling, mask, component or width can have been fitted on them."""
    options = {**QUICK, "phenotypes": "age,sex,iq", "components": 4}
    training, holdout = cohort.isel(subject=slice(36)), cohort.isel(subject=slice(36, None))
    extreme = holdout.assign(age=holdout["age"] * [*[1] * 7, *[1e3] * 5])
    together, alone = (
        vg.classify(training, holdout=own, **options).predictions.set_index([*KEYS, "subject"])
        for own in (extreme, holdout.isel(subject=[0, 1, 2]))
    )
    assert Counter(alone.index.get_level_values("split")) == {"cv": 36 * 18, "holdout": 3 * 18}
    pd.testing.assert_frame_equal(together.loc[alone.index], alone)


def test_a_holdout_is_predicted_like_a_fold(cohort):
    cohort = cohort.assign(part=("subject", np.arange(48) // 16))
    options = {**FIXED, "phenotypes": "age,iq", "mask": np.ones((8, 9, 7)), "duration": 185}
    as_fold = vg.classify(cohort, fold_column="part", **options).predictions.query("fold == '2'")
    training, holdout = cohort.isel(subject=slice(32)), cohort.isel(subject=slice(32, None))
    as_holdout = vg.classify(training, holdout=holdout, **options).predictions
    assert list(as_holdout.query("split == 'holdout'")["predicted"]) == list(as_fold["predicted"])
    with pytest.raises(vg.VoxelgramError, match="both the training cohort and the holdout"):
        vg.classify(cohort, holdout=holdout, **options)


def test_with_no_planted_effect_nothing_beats_chance(tmp_path):
    store = vg.simulate_fmri(
        tmp_path / "null.zarr", subjects=150, shape=(6, 6, 6), effect=0, quiet=True
    )
    options = {**QUICK, "folds": 5, "control": "control", "phenotypes": "age,sex,iq,site"}
    summary = vg.classify(store, **options).summary
    chance = summary.query("method == 'baseline'")["accuracy"].max()
    assert summary["accuracy"].max() < chance + 2 * np.sqrt(chance * (1 - chance) / 150)
    assert summary["auc"].max() < 0.66  # three standard errors
    assert not ((summary["accuracy"] > chance) & (summary["p_vs_baseline"] < 0.05)).any()


def test_a_planted_effect_is_found(tmp_path):
    store = vg.simulate_fmri(
        tmp_path / "s.zarr", subjects=90, shape=(9, 9, 9), effect=2, quiet=True
    )
    summary = vg.classify(store, **QUICK).summary.query("inputs == 'imaging'")
    assert summary["auc"].min() > 0.8


def test_order_workers_and_memory_change_no_prediction(cohort):
    options = {**FIXED, "phenotypes": "age,sex"}
    expected = vg.classify(cohort, **options).predictions
    shuffled = cohort.isel(subject=np.random.default_rng(0).permutation(48))
    pd.testing.assert_frame_equal(
        vg.classify(shuffled, memory="354MiB", **options).predictions, expected
    )
    pd.testing.assert_frame_equal(vg.classify(cohort, workers=2, **options).predictions, expected)


@pytest.mark.slow
def test_folds_that_do_not_fit_together_run_in_batches(cohort, capsys):
    options = {**QUICK, "folds": 7, "methods": "pca-t,fft+pca-t,fft", "average": 2}
    batched = vg.classify(cohort, **{**options, "memory": "350.25MiB", "quiet": False})
    assert "Plan: 4 passes" in capsys.readouterr().err
    pd.testing.assert_frame_equal(batched.predictions, vg.classify(cohort, **options).predictions)


def test_reads_do_not_grow_with_folds_methods_or_tuning(cohort, voxels_read):
    def passes(**options):
        voxels_read.clear()
        vg.classify(cohort, mask=np.ones((8, 9, 7)), **options)
        return sum(voxels_read) / (48 * 8 * 9 * 7)

    assert passes(**FIXED, methods="pca-st") == 2
    assert passes(**{**QUICK, "folds": 7}, phenotypes="age", control="control") == 2
    assert passes(**FIXED, methods="fft,kpca-st", normalize="zscore") == 1


@pytest.mark.parametrize("C", [None, 1])
def test_a_fit_that_fails_ends_the_study_with_its_error(table, monkeypatch, tmp_path, C):
    def broken(*_):
        raise ZeroDivisionError("inside a fit")

    monkeypatch.setattr(methods, "class_scores", broken)
    with pytest.raises(ZeroDivisionError, match="inside a fit"):
        vg.classify(table, phenotypes="score", C=C, out=tmp_path / "out", **QUICK)
    assert not list(tmp_path.iterdir())


def test_many_noisy_voxels_do_not_drown_a_phenotype(tmp_path):
    store = vg.simulate_fmri(
        tmp_path / "s.zarr", subjects=60, shape=(12, 12, 12), effect=0, quiet=True
    )
    cohort = vg.open_cohort(store)
    cohort["marker"] = 1.0 * (cohort["diagnosis"] == "control")
    options = {**QUICK, "relabel": {"combined": "inattentive"}, "normalize": "none"}
    summary = vg.classify(cohort, phenotypes="marker", **options).summary
    assert summary.query("inputs == 'both'")["accuracy"].min() > 0.95


def test_a_subjects_scans_and_their_copies_stay_in_one_fold(tmp_path):
    for subject, run in np.ndindex(12, 2):
        seed = [0, 0] if (subject, run) == (7, 1) else [subject, run]
        values = np.random.default_rng(seed).normal(9, 1, (3, 3, 3, 8))
        plain.save(tmp_path / f"scans/sub-{subject}_run-{run}_bold.nii", values)
    table = pd.DataFrame({"id": range(12), "diagnosis": np.arange(12) % 2})
    cohort = vg.ingest(tmp_path / "scans", table=table, out=tmp_path / "store", quiet=True)
    for folds in (3, "loo"):
        predictions = vg.classify(cohort, **{**FIXED, "folds": folds}).predictions
        assert (predictions.groupby("subject")["fold"].nunique() == 1).all()
        assert predictions.query("subject in ('0', '7')")["fold"].nunique() == 1
    assert predictions["fold"].nunique() == 11
    with pytest.raises(vg.VoxelgramError, match="would leak"):
        vg.classify(cohort.assign(run=("subject", [0, 1] * 12)), fold_column="run", **FIXED)


def test_maps_are_classified_too(tmp_path):
    for i in range(18):
        values = np.random.default_rng(i).normal(i % 2, 1, (4, 4, 4))
        plain.save(tmp_path / f"scans/sub-{i}.nii", values)
    table = pd.DataFrame({"id": range(18), "diagnosis": np.arange(18) % 2})
    cohort = vg.ingest(tmp_path / "scans", table=table, out=tmp_path / "store", quiet=True)
    summary = vg.classify(cohort, smooth_fwhm=4, **QUICK).summary
    assert dict(zip(summary["method"], summary["accuracy"], strict=True)) == {
        "baseline": 0.5,
        "pca-st": 1,
        "kpca-st": 1,
        "auto": 1,
    }


def test_groups_stay_together_and_sites_can_be_folds(table):
    predictions = vg.classify(table, phenotypes="score", groups="family", **QUICK).predictions
    assert (predictions.groupby(np.tile(table["family"], 2))["fold"].nunique() == 1).all()
    predictions = vg.classify(
        table, phenotypes="score,Site", fold_column="site", **QUICK
    ).predictions
    assert list(predictions["fold"][:60]) == list(table["Site"].astype(str))


def test_the_output_says_how_columns_were_read_and_who_was_left_out(table, capsys):
    table.loc[0, "score"], table.loc[1, "diagnosis"] = -999, "n/a"
    options = {"phenotypes": "score,site,family", "categorical": "family", "where": "row != 5"}
    vg.classify(table.assign(row=range(60)), target="Diagnosis", folds=3, **options)
    said = capsys.readouterr().err
    for part in ["1 missing", "Site: 3 categories", "family: 12 categories", "(no diagnosis): p01"]:
        assert part in said
    assert "(does not pass --where): p05" in said
    assert "-999" not in said


def test_columns_may_have_the_names_that_the_dataset_uses(table):
    renamed = table.rename(columns={"diagnosis": "y", "score": "time", "family": "tr"})
    found = vg.classify(renamed, phenotypes="time", where="tr > 0", **{**QUICK, "target": "y"})
    assert found.summary.equals(
        vg.classify(table, phenotypes="score", where="family > 0", **QUICK).summary
    )


def test_numpy_values_serve_as_options(table, tmp_path):
    options = {"phenotypes": table.columns[2:4], "repeats": np.int64(2), "C": np.float32(1)}
    study = vg.classify(table, out=tmp_path / "out", **options, **QUICK)
    assert [study.record["settings"][name] for name in options] == [["score", "Site"], 2, 1]


def test_noise_does_not_beat_a_baseline_that_leave_one_out_drags_down(table):
    noise = table.assign(score=np.random.default_rng(1).standard_normal(60))
    study = vg.classify(noise, phenotypes="score", **{**QUICK, "folds": "loo"})
    assert study.summary["accuracy"][0] == 0
    assert "does not clearly beat" in repr(study)
    assert study.comparisons["difference"].item() == pytest.approx(
        study.summary["accuracy"][1] - 0.5
    )


def test_a_holdout_never_decides_how_a_column_is_read(table):
    training, holdout = table[:48].assign(sex=["M", "F", "F"] * 16), table[48:].assign(sex="F")
    for change, options, message in [
        ({"score": "high"}, {"phenotypes": "score"}, "but also 'high'"),
        ({"sex": "Female"}, {"phenotypes": "sex"}, "Code it the same way"),
        ({"diagnosis": "new"}, {"phenotypes": "sex"}, "Only the holdout has"),
    ]:
        with pytest.raises(vg.VoxelgramError, match=message):
            vg.classify(training, holdout=holdout.assign(**change), **options, **QUICK)
    with pytest.raises(vg.VoxelgramError, match="shares --groups"):
        other = holdout.rename(columns={"family": "Family"})
        vg.classify(training, holdout=other, phenotypes="sex", groups="family", **QUICK)


def test_paired_tests_allow_for_overlapping_training_sets(table):
    study = vg.classify(table, phenotypes="score", **{**QUICK, "folds": 6})
    hits = study.predictions.assign(hit=lambda t: t["observed"] == t["predicted"])
    by_fold = hits.pivot_table("hit", "fold", "method")
    plain_t = stats.ttest_rel(by_fold["phenotypes"], by_fold["baseline"]).statistic
    expected = 2 * stats.t.sf(abs(plain_t) * np.sqrt((1 / 6) / (1 / 6 + 10 / 50)), 5)
    assert study.comparisons["p"].item() == pytest.approx(expected)
    assert study.summary["p_vs_baseline"].iloc[1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "diagnosys"}, "Nearest: 'diagnosis'"),
        ({"target": "score", "phenotypes": "Site"}, "use regress"),
        ({"where": "diagnosis == 'ill'"}, "nothing to predict"),
        ({"where": "Site = 2"}, "--where"),
        ({"where": "Site != '2'"}, "without quotes"),
        ({"where": "`diagnosis` != 'ILL'"}, "compare it with 'ill'"),
        ({"where": "aged not in [2, 3]"}, r"but also 89\+"),
        ({"where": "diagnosis != 2"}, "holds text"),
        ({"where": "score != -999"}, "read as missing"),
        ({"folds": 2.5}, "whole number"),
        ({"where": "Site"}, "true or false"),
        ({"phenotypes": "score,Diagnosis"}, "would leak"),
        ({"phenotypes": None}, "--phenotypes"),
        ({"phenotypes": "aged"}, r"also '89\+'"),
        ({"folds": 31}, "'ill' has 30"),
        ({"folds": 1}, "--folds"),
        ({"control": "healthy"}, "the classes are ill, well"),
        ({"relabel": {"sick": "ill"}}, "--relabel names 'sick'"),
        ({"methods": "fft"}, "No method fft"),
        ({"C": 0}, "--C"),
        ({"memory": "lots"}, "--memory"),
    ],
)
def test_bad_requests_name_the_cause(table, options, message):
    table["aged"] = ["89+", *range(59)]
    with pytest.raises(vg.VoxelgramError, match=message):
        vg.classify(table, **{**QUICK, "phenotypes": "score", **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"average": 20}, "--average"),
        ({"average": 0}, "--average"),
        ({"duration": 500}, "shorter than 500 s"),
        ({"sample_period": 0}, "--sample-period"),
        ({"normalize": "z"}, "--normalize"),
        ({"mask": np.zeros((8, 9, 7))}, "no voxel"),
        ({"memory": "350.1MiB"}, "Not enough memory"),
    ],
)
def test_bad_signal_options_name_the_cause(cohort, options, message):
    with pytest.raises(vg.VoxelgramError, match=message):
        vg.classify(cohort, **{**QUICK, **options})


def test_changed_scans_are_refused_and_never_ignored(cohort):
    with pytest.raises(vg.VoxelgramError, match="changed after open_cohort"):
        vg.classify(cohort.assign(bold=cohort["bold"] * 2), **QUICK)


def test_one_short_scan_does_not_cut_everyones_duration(tmp_path):
    for i in range(8):
        values = np.random.default_rng(i).normal(0, 1, (2, 2, 2, 50 if i else 5))
        plain.save(tmp_path / f"scans/sub-{i}.nii", values)
    table = pd.DataFrame({"id": range(8), "diagnosis": np.arange(8) % 2})
    cohort = vg.ingest(tmp_path / "scans", table=table, out=tmp_path / "store", quiet=True)
    with pytest.raises(vg.VoxelgramError, match="10 s of sub-0"):
        vg.classify(cohort, **FIXED)
    study = vg.classify(cohort, where="n_volumes * tr > 10", **FIXED)
    assert study.record["signal"]["time_points"] == 50
    with pytest.raises(vg.VoxelgramError, match="mean near zero"):
        vg.classify(cohort, normalize="psc", duration=10, **FIXED)


def test_results_replace_only_earlier_results_and_labels_stay_text(table, tmp_path):
    table["diagnosis"] = table["diagnosis"].replace({"ill": "=1+1", "well": "-1"})
    for _ in range(2):
        vg.classify(table, phenotypes="score", out=tmp_path / "out", **QUICK)
    written = pd.read_csv(tmp_path / "out/predictions.tsv", sep="\t")
    assert set(written["observed"]) == {"'=1+1", "-1"}
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    (tmp_path / "out/notes.txt").write_text("mine")
    with pytest.raises(vg.VoxelgramError, match=r"notes\.txt"):
        vg.classify(table, phenotypes="score", out=tmp_path / "out", **QUICK)


@pytest.mark.parametrize("preset", [None, "sidhu2012"])
def test_adhd200_phenotypes_give_the_papers_accuracy(real_data, preset):
    study = vg.classify(
        real_data / "adhd200/paper_cohort.csv",
        target="DX",
        phenotypes="Age,Gender,Site,Verbal IQ,Performance IQ,Full4 IQ",
        relabel={2: 1},
        preset=preset,
        control=0,
        quiet=True,
    )
    two, three = study.summary.query("method == 'phenotypes'")["accuracy"]
    assert 0.72 < two < 0.76
    assert 0.65 < three < 0.69


def test_the_filter_that_a_stray_in_the_holdout_suggests_works(table):
    table["hand use"] = [*np.linspace(-1, 1, 50), *np.zeros(9), "L"]
    options = {**QUICK, "holdout": table[50:], "phenotypes": "hand use"}
    with pytest.raises(vg.VoxelgramError, match="also 'L'") as error:
        vg.classify(table[:50], **options)
    (where,) = shlex.split(str(error.value).partition("--where")[2].removesuffix("."))
    study = vg.classify(table[:50], where=where, **options)
    assert study.record["left_out"] == {"p59": "does not pass --where"}
    assert study.record["columns"]["diagnosis"] == (
        "classes ill (25), well (25); in the holdout ill (4), well (5)"
    )


def test_new_subjects_in_another_unit_or_coding_are_refused(table, tmp_path):
    table = table.assign(age=7 + np.arange(60) % 15, sex=np.arange(60) // 3 % 2)
    training, new, options = table[:45], table[45:], {**QUICK, "phenotypes": "age,sex"}
    vg.classify(training, out=tmp_path, **options)
    for changed, message in (
        (new.assign(age=new["age"] * 12), "84 to 252, but had 7 to 21"),
        (new.assign(sex=new["sex"] + 1), "1 to 2, but had 0 to 1"),
    ):
        with pytest.raises(vg.VoxelgramError, match=message):
            vg.predict(tmp_path, changed, quiet=True)
        with pytest.raises(vg.VoxelgramError, match=message):
            vg.classify(training, holdout=changed, **options)
    with pytest.warns(UserWarning, match="Check its unit"):
        assert len(vg.predict(tmp_path, new.assign(age=new["age"] + 10), quiet=True)) == 15


def test_a_model_that_always_names_one_class_says_so(table):
    rare = table.assign(diagnosis=np.where(np.arange(60) < 6, "ill", "well"))
    pages = [vg.classify(own, phenotypes="score", **QUICK)._repr_html_() for own in (rare, table)]
    assert ["predicts well for everyone" in page for page in pages] == [True, False]
