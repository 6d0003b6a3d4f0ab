"""Permutations, and what it takes to save a study and to use its model."""

import numpy as np
from sklearn.model_selection import PredefinedSplit, permutation_test_score
from sklearn.svm import SVC

from benchmarks import ours
from benchmarks import sidhu_by_hand as by_hand
from benchmarks.cohorts import fmri_store, in_memory, paper_mask
from benchmarks.harness import measure, report, require
from benchmarks.sidhu import folds_of

SUBJECTS = 60


def load_voxels(store, folds):
    scans, trs, labels = in_memory(store)
    spectra = by_hand.prepare(scans, trs)[1].reshape(len(scans), -1)
    return spectra - spectra.mean(axis=0), labels == "control", folds


def one_permutation(x, y, folds):
    svc = SVC(kernel="linear", C=by_hand.C / x.var(axis=0).sum(dtype=float))
    return permutation_test_score(svc, x, y, cv=PredefinedSplit(folds), n_permutations=1)[0]


def permutations(scratch):
    store = fmri_store(scratch, SUBJECTS)
    options = {"methods": "fft", "C": by_hand.C, "mask": paper_mask(), "folds": 5}
    run = measure(
        ours.study, store, {**options, "relabel": {"combined": "inattentive"}, "permutations": 1000}
    )
    theirs = measure(one_permutation, store, folds_of(run.result), load=load_voxels)
    require(
        np.isclose((run.result["observed"] == run.result["predicted"]).mean(), theirs.result),
        "the accuracy",
    )
    # It cross-validates twice, on one core.
    scaled = theirs.seconds / 2 * 1001 / 2
    report(
        f"1,000 permutations, {SUBJECTS} subjects",
        run.seconds,
        scaled,
        "permutation_test_score",
        "one permutation scaled up, and halved for two cores",
    )


def saving(scratch):
    store, new = fmri_store(scratch), fmri_store(scratch, 1)
    options, cache = (
        {"mask": paper_mask(), "C": by_hand.C, "sigma": by_hand.SIGMA},
        str(scratch / "cache"),
    )
    measure(ours.study, store, {**options, "out": scratch / "first"}, cache=cache)
    plain = measure(ours.study, store, options, cache=cache)
    for method in ("fft", "fft+kpca-st"):
        saved = measure(
            ours.study, store, {**options, "model": method, "out": scratch / method}, cache=cache
        )
        one, every = (
            measure(ours.predictions, scratch / method, own, cache=cache) for own in (new, store)
        )
        extra = saved.seconds - plain.seconds
        print(
            f"| Model, maps and report, {method} | {extra:.1f} s | | | predicts 1 subject in {one.seconds:.1f} s, and 668 in {every.seconds:.1f} s |"
        )
    many = measure(
        ours.study, store, {**options, "methods": "fft", "permutations": 1000}, cache=cache
    )
    print(f"| 1,000 permutations, 668 subjects, both tasks | {many.seconds:.0f} s | | | |")
