import pickle

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist
from sklearn.linear_model import LinearRegression
from sklearn.svm import SVR
from sklearn.utils.estimator_checks import parametrize_with_checks

from voxelgram.errors import VoxelgramError
from voxelgram.learn.bagging import BaggedRegressor, leave_k_out, make_bags
from voxelgram.learn.ensemble import Inputs, fit_ensemble
from voxelgram.learn.regions import RegionalFeatures
from voxelgram.simulate.atrophy import AgeingBrains

TEST = np.arange(100, 400)
BAGS = make_bags(np.arange(400), np.arange(100), k=25)
LEARNERS = pytest.mark.parametrize("learner", ["rvr", "svr"])


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 3))
    return X, 2 * np.sin(X[:, 0]) - X[:, 1] + rng.normal(0, 0.3, 400)


def run(inputs, y, bags=BAGS, test=TEST, **options):
    ensemble = fit_ensemble([inputs] * 4, y, *bags, **options)
    return ensemble, *ensemble.predict([inputs.take(test)] * 4)


@pytest.mark.parametrize(
    ("n", "k", "n_bags"), [(5, None, 5), (20, None, 10), (10_000, None, 10), (118, 10, 12)]
)
def test_every_row_is_left_out_once_in_even_bags(n, k, n_bags):
    bags = leave_k_out(np.arange(n), k)
    assert len(bags) == n_bags and np.ptp([len(bag) for bag in bags]) <= 1
    assert sorted(np.concatenate(bags)) == list(range(n))


def test_bags_keep_groups_whole_whatever_the_row_order():
    groups = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvw"), 90)

    def names(groups, **options):
        return [sorted(groups[bag]) for bag in leave_k_out(groups, **options)]

    assert sum(len(set(bag)) for bag in names(groups)) == len(set(groups))
    assert names(groups[::-1]) == names(groups) != names(groups, seed=1)
    assert names(groups, max_bags=3) == names(groups)[:3]
    assert len(leave_k_out(np.repeat(np.arange(19), 10), k=10)) == 19


def test_bags_stay_within_the_training_rows():
    members, left_out = make_bags(np.arange(9), np.array([7, 2, 5, 3]))
    assert list(left_out.sum(axis=0)) == [0, 0, 1, 1, 0, 1, 0, 1, 0]
    assert list(members.sum(axis=0)) == [0, 0, 3, 3, 0, 3, 0, 3, 0]


@LEARNERS
def test_accuracy_and_coverage(data, learner):
    X, y = data
    ensemble, mean, std = run(Inputs(X), y, learner=learner)
    line = LinearRegression().fit(X[:100], y[:100]).predict(X[TEST])
    assert np.mean((mean - y[TEST]) ** 2) < 0.75 * np.mean((line - y[TEST]) ** 2)
    assert 0.88 < np.mean(np.abs(mean - y[TEST]) < 1.96 * std) < 0.99
    assert len(ensemble.errors) == {"rvr": 7, "svr": 13}[learner]
    assert ensemble.width_errors[ensemble.settings.width] == min(ensemble.errors.values())


def test_svr_matches_a_plain_loop(data):
    X, y = data
    ensemble, mean, _ = run(Inputs(X), y, learner="svr", weighting="performance")
    width, _, C, epsilon = ensemble.settings
    each, errors, counts = [], [], []
    for m, out in zip(*BAGS, strict=True):
        gamma = 0.5 / width**2 / cdist(X[m], X[m], "sqeuclidean").mean()
        penalty = C * y[m].std() / (1 - np.exp(-0.5 / width**2))
        svr = SVR(gamma=gamma, C=penalty, epsilon=epsilon * y[m].std()).fit(X[m], y[m])
        each.append(svr.predict(X[TEST]))
        errors.append(np.mean((svr.predict(X[out]) - y[out]) ** 2))
        counts.append(len(svr.support_))
    weights = 1 / (errors + np.mean(errors))
    np.testing.assert_allclose(ensemble.weights, weights / weights.sum(), rtol=0.01)
    np.testing.assert_allclose(mean, np.average(each, 0, weights), atol=0.02)
    assert ensemble.errors[ensemble.settings] == pytest.approx(np.mean(errors), rel=0.01)
    assert ensemble.n_vectors == pytest.approx(np.mean(counts), abs=1)


