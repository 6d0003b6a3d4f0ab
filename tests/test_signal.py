import dask
import nibabel as nib
import numpy as np
import plain
import pytest
import xarray as xr

import voxelgram as vg
from voxelgram.cohort.grid import Grid
from voxelgram.signal import apply_mask, average, normalize, resample, smooth, spectrum
from voxelgram.signal.masking import foreground, given_mask
from voxelgram.signal.space import Resampling


def array(values, tr=2.0):
    coords = {"tr": ("subject", np.broadcast_to(tr, len(values)))}
    return xr.DataArray(values, coords, ("subject", "x", "y", "z", "time"))


@pytest.fixture(scope="module")
def few(cohort, simulated):
    _, rows = np.unique(cohort["tr"], return_index=True)
    return cohort["bold"].isel(subject=rows), [plain.load_folder(simulated)[i] for i in rows]


@pytest.mark.parametrize("method", ["zn2", "zscore", "psc", "none"])
def test_the_steps_are_lazy_and_match_numpy(few, method):
    bold, scans = few
    mask = np.random.default_rng(0).random((4, 4, 3)) < 0.6

    def forbidden(*_, **__):
        raise AssertionError("a step computed")

    with dask.config.set(scheduler=forbidden):
        series = apply_mask(normalize(average(resample(bold, duration=185), 2), method), mask)
        spectra = spectrum(series)
    expected = plain.prepare(scans, mask, k=2, method=method)
    assert series.dims == ("subject", "voxel", "time")
    assert (series.sizes["time"], spectra.sizes["frequency"]) == (370, 185)
    assert spectra["frequency"][0] == 0
    np.testing.assert_allclose(series, expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(spectra, plain.spectrum(expected), rtol=1e-4, atol=3e-3)


def test_smoothing_matches_scipy(few):
    bold, scans = few
    expected = plain.smooth(scans[0][0], 40, np.diag(bold.affine)[:3])
    np.testing.assert_allclose(smooth(bold, 40)[0, ..., : expected.shape[-1]], expected, rtol=1e-6)


def test_the_default_time_grid():
    ramp = np.broadcast_to(np.arange(4.0), (2, 1, 1, 1, 4))
    np.testing.assert_array_equal(resample(array(ramp)), ramp)
    mixed = resample(array(ramp, tr=[1.0, 2.0])).squeeze()
    np.testing.assert_array_equal(mixed["time"], np.arange(8) / 2)
    np.testing.assert_allclose(mixed[0], [0, 0.5, 1, 1.5, 2, 2.5, 3, 3])
    np.testing.assert_allclose(mixed[1], [0, 0.25, 0.5, 0.75, 1, 1, 1, 1])
    with pytest.raises(vg.VoxelgramError, match=r"shorter than 5 s: 0 \(4 s\)"):
        resample(array(ramp, tr=[1.0, 2.0]), duration=5)


@pytest.mark.parametrize("method", ["zscore", "psc"])
def test_constant_voxels_become_zero(method):
    values = np.random.default_rng(0).normal(100, 1, (1, 3, 1, 1, 7))
    values[0, 0], values[0, 1] = 0, 0.1
    result = normalize(array(values), method).values
    assert not result[0, :2].any()
    assert result[0, 2].all()


def test_percent_change_refuses_zero_mean_data():
    values = np.random.default_rng(0).normal(0, 1, (1, 3, 3, 3, 50))
    with pytest.raises(vg.VoxelgramError, match="mean near zero"):
        normalize(array(values), "psc").compute()


def test_steps_refuse_padded_scans(cohort):
    with pytest.raises(vg.VoxelgramError, match="resample first"):
        normalize(cohort["bold"])


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", ["raw", "stripped", "de-meaned", "stripped and de-meaned"])
def test_the_automatic_mask_finds_the_brain(kind, padded):
    rng = np.random.default_rng(0)
    brain = np.linalg.norm(np.indices((14, 14, 14)) - 6.5, axis=0) < 5
    inside = rng.normal(rng.uniform(500, 1200, (14, 14, 14, 1)), 20, (14, 14, 14, 60))
    scan = np.where(brain[..., None], inside, rng.normal(25, 4, inside.shape))
    if "stripped" in kind:
        scan *= brain[..., None]
    if "de-meaned" in kind:
        scan -= scan.mean(axis=-1, keepdims=True)
    if padded:
        scan[:, :, :1] = 0
    np.testing.assert_array_equal(foreground(scan), brain)


def test_the_automatic_mask_of_an_array_and_of_its_store_agree(cohort):
    bold = cohort["bold"][:6]
    voxels = apply_mask(bold).sizes["voxel"]
    assert 0.4 < voxels / (8 * 9 * 7) < 0.6
    assert apply_mask(bold * 1).sizes["voxel"] == voxels


def test_a_mask_on_another_grid_is_resampled():
    space = Resampling(Grid((4, 4, 4), plain.AFFINE))
    fine = np.zeros((12, 12, 12), np.uint8)
    fine[6:] = 1  # x runs right to left here
    affine = np.array([[-1, 0, 0, 10], [0, 1, 0, -1], [0, 0, 1, -1], [0, 0, 0, 1.0]])
    mask = given_mask(nib.Nifti1Image(fine, affine), space)
    assert mask[:2].all()
    assert not mask[2:].any()
