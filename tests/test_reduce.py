import dask
import numpy as np
import plain
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA, KernelPCA

import voxelgram as vg
from voxelgram.cluster import Resources
from voxelgram.cohort.dataset import stored_scans
from voxelgram.cohort.origin import trace
from voxelgram.learn.pca import principal_axes
from voxelgram.reduce.gram import grams
from voxelgram.reduce.graphs import boxes
from voxelgram.reduce.products import Views
from voxelgram.reduce.survey import SERIES, SPECTRA, survey
from voxelgram.signal import apply_mask, average, normalize, resample, smooth, spectrum
from voxelgram.signal.pipeline import Pipeline, common_trs
from voxelgram.signal.space import Resampling
from voxelgram.signal.timing import TimeGrid

MASK = np.random.default_rng(0).random((8, 9, 7)) < 0.4


def assert_is_gram_of(gram, values, rtol=1e-5):
    rows = np.reshape(values, (len(values), -1)).astype(float)
    np.testing.assert_allclose(plain.distances(gram), pdist(rows), rtol=rtol)
    np.testing.assert_allclose(gram, rows @ rows.T, atol=rtol * np.max(np.diag(gram)))


@pytest.fixture(scope="module")
def prepared(simulated):
    return plain.prepare(plain.load_folder(simulated), MASK)


@pytest.fixture(scope="module")
def source(cohort):
    origin = stored_scans(cohort)
    space, time = Resampling(origin.grid), TimeGrid(185, 0.5)
    return Pipeline(space, MASK, time, "zn2", common_trs(origin.scans)), origin.scans


@given(
    chunks=st.tuples(st.integers(1, 9), st.integers(7, 40), st.integers(9, 30)),
    seed=st.integers(0, 9),
)
def test_gram_of_any_array_with_a_large_mean_at_any_chunking_and_order(chunks, seed):
    rng = np.random.default_rng(seed)
    values = (rng.uniform(5e3, 2e4, (40, 30)) + rng.standard_normal((9, 40, 30))).astype("f4")
    x = xr.DataArray(values, dims=("subject", "a", "b")).chunk(
        dict(zip(("subject", "a", "b"), chunks, strict=True))
    )
    order = rng.permutation(9)
    gram = vg.gram(x[order].transpose("a", "subject", "b"))
    assert gram.dtype == float
    assert dask.is_dask_collection(gram)
    assert_is_gram_of(gram.compute(scheduler="sync").values, values[order])


@pytest.mark.parametrize("method", ["none", "zn2", "zscore", "psc"])
@pytest.mark.parametrize("trs", [[2.0], [1.5, 1.96, 2.5], [0.3, 0.7, 1, 1.1, 1.5, 2, 2.5, 3, 3.1]])
def test_grams_from_a_store_with_a_large_mean(tmp_path, method, trs):
    rng = np.random.default_rng(1)
    image, scans = rng.uniform(5e3, 2e4, (5, 4, 3, 1)), []
    for i, tr in enumerate(np.resize(trs, 10)):
        values = (image + rng.standard_normal((5, 4, 3, int(60 / tr) + 1 + i))).astype("f4")
        values[0, 0, 0], values[0, 0, 1] = 0, 7.7
        plain.save(tmp_path / f"scans/sub-{i}.nii", values, tr, scaling=(0.5, 3))
        scans.append((values * np.float64(0.5) + 3, tr))
    bold = vg.ingest(tmp_path / "scans", out=tmp_path / "store", quiet=True)["bold"]
    series = normalize(resample(bold, duration=60), method)
    expected = plain.prepare(scans, ..., 60, 0.5 if len(trs) > 1 else 2.0, method=method)
    assert trace(spectrum(series))
    assert_is_gram_of(vg.gram(series).values, expected)
    assert_is_gram_of(vg.gram(spectrum(series)).values, plain.spectrum(expected))


def test_long_series_take_the_fft_route(tmp_path):
    values = np.random.default_rng(0).normal(500, 9, (4, 2, 2, 2, 401)).astype("f4")
    for i, scan in enumerate(values):
        plain.save(tmp_path / f"scans/sub-{i}.nii", scan, 0.8)
    bold = vg.ingest(tmp_path / "scans", out=tmp_path / "store", quiet=True)["bold"]
    assert_is_gram_of(vg.gram(spectrum(bold)).values, plain.spectrum(values.astype(float)))


def test_the_direct_route_equals_the_steps_it_stands_for(cohort):
    bold = cohort["bold"].isel(subject=[9, 3, 30, 31, 7, 8])
    x = apply_mask(normalize(resample(average(smooth(bold, 30), 2)))).isel(subject=[4, 0, 2, 5])
    assert set(trace(x).steps) == {"smooth", "average", "resample", "normalize", "mask"}
    assert_is_gram_of(vg.gram(x).values, x.values)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 2,
        lambda x: x.copy(data=x.data + 1),
        lambda x: x.isel(x=slice(1, None)),
        lambda x: x.isel(time=slice(None, None, -1)),
        lambda x: x.where(x > 500, 0),
        lambda x: average(normalize(x), 2),
    ],
)
def test_a_changed_array_is_never_read_from_the_store(cohort, change):
    x = change(resample(cohort["bold"][:4], sample_period=4))
    assert trace(x) is None
    assert_is_gram_of(vg.gram(x).values, x.values)


