"""Classification at the paper's size: 668 subjects, 3,584 voxels, 370 points."""

import os

import dask.array as da
import numpy as np

import voxelgram as vg
from benchmarks import ours
from benchmarks import sidhu_by_hand as by_hand
from benchmarks.cohorts import fmri_store, in_memory, paper_mask
from benchmarks.harness import measure, report, require
from voxelgram.study.methods import IMAGING_METHODS

FIXED = {
    "methods": list(IMAGING_METHODS),
    "C": by_hand.C,
    "sigma": by_hand.SIGMA,
    "mask": paper_mask(),
}


def folds_of(found):
    return found.drop_duplicates("subject").sort_values("subject")["fold"].to_numpy()


def agreement(found, expected):
    """libsvm stops at a tolerance of 1e-3, so a subject on the boundary may fall either way."""
    rows = found.groupby(["task", "method", "fold"])["predicted"]
    same = np.concatenate([rows.get_group(key).to_numpy() == own for key, own in expected.items()])
    require(same.mean() > 0.995, f"only {same.mean():.1%} of the predictions agree")
    return f"{same.sum()} of {len(same)} predictions agree"


def load_scans(store, folds):
    return *in_memory(store), folds


def load_prepared(store, folds):
    scans, trs, labels = in_memory(store)
    return *by_hand.prepare(scans, trs), labels, folds != 0


def load_series(store, folds):
    return by_hand.prepare(*in_memory(store)[:2], with_spectra=False)[0], folds


def study(scratch):
    store = fmri_store(scratch)
    fixed = measure(ours.study, store, FIXED, cache=str(scratch / "cache"))
    theirs = measure(by_hand.with_numpy, store, folds_of(fixed.result), load=load_scans)
    note = f"{fixed.gigabytes:.1f} GB against {theirs.gigabytes:.1f}; "
    report(
        "Seven methods, fixed C and sigma",
        fixed.seconds,
        theirs.seconds,
        "NumPy in RAM",
        note + agreement(fixed.result, theirs.result),
    )
    tuned = measure(ours.study, store, {"mask": paper_mask()})
    report(
        "The same, tuned",
        tuned.seconds,
        fixed.seconds,
        "fixed",
        f"{tuned.seconds / fixed.seconds:.2f} times as long",
    )
    phenotypes = {**FIXED, "phenotypes": "age,sex,iq,site"}
    both = measure(ours.study, store, {**phenotypes, "imaging_weight": 0.5})
    tuned = measure(
        ours.study, store, {"mask": paper_mask(), "phenotypes": phenotypes["phenotypes"]}
    )
    report(
        "With phenotypes, tuned",
        tuned.seconds,
        both.seconds,
        "fixed",
        f"{tuned.seconds / both.seconds:.2f} times as long",
    )
    again = measure(ours.study, store, FIXED, cache=str(scratch / "cache"))
    require(again.result["predicted"].equals(fixed.result["predicted"]), "with the cache")
    report("The fixed study again", again.seconds, fixed.seconds, "empty cache")
    other = measure(
        ours.study, store, {**FIXED, "target": "sex", "control": None}, cache=str(scratch / "cache")
    )
    report(
        "Then another target",
        other.seconds,
        fixed.seconds,
        "empty cache",
        "PCA-t projects again, for the new folds",
    )


def scikit_learn(scratch):
    store = fmri_store(scratch, 200)
    run = measure(ours.study, store, FIXED)
    theirs = measure(
        by_hand.one_fold_with_scikit_learn, store, folds_of(run.result), load=load_prepared
    )
    note = f"one fold x 10; {agreement(run.result, theirs.result)}"
    report("Seven methods, 200 subjects", run.seconds, 10 * theirs.seconds, "scikit-learn", note)


def pca_with_scikit_learn(series, folds):
    from sklearn.decomposition import PCA

    return [PCA(0.99).fit(series[folds != f].reshape(-1, 370)).components_.T for f in range(10)]


def one_pca_with_dask_ml(series, folds):
    from dask_ml.decomposition import IncrementalPCA

    rows = da.from_array(series[folds != 0].reshape(-1, 370), chunks=(100_000, -1), name=False)
    return IncrementalPCA(2, batch_size=100_000, svd_solver="randomized").fit(rows).components_.T


