import numpy as np
import pytest

from voxelgram.learn import rfe
from voxelgram.learn.regions import select_regions


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 14))
    return X, X[:, 1] + X[:, 4] - X[:, 11] + rng.normal(0, 0.1, 80)


def test_backward_steps_drop_noise(problem):
    kept = set(rfe.eliminate(*problem))
    assert {1, 4, 11} <= kept and len(kept) <= 7


def test_forward_steps_reach_into_the_pool_and_no_further(problem):
    assert {1, 4, 11} <= set(rfe.eliminate(*problem, start=6))
    assert rfe.eliminate(*problem, start=6, pool=10).max() < 10


def test_frozen_error_matches_refitting_without_each_row(problem):
    X, y = problem
    fit = rfe._fit(X, y)
    basis = np.column_stack([np.ones(80), rfe._basis(X[:, :12], fit.active)])
    ridge = np.diag([0, *(fit.noise_variance / fit.prior_variance)])
    errors = []
    for i in range(80):
        b, t = np.delete(basis, i, 0), np.delete(y, i)
        errors.append(basis[i] @ np.linalg.solve(b.T @ b + ridge, b.T @ t) - y[i])
    assert rfe._frozen_error(X[:, :12], y, fit) == pytest.approx(np.mean(np.square(errors)))


def test_selection_with_rfe_is_a_part_of_the_ranking(problem):
    ranked, thinned = select_regions(*problem), select_regions(*problem, rfe=True)
    kept = np.isin(ranked.columns, thinned.columns)
    assert {1, 4, 11} <= set(thinned.columns) and not kept.all()
    np.testing.assert_allclose(thinned.transform(problem[0]), ranked.transform(problem[0])[:, kept])


def test_nothing_to_learn(problem):
    X, y = problem
    assert list(rfe.eliminate(X, np.ones(80))) == [0]
    assert list(rfe.eliminate(X[:, :0], y)) == []
