import numpy as np
import pytest
from scipy import ndimage
from sklearn.utils.estimator_checks import parametrize_with_checks

from voxelgram.errors import VoxelgramError
from voxelgram.learn.regions import RegionalFeatures, loo_correlation, select_regions
from voxelgram.learn.voxelwise import correlations, regional_sums
from voxelgram.learn.watershed import find_regions


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pearson(X, y):
    return np.array([np.corrcoef(x, y)[0, 1] for x in X.T.astype(float)])


@pytest.mark.parametrize(("mean", "dtype"), [(0, "f4"), (1e5, "f4"), (1e10, "f8"), (100, "u1")])
def test_correlations_match_numpy(rng, mean, dtype):
    X = (mean + 5 * rng.normal(size=(30, 1100))).astype(dtype)
    y, members = rng.normal(1e6, 1, 30), rng.random((4, 30)) < 0.6
    result = correlations(X, y, members)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, [pearson(X[m], y[m]) for m in members], atol=2e-7)


def test_what_is_constant_in_a_bag_has_no_correlation(rng):
    X, members = np.tile([0, 0.1, 1e5 / 3], (20, 1)), ~np.eye(20, dtype=bool)[:2]
    X[0] += 7
    result = correlations(X, rng.normal(size=20), members)
    assert not result[0].any() and result[1].all()
    assert not correlations(rng.normal(size=(20, 3)), np.full(20, 0.1), members).any()


def test_non_members_do_not_even_change_the_rounding(rng):
    X, y, members = rng.normal(size=(30, 50)), rng.normal(size=30), rng.random((5, 30)) < 0.8
    members[:, [0, 7]] = False
    before = correlations(X, y, members)
    X[[0, 7]], y[[0, 7]] = 1e12, np.nan
    np.testing.assert_array_equal(correlations(X, y, members), before)
    y[~members[0]] = 1e9
    np.testing.assert_array_equal(correlations(X, y, members)[0], before[0])


def test_regional_sums_add_up_over_blocks(rng):
    X = rng.normal(100, 1, (7, 3000)).astype("f4")
    labels = np.repeat(rng.integers(0, 6, (3, 1000), "u1"), 3, axis=1)
    expected = [X.astype(float) @ (bag[:, None] == np.arange(1, 9)) for bag in labels]
    parts = [regional_sums(X[:, s], labels[:, s], 8) for s in (slice(1700), slice(1700, None))]
    np.testing.assert_allclose(sum(parts), expected, rtol=1e-12)


def plain_regions(r, keep, dip, floor):
    """The rules of `find_regions`, a voxel at a time."""
    regions = []
    for height in (r, -r):
        inside = height > floor * np.abs(r).max()

        def climb(v, height=height):
            near = [
                v,
                *(tuple(v + s) for s in np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)])),
            ]
            best = max(
                (u for u in near if min(u) >= 0 and all(np.less(u, r.shape))), key=height.item
            )
            return v if best == v else climb(best)

        tops = {v: climb(v) for v in map(tuple, np.argwhere(inside))}
        for top in set(tops.values()):
            if dip:
                parts = ndimage.label(inside & (height >= (1 - dip) * height[top]))[0]
                if height[parts == parts[top]].max() > height[top]:
                    continue
            basin = {v for v in tops if tops[v] == top and height[v] >= keep * height[top]}
            regions.append((height[top], top, basin))
    return sorted(regions, reverse=True)


@pytest.mark.parametrize("shape", [(9, 10, 8), (25, 20, 1)])
def test_watershed_matches_a_plain_one(rng, shape):
    r = ndimage.gaussian_filter(rng.normal(size=shape), 1).astype("f4")
    labels, expected = find_regions(r, dip=0), plain_regions(r, 0.5, 0, 0.25)
    assert labels.max() == len(expected) > 10
    for label, (_, _, voxels) in enumerate(expected, 1):
        assert set(map(tuple, np.argwhere(labels == label))) == voxels
    np.testing.assert_array_equal(find_regions(r, dip=0, max_regions=4), labels * (labels <= 4))

    merged, survivors = find_regions(r, dip=0.3), plain_regions(r, 0.5, 0.3, 0.25)
    assert [merged[top] for _, top, _ in survivors] == list(range(1, merged.max() + 1))
    assert merged.max() < labels.max()


