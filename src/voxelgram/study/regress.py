"""Predict a clinical score by the methods of Wang et al. 2010."""

from typing import Unpack

import numpy as np
from scipy.stats import rankdata

from voxelgram.cohort.dataset import CohortSource, open_cohort
from voxelgram.errors import VoxelgramError
from voxelgram.study.design import Design, conduct
from voxelgram.study.ensembles import GRAM_METHODS, LEARNERS
from voxelgram.study.inputs import require_numbers
from voxelgram.study.options import (
    Names,
    StudyOptions,
    choose_rows,
    names,
    showing_options,
    with_preset,
)
from voxelgram.study.regression import Regression
from voxelgram.study.results import Study
from voxelgram.study.visits import at_baseline

PRESETS = {"wang2010": {"folds": "loo", "bag_size": 10, "methods": "regions,pca,lda,isomap"}}
SMOOTH_FWHM = 8.0  # of maps
STRATA = 5
FEWEST_TO_TRAIN_ON = 4


@showing_options
def regress(
    cohort: CohortSource,
    *,
    target: str,
    visits: str | None = None,
    visit_time: str | None = None,
    learners: Names = LEARNERS,
    rfe: bool = False,
    bag_size: int | None = None,
    max_bags: int | None = None,
    weighting: str = "equal",
    **shared: Unpack[StudyOptions],
) -> Study:
    """Cross-validate each method and learner on the scans, the phenotypes and both.

    `cohort` is a Dataset from `open_cohort`, a store's path, or a table alone. The other
    parameters are the options of `voxelgram regress`; see `voxelgram regress --help`. Regions,
    embeddings and scaling are fitted afresh in every bag of every training fold. With `out`, the
    study is saved there too.
    """
    chosen = with_preset(locals(), PRESETS)
    learners = [name.casefold() for name in names(learners)]
    if not learners or set(learners) - set(LEARNERS) or weighting not in ("equal", "performance"):
        raise VoxelgramError("--learners takes rvr and svr, and --weighting equal or performance.")
    if visit_time and not visits:
        raise VoxelgramError("--visit-time goes with --visits.")
    cohorts = [cohort, chosen["holdout"]]
    if visits:
        opened = (
            own if own is None else open_cohort(own, id_column=chosen["id_column"])
            for own in cohorts
        )
        cohorts = [
            own if own is None else at_baseline(own, target, visits, visit_time) for own in opened
        ]
    design = Design.of(chosen, *cohorts)
    sample, n = design.sample, design.sample.n_training
    y = require_numbers(sample.column(target), " For classes, use classify.")
    if np.ptp(y[:n]) == 0:
        raise VoxelgramError(f"Every subject has {target} = {y[0]:g}: nothing to predict.")
    strata = rankdata(y[:n], "min") * STRATA // (n + 1)
    splits = design.folds(strata)
    if min(len(splits.train(fold)) for fold in range(len(splits))) < FEWEST_TO_TRAIN_ON:
        raise VoxelgramError(f"Each fold needs at least {FEWEST_TO_TRAIN_ON} scans to train on.")
    offered = []
    if origin := sample.origin:
        are_images = origin.tissues and not origin.grid.parts
        offered = ["regions", *GRAM_METHODS] if are_images else list(GRAM_METHODS)
        if "regions" in names(shared.get("methods")):
            origin.grid.require_voxels("The method regions")
        if chosen["smooth_fwhm"] is None and are_images:
            chosen["smooth_fwhm"] = SMOOTH_FWHM
    rows = choose_rows(shared.get("methods"), chosen["methods"], offered, design.rivals, learners)
    reading = f"numbers from {y.min():g} to {y.max():g}"
    return conduct(
        design, strata, list(rows), reading, Regression(design, y, rows).evaluate, shared
    )
