"""Two small simulated studies, from NIfTI files to results."""

import tempfile
from pathlib import Path
from typing import Unpack

from voxelgram.cluster import ClusterOptions
from voxelgram.cohort.ingest import ingest
from voxelgram.simulate.atrophy import simulate_atrophy
from voxelgram.simulate.fmri import simulate_fmri
from voxelgram.study.classify import classify
from voxelgram.study.regress import regress
from voxelgram.study.results import Study


def demo(out: str | Path = "voxelgram-demo", **where_to_run: Unpack[ClusterOptions]) -> list[Study]:
    """Keep the results in `out`. The simulated scans are deleted."""
    with tempfile.TemporaryDirectory() as scratch:
        scans = simulate_fmri(Path(scratch, "scans"), shape=(14, 16, 12), **where_to_run)
        table, store = scans / "participants.tsv", Path(scratch, "fmri.zarr")
        diagnosis = classify(
            ingest(scans, table=table, out=store, **where_to_run),
            target="diagnosis",
            control="control",
            phenotypes=["age", "sex", "iq"],
            site="site",
            out=Path(out, "classify"),
            **where_to_run,
        )
        maps = simulate_atrophy(Path(scratch, "atrophy.zarr"), **where_to_run)
        score = regress(maps, target="score", folds=5, out=Path(out, "regress"), **where_to_run)
    return [diagnosis, score]
