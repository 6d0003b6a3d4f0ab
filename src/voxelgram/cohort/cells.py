"""A CSV, TSV or xlsx file as rows of text."""

import csv
import io
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import pandas as pd

from voxelgram.errors import VoxelgramError, listing

MAX_TABLE_BYTES = 200 * 2**20
DELIMITERS = "\t;,|"


def read_rows(path: Path) -> list[list[str]]:
    if not path.is_file():
        raise VoxelgramError(f"The table {path} does not exist.")
    _require_size(path, path.stat().st_size)
    try:
        if path.suffix.lower() == ".xlsx":
            with ZipFile(path) as packed:
                _require_size(path, sum(part.file_size for part in packed.infolist()))
            return _first_sheet(path)
        text = path.read_text(encoding="utf-8-sig")
        head = text.split("\n", 50)[:50]
        rows = list(_split(io.StringIO(text), _delimiter(head)))
    except (UnicodeDecodeError, csv.Error, BadZipFile) as error:
        raise VoxelgramError(
            f'{path} is not a UTF-8 CSV or TSV file, or xlsx ({error}). Save it as "CSV UTF-8".'
        ) from None
    # R's write.table starts each line with quoted text, and gives its row names no header.
    if all(line.startswith('"') for line in head if line) and len(rows) > 1:
        is_short = all(len(row) == len(rows[0]) + 1 for row in rows[1:] if row)
        rows[0] = [""] * (is_short and len(rows[0]) > 1) + rows[0]
    return rows


def _first_sheet(path: Path) -> list[list[str]]:
    with pd.ExcelFile(path, engine="openpyxl") as book:
        if others := book.sheet_names[1:]:
            warnings.warn(
                f"Only the first sheet of {path.name} is read, and not {listing(others)}. "
                "To stack them, save each as a file and give them all to --table.",
                stacklevel=2,
            )
        return text_rows(pd.read_excel(book, header=None, dtype=str, na_filter=False))


def text_rows(frame: pd.DataFrame) -> list[list[str]]:
    return [["" if pd.isna(cell) else str(cell) for cell in row] for row in frame.to_numpy(object)]


def table_width(rows: Iterable[list[str]]) -> tuple[int, int]:
    """How many rows share the commonest width of two or more cells, and that width."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _require_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise VoxelgramError(f"{path} is over the limit of 200 MiB. Keep the columns you need.")


def _split(lines: Iterable[str], delimiter: str) -> Iterable[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _delimiter(lines: list[str]) -> str:
    """The one that splits most lines alike. Spaces are in all text, so they need twice as many."""
    widths = {
        mark: table_width(_split([line for line in lines if mark in line], mark))
        for mark in f"{DELIMITERS} "
    }
    best = max(DELIMITERS, key=widths.__getitem__)
    return " " if widths[" "][0] > 2 * widths[best][0] + 1 else best
