"""The rows of a regression study, and one fold's bagged fits of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from voxelgram.cluster import one_blas_thread
from voxelgram.learn.combat import harmonize
from voxelgram.learn.confounds import DistanceCleaner, FeatureCleaner
from voxelgram.learn.embedding import fit_embedding
from voxelgram.learn.ensemble import Inputs, fit_ensemble
from voxelgram.learn.phenotypes import Phenotypes
from voxelgram.learn.regions import select_regions
from voxelgram.study.folds import Folds
from voxelgram.study.predictors import BagFeatures, Regressor, with_phenotypes
from voxelgram.study.regions import Labels, paint
from voxelgram.study.tables import Row

GRAM_METHODS = ("pca", "lda", "isomap", "voxels")
LEARNERS = ("rvr", "svr")


@dataclass(frozen=True)
class Problem:
    """All that the fits need, but for what comes from the scans."""

    y: np.ndarray
    folds: Folds
    bags: Sequence[tuple[np.ndarray, np.ndarray]]  # each fold's members, and who they leave out
    tables: dict[str, Phenotypes]
    rival: str | None  # the table that `both` adds to the scans
    sites: np.ndarray | None  # to harmonise
    rows: Sequence[Row]
    saved: Sequence[Row]  # whose last fit may become the saved model
    weighting: str
    rfe: bool


@dataclass(frozen=True)
class FoldFit:
    predicted: np.ndarray
    sd: np.ndarray
    error: float = np.nan  # on the subjects that the bags left out
    settings: dict[str, object] = field(default_factory=dict)
    width_errors: dict[float, float] = field(default_factory=dict)
    regressor: Regressor | None = None


def _fit_rows(
    problem: Problem, fold: int, method: str, bags: list[BagFeatures], images: list[Inputs]
) -> dict[Row, FoldFit]:
    """Every row of `method`, which share each bag's imaging features."""
    members, left_out = problem.bags[fold]
    test = problem.folds.test(fold)
    y = problem.y.copy()
    y[test] = np.nan  # so that any use of them would show
    fits = {}
    for row in (row for row in problem.rows if row.method == method):
        role = {"phenotypes": method, "both": problem.rival}.get(row.inputs)
        table = problem.tables[role] if role else None
        scalers = [table.scaler(np.flatnonzero(bag)) for bag in members] if table else []
        inputs = with_phenotypes(images, scalers, table.values if table else None)
        ensemble = fit_ensemble(
            inputs, y, members, left_out, learner=row.learner, weighting=problem.weighting
        )
        chosen = ensemble.settings
        settings = {
            "chose": f"{method} {row.learner}",
            "vectors": ensemble.n_vectors,
            "width": chosen.width,
        }
        if row.learner == "svr":
            settings |= {"C": chosen.C, "epsilon": chosen.epsilon}
        if row.inputs == "both":
            settings["phenotype_weight"] = chosen.phenotype_weight
        mean, sd = ensemble.predict([x.take(test) for x in inputs])
        regressor = Regressor(row, ensemble, bags, role, scalers)
        fits[row] = FoldFit(
            mean, sd, ensemble.errors[chosen], settings, ensemble.width_errors, regressor
        )
    return fits


def _kept(
    problem: Problem, fold: int, fits: dict[Row, FoldFit], regions: tuple | None = None
) -> dict[Row, FoldFit]:
    """Only what may be saved travels back with its fitted model."""
    saved = problem.saved if fold == len(problem.folds) - 1 else ()
    return {
        row: replace(
            fit,
            regressor=replace(fit.regressor, regions=regions)
            if fit.regressor and row in saved
            else None,
        )
        for row, fit in fits.items()
    }


@one_blas_thread()
def fit_method(
    problem: Problem, fold: int, method: str, distances: np.ndarray | None
) -> dict[Row, FoldFit]:
    """A method that needs only the squared distances between scans, or no scans at all."""
    confounds, bags, images = problem.tables.get("confounds"), [], []
    for members in problem.bags[fold][0]:
        if distances is None:
            images.append(Inputs())
            continue
        train = np.flatnonzero(members)
        bag = BagFeatures(
            members,
            DistanceCleaner.fit(distances[:, train], confounds, train) if confounds else None,
        )
        cleaned = bag.cleaned(distances, confounds.values if confounds else None)
        if method != "voxels":
            bag = replace(bag, reducer=fit_embedding(method, cleaned, problem.y, members))
        bags.append(bag)
        images.append(bag.inputs(cleaned))
    return _kept(problem, fold, _fit_rows(problem, fold, method, bags, images))


@one_blas_thread()
def fit_regions(
    problem: Problem,
    fold: int,
    sums: np.ndarray,
    labels: Labels,
    positions: list[np.ndarray],
    shape: tuple[int, ...],
) -> tuple[dict[Row, FoldFit], np.ndarray]:
    """Also the fold's maps: the selection frequency, then each learner's direction."""
    confounds, bags, images, columns = problem.tables.get("confounds"), [], [], []
    for own, members in zip(sums, problem.bags[fold][0], strict=True):
        train = np.flatnonzero(members)
        own = own if problem.sites is None else harmonize(own, problem.sites, train)
        bag = BagFeatures(members, FeatureCleaner.fit(own, confounds, train) if confounds else None)
        cleaned = bag.cleaned(own, confounds.values if confounds else None)
        selection = select_regions(cleaned[members], problem.y[members], rfe=problem.rfe)
        bags.append(replace(bag, reducer=selection))
        images.append(bags[-1].inputs(cleaned))
        columns.append(selection.columns)
    fits = _fit_rows(problem, fold, "regions", bags, images)
    drawn = [fit.regressor for row, fit in fits.items() if row.inputs == "imaging"]
    directions = [regressor.ensemble.directions for regressor in drawn if regressor]
    values = np.zeros((1 + len(directions), len(sums), sums.shape[2]))
    for i, chosen in enumerate(columns):
        values[0, i, chosen] = 1
        values[1:, i, chosen] = [own[i] for own in directions]
    regions = None
    if problem.saved and fold == len(problem.folds) - 1:
        joined = np.concatenate(labels, axis=1)
        used = np.flatnonzero(joined.any(axis=0))
        regions = np.concatenate(positions)[used], joined[:, used]
    return _kept(problem, fold, fits, regions), paint(values, labels, positions, shape)