@LEARNERS
def test_test_subjects_do_not_shape_the_fit(data, learner):
    X, y = data
    before = run(Inputs(X), y, learner=learner)[1]
    X[-1], y[TEST] = 1e3, np.nan
    np.testing.assert_array_equal(run(Inputs(X), y, learner=learner)[1][:-1], before[:-1])


def test_distances_units_and_row_order_do_not_matter(data):
    X, y = data
    ensemble, expected, _ = run(Inputs(X), y)
    flipped = run(Inputs(X[::-1]), y[::-1], [b[:, ::-1] for b in BAGS], 399 - TEST)[1]
    distances = run(Inputs(distances=cdist(X, X, "sqeuclidean")), y)[1]
    rescaled = run(Inputs(X * 1e-6), 1e4 * y + 5)[1] / 1e4 - 5e-4
    copied = pickle.loads(pickle.dumps(ensemble)).predict([Inputs(X[TEST])] * 4)[0]
    for found in (flipped, distances, rescaled, copied):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_directions_are_mean_gradients(data):
    X, y = data[0] * [1, 2, 0.5], data[1]
    ensemble = run(Inputs(X), y)[0]
    x, model = X[BAGS[0][0]], ensemble.models[0]
    steps = np.diag(x.std(axis=0)) * 1e-4
    slopes = [np.mean(model.predict(Inputs(x + s)) - model.predict(Inputs(x - s))) for s in steps]
    np.testing.assert_allclose(ensemble.directions[0], np.array(slopes) / 2e-4, atol=1e-5)


def test_imaging_does_not_drown_phenotypes(data):
    X, y = data
    noise = np.random.default_rng(1).normal(0, 1e3, (400, 500))
    for inputs in (Inputs(phenotypes=X), Inputs(noise, phenotypes=X)):
        assert np.corrcoef(run(inputs, y)[1], y[TEST])[0, 1] > 0.9


@LEARNERS
def test_with_nothing_to_learn_it_predicts_the_mean(data, learner):
    X, y = data
    np.testing.assert_allclose(run(Inputs(X[:, :0]), y, learner=learner)[1], y[:100].mean())
    flat = run(Inputs(X), np.full(400, 3.0), learner=learner, weighting="performance")
    np.testing.assert_allclose(flat[1], 3)


def test_regions_predict_age_and_not_a_shuffled_one():
    cohort = AgeingBrains(160, (18, 22, 18))
    X = np.array([gaussian_filter(cohort.scan(i), 0.5, axes=(0, 1, 2)).ravel() for i in range(160)])
    age = cohort.table["score"].to_numpy()
    model = BaggedRegressor(RegionalFeatures((18, 22, 18, 3)))
    assert model.fit(X[:60], age[:60]).score(X[60:], age[60:]) > 0.75
    shuffled = np.random.default_rng(0).permutation(age)
    assert model.fit(X[:60], shuffled[:60]).score(X[60:], shuffled[60:]) < 0.05
    # Had the left-out subjects shaped the regions, their error would be far below the variance.
    assert min(model.ensemble_.errors.values()) > 0.8 * shuffled[:60].var()


@parametrize_with_checks([BaggedRegressor(max_bags=2)])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: leave_k_out(["a", "a"]), "2 groups"),
        (lambda X, y: leave_k_out(range(8), k=10), "10 of 8"),
        (lambda X, y: run(Inputs(X), y, learner="ridge"), "'ridge'"),
        (lambda X, y: run(Inputs(X), y, (BAGS[0], BAGS[0])), "none in both"),
        (lambda X, y: run(Inputs(X), y * np.nan), "finite target"),
        (lambda X, y: run(Inputs(X * np.nan), y), "NaN"),
        (lambda X, y: run(Inputs(), y), "400 rows"),
        (lambda X, y: run(Inputs(X), y)[0].predict([Inputs(X[:, :2])] * 4), "same bags"),
        (lambda X, y: BaggedRegressor().fit(X, y, groups=[1, 2]), "400 groups"),
    ],
)
def test_bad_input(data, call, message):
    with pytest.raises(VoxelgramError, match=message):
        call(*data)
