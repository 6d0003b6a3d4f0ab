"""Read a phenotype table as people save it, into clean text cells."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from voxelgram.cohort.cells import read_rows, text_rows
from voxelgram.cohort.columns import MISSING_WORDS, as_label, as_numbers, find_column, plain_name
from voxelgram.cohort.ids import bare_id, loose_id, match_ids
from voxelgram.cohort.titles import ID_NAMES, ROW_NAMES, under_header
from voxelgram.errors import VoxelgramError, listing

TableSource: TypeAlias = str | Path | Sequence[str | Path] | pd.DataFrame

FILE_COLUMN = "table_file"
FOOTERS = ("total", "sum", "mean", "average")
SESSION_NAMES = ("sessionid", "session", "ses", "visitid", "visit", "viscode", "timepoint", "wave")


@dataclass(frozen=True)
class Table:
    """Text cells, indexed by subject ID. With a session column a subject may have several rows."""

    cells: pd.DataFrame
    session_column: str | None = None

    def updated(self, newer: "Table") -> "Table":
        """`newer`'s cells in place of these. Other subjects, visits and columns are kept."""
        old, new, ids = self._beside(newer)
        cells = new.combine_first(old).reindex(columns=list(dict.fromkeys([*new, *old])))
        cells = cells.astype(object).fillna("").set_axis(ids)
        return Table(cells, newer.session_column or self.session_column)

    def changes(self, newer: "Table") -> pd.Series:
        """How many of each column's cells `newer` would replace with something else."""
        old, new, _ = self._beside(newer)
        old, new = (own.map(as_label, na_action="ignore") for own in (old, new))
        old = old.reindex(columns=new.columns)
        return (old.notna() & new.notna() & old.ne(new)).sum()

    def _beside(self, newer: "Table") -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
        """Both, spelt as `newer` is, with a row for each visit that either has; and its IDs."""
        respelt = {plain_name(name): name for name in newer.cells}
        session = newer.session_column or self.session_column
        old = self.cells.rename(
            index=match_ids(self.cells.index, newer.cells.index),
            columns=lambda name: (
                session if name == self.session_column else respelt.get(plain_name(name), name)
            ),
        )
        by_visit = session if self.session_column and newer.session_column else None
        left, right = (
            pd.DataFrame(
                {
                    "id": own.index,
                    "visit": own[by_visit].map(loose_id).to_numpy() if by_visit else "",
                }
            ).reset_index(names=side)
            for side, own in (("old", old), ("new", newer.cells))
        )
        rows = right.merge(left, how="outer", on=["id", "visit"])
        old, new = (
            own.reset_index(drop=True).reindex(rows[side]).reset_index(drop=True)
            for side, own in (("old", old), ("new", newer.cells))
        )
        return old, new, rows["id"].tolist()

    def without(self, subjects: Iterable[str]) -> "Table":
        known = list(match_ids(subjects, self.cells.index).values())
        return Table(self.cells[~self.cells.index.isin(known)], self.session_column)

    def lacks_visit(self, subject: str, session: str | None) -> bool:
        if not (self.session_column and session):
            return False
        visits = self.cells.loc[[subject], self.session_column]
        return visits.any() and not match_ids([session], visits)

    def rows_of(self, scans: Iterable[tuple[str, str | None]]) -> pd.DataFrame:
        """A row for each scan's (table ID, session).

        A scan without a row for its session gets only what all of the subject's rows agree on.
        """
        values = self.cells.to_numpy(dtype=object)
        positions = self.cells.groupby(level=0).indices
        rows = []
        for subject, session in scans:
            own = values[positions.get(subject, [])]
            if self.session_column and session is not None:
                sessions = list(own[:, self.cells.columns.get_loc(self.session_column)])
                if match := match_ids([session], sessions):
                    own = own[[sessions.index(match[session])]]
                elif len(own) == 1 and sessions[0]:  # the one row is of another visit
                    own = own[:0]
            rows.append([_agreed(cells) for cells in own.T])
        return pd.DataFrame(rows, columns=self.cells.columns, dtype=object)


def _agreed(cells: Iterable[str]) -> str:
    distinct = set(cells)
    return distinct.pop() if len(distinct) == 1 else ""


def is_table(source: TableSource) -> bool:
    """As against a store."""
    return not isinstance(source, str | Path) or any(map(Path.is_file, table_files(source)))


def table_files(source: TableSource | None) -> list[Path]:
    """A name with `*` stands for all the files that it matches."""
    if source is None or isinstance(source, pd.DataFrame):
        return []
    found = []
    for name in [source] if isinstance(source, str | Path) else source:
        path = Path(name).expanduser().absolute()
        pattern = "*".join(map(glob.escape, str(path).split("*")))
        found += sorted(map(Path, glob.glob(pattern))) or [path]  # noqa: PTH207 (it is absolute)
    return list(dict.fromkeys(found))


