"""Write a simulated cohort as NIfTI files or straight into a store."""

from functools import partial
from pathlib import Path
from typing import Protocol, Unpack

import dask
import nibabel as nib
import numpy as np
import pandas as pd

from voxelgram.cluster import ClusterOptions, connect
from voxelgram.cohort.grid import Grid
from voxelgram.cohort.images import write_image
from voxelgram.cohort.location import local
from voxelgram.cohort.manifest import Entry, Manifest
from voxelgram.cohort.scan import RawScan
from voxelgram.cohort.table import read_table
from voxelgram.cohort.writer import Incoming, add_scans
from voxelgram.errors import VoxelgramError
from voxelgram.files import locked
from voxelgram.reduce.graphs import constant


class Simulation(Protocol):
    """`table` has a row for each scan, with `participant_id`, and `TR` if the scans are series."""

    @property
    def table(self) -> pd.DataFrame: ...
    @property
    def affine(self) -> np.ndarray: ...
    @property
    def planted(self) -> np.ndarray: ...
    @property
    def tissues(self) -> tuple[str, ...]: ...
    def scan(self, row: int) -> np.ndarray: ...


def write_cohort(
    simulation: Simulation, out: str | Path, store: bool, **where_to_run: Unpack[ClusterOptions]
) -> Path:
    """A store if `store` is set or `out` ends in .zarr; else a BIDS-like folder."""
    out = local(out)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise VoxelgramError(f"{out} is not empty. Choose another --out.")
    table = simulation.table
    sessions = table["session_id"] if "session_id" in table else [None] * len(table)
    names = ["_".join(filter(None, p)) for p in zip(table["participant_id"], sessions, strict=True)]
    with connect(**where_to_run) as cluster:
        if store or out.suffix == ".zarr":
            grid = Grid(simulation.planted.shape, simulation.affine)
            manifest = Manifest(str(out), grid, sorted(simulation.tissues) or None)
            incoming = [
                Incoming(
                    name, Entry(subject, session, [["simulated"]]), partial(_raw, simulation, i)
                )
                for i, (name, subject, session) in enumerate(
                    zip(names, table["participant_id"], sessions, strict=True)
                )
            ]
            with locked(out, "ingest"):
                add_scans(manifest, incoming, read_table(table), [], cluster)
        else:
            out.mkdir(parents=True, exist_ok=True)
            shared, write = constant(simulation), dask.delayed(write_nifti)
            cluster.compute(
                [write(shared, i, out, name) for i, name in enumerate(names)], "Simulating"
            )
            planted = nib.Nifti1Image(simulation.planted.astype(np.uint8), simulation.affine)
            planted.to_filename(out / "planted.nii.gz")
            table.to_csv(out / "participants.tsv", sep="\t", index=False, na_rep="n/a")
    return out


def _raw(simulation: Simulation, row: int) -> RawScan:
    if simulation.tissues:  # a store keeps them in alphabetical order
        return RawScan(simulation.scan(row)[..., np.argsort(simulation.tissues)])
    return RawScan(simulation.scan(row), float(simulation.table["TR"].iloc[row]))


def write_nifti(simulation: Simulation, row: int, out: Path, name: str) -> None:
    raw = _raw(simulation, row)
    if raw.tr:
        files = {f"func/{name}_task-rest_bold": raw.values}
    else:
        maps = zip(sorted(simulation.tissues), np.moveaxis(raw.values, -1, 0), strict=True)
        files = {f"anat/{name}_label-{tissue}_probseg": values for tissue, values in maps}
    for file, values in files.items():
        path = out.joinpath(*name.split("_"), f"{file}.nii.gz")
        write_image(path, nib.Nifti1Image(values, simulation.affine), raw.tr)
