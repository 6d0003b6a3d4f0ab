"""What a table's columns are called and what their cells mean."""

import difflib
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from voxelgram.errors import VoxelgramError, listing

MISSING_WORDS = frozenset(
    ["", ".", "?", "n/a", "na", "n.a.", "nan", "null", "#n/a", "missing", "pending", "withheld"]
)
CLASHING = "_column"  # ends a column whose name the Dataset uses itself, such as y or time
MISSING_NUMBERS = (-999, -9999)
LOOKS_NUMERIC = re.compile(r"[-+<>=~]*\s?[\d.,' ]*\d\s?(%|\+|[a-z]{1,6})?", re.IGNORECASE)


def plain_name(name: str) -> str:
    """A column's name without case, spaces or punctuation, which R and spreadsheets change."""
    return re.sub(r"[\W_]+", "", name.casefold())


def find_column(name: str, columns: Iterable[str]) -> str:
    """The column that `name` means."""
    columns = list(columns)
    for exact in (name + CLASHING, name):
        if exact in columns:
            return exact
    alike = [column for column in columns if plain_name(column) == plain_name(name)]
    if len(alike) == 1:
        return alike[0]
    by_plain_name = {plain_name(column): column for column in columns}
    near = [by_plain_name[n] for n in difflib.get_close_matches(plain_name(name), by_plain_name)]
    if alike or near:
        raise VoxelgramError(f"No column {name!r}. Nearest: {listing(map(repr, alike or near))}.")
    raise VoxelgramError(f"No column {name!r}. The table has: {listing(columns, 30) or 'none'}.")


def as_numbers(values: pd.Series) -> pd.Series:
    """Floats, with NaN for whatever is not a finite number."""
    numbers = pd.to_numeric(values.astype(object), errors="coerce").astype(float)
    return numbers.where(np.isfinite(numbers))


def interpret(cells: pd.Series) -> pd.Series:
    """Floats if every cell is a number or missing, else text. Missing cells are NaN."""
    text = cells.astype(object).map(lambda cell: "" if pd.isna(cell) else str(cell).strip())
    folded = text.map(str.casefold)
    numbers = as_numbers(text)
    present = ~(folded.isin(MISSING_WORDS) | numbers.isin(MISSING_NUMBERS))
    if numbers[present].notna().all():
        return numbers.where(present)
    # `ADHD` and `adhd` are one label, spelt the commonest way.
    spelling = text.groupby(folded).transform(lambda same: same.mode().iloc[0])
    return spelling.astype(object).where(present)


def strays_among_numbers(column: pd.Series) -> list[str]:
    """Such as `89+` or `L`, in a text column that mostly looks like numbers."""
    present = column.dropna().astype(str) if column.dtype.kind == "O" else pd.Series([], dtype=str)
    if 2 * sum(bool(LOOKS_NUMERIC.fullmatch(cell)) for cell in present) < len(present):
        return []
    return list(present[as_numbers(present).isna()].unique())


def as_label(value: object) -> str:
    """A category's name: the codes 1, 1.0 and "1" are all `1`."""
    text = str(value).strip()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)
