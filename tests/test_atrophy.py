import pickle

import numpy as np
import pytest
from scipy import ndimage

from voxelgram.errors import VoxelgramError
from voxelgram.simulate.atrophy import AgeingBrains, ThinningShapes


@pytest.mark.parametrize(
    "make", [lambda seed: ThinningShapes(3, 2, seed=seed), lambda seed: AgeingBrains(6, seed=seed)]
)
def test_a_row_depends_on_its_seed_alone(make):
    cohort = make(0)
    scans = [cohort.scan(row) for row in range(6)]
    copy = pickle.loads(pickle.dumps(make(0)))
    for row in (4, 0, -1):
        np.testing.assert_array_equal(copy.scan(row), scans[row])
    assert not np.array_equal(make(1).scan(0), scans[0])
    assert scans[0].dtype == np.float32
    assert scans[0].shape == (*cohort.planted.shape, len(cohort.tissues))
    assert np.min(scans) >= 0
    assert ndimage.label(cohort.planted)[1] == 3
    with pytest.raises(IndexError):
        cohort.scan(6)


def test_shapes_thin_where_planted_and_their_scores_fall():
    cohort = ThinningShapes()
    assert len(cohort.table.drop_duplicates(["participant_id", "session_id"])) == 200
    assert (np.diff(cohort.table["score"].to_numpy().reshape(20, 10)) < 0).all()
    loss = -np.diff([cohort.scan(row)[..., 0] for row in range(10, 20)], axis=0)
    assert loss.min() == 0
    assert loss[:, cohort.planted].sum() > 0.95 * loss.sum()


def test_the_score_is_equation_8_of_the_areas_in_the_image():
    cohort = ThinningShapes(1, m=3)
    scans = np.array([cohort.scan(row)[..., 0, 0] for row in range(10)], float)
    x, y = np.indices(scans.shape[1:]) - 47.5
    thirds = np.digitize(np.degrees(np.arctan2(y, x) + np.pi / 4) % 360, [120, 240])
    a1, a2, a3 = ((scans - scans[0])[:, thirds == i].sum(axis=1) * 0.04 for i in range(3))
    # The areas are known up to what was there at first, which leaves a line in a1.
    rest = cohort.table["score"] - a1**2 - 3 * a2 - a3
    np.testing.assert_allclose(np.polyval(np.polyfit(a1, rest, 1), a1), rest, atol=1e-4)


def test_age_turns_grey_matter_to_fluid_only_where_planted():
    cohort = AgeingBrains(80, (20, 24, 20))
    scans = np.array([cohort.scan(row) for row in range(80)])

    def r(mask, tissue):
        return np.corrcoef(scans[:, mask, tissue].sum(axis=1), cohort.table["score"])[0, 1]

    assert r(cohort.planted, 0) < -0.6 < 0.6 < r(cohort.planted, 2)
    assert abs(r(~cohort.planted, 0)) < 0.3


def test_a_head_is_the_same_on_a_finer_grid():
    coarse, fine = AgeingBrains(2, (10, 12, 9)), AgeingBrains(5, (30, 36, 27))
    np.testing.assert_allclose(coarse.scan(1), fine.scan(1)[1::3, 1::3, 1::3], atol=1e-4)
    np.testing.assert_allclose(coarse.affine @ [0, 0, 0, 1], fine.affine @ [1, 1, 1, 1])


def test_bad_sizes():
    for make in (
        lambda: AgeingBrains(0),
        lambda: AgeingBrains(5, (4, 4)),
        lambda: ThinningShapes(0),
    ):
        with pytest.raises(VoxelgramError):
            make()
