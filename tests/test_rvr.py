import doctest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import cross_val_predict
from sklearn.utils.estimator_checks import parametrize_with_checks

from voxelgram.errors import VoxelgramError
from voxelgram.learn import rvr, sparse_bayes
from voxelgram.learn.rvr import RVR
from voxelgram.learn.sparse_bayes import fit_sparse_bayes

seeds = pytest.mark.parametrize("seed", range(6))


def wave(seed, n=60, noise=0.2):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (n, 2))
    return x, np.sin(1.5 * x[:, 0]) + 0.5 * x[:, 1] + noise * rng.normal(size=n)


def rbf(a, b, gamma=0.5):
    return np.exp(-gamma * cdist(a, b, "sqeuclidean"))


def posterior(basis, y, prior, noise):
    """The textbook posterior, with the intercept first and under a flat prior."""
    design = np.c_[np.ones(len(y)), basis]
    covariance = np.linalg.inv(design.T @ design / noise + np.diag(np.r_[0, 1 / prior]))
    return covariance @ design.T @ y / noise, covariance


def objective(basis, y, prior, noise, penalty):
    """The log marginal likelihood from the n x n covariance, less the small-sample term."""
    n, k = len(y), np.count_nonzero(prior)
    c = noise * np.eye(n) + (basis * prior) @ basis.T
    inverse = np.linalg.inv(c)
    misfit = y @ inverse @ y - (inverse @ y).sum() ** 2 / inverse.sum()
    evidence = -0.5 * (np.linalg.slogdet(c)[1] + np.log(inverse.sum()) + misfit)
    return evidence - penalty * k * (k + 1) / (n - k - 1)


@seeds
@pytest.mark.parametrize("gamma", [0.1, 1, 10])
def test_posterior_matches_numpy(seed, gamma):
    x, y = wave(seed)
    basis, new = rbf(x, x, gamma), rbf(wave(seed + 100)[0], x, gamma)
    fit = fit_sparse_bayes(basis, y)
    mean, covariance = posterior(basis[:, fit.active], y, fit.prior_variance, fit.noise_variance)
    design = np.c_[np.ones(len(new)), new[:, fit.active]]
    variance = fit.noise_variance + np.diag(design @ covariance @ design.T)

    assert len(fit.active) > 1
    assert_allclose(np.r_[fit.intercept, fit.weights], mean, rtol=1e-6)
    assert_allclose(fit.covariance, covariance[1:, 1:], rtol=1e-6, atol=1e-12)
    assert_allclose(fit.predict(new[:, fit.active]), design @ mean, atol=1e-7)
    assert_allclose(fit.variance(new[:, fit.active]), fit.inflation * variance, rtol=1e-6)


@seeds
@pytest.mark.parametrize(("penalty", "gamma"), [(0, 0.5), (0.1, 0.5), (0.1, 10), (1, 10)])
def test_no_single_change_improves_the_objective(seed, penalty, gamma):
    x, y = wave(seed, n=40)
    basis = rbf(x, x, gamma)
    fit = fit_sparse_bayes(basis, y, penalty=penalty, tol=1e-7)
    prior = np.zeros(len(y))
    prior[fit.active] = fit.prior_variance
    ceiling = objective(basis, y, prior, fit.noise_variance, penalty) + 1e-6

    for factor in (0.99, 1.01):
        assert objective(basis, y, prior, factor * fit.noise_variance, penalty) < ceiling
    for j, variance in enumerate(prior):
        for trial in variance * np.array([0, 0.95, 1.05]) if variance else np.logspace(-4, 2, 19):
            changed = np.where(np.arange(len(y)) == j, trial, prior)
            assert objective(basis, y, changed, fit.noise_variance, penalty) < ceiling


@seeds
def test_loo_residuals_match_refitting(seed):
    x, y = wave(seed, n=30)
    fit = fit_sparse_bayes(rbf(x, x), y)
    kept = rbf(x, x[fit.active])
    for i, residual in enumerate(fit.loo_residuals):
        rest = np.arange(len(y)) != i
        mean, _ = posterior(kept[rest], y[rest], fit.prior_variance, fit.noise_variance)
        assert residual == pytest.approx(y[i] - mean[0] - kept[i] @ mean[1:], abs=1e-7)


