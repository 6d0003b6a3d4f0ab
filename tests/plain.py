"""The signal steps in plain float64 NumPy, sharing no code with the product."""

import nibabel as nib
import numpy as np
from scipy.ndimage import gaussian_filter

AFFINE = np.diag([3.0, 3.0, 3.0, 1.0])


def save(path, values, tr=2.0, affine=AFFINE, unit="sec", scaling=None):
    image = nib.Nifti1Image(values, affine, dtype=values.dtype)
    image.header.set_xyzt_units("mm", unit)
    image.header["pixdim"][4] = tr
    if scaling:
        image.header.set_slope_inter(*scaling)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)
    return path


def load_folder(folder):
    images = [nib.load(path) for path in sorted(folder.rglob("*_bold.nii*"))]
    return [(image.get_fdata(), round(float(image.header["pixdim"][4]), 4)) for image in images]


def resample(series, tr, duration, period):
    times = np.arange(series.shape[-1]) * tr
    kept = times < duration - 1e-9
    grid = np.arange(int(duration / period + 1e-9)) * period
    rows = [np.interp(grid, times[kept], row[kept]) for row in series.reshape(-1, len(times))]
    return np.reshape(rows, (*series.shape[:-1], len(grid)))


def smooth(values, fwhm, mm):
    return gaussian_filter(values, [*(fwhm / np.sqrt(8 * np.log(2)) / np.array(mm)), 0])


def average(values, k):
    x, y, z = (size // k for size in values.shape[:3])
    return values[: x * k, : y * k, : z * k].reshape(x, k, y, k, z, k, -1).mean(axis=(1, 3, 5))


def normalize(series, method):
    if method == "zn2":
        return (series - series.mean()) / series.std()
    mean, sd = series.mean(axis=-1, keepdims=True), series.std(axis=-1, keepdims=True)
    if method == "zscore":
        return np.where(sd > 1e-9, (series - mean) / np.maximum(sd, 1e-9), 0)
    if method == "psc":
        return np.where(mean != 0, 100 * (series - mean) / np.where(mean != 0, mean, 1), 0)
    return series


def spectrum(series):
    return np.abs(np.fft.fft(series))[..., : (series.shape[-1] + 1) // 2]


def prepare(scans, mask, duration=185, period=0.5, k=1, method="zn2"):
    """(subjects, voxels, time)."""
    steps = (average(resample(series, tr, duration, period), k) for series, tr in scans)
    return np.stack([normalize(series, method)[mask] for series in steps])


def distances(gram):
    gram = np.asarray(gram)
    squares = np.diag(gram)[:, None] + np.diag(gram) - 2 * gram
    return np.sqrt(squares[np.triu_indices(len(gram), 1)])
