"""From a study's options to its signal pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from rich.console import Console

from voxelgram.cache import key_of
from voxelgram.cluster import Cluster
from voxelgram.cohort.origin import Origin
from voxelgram.cohort.scan import StoredScan
from voxelgram.errors import VoxelgramError, listing
from voxelgram.report.findings import Map
from voxelgram.signal import masking
from voxelgram.signal.intensity import check_normalization
from voxelgram.signal.pipeline import Pipeline, common_trs
from voxelgram.signal.space import Resampling
from voxelgram.signal.timing import TimeGrid
from voxelgram.study.options import Names, names
from voxelgram.study.sample import Sample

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


def plan_pipeline(sample: Sample, options: SignalOptions, cluster: Cluster) -> Pipeline:
    """The mask and the time grid come from the training cohort, and use no labels."""
    origin, n_training = sample.origin, sample.n_training
    assert origin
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
    if mask is None:
        mask = masking.coarsen_mask(_brain(sample.mask_scans, cluster), space)
    return Pipeline(space, mask, time, normalize, common_trs(origin.scans[:n_training]))


def _brain(scans: Sequence[StoredScan], cluster: Cluster) -> np.ndarray:
    key = key_of("brain", sorted(scan.digest for scan in scans))
    if (brain := cluster.cache.get(key)) is None:
        brain = masking.majority(cluster.compute(masking.stored_votes(scans), "Finding the brain"))
        cluster.cache.put(key, brain)
    return brain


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
    facts: dict[str, object] = {pipeline.space.source.unit: int(pipeline.mask.sum())}
    if time := pipeline.time:
        facts |= {"duration": time.duration, "sample_period": time.period}
        facts |= {"time_points": len(time.times), "normalize": pipeline.normalize}
    console.print("Signal: " + ", ".join(f"{k.replace('_', ' ')} {v}" for k, v in facts.items()))
    return facts


def as_images(maps: Mapping[str, np.ndarray], pipeline: Pipeline, origin: Origin) -> dict[str, Map]:
    """From values for the mask's voxels, each with its tissues in turn, to the input's grid."""
    endings = [f"_{(origin.tissues or [])[i]}" for i in pipeline.tissues] or [""]
    images = {}
    for name, values in maps.items():
        for ending, own in zip(endings, values.reshape(-1, len(endings)).T, strict=True):
            volume = np.zeros(pipeline.mask.shape, np.float32)
            volume[pipeline.mask] = own
            images[name + ending] = as_map(volume, pipeline)
    return images


def as_map(volume: np.ndarray, pipeline: Pipeline) -> Map:
    grid = pipeline.space.source
    if grid.parts:
        return pd.Series(volume.ravel(), pd.Index(grid.names, name="region"))
    return nib.Nifti1Image(pipeline.space.on_source(volume), grid.affine)