@seeds
@pytest.mark.parametrize("m", [10, 300])
def test_finds_planted_columns_at_any_scale(seed, m):
    rng = np.random.default_rng(seed)
    basis, units = rng.normal(size=(100, m)), 10 ** rng.uniform(-8, 8, m)
    basis[:, 0] = 0.1
    y = 4 + 3 * basis[:, 2] - 2 * basis[:, 7] + 0.05 * rng.normal(size=100)
    fit = fit_sparse_bayes(basis * units, y)
    weights, planted = np.zeros((2, m))
    weights[fit.active], planted[[2, 7]] = fit.weights, (3, -2)
    assert 0 not in fit.active
    assert_allclose(weights * units, planted, atol=0.05)


@seeds
@pytest.mark.parametrize("gamma", [1e-6, 0.01, 0.5, 50])
@pytest.mark.parametrize("duplicates", [0, 20])
def test_row_order_does_not_matter(seed, gamma, duplicates):
    x, y = wave(seed)
    x, y = np.r_[x, x[:duplicates]], np.r_[y, y[:duplicates]]
    order, new = np.random.default_rng(seed).permutation(len(y)), wave(seed + 100)[0]
    first, second = RVR(gamma=gamma).fit(x, y), RVR(gamma=gamma).fit(x[order], y[order])
    assert_allclose(first.predict(new, True), second.predict(new, True), atol=1e-5)
    assert len(np.unique(first.relevance_vectors_, axis=0)) == len(first.relevance_)


@seeds
def test_duplicate_columns_change_nothing(seed):
    x, y = wave(seed)
    basis = rbf(x, x)
    once, twice = (fit_sparse_bayes(b, y, penalty=0) for b in (basis, np.c_[basis, basis]))
    assert_array_equal(once.active, twice.active)
    assert_allclose(once.weights, twice.weights)


@pytest.mark.parametrize("new", [0.05, 7.0, np.inf])
def test_rank_one_update_matches_a_rebuild(new):
    # The solver rebuilds its table before it stops, which would hide a wrong update.
    z = np.random.default_rng(0).normal(size=(20, 7))
    full, columns = z.T @ z, np.array([6, 4, 0, 2])

    def build(ridges):
        table, diagonal = full[columns], np.diag(full).copy()
        for slot, ridge in enumerate(ridges, 1):
            sparse_bayes._sweep_in(
                table, diagonal, full[columns], columns, slot, ridge, np.empty(7)
            )
        return table, diagonal

    ridges = [0.5, 2.0] if new == np.inf else [0.5, 2.0, new]
    (table, diagonal), (fresh, fresh_diagonal) = build([0.5, 2.0, 1.0]), build(ridges)
    sparse_bayes._reweigh(table, diagonal, columns, 4, 3, 1.0, new, np.empty(7))
    assert_allclose(table[: len(ridges) + 1], fresh[: len(ridges) + 1])
    assert_allclose(diagonal, fresh_diagonal)


@pytest.mark.parametrize(("scale", "offset"), [(1e-100, 0), (1e100, 0), (-3, 7), (1, 1e9)])
def test_target_units_do_not_matter(scale, offset):
    x, y = wave(0)
    mean, std = RVR().fit(x, y).predict(x, return_std=True)
    moved, moved_std = RVR().fit(x, scale * y + offset).predict(x, return_std=True)
    assert_allclose((moved - offset) / scale, mean, atol=1e-5)
    assert_allclose(moved_std / abs(scale), std, rtol=1e-5)


def test_rbf_ignores_a_large_common_mean():
    x, y = wave(0)
    assert_allclose(RVR().fit(x + 1e7, y).predict(x + 1e7), RVR().fit(x, y).predict(x), atol=1e-6)


@seeds
def test_raw_linear_gram_with_a_huge_mean(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=300)
    pattern = rng.normal(size=500)
    x = 1000 + np.outer(y, pattern - pattern.mean()) + rng.normal(size=(300, 500))
    model = RVR("linear").fit(x[:80], y[:80])
    assert model.score(x[80:], y[80:]) > 0.95


@seeds
def test_very_wide_kernel_finds_the_linear_trend(seed):
    x, _ = wave(seed, n=200)
    y = x @ [1, -2] + np.random.default_rng(seed).normal(0, 0.1, 200)
    assert RVR(gamma=1e-9).fit(x[:60], y[:60]).score(x[60:], y[60:]) > 0.99


@seeds
def test_identity_kernel_does_not_interpolate(seed):
    y = np.random.default_rng(seed).normal(size=100)
    fit, plain = fit_sparse_bayes(np.eye(100), y), fit_sparse_bayes(np.eye(100), y, penalty=0)
    assert len(fit.active) < 70 < len(plain.active)
    assert 0.3 < fit.variance(np.zeros((1, len(fit.active))))[0] / y.var() < 3
    assert abs(fit.intercept) < 0.5
    assert plain.converged


