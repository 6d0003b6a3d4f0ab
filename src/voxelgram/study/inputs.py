"""Read a study's phenotype columns as numbers or as categories, and say which."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from voxelgram.cohort.columns import as_label, as_numbers, find_column, interpret
from voxelgram.errors import VoxelgramError, listing
from voxelgram.learn.phenotypes import Phenotypes

SITE_WORDS = re.compile(r"(?<![a-z])(site|centre|center|scanner)(?![a-z])", re.IGNORECASE)
MOST_LEVELS = 20
LOOKS_NUMERIC = re.compile(r"[-+<>=~]*\s?[\d.,' ]*\d\s?(%|\+|[a-z]{1,6})?", re.IGNORECASE)


@dataclass(frozen=True)
class Column:
    """How a column becomes features. A saved model keeps this."""

    name: str
    levels: list[str] | None  # None for numbers
    is_site: bool = False  # new subjects may come from new sites

    @classmethod
    def read(cls, column: pd.Series, categorical: bool, is_site: bool) -> "Column":
        name = str(column.name)
        if column.isna().all():
            raise VoxelgramError(f"The column {name!r} has no values for these subjects.")
        # "SiteID" and "scan_site" name a site; "composite" does not.
        names_a_site = SITE_WORDS.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
        is_code = names_a_site and (as_numbers(column).dropna() % 1 == 0).all()
        if not (categorical or is_code) and is_numeric(column, "--categorical"):
            return cls(name, None)
        levels = sorted(column.dropna().map(as_label).unique())
        if not categorical and len(levels) > max(MOST_LEVELS, column.count() / 2):
            raise VoxelgramError(
                f"The column {name!r} is text that differs in most rows ({listing(levels, 3)}). "
                "Turn it into numbers, or read it as categories with --categorical."
            )
        return cls(name, levels, is_site or bool(names_a_site))

    def encode(self, column: pd.Series, n_training: int) -> np.ndarray:
        if self.levels is None:
            return require_numbers(column)[:, None]
        labels, known = np.array([*map(_level, column)]), column.notna().to_numpy()
        one_hot = labels[:, None] == np.array([*map(_level, self.levels)])
        if (unseen := known & ~one_hot.any(axis=1)).any() and not self.is_site:
            values = listing(column[unseen].map(as_label).unique())
            news = (
                f"The column {self.name!r} has {values}, but had {listing(self.levels)} in training"
            )
            if (unseen == known)[n_training:].all():
                raise VoxelgramError(f"{news}. Code it the same way.")
            warnings.warn(f"{news}. They count as none of those.", stacklevel=2)
        return np.where(known[:, None], one_hot, np.nan)

    def describe(self, column: pd.Series) -> str:
        missing = f"; {column.isna().sum()} missing" if column.isna().any() else ""
        if self.levels is None:
            return f"numbers from {column.min():g} to {column.max():g}{missing}"
        return f"{len(self.levels)} categories: {listing(self.levels)}{missing}"


def _level(value: object) -> str:
    """One subject alone makes 01 a number, so numbers are compared by value."""
    try:
        return repr(float(as_label(value)))
    except ValueError:
        return as_label(value).casefold()


def encode(columns: Sequence[Column], table: pd.DataFrame, n_training: int = 0) -> Phenotypes:
    blocks = [
        own.encode(interpret(table[find_column(own.name, table)]), n_training) for own in columns
    ]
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