def test_gram_of_maps(tmp_path):
    values = np.random.default_rng(0).normal(1e4, 1, (5, 6, 4, 4, 2)).astype("f4")
    for i, j in np.ndindex(5, 2):
        plain.save(tmp_path / f"{i}_{j}.nii", values[i, ..., j])
    maps = vg.ingest(tmp_path / "{subject}_{tissue}.nii", out=tmp_path / "store", quiet=True)[
        "maps"
    ]
    assert_is_gram_of(vg.gram(maps).values, values)
    assert_is_gram_of(
        vg.gram(average(maps, 2)).values, [plain.average(v.astype(float), 2) for v in values]
    )


@pytest.mark.parametrize(
    "resources", [Resources(1, 2**30), Resources(7, 2**20), Resources(2, 300_000)]
)
def test_threads_memory_tiles_and_order_do_not_change_the_grams(source, prepared, resources):
    pipeline, scans = source
    order = np.random.default_rng(resources.threads).permutation(len(scans))
    scans, series = [scans[i] for i in order], prepared[order]
    spectra, rng = plain.spectrum(series), np.random.default_rng(0)
    axes = {
        (SPECTRA, 0): np.linalg.qr(rng.standard_normal((185, 3))).Q,
        (SERIES, 4): np.linalg.qr(rng.standard_normal((370, 4)) + 1).Q,
        (SERIES, 1): np.linalg.qr(rng.standard_normal((370, 1)) + 1).Q,
        (SERIES, None): None,
        (SPECTRA, None): None,
    }
    statistics = survey(pipeline, scans, np.zeros(48, int), [], resources).statistics
    found = grams(pipeline, scans, statistics, Views(axes), resources)[0].compute()
    assert len(found) == 5
    for (domain, index), gram in found.items():
        values = series if domain == SERIES else spectra
        assert_is_gram_of(gram, values if index is None else values @ axes[domain, index])


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("domain", [SERIES, SPECTRA])
def test_merged_moments_give_each_folds_exact_pca(source, prepared, domain, threads):
    cells = np.arange(48) % 3
    surveyed = survey(*source, cells, [SERIES, SPECTRA], Resources(threads, 2**30))
    first, _, last = dask.compute(*surveyed.moments)
    values = (prepared if domain == SERIES else plain.spectrum(prepared))[cells != 1]
    expected = PCA(5, svd_solver="full").fit(values.reshape(-1, values.shape[-1]))
    axes, variances = principal_axes((first + last).covariance(domain), 5)
    np.testing.assert_allclose(
        variances[:5] / variances.sum(), expected.explained_variance_ratio_, rtol=1e-5
    )
    np.testing.assert_allclose(np.abs(expected.components_ @ axes), np.eye(5), atol=1e-3)


@pytest.mark.parametrize("keep", [0.99, 0.5, 3])
def test_temporal_pca_matches_scikit_learn(keep):
    x = np.random.default_rng(0).standard_normal((6, 20, 12)).cumsum(axis=-1)
    expected = PCA(keep, svd_solver="full").fit(x[:4].reshape(-1, 12)).transform(x.reshape(-1, 12))
    np.testing.assert_allclose(
        vg.TemporalPCA(keep).fit(x[:4]).transform(x), expected.reshape(6, -1)
    )


@pytest.mark.parametrize("sigma", [None, 9.0])
def test_scores_from_the_gram_match_scikit_learn_for_unseen_subjects(sigma):
    x, train = np.random.default_rng(0).normal(50, 1, (20, 40)), np.arange(3, 18)
    reference = PCA(6) if sigma is None else KernelPCA(6, kernel="rbf", gamma=0.5 / sigma**2)
    scores = vg.pca_scores(x @ x.T, train, sigma=sigma, n_components=6)
    expected = reference.fit(x[train]).transform(x)
    np.testing.assert_allclose(scores * np.sign(scores[0] * expected[0]), expected, atol=1e-7)
    assert vg.pca_scores(x @ x.T, train, sigma=sigma).shape == (20, 14)


@given(st.integers(0, 99), st.integers(1, 200), st.floats(0.02, 1))
def test_boxes_cover_the_mask_once_and_in_order(seed, voxels, density):
    mask = np.random.default_rng(seed).random((9, 8, 5)) < density
    number = np.arange(mask.size).reshape(mask.shape)
    found = [number[box][mask[box]] for box in boxes(mask, voxels)]
    np.testing.assert_array_equal(np.concatenate(found), number[mask])
    assert max(map(len, found)) < voxels + 5