@seeds
def test_noiseless_target(seed):
    x, y = wave(seed, n=300, noise=0)
    mean, std = RVR(gamma=0.3).fit(x[:200], y[:200]).predict(x[200:], return_std=True)
    assert np.median(np.abs(mean - y[200:])) < 0.01 * y.std()  # Local optima stop short of 0.
    assert np.all(std > 0)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "precomputed"])
@pytest.mark.parametrize("value", [0, 0.1, -1e12 / 3])
def test_constant_target(kernel, value):
    x = rbf(wave(0)[0], wave(0)[0])
    model = RVR(kernel).fit(x, np.full(len(x), value))
    assert model.relevance_vectors_.shape == (0, len(x))
    assert_array_equal(model.predict(x[:2], return_std=True), [[value, value], [0, 0]])


@pytest.mark.parametrize("basis", [np.ones((9, 9)), np.empty((9, 0)), np.eye(2)])
def test_intercept_only_model_is_the_sample_mean(basis):
    y = np.arange(len(basis)) ** 2.0
    n, fit = len(y), fit_sparse_bayes(basis, y)
    assert_allclose(fit.predict(np.empty((3, 0))), [y.mean()] * 3)
    assert_allclose(fit.variance(np.empty((3, 0))), [y.var(ddof=1) * (1 + 1 / n)] * 3)
    assert_allclose(fit.loo_residuals, y - (y.sum() - y) / (n - 1))


def test_never_ends_below_the_intercept_only_model():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        basis, y = rng.normal(size=(30, 30)) + 300 * rng.normal(size=(30, 1)), rng.normal(size=30)
        fit = fit_sparse_bayes(basis, y)
        reached = objective(basis[:, fit.active], y, fit.prior_variance, fit.noise_variance, 0.1)
        assert reached > objective(basis[:, :0], y, np.empty(0), y.var(ddof=1), 0.1) - 1e-6


@pytest.mark.parametrize("gamma", [0.3, 3])
def test_intervals_cover(gamma):
    covered = []
    for seed in range(20):
        x, y = wave(seed, n=700)
        mean, std = RVR(gamma=gamma).fit(x[:100], y[:100]).predict(x[100:], return_std=True)
        covered.append(np.abs(y[100:] - mean) < 1.96 * std)
    assert 0.92 < np.mean(covered) < 0.97


@pytest.mark.parametrize(("name", "kernel"), [("rbf", rbf), ("linear", np.inner)])
def test_kernels_agree_with_a_precomputed_gram(name, kernel):
    x, y = wave(1)
    model = RVR(name, gamma=0.5)
    on_gram = cross_val_predict(RVR("precomputed"), kernel(x, x), y)
    assert_allclose(cross_val_predict(model, x, y), on_gram, atol=1e-8)

    model.fit(x, y)
    assert_array_equal(model.relevance_vectors_, x[model.relevance_])
    by_hand = kernel(x, model.relevance_vectors_) @ model.dual_coef_ + model.intercept_
    assert_allclose(model.predict(x), by_hand, atol=1e-8)


def test_threads_share_inputs_without_changing_them():
    x, y = wave(0, n=150)
    basis = rbf(x, x)
    basis.flags.writeable = y.flags.writeable = False
    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(fit_sparse_bayes, [basis, np.asfortranarray(basis)] * 8, [y] * 16))
    for fit in fits:
        assert_array_equal(fit.weights, fit_sparse_bayes(basis, y).weights)


@pytest.mark.parametrize(
    ("basis", "y", "message"),
    [
        (np.eye(3), [1, 2], "shapes"),
        (np.ones(3), [1, 2, 3], "shapes"),
        (np.empty((0, 2)), [], "shapes"),
        (np.eye(3), [1, np.nan, 3], "finite"),
        (np.diag([1, np.inf, 1]), [1, 2, 3], "finite"),
    ],
)
def test_bad_input(basis, y, message):
    with pytest.raises(VoxelgramError, match=message):
        fit_sparse_bayes(basis, y)


def test_precomputed_kernel_must_be_square():
    with pytest.raises(VoxelgramError, match="square"):
        RVR("precomputed").fit(*wave(0))


def test_warns_when_out_of_steps():
    with pytest.warns(ConvergenceWarning):
        assert RVR(max_iter=3).fit(*wave(0)).n_iter_ == 3


def test_docstring_example():
    failed, attempted = doctest.testmod(rvr)
    assert attempted and not failed


@parametrize_with_checks([RVR(), RVR("linear"), RVR("precomputed")])
def test_scikit_learn_checks(estimator, check):
    check(estimator)
