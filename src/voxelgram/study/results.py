"""A finished study: its tables, how it prints, and its folder."""

import json
import platform
import re
import shutil
import uuid
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nibabel as nib
import pandas as pd
from rich.console import Console

from voxelgram.errors import VoxelgramError, grouped, listing
from voxelgram.study.sample import Sample, fingerprint

TABLES = ("summary", "predictions", "comparisons", "tuning")
LIBRARIES = ("voxelgram", "numpy", "scipy", "scikit-learn", "numba", "dask", "dask-ml", "xarray")
FORMULA = re.compile(r"[=+\-@\t\r](?![\d.]*$)")  # what a spreadsheet would run


@dataclass(frozen=True, repr=False)
class Study:
    """The result of `classify` or `regress`.

    `summary` has a row for each task, method, learner, inputs and split, and `predictions` one
    for each of those and each scan. `comparisons` holds the paired tests, `tuning` what each fold
    chose, and `record` the settings, how each column was read, and who was left out. `maps` holds
    NIfTI images by name.
    """

    summary: pd.DataFrame
    predictions: pd.DataFrame
    comparisons: pd.DataFrame
    tuning: pd.DataFrame
    record: dict[str, Any]
    maps: dict[str, nib.Nifti1Image] = field(default_factory=dict)

    def save(self, out: str | Path) -> None:
        """Write the study's folder, whole or not at all. It replaces only an earlier study."""
        out = Path(out).expanduser().resolve()
        require_free(out)
        new, old = (out.with_name(f".{out.name}.{uuid.uuid4().hex}") for _ in range(2))
        new.mkdir(parents=True)
        try:
            for name in TABLES:
                write_tsv(getattr(self, name), new / f"{name}.tsv")
            for name, image in self.maps.items():
                (new / "maps").mkdir(exist_ok=True)
                image.to_filename(new / "maps" / f"{name}.nii.gz")
            files = [*_files_in(new), "study.json"]
            record = json.dumps({**self.record, "files": files}, indent=2, default=str)
            (new / "study.json").write_text(record + "\n", encoding="utf-8")
            if out.exists():
                out.rename(old)
            new.rename(out)
        finally:
            for leftover in (new, old) if out.exists() else (new,):
                shutil.rmtree(leftover, ignore_errors=True)

    def _readable(self) -> dict[str, pd.DataFrame]:
        tables = {}
        for (task, split), rows in self.summary.groupby(["task", "split"], sort=False):
            table = rows[["method", *["learner"] * (task == "regression"), "inputs"]].copy()
            for name, title, style in COLUMNS:
                if name in rows and rows[name].notna().any():
                    table[title] = rows[name].map(style.format).where(rows[name].notna(), "")
            tables[f"{task}, {split}, {rows['n'].iloc[0]} scans"] = table
        return tables

    def __repr__(self) -> str:
        parts = (f"{title}\n{t.to_string(index=False)}" for title, t in self._readable().items())
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        parts = (
            f"<h4>{title}</h4>{t.to_html(index=False)}" for title, t in self._readable().items()
        )
        return "".join(parts)


COLUMNS = (
    ("accuracy", "accuracy", "{:.1%}"),
    ("accuracy_sd", "SD", "{:.1%}"),
    ("balanced_accuracy", "balanced", "{:.1%}"),
    ("auc", "AUC", "{:.2f}"),
    ("r", "r", "{:.3f}"),
    ("mse", "MSE", "{:.4g}"),
    ("mae", "MAE", "{:.4g}"),
    ("vectors", "vectors", "{:.0f}"),
    ("p_vs_baseline", "p: baseline", "{:.3f}"),
    ("p_vs_phenotypes", "p: phenotypes", "{:.3f}"),
)


def _files_in(folder: Path) -> list[str]:
    return sorted(
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
    )


def require_free(out: str | Path) -> None:
    """Refuse a folder that holds anything but an earlier study's own files."""
    out = Path(out).expanduser().resolve()
    if out.is_file() or out == Path.cwd():
        raise VoxelgramError(f"--out must name a folder of its own, and {out} is not one.")
    try:
        own = set(json.loads((out / "study.json").read_bytes())["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        own = set()
    if others := [name for name in _files_in(out) if name not in own | {".DS_Store"}]:
        raise VoxelgramError(
            f"{out} holds other files ({listing(others, 3)}). Choose another --out."
        )


def write_tsv(table: pd.DataFrame, path: Path) -> None:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    texts = (name for name in table if table[name].dtype.kind == "O")
    cells = {name: [v for v in table[name].unique() if isinstance(v, str)] for name in texts}
    quoted = {name: {v: f"'{v}" for v in own if FORMULA.match(v)} for name, own in cells.items()}
    table.replace({name: own for name, own in quoted.items() if own}).to_csv(
        path, sep="\t", index=False, na_rep="n/a"
    )


def start_record(
    settings: dict[str, Any], sample: Sample, columns: dict[str, str], console: Console
) -> dict[str, Any]:
    """Say how each column was read and who was left out, and keep that for `study.json`."""
    for name, reading in columns.items():
        console.print(f"{name}: {reading}")
    for reason, who in grouped(sample.left_out).items():
        console.print(f"Left out {len(who)} ({reason}): {listing(who, 5)}")
    plain = (str, int, float, list, tuple, Path, type(None))
    return {
        "settings": {
            name: {str(k): v for k, v in value.items()}
            if isinstance(value, dict)
            else value
            if isinstance(value, plain)
            else f"<{type(value).__name__}>"
            for name, value in settings.items()
        },
        "columns": columns,
        "left_out": sample.left_out,
        "stores": list(dict.fromkeys(s.store for s in sample.origin.scans))
        if sample.origin
        else [],
        "fingerprint": fingerprint(sample),
        "versions": {"python": platform.python_version(), **{n: version(n) for n in LIBRARIES}},
    }
