"""Predict a diagnosis by the methods of Sidhu et al. 2012."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from voxelgram.cohort.dataset import CohortSource
from voxelgram.errors import VoxelgramError
from voxelgram.learn.pca import check_components
from voxelgram.study.classification import Classification
from voxelgram.study.design import Design, conduct
from voxelgram.study.labels import classification_tasks, require_enough
from voxelgram.study.methods import IMAGING_METHODS, METHODS_FOR_MAPS, SVMOptions
from voxelgram.study.options import StudyOptions, choose_rows, showing_options, with_preset
from voxelgram.study.results import Study

PRESETS = {
    "sidhu2012": {
        "average": 3,
        "duration": 185.0,
        "sample_period": 0.5,
        "normalize": "zn2",
        "sigma": 150.0,
        "C": 1.0,
        "methods": list(IMAGING_METHODS),
    }
}


@showing_options
def classify(
    cohort: CohortSource,
    *,
    target: str,
    control: object | None = None,
    relabel: Mapping[Any, Any] | None = None,
    components: float = 0.99,
    st_components: float | None = None,
    sigma: float | None = None,
    C: float | None = None,
    imaging_weight: float | None = None,
    **shared: Unpack[StudyOptions],
) -> Study:
    """Cross-validate each method on the scans, the phenotypes and both, against the majority class.

    `cohort` is a Dataset from `open_cohort`, a store's path, or a table alone. The other
    parameters are the options of `voxelgram classify`; see `voxelgram classify --help`. Whichever
    of `C`, `sigma` and `imaging_weight` is not given is tuned inside each training fold. With
    `out`, the study is saved there too.
    """
    chosen = with_preset(locals(), PRESETS)
    svm = SVMOptions(
        chosen["C"], chosen["sigma"], imaging_weight, st_components, bool(chosen["preset"])
    )
    _check_numbers(svm, components)
    design = Design.of(chosen, cohort, chosen["holdout"])
    sample = design.sample
    tasks = classification_tasks(sample.column(target), relabel or {}, control)
    stratified = design.draws_folds and not chosen["groups"]
    require_enough(tasks[-1], design.folds(tasks[-1].codes), chosen["folds"] if stratified else 2)
    offered: Sequence[str] = ()
    if sample.origin:
        offered = METHODS_FOR_MAPS if sample.origin.tissues else list(IMAGING_METHODS)
    rows = choose_rows(shared.get("methods"), chosen["methods"], offered, design.rivals, ["svm"])
    sizes = (
        [f"{label} ({np.sum(codes == i)})" for i, label in enumerate(tasks[-1].classes)]
        for codes in np.split(tasks[-1].codes, [sample.n_training])
        if len(codes)
    )
    reading = "classes " + "; in the holdout ".join(map(", ".join, sizes))
    evaluate = Classification(design, tasks, rows, svm).evaluate
    return conduct(design, tasks[-1].codes, list(rows), reading, evaluate, shared)


def _check_numbers(svm: SVMOptions, components: float) -> None:
    for option, value, top in (
        ("--C", svm.C, np.inf),
        ("--sigma", svm.sigma, np.inf),
        ("--imaging-weight", svm.imaging_weight, 1),
    ):
        if value is not None and not 0 < value < top:
            raise VoxelgramError(f"{option} must lie between 0 and {top}, not at {value}.")
    for keep in (components, svm.st_components):
        if keep is not None:
            check_components(keep)
