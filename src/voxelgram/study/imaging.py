"""From a study's scans to the Gram matrices that all its folds and methods share."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed
from rich.console import Console

from voxelgram.cluster import Cluster, one_blas_thread
from voxelgram.cohort.origin import Origin
from voxelgram.errors import VoxelgramError, listing
from voxelgram.learn.pca import principal_axes
from voxelgram.reduce.gram import grams, require_room
from voxelgram.reduce.products import Views
from voxelgram.reduce.survey import Moments, survey
from voxelgram.signal import masking
from voxelgram.signal.intensity import check_normalization
from voxelgram.signal.pipeline import Pipeline, common_trs
from voxelgram.signal.space import Resampling
from voxelgram.signal.timing import TimeGrid
from voxelgram.study.folds import Folds
from voxelgram.study.options import Names, names

SHORT_SCAN = 0.4  # of the median length


@dataclass(frozen=True)
class SignalOptions:
    average: int
    smooth_fwhm: float | None
    mask: masking.MaskSource
    normalize: str | None
    duration: float | None
    sample_period: float | None
    tissues: Names

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "SignalOptions":
        return cls(**{field.name: settings[field.name] for field in fields(cls)})


def plan_pipeline(
    origin: Origin, n_training: int, options: SignalOptions, cluster: Cluster
) -> Pipeline:
    """The mask and the time grid come from the training cohort, and use no labels."""
    space = Resampling(origin.grid, options.average, options.smooth_fwhm or 0)
    mask = None if options.mask is None else masking.given_mask(options.mask, space)
    if origin.tissues:
        if options.normalize not in (None, "none") or options.duration or options.sample_period:
            raise VoxelgramError("--normalize, --duration and --sample-period are for 4D series.")
        mask = np.ones(space.grid.shape, bool) if mask is None else mask
        return Pipeline(
            space, mask, tissues=_tissue_positions(names(options.tissues), origin.tissues)
        )
    if options.tissues:
        raise VoxelgramError("--tissues is for 3D maps, and this store holds 4D series.")
    normalize = options.normalize or "zn2"
    check_normalization(normalize)
    time = _time_grid(origin, n_training, options)
    training = origin.scans[:n_training]
    if mask is None:
        votes = cluster.compute(masking.stored_votes(training), "Finding the brain")
        mask = masking.coarsen_mask(masking.majority(votes), space)
    return Pipeline(space, mask, time, normalize, common_trs(training))


def _tissue_positions(wanted: Sequence[str], tissues: list[str]) -> tuple[int, ...]:
    folded = [tissue.casefold() for tissue in tissues]
    if unknown := [name for name in wanted if name.casefold() not in folded]:
        raise VoxelgramError(f"No tissue {listing(unknown)}. The store has {listing(tissues)}.")
    return tuple(sorted({folded.index(name.casefold()) for name in wanted or tissues}))


def _time_grid(origin: Origin, n_training: int, options: SignalOptions) -> TimeGrid:
    labels = [scan.name for scan in origin.scans]
    trs = [scan.tr for scan in origin.scans if scan.tr]
    lengths = [scan.shape[-1] for scan in origin.scans]
    seconds = np.multiply(trs, lengths)[:n_training]
    usual = np.median(seconds)
    if options.duration is None and len(short := np.flatnonzero(seconds < SHORT_SCAN * usual)):
        raise VoxelgramError(
            f"Most scans last about {usual:g} s, but all would be cut to the "
            f"{seconds.min():g} s of {listing(labels[i] for i in short)}. Leave those out with "
            f'--where "n_volumes * tr > {seconds[short].max():g}", or accept it with --duration.'
        )
    time = TimeGrid.common(
        trs[:n_training], lengths[:n_training], options.duration, options.sample_period
    )
    time.require_long_enough(labels, trs, lengths)
    return time


def describe(pipeline: Pipeline, console: Console) -> dict[str, object]:
    """Say, and return, what the defaults came to."""
    facts: dict[str, object] = {"voxels": int(pipeline.mask.sum())}
    if time := pipeline.time:
        facts |= {"duration": time.duration, "sample_period": time.period}
        facts |= {"time_points": len(time.times), "normalize": pipeline.normalize}
    console.print("Signal: " + ", ".join(f"{k.replace('_', ' ')} {v}" for k, v in facts.items()))
    return facts


def summarize(
    origin: Origin,
    pipeline: Pipeline,
    folds: Folds,
    whole: Collection[str],
    projected: Collection[str],
    components: float,
    cluster: Cluster,
) -> tuple[Delayed, dict[str, list[int]]]:
    """The `Grams` of the `whole` domains, and of each fold's PCA-t of the `projected` ones.

    Also returns how many components each fold kept.
    """
    scans, resources = origin.scans, cluster.resources
    require_room(len(scans), len(whole) + len(projected) * len(folds), resources)
    cells = folds.of_row if projected else np.zeros(len(scans), int)
    surveyed = survey(pipeline, scans, cells, sorted(projected), resources)
    first_pass = dask.delayed((surveyed.statistics, surveyed.moments))
    if surveyed.steps:
        (first_pass,) = cluster.persist([first_pass], surveyed.steps, "Surveying scans")
    projections = {}
    if projected:
        trained_on = int(folds.of_row[: folds.n_training].max()) + 1
        task = dask.delayed(temporal_components)
        found = [
            task(first_pass[1], trained_on, i, sorted(projected), components)
            for i in range(len(folds))
        ]
        axes = cluster.compute(found, "PCA-t")
        projections = {domain: [own[domain] for own in axes] for domain in projected}
    result, steps = grams(
        pipeline, scans, first_pass[0], Views(sorted(whole), projections), resources
    )
    counts = {domain: [own.shape[1] for own in sets] for domain, sets in projections.items()}
    return cluster.persist([result], steps, "Gram matrices")[0], counts


@one_blas_thread()
def temporal_components(
    moments: list[Moments], trained_on: int, fold: int, domains: list[str], keep: float
) -> dict[str, np.ndarray]:
    first, *others = (cell for i, cell in enumerate(moments[:trained_on]) if i != fold)
    training = sum(others, first)
    return {domain: principal_axes(training.covariance(domain), keep)[0] for domain in domains}
