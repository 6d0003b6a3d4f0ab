"""The simulated cohorts, each made once a run."""

from pathlib import Path

import numpy as np

import voxelgram as vg

PAPER_SHAPE, PAPER_VOXELS = (19, 22, 16), 3584


def fmri_store(scratch: Path, subjects: int = 668, shape: tuple[int, ...] = PAPER_SHAPE) -> Path:
    """A weak effect, so that the SVMs have errors to work on, as with real scans."""
    out = scratch / f"fmri-{subjects}-{'x'.join(map(str, shape))}.zarr"
    if not out.exists():
        vg.simulate_fmri(out, subjects=subjects, shape=shape, effect=0.3, quiet=True)
    return out


def paper_mask() -> np.ndarray:
    """The 3,584 voxels nearest the centre."""
    radius = np.linalg.norm((np.indices(PAPER_SHAPE).T + 0.5) / PAPER_SHAPE - 0.5, axis=-1).T
    return (radius.argsort(axis=None).argsort() < PAPER_VOXELS).reshape(PAPER_SHAPE)


def in_memory(store: Path) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Each scan as (voxels, volumes) int16, the TRs and the diagnoses."""
    from voxelgram.cohort.dataset import stored_scans

    cohort = vg.open_cohort(store)
    scans = [scan.read().reshape(-1, scan.shape[-1]) for scan in stored_scans(cohort).scans]
    return scans, cohort["tr"].values, cohort["diagnosis"].values.astype(str)
