import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.svm import SVC, SVR

from voxelgram.learn.svm import class_scores, fit_svr, winners
from voxelgram.study.metrics import classification_metrics

CS = [0.01, 1, 30]


@pytest.mark.parametrize("features", [3, 300])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_every_c_on_the_path_matches_libsvm(features, classes, seed):
    rng = np.random.default_rng(seed)
    y = rng.choice(classes, 120, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    x = (
        rng.standard_normal((120, features)) + 0.4 * y[:, None] * rng.random(features)
    ) / features**0.5
    x[1] = x[0]
    train = rng.permutation(120)[:90]
    kernel = x @ x[train].T
    for C, scores in zip(CS, class_scores(kernel, train, y[train], classes, CS, 1e-6), strict=True):
        svc = SVC(kernel="precomputed", C=C, tol=1e-5).fit(kernel[train], y[train])
        expected = svc.decision_function(kernel)
        np.testing.assert_array_equal(winners(scores), svc.predict(kernel))
        if classes == 2:
            scores, expected = scores[:, 1], (expected > 0) + expected / (3 * (abs(expected) + 1))
        np.testing.assert_allclose(scores, expected, atol=2e-3)


@pytest.mark.parametrize(("C", "epsilon"), [(0.1, 0.1), (1, 0.5), (20, 0.01), (1, 9)])
def test_regression_matches_libsvm(C, epsilon):
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 80)
    y, kernel = np.sin(x) + rng.normal(0, 0.2, 80), np.exp(-((x[:, None] - x) ** 2))
    weights, intercept = fit_svr(kernel, y, C, epsilon)
    expected = SVR(kernel="precomputed", C=C, epsilon=epsilon, tol=1e-5).fit(kernel, y)
    np.testing.assert_allclose(kernel @ weights + intercept, expected.predict(kernel), atol=5e-3)


def test_a_class_absent_from_training_is_never_predicted():
    scores = class_scores(np.eye(4)[:, :3], np.arange(3), np.array([1, 1, 1]), 3, [1], 1e-3)
    assert list(winners(scores[0])) == [1, 1, 1, 1]


def test_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    observed, folds = np.arange(90) % 3, np.arange(90) // 30
    scores = (rng.random((90, 3)) + 0.3 * np.eye(3)[observed]).round(1)
    metrics = classification_metrics(observed, scores.argmax(axis=1), scores, folds)
    aucs = [roc_auc_score(np.eye(3)[observed[folds == i]], scores[folds == i]) for i in range(3)]
    assert metrics["auc"] == pytest.approx(np.mean(aucs))
    expected = balanced_accuracy_score(observed, scores.argmax(axis=1))
    assert metrics["balanced_accuracy"] == pytest.approx(expected)
