import numpy as np
import pandas as pd
import plain
import pytest
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.linear_model import LinearRegression
from sklearn.svm import SVC

import voxelgram as vg
from voxelgram.learn.combat import harmonize, prior_sums
from voxelgram.learn.confounds import DistanceCleaner
from voxelgram.learn.phenotypes import Phenotypes
from voxelgram.study import classification
from voxelgram.study.folds import Folds
from voxelgram.study.shuffles import shuffles

QUICK = {"target": "diagnosis", "folds": 3, "quiet": True}
MASK = np.random.default_rng(0).random((8, 9, 7)) < 0.3


@pytest.fixture(scope="module")
def null(tmp_path_factory):
    """Scans that differ by site, and in nothing that matters."""
    out = tmp_path_factory.mktemp("null") / "null.zarr"
    return vg.open_cohort(
        vg.simulate_fmri(out, subjects=150, shape=(7, 7, 7), effect=0, quiet=True)
    )


@pytest.fixture(scope="module")
def by_site(null):
    """Odd sites recruit mostly patients, and even ones mostly controls."""
    ill = np.random.default_rng(0).random(150) < np.where(null["site"] % 2, 0.85, 0.15)
    return null.assign(diagnosis=("subject", np.where(ill, "patient", "control")))


def accuracy(study, method, inputs):
    return study.summary.query("method == @method and inputs == @inputs")["accuracy"].item()


def test_where_only_the_site_links_scans_to_diagnosis_imaging_adds_nothing(by_site):
    study = vg.classify(by_site, site="site", phenotypes="age,sex", **{**QUICK, "folds": 5})
    assert accuracy(study, "auto", "imaging") > 0.75
    assert accuracy(study, "site", "phenotypes") > 0.75
    assert "imaging adds nothing" in repr(study)
    assert study.record["checks"]["site"]["accuracy"] > 0.8
    sites = study.headline(study.sites, "two-class")
    assert np.average(sites["accuracy"], weights=sites["n"]) == pytest.approx(
        accuracy(study, "auto", "both")
    )


def test_with_a_planted_effect_imaging_adds(tmp_path):
    store = vg.simulate_fmri(
        tmp_path / "s.zarr", subjects=120, shape=(9, 9, 9), effect=1.5, quiet=True
    )
    study = vg.classify(store, site="site", phenotypes="age,sex,iq", **{**QUICK, "folds": 5})
    assert "imaging adds to the phenotypes" in repr(study)


@pytest.mark.parametrize("cleaning", [{"confounds": "site"}, {"combat": True}])
def test_cleaning_takes_the_site_out_of_the_scans(by_site, cleaning):
    options = {"site": "site", "methods": "pca-t,fft", "C": 1, **QUICK}
    before, after = (vg.classify(by_site, **own, **options).summary for own in ({}, cleaning))
    assert (before["auc"] - after["auc"])[before["inputs"] == "imaging"].min() > 0.05
    if "confounds" in cleaning:  # ComBat shrinks its estimates, so it leaves some of the site
        assert after.query("inputs == 'imaging'")["auc"].max() < 0.66


def test_permutations_within_sites_see_through_the_site(by_site):
    options = {**QUICK, "methods": "fft", "C": 10, "permutations": 99}
    assert vg.classify(by_site, **options).summary["p_permutation"].iloc[-1] == 0.01
    within = vg.classify(by_site, site="site", imaging_weight=0.5, **options).summary
    assert within.query("inputs == 'imaging'")["p_permutation"].item() > 0.05


def test_leave_one_site_out_with_a_site_of_controls_alone(by_site):
    cohort = by_site.assign(diagnosis=by_site["diagnosis"].where(by_site["site"] != 2, "control"))
    options = {"site": "site", "fold_column": "site", "combat": True, "methods": "fft,auto"}
    study = vg.classify(cohort, **options, **QUICK)
    assert set(study.predictions["fold"]) == set("1234567")
    assert study.sites.query("site == '2'")["sensitivity"].isna().all()
    assert study.summary[["accuracy", "auc"]].notna().all().all()