def exact_axes(series, folds):
    scatter = sum(scan.T.astype(float) @ scan for scan in series[folds != 0])
    mean = series[folds != 0].mean(axis=(0, 1), dtype=float)
    return np.linalg.eigh(scatter / (np.sum(folds != 0) * series.shape[1]) - np.outer(mean, mean))[
        1
    ]


def pca_t(scratch):
    store, folds = fmri_store(scratch), np.arange(668) % 10
    run = measure(ours.temporal_axes, store, folds)
    exact = measure(exact_axes, store, folds, load=load_series).result[:, ::-1]

    def error(axes):
        count = run.result[0].shape[1]
        return np.linalg.norm(
            axes[:, :count] @ axes[:, :count].T - exact[:, :count] @ exact[:, :count].T
        )

    require(error(run.result[0]) < 1e-5, "PCA-t's components")
    for name, function, scale in (
        ("scikit-learn", pca_with_scikit_learn, 1),
        ("dask-ml", one_pca_with_dask_ml, 10),
    ):
        theirs = measure(function, store, folds, load=load_series)
        axes = theirs.result[0] if scale == 1 else theirs.result
        note = f"{'one fold x 10; ' * (scale > 1)}error {error(run.result[0]):.0e} against {error(axes):.0e}"
        report("PCA-t, ten folds", run.seconds, scale * theirs.seconds, name, note)


def gram_with_dask(path):
    x = da.from_zarr(path)
    return (x @ x.T).compute()


def gram(scratch):
    store, path = fmri_store(scratch), str(scratch / "upsampled.zarr")
    scans, trs, _ = in_memory(store)
    weights = map(by_hand.interpolation, trs)
    rows = np.stack(
        [
            (x[paper_mask().ravel(), : len(w)] @ w).ravel()
            for x, w in zip(scans, weights, strict=True)
        ]
    )
    da.from_array(rows, chunks=(-1, "auto"), name=False).to_zarr(path)
    exact = sum(
        part @ part.T for part in (p.astype(float) for p in np.array_split(rows, 50, axis=1))
    )
    del rows

    def error(found):
        squares = [
            (np.diag(g)[:, None] + np.diag(g) - 2 * g)[np.triu_indices(668, 1)]
            for g in (found.astype(float), exact)
        ]
        return np.abs(np.sqrt(squares[0] / squares[1]) - 1).max()

    run, theirs = measure(ours.series_gram, store), measure(gram_with_dask, path)
    require(error(run.result) < 1e-5, "the distances")
    note = f"distances off by {error(run.result):.0e} against {error(theirs.result):.0e}"
    report("Gram of up-sampled series", run.seconds, theirs.seconds, "dask.array", note)


def load_masker(scans):
    from nilearn.image import new_img_like
    from nilearn.maskers import MultiNiftiMasker

    files = sorted(map(str, scans.rglob("*_bold.nii.gz")))
    radius = np.linalg.norm((np.indices((57, 67, 50)).T + 0.5) / (57, 67, 50) - 0.5, axis=-1).T
    mask = new_img_like(files[0], (radius < 0.5).astype(np.uint8))
    return MultiNiftiMasker(
        mask, n_jobs=os.cpu_count(), reports=False, standardize=None
    ).fit(), files


def read_with_nilearn(masker, files):
    return masker.transform(files)[-1], np.asarray(masker.mask_img_.dataobj, bool)


def ingest(scratch):
    scans = vg.simulate_fmri(scratch / "nifti", subjects=60, shape=(57, 67, 50), quiet=True)
    run = measure(ours.read_scans, scans, scratch / "ingested.zarr")
    theirs = measure(read_with_nilearn, scans, load=load_masker)
    last, mask = theirs.result
    stored = vg.open_cohort(run.result)["bold"][-1, ..., : len(last)].values
    require(np.array_equal(stored[mask].T, last), "the last scan")
    report("Ingest of 60 full-size .nii.gz", run.seconds, theirs.seconds, "nilearn's masker")
