"""Sidhu's study as a skilled user would write it, with everything in RAM."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import scipy.fft
from sklearn.decomposition import PCA, KernelPCA
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from benchmarks.cohorts import paper_mask

DURATION, PERIOD, POINTS, C, SIGMA = 185, 0.5, 370, 10.0, 300.0


@cache
def interpolation(tr):
    times = np.arange(int(np.ceil(DURATION / tr - 1e-6))) * tr
    rows = [np.interp(np.arange(POINTS) * PERIOD, times, row) for row in np.eye(len(times))]
    return np.array(rows, np.float32)


def on_all_cores(function, items):
    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


def prepare(scans, trs, with_spectra=True):
    """ZN2 series at 0.5 s and their spectra, as (subjects, voxels, points) float32."""
    mask = paper_mask().ravel()
    series = np.empty((len(scans), mask.sum(), POINTS), np.float32)
    spectra = np.empty((len(scans), mask.sum(), POINTS // 2 * with_spectra), np.float32)

    def one(i):
        weights = interpolation(trs[i])
        x = scans[i][:, : len(weights)].astype(np.float32)
        x -= (x @ weights.mean(axis=1)).mean(dtype=float)
        # The whole volume's variance, without up-sampling the voxels outside the mask.
        variance = np.sum((x.T @ x) * (weights @ weights.T), dtype=float) / (len(x) * POINTS)
        np.matmul(x[mask], weights / np.float32(np.sqrt(variance)), out=series[i])
        if with_spectra:
            np.abs(scipy.fft.rfft(series[i])[:, : POINTS // 2], out=spectra[i])

    on_all_cores(one, range(len(scans)))
    return series, spectra


def gram(x):
    rows = x.reshape(len(x), -1)
    rows -= rows[0].copy()  # float32 loses the distances under a large common mean
    return (rows @ rows.T).astype(float)


def temporal_axes(x, folds):
    """Each training fold's components for 99% of the variance, from scatter matrices."""
    sums = on_all_cores(
        lambda scan: (scan.sum(axis=0, dtype=float), (scan.T @ scan).astype(float)), x
    )
    by_fold = [
        [sum(sums[i][k] for i in np.flatnonzero(folds == f)) for k in (0, 1)]
        for f in np.unique(folds)
    ]
    axes = []
    for fold in np.unique(folds):
        count = np.sum(folds != fold) * x.shape[1]
        mean, scatter = (
            sum(own[k] for f, own in enumerate(by_fold) if f != fold) / count for k in (0, 1)
        )
        values, vectors = np.linalg.eigh(scatter - np.outer(mean, mean))
        keep = np.searchsorted(np.cumsum(values[::-1]), 0.99 * values.sum()) + 1
        axes.append(vectors[:, ::-1][:, :keep].astype(np.float32))
    return axes


def tasks(labels):
    return {
        "two-class": np.where(labels == "control", labels, "not control"),
        "multi-class": labels,
    }


def predictions(kernel, labels, train):
    """Of both tasks, for the rows outside `train`, from a kernel scaled as voxelgram scales it."""
    kernel = kernel[:, train]
    kernel = kernel - kernel[train].mean(axis=0)
    kernel -= kernel.mean(axis=1, keepdims=True)
    square, scale = kernel[train], np.trace(kernel[train]) / train.sum()
    svc = SVC(kernel="precomputed", C=C / scale)
    return {
        task: svc.fit(square, y[train]).predict(kernel[~train]) for task, y in tasks(labels).items()
    }


def with_numpy(scans, trs, labels, folds):
    """{(task, method, fold): predictions}"""
    kernels = {}
    for prefix, x in zip(("", "fft+"), prepare(scans, trs), strict=True):
        axes = temporal_axes(x, folds)
        scores = np.hstack(axes).T @ x.swapaxes(1, 2)  # all folds' projections in one sweep
        ends = np.cumsum([own.shape[1] for own in axes])[:-1]
        by_fold = [gram(own.copy()) for own in np.split(scores, ends, axis=1)]
        linear = gram(x)
        rbf = np.exp((2 * linear - np.diag(linear) - np.diag(linear)[:, None]) / (2 * SIGMA**2))
        for fold, own in enumerate(by_fold):
            kernels |= {
                (prefix + m, fold): k
                for m, k in (("pca-t", own), ("pca-st", linear), ("kpca-st", rbf))
            }
    fits = on_all_cores(lambda key: predictions(kernels[key], labels, folds != key[1]), kernels)
    found = {
        (task, *key): own
        for key, fit in zip(kernels, fits, strict=True)
        for task, own in fit.items()
    }
    # With every component kept, `fft` is the same model as `fft+pca-st`.
    return found | {(t, "fft", f): own for (t, m, f), own in found.items() if m == "fft+pca-st"}


def one_fold_with_scikit_learn(series, spectra, labels, train):
    found = {}
    for prefix, x in (("", series), ("fft+", spectra)):
        rows = x.reshape(len(x), -1)
        pca = PCA(0.99).fit(x[train].reshape(-1, x.shape[2]))
        kpca = KernelPCA(kernel="rbf", gamma=0.5 / SIGMA**2)
        features = {
            prefix + "pca-t": pca.transform(x.reshape(-1, x.shape[2])).reshape(len(x), -1),
            prefix + "pca-st": PCA().fit(rows[train]).transform(rows),
            prefix + "kpca-st": kpca.fit(rows[train]).transform(rows),
        } | ({"fft": rows} if prefix else {})
        for method, own in features.items():
            own = own - own[train].mean(axis=0)
            svc = SVC(kernel="linear", C=C / own[train].var(axis=0).sum(dtype=float))
            for task, y in tasks(labels).items():
                found[task, method, 0] = svc.fit(own[train], y[train]).predict(own[~train])
    return found
