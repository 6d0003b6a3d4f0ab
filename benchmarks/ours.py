"""voxelgram's side of each comparison. Starting its cluster counts in its time."""

import dask_ml.model_selection  # noqa: F401 (imports are outside the clock, on both sides)
import numpy as np

from benchmarks.cohorts import paper_mask
from voxelgram import classify, gram, ingest, open_cohort, predict, regress
from voxelgram.cluster import connect
from voxelgram.reduce.survey import SERIES
from voxelgram.signal import apply_mask, resample
from voxelgram.study.folds import Folds
from voxelgram.study.imaging import SignalOptions, plan_pipeline
from voxelgram.study.sample import draw_sample
from voxelgram.study.summaries import Summaries

STUDY = {"target": "diagnosis", "control": "control", "duration": 185, "quiet": True}


def study(store, options):
    found = classify(store, **{**STUDY, **options}).predictions.query("method != 'baseline'")
    return found.astype({"fold": int})


def series_gram(store):
    series = resample(open_cohort(store)["bold"], duration=185)
    return gram(apply_mask(series, paper_mask())).values


def temporal_axes(store, folds):
    sample = draw_sample(store, None, "diagnosis", [], None, None)
    splits = Folds(folds, list(map(str, np.unique(folds))), np.arange(len(folds)), len(folds))
    options = SignalOptions(1, 0, paper_mask(), None, 185, None, None)
    with connect(quiet=True, cache="none") as cluster:
        pipeline = plan_pipeline(sample, options, cluster)
        summaries = Summaries(sample.origin.scans, pipeline, splits, [], [SERIES], cluster)
        return summaries.temporal_axes(0.99)[0][SERIES]


def read_scans(scans, out):
    return ingest(scans, out=out, quiet=True).attrs["store"]


def scores(store, options):
    return regress(store, target="score", quiet=True, **options).predictions


def predictions(results, store):
    return predict(results, store, quiet=True)
