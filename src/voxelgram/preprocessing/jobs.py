"""One scan's work, from its raw file to its derivatives and its record."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np

from voxelgram.cluster import Resources, one_blas_thread
from voxelgram.cohort.images import Header, write_image
from voxelgram.cohort.location import require_visible
from voxelgram.cohort.sidecars import FLAGS
from voxelgram.errors import VoxelgramError
from voxelgram.files import write_whole
from voxelgram.preprocessing import pictures
from voxelgram.preprocessing.anatomy import Anatomy
from voxelgram.preprocessing.functional import coregister, resample
from voxelgram.preprocessing.layout import Scan
from voxelgram.preprocessing.motion import Motion, Series
from voxelgram.preprocessing.quality import Record, flags_of
from voxelgram.preprocessing.template import Template
from voxelgram.preprocessing.tissues import TISSUES
from voxelgram.preprocessing.volume import Volume, centres
from voxelgram.preprocessing.warp import Warp

DESCRIPTION = "dataset_description.json"
RECORD, PICTURE = "_qc.json", "_qc.png"
OUTDATED = "it is from an earlier run, and its raw scan is now gone or fails"
HEAD_MM = (100, 600)  # the longest side of any field of view that holds one
BASE_BYTES, BYTES_PER_T1_VOXEL, BYTES_PER_MAP_VOXEL = 300 * 2**20, 50, 100


@dataclass(frozen=True)
class Settings:
    space: str
    bold_mm: float
    map_mm: float
    smooth_fwhm: float


@dataclass(frozen=True)
class Job:
    scan: Scan
    t1: Scan | None
    key: str
    header: Header
    tr: float | None
    given_tr: float | None
    settings: Settings
    resources: Resources

    def in_space(self, mm: float, ending: str) -> Path:
        resolution = f"{mm:g}".replace(".", "p")
        return self.scan.derived(f"space-{self.settings.space}_res-{resolution}_{ending}")

    def anatomical(self, ending: str) -> Path:
        assert self.t1
        return self.t1.derived(ending)

    @property
    def warp_file(self) -> Path:
        return self.anatomical(f"from-T1w_to-{self.settings.space}_mode-image_xfm.nii.gz")

    @property
    def tissue_files(self) -> list[Path]:
        return [self.anatomical(f"label-{tissue}_probseg.nii.gz") for tissue in TISSUES]


Files = dict[Path, bytes | nib.Nifti1Image]  # written in order: a sidecar before its image


def preprocess_t1(job: Job, template: Template) -> Record:
    size = BYTES_PER_T1_VOXEL * math.prod(job.header.grid.shape)
    size += BYTES_PER_MAP_VOXEL * math.prod(template.grid(job.settings.map_mm).shape)
    return _recorded(job, partial(_t1_files, job, template), size, "raise --map-mm")


def preprocess_series(job: Job, template: Template, t1: Record | None) -> Record:
    written = 4 * job.header.volumes * math.prod(template.grid(job.settings.bold_mm).shape)
    size = job.header.size + 3 * written  # as an array, as a file's bytes, and compressed
    return _recorded(job, partial(_series_files, job, template, t1), size, "raise --bold-mm")


def give_up(scan: Scan, error: str) -> Record:
    names = [path.relative_to(scan.out).as_posix() for path in _earlier_files(scan)]
    record = _note_failure(scan, error, names)
    flag_outdated(scan)
    return record


def flag_outdated(scan: Scan) -> None:
    """Files of an earlier run may be of another scan, or the only good copy, so they stay."""
    for sidecar in (path for path in _earlier_files(scan) if path.suffix == ".json"):
        with suppress(ValueError):  # ingest refuses a damaged one
            fields = json.loads(sidecar.read_bytes()) | {FLAGS: [OUTDATED]}
            write_whole(sidecar, json.dumps(fields, indent=2).encode())


def _make_way(scan: Scan, names: Iterable[str]) -> None:
    """So that an interrupted run never leaves old files among new ones."""
    for path in reversed(_earlier_files(scan)):
        path.unlink()
    _note_failure(scan, "The run was interrupted.", names)


def _note_failure(scan: Scan, error: str, names: Iterable[str]) -> Record:
    earlier = Record.load(scan.figure(RECORD))
    record = Record(scan.subject, scan.name, "", error=error, files=dict.fromkeys(names, 0))
    record.given_tr = earlier.given_tr if earlier else None
    record.save(scan.figure(RECORD))
    return record


def _earlier_files(scan: Scan) -> list[Path]:
    record = Record.load(scan.figure(RECORD))
    names = record.files if record else []
    own = (scan.out / n for n in names if n.startswith(f"{scan.subject}/") and ".." not in n)
    return list(filter(Path.is_file, own))


@one_blas_thread()
def _recorded(job: Job, work: Callable[[Record], Files], size: int, mend: str) -> Record:
    scan, record = job.scan, Record(job.scan.subject, job.scan.name, job.key, given_tr=job.given_tr)
    require_visible(str(scan.out), DESCRIPTION)
    with ExitStack() as stack:
        try:
            stack.enter_context(job.resources.reserve(BASE_BYTES + size, "this scan", mend))
            files = {
                path.relative_to(scan.out).as_posix(): own for path, own in work(record).items()
            }
        except Exception as error:  # whatever one scan does, the others finish
            return give_up(scan, str(error) if isinstance(error, VoxelgramError) else repr(error))
        _make_way(scan, files)
        (scan.out / scan.folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            if isinstance(content, bytes):
                write_whole(scan.out / name, content)
            else:
                write_image(scan.out / name, content, job.tr)
            record.files[name] = (scan.out / name).stat().st_size
    record.save(scan.figure(RECORD))
    return record


def require_head(header: Header) -> None:
    longest = max(header.grid.shape * header.grid.voxel_mm)
    if min(header.grid.shape) < 4 or not HEAD_MM[0] <= longest <= HEAD_MM[1]:
        raise VoxelgramError(
            f"{header.path} has {header.grid}, which is not the size of a head. "
            "Mend the voxel sizes in its header."
        )


def _t1_files(job: Job, template: Template, record: Record) -> Files:
    t1, mm = Volume.read(job.scan.path), job.settings.map_mm
    anatomy, grid = Anatomy.of(t1, template), template.grid(mm)
    forward, (densities, least_stretch) = anatomy.registration.forward, anatomy.densities(grid)
    record.measures = {
        "template_match": anatomy.match(template),
        "least_stretch": least_stretch,
        "coverage": float(t1.sees(forward(template.brain.bright_points())).mean()),
    }
    for tissue, own in zip(TISSUES, anatomy.tissues, strict=True):
        record.measures[f"{tissue}_ml"] = float(own.values.sum(dtype=float)) * own.voxel_ml
    record.flags = flags_of(record.measures)

    points = pictures.slice_points(template.bounds)
    places, outlines = forward(points), (template.brain.at(points), template.priors[1].at(points))
    rows = pictures.outlined(t1.at(places), *outlines), pictures.painted(anatomy.tissues, places)
    files: Files = {
        job.scan.figure(PICTURE): pictures.as_png(*rows),
        job.warp_file: forward.to_image(),
        job.scan.derived("desc-brain_mask.nii.gz"): anatomy.brain.to_image(np.uint8),
        job.scan.derived("desc-preproc_T1w.nii.gz"): anatomy.corrected.to_image(),
        **{p: own.to_image() for p, own in zip(job.tissue_files, anatomy.tissues, strict=True)},
    }
    standard = {"desc-preproc_T1w": anatomy.warped(anatomy.corrected, grid)}
    for tissue, own in zip(TISSUES, densities, strict=True):
        standard[f"label-{tissue}_desc-modulated_probseg"] = own
    for ending, own in standard.items():
        files[job.in_space(mm, f"{ending}.json")] = _sidecar(record, mm)
        files[job.in_space(mm, f"{ending}.nii.gz")] = own.to_image()
    return files


def _series_files(job: Job, template: Template, t1: Record | None, record: Record) -> Files:
    if not t1 or t1.error:
        raise VoxelgramError("Its T1 failed." if t1 else "Its subject has no T1w scan.")
    header, mm, fwhm = job.header, job.settings.bold_mm, job.settings.smooth_fwhm
    grid = template.grid(mm)
    series = Series(header.read(), header.grid.affine, header.slope, header.intercept)
    motion, tissues = Motion.of(series), list(map(Volume.read, job.tissue_files))
    forward, reference = Warp.read(job.warp_file), series[motion.reference]
    to_series, match = coregister(reference, tissues)
    values, seen = resample(series, motion.matrices @ to_series, forward(centres(grid)), grid, fwhm)
    table = motion.table()
    record.measures = {
        "t1_match": match,
        "coverage": float(seen[template.brain.at(centres(grid)) > 0.5].mean()),
        "mean_fd": float(table["framewise_displacement"].mean()),
        "max_fd": float(table["framewise_displacement"].max()),
    }
    # A T1 that is cut short still gives a warp for the rest.
    record.flags = flags_of(t1.measures | record.measures)
    record.displacement = table["framewise_displacement"].fillna(0).round(3).tolist()

    points = pictures.slice_points(template.bounds)
    places = forward(points)
    outlines = template.brain.at(points), tissues[1].at(places)
    picture = pictures.outlined(reference.at(places, to_series), *outlines)
    confounds = table.to_csv(sep="\t", index=False, na_rep="n/a", float_format="%.6g")
    facts = {"RepetitionTime": job.tr, "SmoothingFWHM": fwhm, "SliceTimingCorrected": False}
    return {
        job.scan.figure(PICTURE): pictures.as_png(picture),
        job.scan.derived("desc-confounds_timeseries.tsv"): confounds.encode(),
        job.in_space(mm, "desc-preproc_bold.json"): _sidecar(
            record, mm, **facts, SkullStripped=False
        ),
        job.in_space(mm, "desc-preproc_bold.nii.gz"): nib.Nifti1Image(values, grid.affine),
    }


def _sidecar(record: Record, mm: float, **facts: object) -> bytes:
    fields = {"Resolution": f"{mm:g} mm", "SkullStripped": True, **facts, FLAGS: record.flags}
    return json.dumps(fields, indent=2).encode()
