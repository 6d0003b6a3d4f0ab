"""Read a study's phenotype columns as numbers or as categories, and say which."""

import json
import re
import shlex
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from voxelgram.cohort.columns import (
    as_label,
    as_numbers,
    find_column,
    interpret,
    strays_among_numbers,
)
from voxelgram.errors import VoxelgramError, listing
from voxelgram.learn.phenotypes import Phenotypes

SITE_WORDS = re.compile(r"(?<![a-z])(site|centre|center|scanner)(?![a-z])", re.IGNORECASE)
MOST_LEVELS = 20


@dataclass(frozen=True)
class Column:
    """How a column becomes features. A saved model keeps this."""

    name: str
    levels: list[str] | None  # None for numbers
    is_site: bool = False  # new subjects may come from new sites
    span: tuple[float, float] | None = None  # of the numbers in training
    is_binary: bool = False

    @classmethod
    def read(cls, column: pd.Series, categorical: bool, is_site: bool) -> "Column":
        name = str(column.name)
        if column.isna().all():
            raise VoxelgramError(f"The column {name!r} has no values for these subjects.")
        # "SiteID" and "scan_site" name a site; "composite" does not.
        names_a_site = SITE_WORDS.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
        is_code = names_a_site and (as_numbers(column).dropna() % 1 == 0).all()
        if not (categorical or is_code) and is_numeric(column, "--categorical"):
            is_binary = column.nunique() == 2 and (column.dropna() % 1 == 0).all()
            return cls(name, None, False, (column.min(), column.max()), bool(is_binary))
        levels = sorted(column.dropna().map(as_label).unique())
        if not categorical and len(levels) > max(MOST_LEVELS, column.count() / 2):
            raise VoxelgramError(
                f"The column {name!r} is text that differs in most rows ({listing(levels, 3)}). "
                "Turn it into numbers, or read it as categories with --categorical."
            )
        return cls(name, levels, is_site or bool(names_a_site))

    def encode(self, column: pd.Series, n_training: int) -> np.ndarray:
        if self.levels is None:
            numbers = require_numbers(column)
            self._require_like_training(numbers[n_training:])
            return numbers[:, None]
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

    def _require_like_training(self, new: np.ndarray) -> None:
        """Months for years, or 1 and 2 for 0 and 1, would move every prediction."""
        if not self.span or np.isnan(new).all():
            return
        (low, high), new = self.span, new[~np.isnan(new)]
        beyond = np.maximum(low - new, new - high)
        is_far = beyond > (0 if self.is_binary else high - low or np.inf)
        news = (
            f"The column {self.name!r} has {new.min():g} to {new.max():g}, "
            f"but had {low:g} to {high:g} in training."
        )
        if is_far.mean() > (0 if self.is_binary else 0.5):
            raise VoxelgramError(f"{news} Use the same unit or codes, or a study without it.")
        if is_far.any() or np.mean(beyond > 0) > 0.5:
            warnings.warn(f"{news} Check its unit.", stacklevel=3)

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
    if strays := strays_among_numbers(column):
        name = column.name if str(column.name).isidentifier() else f"`{column.name}`"
        where = f"{name} not in {json.dumps(strays[:4], ensure_ascii=False)}"
        raise VoxelgramError(
            f"The column {column.name!r} holds numbers, but also {listing(map(repr, strays), 4)}. "
            f"Mend those cells, or leave their rows out with --where {shlex.quote(where)}"
            + (f", or read it as categories with {option}." if option else ".")
        )
    return column.dtype.kind == "f"
