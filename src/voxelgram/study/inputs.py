"""Read a study's phenotype columns as numbers or as categories, and say which."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from voxelgram.cohort.columns import as_label, as_numbers
from voxelgram.errors import VoxelgramError, listing
from voxelgram.learn.phenotypes import Phenotypes
from voxelgram.study.sample import Sample

SITE_WORDS = re.compile(r"(?<![a-z])(site|centre|center|scanner)(?![a-z])", re.IGNORECASE)
LOOKS_NUMERIC = re.compile(r"[-+<>=~]*\s?[\d.,' ]*\d\s?(%|\+|[a-z]{1,6})?", re.IGNORECASE)


def read_tables(
    sample: Sample,
    target: str,
    phenotypes: Sequence[str],
    categorical: Sequence[str],
    site: str | None,
) -> tuple[dict[str, Phenotypes], dict[str, str]]:
    """The inputs of the `phenotypes` and `site` rows, and how each column was read."""
    sites = [site] if site else []
    categories = [str(sample.column(name).name) for name in (*categorical, *sites)]
    tables = {}
    readings: dict[str, str] = {}
    for row, wanted in (("phenotypes", phenotypes), ("site", sites)):
        columns = {column.name: column for column in map(sample.column, wanted)}
        if sample.column(target).name in columns:
            raise VoxelgramError(f"The target {target!r} cannot be in --{row} too: it would leak.")
        if columns:
            tables[row], own = _encode(list(columns.values()), categories)
            readings |= own
    return tables, readings


def _encode(
    columns: Sequence[pd.Series], categorical: Sequence[str]
) -> tuple[Phenotypes, dict[str, str]]:
    blocks, is_number, readings = [], [], {}
    for column in columns:
        name, missing = str(column.name), column.isna().to_numpy()
        if missing.all():
            raise VoxelgramError(f"The column {name!r} has no values for these subjects.")
        # "SiteID" and "scan_site" name a site; "composite" does not.
        names_a_site = SITE_WORDS.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
        is_code = names_a_site and (as_numbers(column).dropna() % 1 == 0).all()
        if name in categorical or is_code or not is_numeric(column, "--categorical"):
            labels = column.map(as_label, na_action="ignore")
            levels = sorted(labels.dropna().unique())
            block = (labels.to_numpy(object)[:, None] == np.array(levels, object)).astype(float)
            block[missing] = np.nan
            readings[name] = f"{len(levels)} categories: {listing(levels)}"
            is_number += [False] * len(levels)
        else:
            block = column.to_numpy(float)[:, None]
            readings[name] = f"numbers from {column.min():g} to {column.max():g}"
            is_number.append(True)
        readings[name] += f"; {missing.sum()} missing" if missing.any() else ""
        blocks.append(block)
    return Phenotypes(np.hstack(blocks), np.array(is_number)), readings


def require_numbers(column: pd.Series) -> np.ndarray:
    if not is_numeric(column):
        values = listing(column.dropna().unique(), 4)
        raise VoxelgramError(f"{column.name!r} holds text ({values}). For classes, use classify.")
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
