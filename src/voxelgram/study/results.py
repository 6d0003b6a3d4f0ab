"""A finished study: its tables, how it prints, and its folder."""

import json
import platform
import shutil
import uuid
from dataclasses import dataclass
from html import escape
from importlib.metadata import version
from pathlib import Path
from textwrap import fill
from typing import Any

import pandas as pd
from rich.console import Console

from voxelgram.errors import VoxelgramError, grouped, listing
from voxelgram.report.findings import Findings
from voxelgram.report.words import finding, readable
from voxelgram.study.model import Model
from voxelgram.study.sample import Sample, fingerprint
from voxelgram.tsv import write_tsv

TABLES = ("summary", "predictions", "comparisons", "sites", "tuning")
LIBRARIES = ("voxelgram", "numpy", "scipy", "scikit-learn", "numba", "dask", "dask-ml", "xarray")


@dataclass(frozen=True, repr=False)
class Study(Findings):
    """The result of `classify` or `regress`. Only a study with `out` has a `model`."""

    model: Model | None = None

    def save(self, out: str | Path) -> None:
        """Write the study's folder, whole or not at all. It replaces only an earlier study."""
        from voxelgram.report.page import render  # matplotlib is slow to import

        out = Path(out).expanduser().resolve()
        require_free(out)
        new, old = (out.with_name(f".{out.name}.{uuid.uuid4().hex}") for _ in range(2))
        new.mkdir(parents=True)
        try:
            for name in TABLES:
                if len(table := getattr(self, name)):
                    write_tsv(table, new / f"{name}.tsv")
            if self.model:
                self.model.save(new / "model")
            (new / "report.html").write_text(render(self), encoding="utf-8")
            for name, image in self.maps.items():
                (new / "maps").mkdir(exist_ok=True)
                if isinstance(image, pd.Series):
                    write_tsv(image.reset_index(name=name), new / "maps" / f"{name}.tsv")
                else:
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

    def __repr__(self) -> str:
        tables = (
            f"{title}\n{table.to_string(index=False)}" for title, table in readable(self).items()
        )
        return "\n\n".join([*tables, "\n".join(fill(line, 100) for line in finding(self))])

    def _repr_html_(self) -> str:
        lines = (f"<p>{escape(line)}</p>" for line in finding(self))
        tables = (
            f"<h4>{title}</h4>{t.to_html(index=False)}" for title, t in readable(self).items()
        )
        return "".join([*lines, *tables])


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


def start_record(
    settings: dict[str, Any], sample: Sample, columns: dict[str, str], console: Console
) -> dict[str, Any]:
    """Say how each column was read and who was left out, and keep that for `study.json`."""
    for name, reading in columns.items():
        console.print(f"{name}: {reading}")
    for reason, who in grouped(sample.left_out).items():
        console.print(f"Left out {len(who)} ({reason}): {listing(who, 5)}")
    for reason, who in grouped(sample.misplaced).items():
        console.print(f"Kept {len(who)} ({reason}): {listing(who, 5)}")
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
        "misplaced": sample.misplaced,
        "stores": list(dict.fromkeys(s.store for s in sample.origin.scans))
        if sample.origin
        else [],
        "fingerprint": fingerprint(sample),
        "versions": {"python": platform.python_version(), **{n: version(n) for n in LIBRARIES}},
    }
