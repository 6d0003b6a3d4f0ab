import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine
from raw_heads import Head, apart, centred, moved_by, rigid, template, world
from scipy import ndimage
from scipy.spatial.transform import Rotation

from voxelgram.cohort.grid import Grid
from voxelgram.preprocessing.functional import coregister, resample
from voxelgram.preprocessing.motion import Motion, Series
from voxelgram.preprocessing.tissues import segment
from voxelgram.preprocessing.volume import Volume, centres
from voxelgram.preprocessing.warp import Warp, affine_to

EPIS = ["dcmqa_ax_asc_35sl_6", "dcmqa_cor_asc_35sl_16", "dcmqa_sag_asc_35sl_22", "niivue_fmri"]


def volume(values, affine):
    return Volume(np.ascontiguousarray(values, np.float32), affine)


def test_sampling_and_its_gradient_agree_with_scipy():
    random = np.random.default_rng(0)
    values, affine = random.random((6, 7, 8)), rigid(random, 9, 40) @ np.diag([2, 3, -1.5, 1])
    matrix, voxels = rigid(random, 9, 40), random.uniform(0.1, 4.9, (200, 3))
    points = apply_affine(np.linalg.inv(matrix) @ affine, voxels)

    def plain(points):
        at = apply_affine(np.linalg.inv(affine) @ matrix, points)
        return ndimage.map_coordinates(values, at.T, order=1)

    found = volume(values, affine).with_slopes(points, matrix)
    slopes = [(plain(points + step) - plain(points - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(found[:4], [plain(points), *slopes], atol=1e-4)
    outside = apply_affine(affine, [[-0.4, 0, 0], [-0.6, 0, 0]])
    np.testing.assert_allclose(volume(values, affine).at(outside), [values[0, 0, 0], 0], atol=1e-5)


@pytest.mark.parametrize("name", EPIS)
def test_known_motion_of_a_real_epi_is_recovered(real_data, name):
    image, random = nib.load(real_data / "raw" / f"{name}.nii.gz"), np.random.default_rng(1)
    first = image.get_fdata().reshape(*image.shape[:3], -1)[..., 0]
    head = volume(first, image.affine).bright_points()
    truth = [np.eye(4), *(rigid(random, 3, 3, head.mean(axis=0)) for _ in range(4))]
    values = np.stack([moved_by(first, image.affine, own) for own in truth], axis=-1)
    values += random.normal(0, 0.02 * np.percentile(first, 90), values.shape)
    found = Motion.of(Series(values, image.affine)).matrices
    for own, expected in zip(found @ np.linalg.inv(found[0]), truth, strict=True):
        assert apart(own, expected, head).max() < 0.2


def test_displacement_is_powers_sum_of_shifts_and_arcs():
    turn = Rotation.from_euler("z", 0.01).as_matrix()
    centre = np.array([10.0, 20, 30])
    second = nib.affines.from_matvec(turn, centre - turn @ centre + [0.3, 0, -0.2])
    table = Motion(0, np.array([np.eye(4), second, second]), centre).table()
    np.testing.assert_allclose(table.iloc[1, :6], [0.3, 0, -0.2, 0, 0, 0.01], atol=1e-5)
    np.testing.assert_allclose(table["framewise_displacement"], [np.nan, 1.0, 0], atol=1e-4)


def test_an_empty_or_spoilt_volume_does_not_derail_the_others():
    head, affine = Head(0), centred((44, 50, 40), [4.0] * 3)
    values = head.image(world((44, 50, 40), affine), [900, 700, 1200, 100])[..., None].repeat(7, -1)
    values[..., 2], values[..., 4] = 0, values[:, ::-1, ::-1, 4]
    found = Motion.of(Series(values, affine)).matrices
    np.testing.assert_allclose(found[[0, 1, 3, 5, 6]], np.tile(np.eye(4), (5, 1, 1)), atol=0.02)


@pytest.mark.parametrize(("seed", "size"), [(0, 0.72), (1, 0.9), (2, 1.0)])
def test_heads_of_any_size_find_the_template_in_any_axis_order(seed, size):
    head, affine = Head(seed, size), centred((60, 72, 66), [3.0] * 3)
    values = head.image(world((60, 72, 66), affine), [500, 800, 150, 900])
    turned = nib.Nifti1Image(values, affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    brain = template().brain.bright_points()[::50]
    found = affine_to(volume(values, affine), template())
    # What is left is the bending, of up to 3 mm on each axis.
    assert np.linalg.norm(head.in_template(apply_affine(found, brain)) - brain, axis=1).mean() < 4
    assert (
        apart(found, affine_to(volume(turned.dataobj, turned.affine), template()), brain).max()
        < 0.5
    )


@pytest.mark.parametrize("mm", [3, 60])
def test_a_series_finds_its_t1_whatever_the_headers_say(mm):
    head, random = Head(3), np.random.default_rng(mm)
    fine, coarse = centred((64, 80, 70), [2.5] * 3), centred((52, 56, 36), [3.5, 3.5, 4])
    tissues = [volume(own, fine) for own in head.tissues(world((64, 80, 70), fine))[:3]]
    truth = rigid(random, mm, 10)
    epi = head.image(world((52, 56, 36), coarse), [900, 700, 1200, 100])
    found, match = coregister(volume(epi, truth @ coarse), tissues)
    assert apart(found, truth, tissues[0].bright_points()).mean() < 0.5
    assert match > 0.5 > 0.25 > coregister(volume(epi[:, :, ::-1], coarse), tissues)[1]


def test_each_volume_is_resampled_once_and_then_smoothed():
    random, grid = np.random.default_rng(0), Grid((9, 10, 8), centred((9, 10, 8), [3.0] * 3))
    values, affine = random.random((20, 20, 20, 3)), centred((20, 20, 20), [2.5] * 3)
    matrices = np.array([rigid(random, 2, 2) for _ in range(3)])
    points = centres(grid) + np.sin(centres(grid) / 9)
    found, seen = resample(Series(values, affine, 2.0, 1.0), matrices, points, grid, 8)
    for time, matrix in enumerate(matrices):
        at = np.moveaxis(apply_affine(np.linalg.inv(affine) @ matrix, points), -1, 0)
        plain = ndimage.map_coordinates(2 * values[..., time] + 1, at, order=1)
        plain = ndimage.gaussian_filter(plain, 8 / np.sqrt(8 * np.log(2)) / 3)
        np.testing.assert_allclose(found[..., time], plain, rtol=1e-5)
    assert seen.all()


def test_the_edge_of_the_field_of_view_neither_blinks_nor_fades():
    grid, affine = Grid((12,) * 3, centred((12,) * 3, [3.0] * 3)), centred((20, 20, 6), [3.0] * 3)
    matrices = np.array([rigid(np.random.default_rng(seed), 3, 3) for seed in range(4)])
    found, seen = resample(
        Series(np.full((20, 20, 6, 4), 7), affine), matrices, centres(grid), grid, 8
    )
    assert 0.2 < seen.mean() < 0.5
    np.testing.assert_allclose(found, np.broadcast_to(7 * seen[..., None], found.shape), rtol=1e-5)


def test_tissues_and_shading_are_recovered():
    random, shape = np.random.default_rng(0), (40, 44, 38)
    labels = np.digitize(ndimage.gaussian_filter(random.normal(size=shape), 1.5), [-0.03, 0.05])
    x, y, z = np.indices(shape) / 40
    clean, brain = np.array([0.6, 1, 0.2])[labels], np.ones(shape, bool)
    values = 900 * clean * np.exp(0.6 * x - 0.5 * (y - z) ** 2) + random.normal(0, 25, shape)
    priors = np.array([ndimage.gaussian_filter(1.0 * (labels == k), 2) for k in range(3)])
    corrected, shares = segment(values.astype(np.float32), brain, priors[:, brain])
    assert np.mean(shares.argmax(axis=0) == labels.ravel()) > 0.99
    assert (
        np.std(corrected - clean.ravel())
        < 0.04
        < np.std(values / values.mean() - clean / clean.mean()) / 4
    )


def test_a_warps_stretch_is_its_jacobian_and_survives_a_file(tmp_path):
    grid, matrix = Grid((8, 9, 7), centred((8, 9, 7), [2.0] * 3)), np.eye(4)
    matrix[:3] += np.random.default_rng(0).normal(0, 0.2, (3, 4))
    Warp.of(apply_affine(matrix, centres(grid)) - centres(grid), grid).to_image().to_filename(
        tmp_path / "warp.nii"
    )
    points = centres(grid)[1:-1, 1:-1, 1:-1].reshape(-1, 3) + 0.3
    places, stretch = Warp.read(tmp_path / "warp.nii").with_stretch(points)
    np.testing.assert_allclose(places, apply_affine(matrix, points), atol=1e-4)
    np.testing.assert_allclose(stretch, np.linalg.det(matrix), rtol=1e-4)
