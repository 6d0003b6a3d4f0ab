"""Read a study's phenotype columns as numbers or as categories, and say which."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from voxelgram.cohort.columns import as_label, as_numbers, find_column, interpret
from voxelgram.errors import VoxelgramError, listing
from voxelgram.learn.phenotypes import Phenotypes

SITE_WORDS = re.compile(r"(?<![a-z])(site|centre|center|scanner)(?![a-z])", re.IGNORECASE)
LOOKS_NUMERIC = re.compile(r"[-+<>=~]*\s?[\d.,' ]*\d\s?(%|\+|[a-z]{1,6})?", re.IGNORECASE)


@dataclass(frozen=True)
class Column:
    """How a column becomes features. A saved model keeps this."""

    name: str
    levels: list[str] | None  # None for numbers

    @classmethod
    def read(cls, column: pd.Series, categorical: bool) -> "Column":
        name = str(column.name)
        if column.isna().all():
            raise VoxelgramError(f"The column {name!r} has no values for these subjects.")
        # "SiteID" and "scan_site" name a site; "composite" does not.
        names_a_site = SITE_WORDS.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
        is_code = names_a_site and (as_numbers(column).dropna() % 1 == 0).all()
        if categorical or is_code or not is_numeric(column, "--categorical"):
            return cls(name, sorted(column.dropna().map(as_label).unique()))
        return cls(name, None)

    def encode(self, column: pd.Series) -> np.ndarray:
        if self.levels is None:
            return require_numbers(column)[:, None]
        labels = np.array([as_label(value).casefold() for value in column], object)
        one_hot = labels[:, None] == np.array([level.casefold() for level in self.levels], object)
        return np.where(column.isna().to_numpy()[:, None], np.nan, one_hot)

    def describe(self, column: pd.Series) -> str:
        missing = f"; {column.isna().sum()} missing" if column.isna().any() else ""
        if self.levels is None:
            return f"numbers from {column.min():g} to {column.max():g}{missing}"
        return f"{len(self.levels)} categories: {listing(self.levels)}{missing}"


def encode(columns: Sequence[Column], table: pd.DataFrame) -> Phenotypes:
    blocks = [own.encode(interpret(table[find_column(own.name, table)])) for own in columns]
    is_number = [own.levels is None for own in columns for _ in own.levels or [""]]
    return Phenotypes(np.hstack(blocks), np.array(is_number))


def require_numbers(column: pd.Series, mend: str = "") -> np.ndarray:
    if not is_numeric(column):
        values = listing(column.dropna().unique(), 4)
        raise VoxelgramError(f"{column.name!r} holds text ({values}), not numbers.{mend}")
    return column.to_numpy(float)


def is_numeric(column: pd.Series, option: str | None = None) -> bool:
    """Whether the column holds numbers. One that holds numbers with strays is refused."""
    if column.dtype.kind == "f":
        return True
    present = column.dropna()
    if 2 * sum(bool(LOOKS_NUMERIC.fullmatch(cell)) for cell in present) < len(present):
        return False
    strays = present[as_numbers(present).isna()].unique()
    raise VoxelgramError(
        f"The column {column.name!r} holds numbers, but also {listing(map(repr, strays), 4)}. "
        f"Mend those cells, or leave their rows out with --where"
        + (f", or read it as categories with {option}." if option else ".")
    )
