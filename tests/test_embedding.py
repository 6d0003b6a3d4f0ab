import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.manifold import Isomap

from voxelgram.errors import VoxelgramError
from voxelgram.learn.distances import gram_distances, squared_distances
from voxelgram.learn.embedding import fit_embedding

METHODS = ["pca", "lda", "isomap"]
MEMBERS = np.arange(75) % 5 > 0


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = rng.normal(5, 1, (75, 200)) * np.linspace(0.1, 3, 200) ** 3
    return X, X[:, -3:].sum(axis=1)


def scores(method, X, y, members=MEMBERS, **options):
    distances = gram_distances(X @ X.T)
    return fit_embedding(method, distances, y, members, **options).transform(distances)


def assert_same_but_for_sign(a, b):
    np.testing.assert_allclose(a * np.sign((a * b).sum(axis=0)), b, atol=1e-6 * np.abs(b).max())


def test_distances(data):
    a, b = data[0][:9], data[0][9:]
    expected = cdist(a, b, "sqeuclidean")
    np.testing.assert_allclose(squared_distances(a + 1e8, b + 1e8), expected)
    with pytest.raises(VoxelgramError, match="square"):
        gram_distances(a @ b.T)


@pytest.mark.parametrize(
    ("method", "reference"),
    [("pca", PCA(6, svd_solver="full")), ("isomap", Isomap(n_components=6, n_neighbors=10))],
)
def test_matches_scikit_learn(data, method, reference):
    expected = reference.fit(data[0][MEMBERS]).transform(data[0])
    assert_same_but_for_sign(scores(method, *data, n_components=6), expected)


def test_lda_matches_scikit_learn_but_for_each_axis_scale(data):
    X, y = data
    components = PCA(12, svd_solver="full").fit(X[MEMBERS]).transform(X)
    bins = y[MEMBERS].argsort().argsort() // 12
    expected = LinearDiscriminantAnalysis().fit(components[MEMBERS], bins).transform(components)
    found = scores("lda", X, y, n_components=12)
    assert_same_but_for_sign(found / found.std(axis=0), expected / expected.std(axis=0))


@pytest.mark.parametrize("method", METHODS)
def test_neither_non_members_nor_row_order_shape_it(data, method):
    X, y = data
    before = scores(method, X, y)
    assert_same_but_for_sign(scores(method, X[::-1], y[::-1], MEMBERS[::-1])[::-1], before)
    X[0], y[~MEMBERS] = 1e3, np.nan
    assert_same_but_for_sign(scores(method, X, y)[1:], before[1:])


@pytest.mark.parametrize("method", METHODS)
def test_duplicates_islands_and_identical_scans(data, method):
    y = np.repeat([0.0, 1, 5], 25)
    found = scores(method, y[:, None] * np.ones(4), y)
    assert abs(np.corrcoef(found[:, 0], y)[0, 1]) == pytest.approx(1)
    assert np.abs(scores(method, np.ones((75, 4)), data[1])).sum() < 1e-100


def test_bad_input(data):
    with pytest.raises(VoxelgramError, match="'tsne'"):
        scores("tsne", *data)
    with pytest.raises(VoxelgramError, match="boolean"):
        scores("pca", *data, np.arange(75))
    with pytest.raises(VoxelgramError, match="NaN"):
        scores("lda", data[0], data[1] * np.nan)