def read_table(source: TableSource, id_column: str | None = None) -> Table:
    """Read a DataFrame, or CSV, TSV or xlsx files, which are stacked."""
    if isinstance(source, pd.DataFrame):
        frame = source.reset_index(
            names=[name or "" for name in source.index.names], allow_duplicates=True
        )
        frame = frame.loc[:, ~frame.columns.duplicated() | ~frame.columns.isin(source.index.names)]
        return _checked(_cells([list(map(str, frame.columns)), *text_rows(frame)], id_column))
    if len(paths := table_files(source)) == 1:
        return _checked(_cells(read_rows(paths[0]), id_column))
    return _checked(_stacked(paths, id_column))


def _stacked(paths: Sequence[Path], id_column: str | None) -> pd.DataFrame:
    """Columns are matched by their plain names, and one more says which file each row is from."""
    if not paths:
        raise VoxelgramError("The list of tables is empty.")
    frames, spelling = [], dict[str, str]()
    for path in paths:
        rows = read_rows(path)
        try:
            cells = _cells(rows, id_column)
        except VoxelgramError as error:
            raise VoxelgramError(f"In {path}: {error}") from None
        plain = Counter(map(plain_name, cells))
        alone = [name for name in cells if plain[plain_name(name)] == 1]
        frames.append(
            cells.rename(columns={n: spelling.setdefault(plain_name(n), n) for n in alone})
        )
    top = Path(os.path.commonpath(paths))
    files = [path.relative_to(top).with_suffix("").as_posix() for path in paths]
    stack = pd.concat(frames).astype(object).fillna("")
    is_copy = stack.reset_index(allow_duplicates=True).duplicated().to_numpy()
    if FILE_COLUMN not in stack:
        stack[FILE_COLUMN] = [
            name for name, own in zip(files, frames, strict=True) for _ in own.index
        ]
    return stack[~is_copy]


def _cells(rows: list[list[str]], id_column: str | None) -> pd.DataFrame:
    cells = under_header([[" ".join(cell.split()) for cell in row] for row in rows])
    id_column = find_column(id_column, cells) if id_column else _guess_id_column(cells)
    if (blank := cells[id_column] == "").any():
        row = listing(filter(None, cells[blank].iloc[0]), 4)
        raise VoxelgramError(f"A row of the table has no {id_column!r}: {row}. Fill or delete it.")
    if (last := cells[id_column].iloc[-1]).casefold() in FOOTERS:
        raise VoxelgramError(f"The table's last row, {last!r}, is not a subject. Delete it.")
    if id_column != ROW_NAMES:
        cells = cells.drop(columns=ROW_NAMES, errors="ignore")
    cells = cells.drop_duplicates().set_index(id_column).rename_axis(None)
    for name in cells:
        cells[name] = _plain_numbers(cells[name])
    return cells


def _checked(cells: pd.DataFrame) -> Table:
    session_column = _named(cells, SESSION_NAMES)
    keys = pd.DataFrame({"subject": cells.index.map(bare_id)})
    if session_column:
        keys["session"] = cells[session_column].map(bare_id).to_numpy()
    if len(repeated := cells[keys.duplicated(keep=False).to_numpy()]):
        files = f" (in {listing(repeated[FILE_COLUMN].unique())})" if FILE_COLUMN in cells else ""
        raise VoxelgramError(
            f"The table has conflicting rows for {listing(repeated.index.unique())}{files}. "
            "Keep one row a subject, or tell visits apart in a column called session_id."
        )
    return Table(cells, session_column)


def _named(cells: pd.DataFrame, names: Iterable[str]) -> str | None:
    columns = {plain_name(column): column for column in cells}
    return next((columns[name] for name in names if name in columns), None)


def _guess_id_column(cells: pd.DataFrame) -> str:
    if column := _named(cells, ID_NAMES):
        return column
    # Plain numbers could as well be ages, scores, or the row numbers of a sorted table.
    for name in cells.columns[: 1 + (ROW_NAMES in cells)]:
        is_padded = name == ROW_NAMES and cells[name].str.match(r"0\d").any()
        if cells[name].is_unique and (is_padded or as_numbers(cells[name]).isna().all()):
            return str(name)
    choices = listing(map(repr, cells), 30)
    raise VoxelgramError(f"Name the column of subject IDs with --id-column: {choices}.")


def _plain_numbers(cells: pd.Series) -> pd.Series:
    """Turn decimal commas into points, unless the column could be grouping thousands."""
    cells = cells.map(lambda cell: re.sub(r"^\u2212(?=\d)", "-", cell))
    present = [cell for cell in cells.unique() if cell.casefold() not in MISSING_WORDS]
    commas = [cell for cell in present if re.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?", cell)]
    if all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        return cells
    if any(re.fullmatch(r"[-+]?\d*\.\d+", cell) for cell in present):
        return cells
    return cells.replace({cell: cell.replace(",", ".") for cell in commas})