def test_auto_is_the_method_that_each_fold_chose(cohort):
    study = vg.classify(cohort, **QUICK)
    chosen = study.tuning.query("method == 'auto'").set_index("fold")["chose"]
    rows = study.predictions
    expected = rows[rows["method"] == rows["fold"].map(chosen)].sort_values("scan")
    assert list(rows.query("method == 'auto'")["predicted"]) == list(expected["predicted"])
    alone = vg.classify(cohort, methods="auto", **QUICK).predictions
    assert list(alone["method"].unique()) == ["baseline", "auto"]
    assert list(alone.query("method == 'auto'")["predicted"]) == list(expected["predicted"])


def test_cleaned_distances_are_those_between_residuals():
    rng = np.random.default_rng(0)
    confounds, train = np.c_[rng.normal(50, 9, 30), np.eye(3)[np.arange(30) % 3]], np.arange(5, 27)
    x = rng.normal(100, 1, (30, 40)) + confounds @ rng.standard_normal((4, 40))
    residuals = x - LinearRegression().fit(confounds[train], x[train]).predict(confounds)
    squares = cdist(x, x[train], "sqeuclidean")
    cleaner = DistanceCleaner.fit(squares, Phenotypes(confounds, np.arange(4) == 0), train)
    expected = cdist(residuals, residuals[train], "sqeuclidean")
    np.testing.assert_allclose(cleaner.transform(squares, confounds), expected, atol=1e-7)


def plain_combat(x, sites, train):
    """Johnson et al. (2007), one site at a time, iterated to the end."""
    known, at = x[train], sites[train]
    spread = np.sqrt(
        np.mean(
            [(row - known[at == s].mean(axis=0)) ** 2 for row, s in zip(known, at, strict=True)],
            axis=0,
        )
    )
    z = (x - known.mean(axis=0)) / spread
    for site in np.unique(at):
        own = z[train][at == site]
        n, means, variance = len(own), own.mean(axis=0), own.var(axis=0, ddof=1)
        m, s2, tau2 = variance.mean(), variance.var(ddof=1), means.var(ddof=1)
        a, b = (2 * s2 + m**2) / s2, (m * s2 + m**3) / s2
        for _ in range(200):
            shift = (n * tau2 * means + variance * means.mean()) / (n * tau2 + variance)
            variance = (b + ((own - shift) ** 2).sum(axis=0) / 2) / (n / 2 + a - 1)
        z[sites == site] = (z[sites == site] - shift) / np.sqrt(variance)
    return z * spread + known.mean(axis=0)


@pytest.fixture
def three_sites():
    rng, sites = np.random.default_rng(0), np.arange(240) % 3
    noise = rng.standard_normal((240, 50)) * rng.uniform(0.7, 1.5, (3, 50))[sites]
    return 100 + noise + rng.standard_normal((3, 50))[sites], sites, np.arange(200)


def test_combat_in_blocks_matches_a_plain_version(three_sites):
    x, sites, train = three_sites
    sites[-1] = 9  # unseen in training
    blocks = np.split(np.c_[x, np.ones(240)], [17], axis=1)
    sums = sum(prior_sums(block, sites, train) for block in blocks)
    found = np.hstack([harmonize(block, sites, train, sums) for block in blocks])
    np.testing.assert_allclose(found, np.c_[plain_combat(x, sites, train), np.ones(240)], atol=1e-6)


def test_combat_agrees_with_combatlearn(three_sites):
    """Only nearly: combatlearn pools its priors over sites, where Johnson et al. pool features."""
    combatlearn = pytest.importorskip("combatlearn")
    x, sites, train = three_sites
    frame = pd.DataFrame(x)
    expected = combatlearn.ComBat(batch=pd.Series(sites)).fit(frame.iloc[train]).transform(frame)
    assert np.std(harmonize(x, sites, train) - expected.to_numpy()) < 0.06 * np.std(
        x - expected.to_numpy()
    )


