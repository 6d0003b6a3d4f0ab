"""The rows that pass `--where`."""

import ast
import re
from itertools import pairwise

import pandas as pd

from voxelgram.cohort.columns import CLASHING, MISSING_NUMBERS, strays_among_numbers
from voxelgram.errors import VoxelgramError, listing


def passing(table: pd.DataFrame, where: str, both: pd.DataFrame) -> pd.Series:
    """`both` has the training cohort's rows and any holdout's, which share the expression."""
    as_typed = {
        name.removesuffix(CLASHING): table[name] for name in table if name.endswith(CLASHING)
    }
    table = table.assign(**as_typed)
    try:
        _check_comparisons(table, where, both)
        passes = table.eval(where, engine="python", local_dict={}, global_dict={})
    except Exception as error:  # the expression is the user's, and may fail in any way
        raise VoxelgramError(
            f'--where {where!r} failed: {error}. Write it like "Site != 2 and `Verbal IQ` > 80" '
            f"or \"Sex == 'F'\". The columns are {listing(table, 30)}."
        ) from None
    if not isinstance(passes, pd.Series) or passes.dtype != bool:
        raise VoxelgramError(f"--where {where!r} must be true or false for each row; use == or >.")
    return passes


def _check_comparisons(table: pd.DataFrame, where: str, both: pd.DataFrame) -> None:
    """pandas finds 2 and "2", or "f" and "F", unequal without a word, and `!=` then keeps all."""
    quoted = re.findall(r"`([^`]*)`", where)
    names = {f"quoted_{quoted.index(name)}": name for name in quoted}
    tree = ast.parse(re.sub(r"`([^`]*)`", lambda m: f"quoted_{quoted.index(m[1])}", where.strip()))
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Compare)):
        for pair in pairwise([node.left, *node.comparators]):
            for column, other in (pair, pair[::-1]):
                if (
                    isinstance(column, ast.Name)
                    and (name := names.get(column.id, column.id)) in table
                ):
                    strays = strays_among_numbers(both[name]) if name in both else []
                    for value in (own for own in _constants(other) if own not in strays):
                        _check_value(table[name], value)


def _constants(node: ast.expr) -> list:
    try:
        value = ast.literal_eval(node)
    except ValueError:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _check_value(column: pd.Series, value: object) -> None:
    name, cells = column.name, column.dropna().unique()
    if column.dtype.kind in "fiu":
        if isinstance(value, str):
            raise ValueError(f"{name} holds numbers, so write {value} without quotes")
        if value in MISSING_NUMBERS:
            raise ValueError(f"{value} is read as missing, which `{name}` == `{name}` leaves out")
    elif not isinstance(value, str) and (strays := strays_among_numbers(column)):
        raise ValueError(f"{name} holds numbers, but also {listing(strays, 4)}; mend those cells")
    elif column.dtype.kind == "O":
        alike = [cell for cell in cells if str(cell).casefold() == str(value).casefold()]
        if not isinstance(value, str) or (alike and value not in alike):
            raise ValueError(
                f"{name} holds text, so compare it with {listing(map(repr, alike or cells), 5)}"
            )
