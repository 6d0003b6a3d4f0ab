"""Preprocess a raw BIDS folder, a scan to a task, and skip what is already done."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Unpack

import dask
import pandas as pd
from rich.console import Console

from voxelgram.cache import key_of
from voxelgram.cluster import Cluster, ClusterOptions, connect
from voxelgram.cohort.images import NotFetched, read_header
from voxelgram.cohort.location import local
from voxelgram.cohort.names import entities, stem
from voxelgram.cohort.sidecars import Sidecars
from voxelgram.errors import VoxelgramError, listing
from voxelgram.files import is_unused, locked, remove_partial, write_whole
from voxelgram.preprocessing.anatomy import load_template
from voxelgram.preprocessing.jobs import (
    DESCRIPTION,
    RECORD,
    Job,
    Settings,
    flag_outdated,
    give_up,
    preprocess_series,
    preprocess_t1,
    require_head,
)
from voxelgram.preprocessing.layout import Scan, alike_in, find_raw
from voxelgram.preprocessing.page import write_page
from voxelgram.preprocessing.quality import Record
from voxelgram.preprocessing.template import BUNDLED_SPACE
from voxelgram.reduce.graphs import constant

EXTRA = ("dipy", "nilearn")


def preprocess(
    bids: str | Path,
    *,
    out: str | Path,
    template: str | Path | None = None,
    select: Mapping[str, str] | None = None,
    anat_only: bool = False,
    tr: float | None = None,
    bold_mm: float = 3.0,
    map_mm: float = 2.0,
    smooth_fwhm: float = 8.0,
    **where_to_run: Unpack[ClusterOptions],
) -> pd.DataFrame:
    """Write a raw BIDS folder's series and tissue density maps in template space to `out`.

    Returns a row for each scan in `out`, worst first, with its `status`: `failed`, `flagged` or
    `ok`. `out/qc.html` shows them. Running it again does only what is new, changed or failed.

    Parameters
    ----------
    template
        A T1 image, with or without its skull, in place of ICBM 2009a.
    select
        BIDS entities that choose among the scans, such as `{"task": "rest"}`.
    tr
        The repetition time of every series in seconds, in place of sidecars and headers.
    bold_mm, map_mm
        The voxel size of the series and of the maps that are written.
    smooth_fwhm
        Of the series, in mm. Maps are left for the study to smooth.
    """
    if missing := [name for name in EXTRA if not find_spec(name)]:
        raise VoxelgramError(
            f"preprocess needs {' and '.join(missing)}. In voxelgram's folder, run: "
            'pip install ".[preprocess]"'
        )
    if not (1 <= bold_mm <= 12 and 1 <= map_mm <= 12 and 0 <= smooth_fwhm <= 100):
        raise VoxelgramError("--bold-mm and --map-mm take 1 to 12, and --smooth-fwhm 0 to 100.")
    out, template = local(out), local(template) if template else None
    scans = find_raw(local(bids), out, select or {})
    scans = {scan: t1 for scan, t1 in scans.items() if scan == t1 or not anat_only}
    settings = Settings(_space(template), float(bold_mm), float(map_mm), float(smooth_fwhm))
    description = _description(out, settings, template)
    with locked(out, "preprocess"), connect(**where_to_run) as cluster:
        write_whole(out / DESCRIPTION, json.dumps(description, indent=2).encode())
        _run(_jobs(scans, settings, tr, cluster), template, cluster)
        remove_partial(out)
        records = sorted(_current_records(local(bids), out, cluster.console), key=Record.rank)
        table = write_page(out, records)
        if notes := [f"{own.scan} {own.status}: {own.problem}" for own in records if own.problem]:
            cluster.console.print(listing(notes, 20, "\n"))
    return table


def _current_records(bids: Path, out: Path, console: Console) -> Iterator[Record]:
    """A raw scan that was withdrawn or renamed must not live on among the derivatives."""
    for path in sorted(out.glob(f"sub-*/figures/*{RECORD}")):
        if not (record := Record.load(path)):
            continue
        scan = Scan(Path(record.scan), out, Path(record.subject))
        present = alike_in(bids, scan)
        # With none left, the raw scans may have been archived, or lie in another BIDS folder.
        if scan.name in present or not (present or record.error):
            yield record
        else:
            flag_outdated(scan)
            path.unlink()
            console.print(f"{scan.name} is no longer in {bids}, so ingest will leave it out.")


def _space(template: Path | None) -> str:
    if not template:
        return BUNDLED_SPACE
    require_head(read_header(template))
    return re.sub("[^a-zA-Z0-9]", "", entities(template).get("tpl", stem(template))) or "custom"


def _description(out: Path, settings: Settings, template: Path | None) -> dict:
    """Refuses a folder that holds anything else, since one cohort must be made one way."""
    used = asdict(settings)
    if template:
        used["template"] = hashlib.sha256(read_header(template).read().tobytes()).hexdigest()[:16]
    if not is_unused(out):
        try:
            earlier = json.loads((out / DESCRIPTION).read_bytes())["VoxelgramSettings"]
        except (OSError, ValueError, KeyError, TypeError):
            raise VoxelgramError(f"{out} holds other files. Choose another --out.") from None
        if earlier != used:
            was = listing(f"{key} {own}" for key, own in earlier.items() if own != used.get(key))
            raise VoxelgramError(f"{out} was made with {was}. Use that, or another --out.")
    return {
        "Name": "voxelgram preprocess",
        "BIDSVersion": "1.9.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "voxelgram", "Version": version("voxelgram")}],
        "VoxelgramSettings": used,
    }


def _jobs(
    scans: Mapping[Scan, Scan | None], settings: Settings, given_tr: float | None, cluster: Cluster
) -> dict[Scan, Job | Record]:
    """Each scan's job, or its record if it is done or its header is wrong. T1s come first."""
    found: dict[Scan, Job | Record] = {}
    sidecars = Sidecars()
    for scan, t1 in scans.items():
        record = Record.load(scan.figure(RECORD))
        done = record if record and record.is_complete(scan.out) else None
        given = record.given_tr if record and given_tr is None else given_tr
        try:
            header, tr = read_header(scan.path), None
            require_head(header)
            if scan != t1:
                if header.volumes < 2:
                    raise VoxelgramError(f"{scan.path} has one volume; expected a series.")
                tr = sidecars.repetition_time(scan.path, header.tr, given)
        except VoxelgramError as error:
            is_dropped = isinstance(error, NotFetched)  # as DataLad's users do, to make room
            found[scan] = done if done and is_dropped else give_up(scan, str(error))
            continue
        stat, before = header.data_path.stat(), found[t1].key if t1 and scan != t1 else None
        key = key_of(stat.st_size, stat.st_mtime_ns, tr, before)
        if done and done.key == key:
            found[scan] = done
        else:
            found[scan] = Job(scan, t1, key, header, tr, given, settings, cluster.resources)
    return found


def _run(jobs: Mapping[Scan, Job | Record], template: Path | None, cluster: Cluster) -> None:
    standard, tasks = dask.delayed(load_template)(template), {}
    for scan, job in jobs.items():
        if isinstance(job, Job) and scan == job.t1:
            tasks[scan] = dask.delayed(preprocess_t1)(constant(job), standard)
        elif isinstance(job, Job):
            t1 = job.t1 and tasks.get(job.t1, constant(jobs[job.t1]))
            tasks[scan] = dask.delayed(preprocess_series)(constant(job), standard, t1)
    if done := sum(isinstance(own, Record) and not own.error for own in jobs.values()):
        cluster.console.print(f"{done} of {len(jobs)} scans were already done.")
    if tasks:
        cluster.compute(list(tasks.values()), "Preprocessing")
