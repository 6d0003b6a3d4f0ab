"""The protocol of Wang et al.: 119 subjects, three tissues at 2 mm, leave-one-out around bags."""

import os
import warnings

import numpy as np
from joblib import Parallel, delayed
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist
from skimage.segmentation import watershed
from sklearn_rvm import EMRVR

import voxelgram as vg
from benchmarks import ours
from benchmarks.harness import measure, report, require

SHAPE, SUBJECTS, FOLDS_TIMED = (91, 109, 91), 119, 2
WIDTHS = (0.5, 1, 1.41, 2, 2.83, 4, 8)  # as many as voxelgram tries


def load_smoothed(store):
    cohort = vg.open_cohort(store)
    sigma = 8 / 2.355 / 2
    maps = gaussian_filter(np.moveaxis(cohort["maps"].values, -1, 1), (0, 0, sigma, sigma, sigma))
    brain = maps.std(axis=0) > 0
    return maps[:, brain], brain, cohort["score"].values


def correlation(x, y):
    x, y = x - x.mean(axis=0), (y - y.mean()).astype(x.dtype)
    return y @ x / (np.sqrt(np.einsum("ij,ij->j", x, x) * (y @ y)) + 1e-30)


def one_bag(x, brain, y, members):
    """Every subject's predictions at each width."""
    warnings.simplefilter("ignore")
    strength, labels = np.zeros(brain.shape, np.float32), np.zeros(brain.shape, int)
    strength[brain] = np.abs(correlation(x[members], y[members]))
    for tissue, own in enumerate(strength):
        labels[tissue] = watershed(-own, mask=brain[tissue]) + labels.max()
    regions = labels[brain]
    sums = np.array([np.bincount(regions, row) for row in x])
    best = np.argsort(-np.abs(correlation(sums[members], y[members])))[: len(members) - 1]
    features = sums[:, best] / sums[members][:, best].std(axis=0)
    squares = cdist(features, features[members], "sqeuclidean")
    kernels = (np.exp(-squares / squares[members].mean() / (2 * width**2)) for width in WIDTHS)
    predictions = []
    for kernel in kernels:
        model = EMRVR(kernel="precomputed", gamma=1.0)
        model.fit(kernel[members], y[members])
        predictions.append(model.predict(kernel))
    return predictions


def one_fold(x, brain, y, test):
    train = np.delete(np.arange(len(y)), test)
    left_out = np.array_split(np.random.default_rng(test).permutation(train), 12)
    bags = np.array([one_bag(x, brain, y, np.setdiff1d(train, out)) for out in left_out])
    errors = sum(
        ((bag[:, out] - y[out]) ** 2).sum(axis=1) for bag, out in zip(bags, left_out, strict=True)
    )
    return bags[:, errors.argmin(), test].mean()


def plain_loop(x, brain, y):
    folds = (delayed(one_fold)(x, brain, y, test) for test in range(FOLDS_TIMED))
    return np.array(Parallel(os.cpu_count())(folds))


def protocol(scratch):
    store = vg.simulate_atrophy(scratch / "heads.zarr", subjects=SUBJECTS, shape=SHAPE, quiet=True)
    run = measure(
        ours.scores, store, {"preset": "wang2010", "methods": "regions", "learners": "rvr"}
    )
    theirs = measure(plain_loop, store, load=load_smoothed)
    found = run.result.query("method == 'regions'")
    # The two draw their regions differently, so they can agree only within the model's error.
    apart = np.abs(found["predicted"][:FOLDS_TIMED] - theirs.result) / found["sd"][:FOLDS_TIMED]
    require(apart.max() < 3, "the predicted ages")
    note = f"{FOLDS_TIMED} folds scaled to {SUBJECTS}; r = {found['predicted'].corr(found['observed']):.2f}; {run.gigabytes:.1f} GB"
    report(
        "Wang's protocol",
        run.seconds,
        theirs.seconds * SUBJECTS / FOLDS_TIMED,
        "scikit-image and sklearn-rvm",
        note,
    )