@pytest.mark.parametrize("cleaning", ["confounds", "combat"])
def test_a_cleaned_study_matches_plain_cleaning_in_each_fold(cohort, simulated, cleaning):
    sites, age = cohort["TR"].values == 2, cohort["age"].values[:, None]
    cohort = cohort.assign(place=("subject", sites.astype(int)))
    options = {"confounds": "age"} if cleaning == "confounds" else {"combat": True, "site": "place"}
    fixed = {
        "methods": "fft",
        "C": 5,
        "mask": MASK,
        "duration": 185,
        "relabel": {"combined": "inattentive"},
    }
    found = vg.classify(cohort, **options, **fixed, **QUICK).predictions.query(
        "inputs == 'imaging'"
    )
    x = plain.spectrum(plain.prepare(plain.load_folder(simulated), MASK)).reshape(48, -1)
    for fold in "012":
        train = (found["fold"] != fold).to_numpy()
        if cleaning == "combat":
            own = plain_combat(x, sites, train)
        else:
            own = x - LinearRegression().fit(age[train], x[train]).predict(age)
        own = (own - own[train].mean(axis=0)) / np.sqrt(own[train].var(axis=0).sum())
        svc = SVC(kernel="linear", C=5, tol=1e-5).fit(own[train], found["observed"][train])
        np.testing.assert_allclose(
            found["decision"][~train], svc.decision_function(own[~train]), atol=2e-3
        )


@pytest.mark.parametrize("options", [{"confounds": "guess"}, {"combat": True, "site": "place"}])
def test_cleaning_in_regression_uses_no_test_target_and_changes_the_result(heads, options):
    heads = heads.assign(place=1.0 * (heads["score"] > 55))
    wrong = heads.assign(score=heads["score"].where(heads["part"] != 1, 0))
    settings = {
        "target": "score",
        "fold_column": "part",
        "methods": "regions,pca",
        "learners": "rvr",
        "quiet": True,
    }
    plain_study = vg.regress(heads, **settings)
    before, after = (vg.regress(own, **settings, **options) for own in (heads, wrong))
    assert before.predictions.query("fold == '1'")["predicted"].equals(
        after.predictions.query("fold == '1'")["predicted"]
    )
    scores = (
        own.summary.query("inputs == 'imaging'")["mse"].to_numpy() for own in (before, plain_study)
    )
    assert np.greater(*scores).all()


