"""A small simulated study, from NIfTI files to results."""

import tempfile
from pathlib import Path
from typing import Unpack

from voxelgram.cluster import ClusterOptions
from voxelgram.cohort.ingest import ingest
from voxelgram.simulate.fmri import simulate_fmri
from voxelgram.study.classify import classify
from voxelgram.study.results import Study


def demo(out: str | Path = "voxelgram-demo", **where_to_run: Unpack[ClusterOptions]) -> list[Study]:
    """Keep the results in `out`. The simulated scans are deleted."""
    with tempfile.TemporaryDirectory() as scratch:
        scans = simulate_fmri(Path(scratch, "scans"), shape=(14, 16, 12), **where_to_run)
        table, store = scans / "participants.tsv", Path(scratch, "fmri.zarr")
        study = classify(
            ingest(scans, table=table, out=store, **where_to_run),
            target="diagnosis",
            control="control",
            phenotypes=["age", "sex", "iq"],
            site="site",
            out=Path(out, "classify"),
            **where_to_run,
        )
    return [study]