def test_plateaus_signs_and_empty_maps():
    r = np.zeros((6, 6, 1))
    assert not find_regions(r).any()
    r[:3], r[3:] = 0.4, -0.5
    np.testing.assert_array_equal(find_regions(r), np.where(r < 0, 1, 2))


def test_regions_hardly_depend_on_resolution(rng):
    smooth = ndimage.gaussian_filter(rng.normal(size=(60, 60, 60)), 7)
    coarse, fine = find_regions(smooth[::3, ::3, ::3]), find_regions(smooth)[::3, ::3, ::3]
    assert np.mean((coarse > 0) == (fine > 0)) > 0.95
    assert abs(int(coarse.max()) - int(fine.max())) <= 0.2 * fine.max()


def test_loo_correlation_matches_a_loop(rng):
    y = rng.normal(size=15)
    X = 1e4 + rng.normal(size=(15, 40)) + y[:, None] * np.linspace(-1, 1, 40)
    r = np.array([pearson(np.delete(X, i, 0), np.delete(y, i)) for i in range(15)])
    expected = np.abs(r).min(axis=0) * (np.ptp(np.sign(r), axis=0) == 0)
    np.testing.assert_allclose(loo_correlation(X, y), expected, atol=1e-9)


def test_selection_ranks_caps_and_drops_what_one_subject_makes(rng):
    y = rng.normal(size=12)
    sums = rng.gamma(2, size=(12, 60))
    sums[:, 0], sums[:, 1], sums[:, 5] = 0.1, y == y.max(), (9 - y) ** 3
    selection = select_regions(sums, y)
    assert selection.columns[0] == 5 and len(selection.columns) == 11
    assert list(select_regions(sums[:, :2], y).columns) == []
    features = selection.transform(sums)
    assert pearson(features, y)[0] == pytest.approx(-1)
    # Neither the order of the rows nor the units matter.
    other = select_regions(sums[::-1] * 64, 3 * y[::-1]).transform(sums * 64)
    np.testing.assert_allclose(other, 2 * features, atol=1e-9)


def test_signed_sums_keep_their_scale(rng):
    y = rng.normal(size=20)
    features = select_regions(y[:, None], y).transform(y[:, None])
    assert pearson(features, y)[0] == pytest.approx(1)


def test_transformer_finds_a_region_in_the_right_tissue(rng):
    y, scans = rng.normal(size=80), rng.normal(size=(80, 12, 10, 1, 2))
    scans[:, 2:6, 3:7, 0, 1] += y[:, None, None]
    X = ndimage.gaussian_filter(scans, (0, 1, 1, 0, 0)).reshape(80, -1)
    model = RegionalFeatures((12, 10, 1, 2)).fit(X[:50], y[:50])
    best = model.labels_ == 1
    assert best[2:6, 3:7, 0, 1].mean() > 0.7 and not best[..., 0].any()
    first = model.transform(X[50:])[:, :1]
    assert pearson(first, X[50:, best.ravel()].sum(axis=1))[0] == pytest.approx(1)
    assert pearson(first, y[50:])[0] > 0.9


@parametrize_with_checks([RegionalFeatures()])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: correlations(np.eye(3), [1, 2, np.nan], [[1, 1, 1]]), "finite target"),
        (lambda: correlations(np.eye(3), [1, 2], [[1, 1]]), "Expected X"),
        (lambda: correlations(np.eye(2) * np.nan, [1, 2], [[1, 1]]), "NaN"),
        (lambda: regional_sums(np.eye(2), np.array([[1, 3]]), 2), "from 0 to 2"),
        (lambda: regional_sums(np.eye(2), np.array([[1, -1]])), "from 0 to 1"),
        (lambda: find_regions(np.eye(3)), "3D"),
        (lambda: find_regions(np.full((2, 2, 2), np.nan)), "NaN"),
        (lambda: find_regions(np.ones((2, 2, 2)), floor=-1), "floor"),
        (lambda: RegionalFeatures((2, 2, 2)).fit(np.eye(4), range(4)), "4 voxels"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(VoxelgramError, match=message):
        call()