def test_shuffles_move_whole_subjects_within_sites_groups_and_folds():
    people, sites = np.arange(96) // 2, np.arange(96) // 48
    for units in (people, people // 4):
        folds = Folds(units % 2, ["0", "1"], units, 96)
        orders = shuffles(people * 1.0, folds, people, sites, True, 20, seed=0)
        assert (np.sort(people[orders], axis=1) == people).all()
        assert (people[orders[:, ::2]] == people[orders[:, 1::2]]).all()
        assert (people[orders] != people).mean() > 0.6
        for kept in (sites, folds.of_row, *[units] * (units is not people)):
            assert (kept[orders] == kept).all()


def test_a_permutation_repeats_the_tuning_and_the_choice_and_reads_nothing_more(
    cohort, voxels_read, monkeypatch
):
    cohort = cohort.assign(part=("subject", np.arange(48) % 3))
    order, nulls = np.random.default_rng(0).permutation(48), []
    options = {**QUICK, "fold_column": "part", "methods": "kpca-st,fft,auto", "phenotypes": "iq"}
    shuffled = cohort.assign(diagnosis=("subject", cohort["diagnosis"].values[order]))
    expected = vg.classify(shuffled, **options).summary["accuracy"][1:]
    reads, counts = sum(voxels_read), classification.null_counts
    monkeypatch.setattr("voxelgram.study.design.shuffles", lambda *_: order[None])
    monkeypatch.setattr(
        "voxelgram.study.classification.null_counts",
        lambda *a: nulls.append(counts(*a)) or nulls[-1],
    )
    vg.classify(cohort, permutations=1, **options)
    np.testing.assert_allclose(np.ravel(nulls) / 48, expected)
    assert sum(voxels_read) == 2 * reads


def test_under_the_null_p_values_are_uniform(null, tmp_path):
    cohort, found = null.isel(subject=slice(80)), []
    options = {**QUICK, "methods": "fft", "C": 30, "permutations": 39, "cache": tmp_path}
    for seed in range(40):
        labels = np.random.default_rng(seed).permutation(np.arange(80) % 2)
        summary = vg.classify(
            cohort.assign(diagnosis=("subject", labels)), seed=seed, **options
        ).summary
        found.append(summary["p_permutation"].iloc[1])
    assert stats.kstest(found, "uniform").pvalue > 0.05


def test_permutations_of_a_score_rebuild_the_regions(heads):
    options = {"target": "score", "methods": "regions,pca", "learners": "rvr", "max_bags": 2}
    summary = vg.regress(heads, permutations=5, folds=3, quiet=True, **options).summary
    assert list(summary["p_permutation"][1:]) == [1 / 6, 1 / 6]


def test_repeats_average_studies_on_other_folds_and_intervals_hold_the_estimate(cohort):
    options = {**QUICK, "methods": "pca-t", "C": 10, "control": "control"}
    study = vg.classify(cohort, repeats=2, **options)
    single = [vg.classify(cohort, seed=seed, **options).summary["accuracy"] for seed in (0, 1)]
    np.testing.assert_allclose(study.summary["accuracy"], np.mean(single, axis=0))
    assert set(study.predictions["repeat"]) == {0, 1}
    row = study.summary.query("task == 'two-class' and method == 'pca-t'").iloc[0]
    assert row["balanced_accuracy"] == pytest.approx((row["sensitivity"] + row["specificity"]) / 2)
    assert all(row[f"{m}_low"] < row[m] < row[f"{m}_high"] for m in ("accuracy", "auc"))


def test_a_perfect_score_still_has_an_interval():
    table = pd.DataFrame({"id": range(30), "diagnosis": [0, 0, 1] * 10, "marker": [0, 0, 1] * 10})
    row = vg.classify(table, phenotypes="marker", **QUICK).summary.iloc[1]
    for name, count in (("accuracy", 30), ("sensitivity", 10)):
        expected = stats.binomtest(count, count).proportion_ci(method="wilson")
        assert (row[f"{name}_low"], row[f"{name}_high"]) == pytest.approx(tuple(expected))


def test_intervals_cover_the_true_accuracy():
    """The best rule is right 76% of the time, and one fitted to 90 subjects very nearly so."""
    covered = []
    for seed in range(40):
        ill = np.arange(100) % 2
        table = pd.DataFrame(
            {"id": range(100), "diagnosis": ill, "x": np.random.default_rng(seed).normal(1.4 * ill)}
        )
        row = vg.classify(table, phenotypes="x", C=1, **{**QUICK, "folds": 10}).summary.iloc[1]
        covered.append(row["accuracy_low"] < stats.norm.cdf(0.7) < row["accuracy_high"])
        assert row["accuracy_high"] - row["accuracy_low"] < 0.5
    assert np.mean(covered) >= 0.9


def test_outlying_and_copied_scans_are_named(tmp_path):
    values = np.random.default_rng(0).standard_normal((20, 4, 4, 4))
    values[3] *= 5
    values[11] = values[7] + 0.01
    for i, scan in enumerate(values):
        plain.save(tmp_path / f"scans/sub-{i:02d}.nii", scan)
    table = pd.DataFrame({"id": [f"{i:02d}" for i in range(20)], "diagnosis": np.arange(20) % 2})
    cohort = vg.ingest(tmp_path / "scans", table=table, out=tmp_path / "store", quiet=True)
    study = vg.classify(cohort, **QUICK)
    assert study.record["checks"] == {"outliers": ["03"], "copies": [["07", "11"]]}
    assert "nearly identical (07 and 11)" in study._repr_html_()
