"""Read a phenotype table as people save it, into clean text cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias
from zipfile import BadZipFile

import pandas as pd

from voxelgram.cohort.columns import MISSING_WORDS, as_numbers, find_column, plain_name
from voxelgram.cohort.ids import bare_id, loose_id, match_ids
from voxelgram.errors import VoxelgramError, listing

TableSource: TypeAlias = str | Path | pd.DataFrame

MAX_TABLE_BYTES = 200 * 2**20
ROW_NAMES = "row names"
FOOTERS = ("total", "sum", "mean", "average")
DELIMITERS = "\t;,|"
# In order of preference, as `plain_name` writes them.
ID_NAMES = (
    *("participantid", "subjectid", "subid", "scandirid", "subject", "subj", "participant"),
    *("sub", "patientid", "ptid", "rid", "eid", "id"),
)
SESSION_NAMES = ("sessionid", "session", "ses", "visitid", "visit", "viscode", "timepoint", "wave")


@dataclass(frozen=True)
class Table:
    """Text cells, indexed by subject ID. With a session column a subject may have several rows."""

    cells: pd.DataFrame
    session_column: str | None = None

    def updated(self, newer: "Table") -> "Table":
        """`newer`'s cells in place of these. Other subjects, visits and columns are kept."""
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
        new, old = (
            own.reset_index(drop=True).reindex(rows[side]).reset_index(drop=True)
            for side, own in (("new", newer.cells), ("old", old))
        )
        cells = new.combine_first(old).reindex(columns=list(dict.fromkeys([*new, *old])))
        return Table(cells.astype(object).fillna("").set_axis(rows["id"].tolist()), session)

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


def read_table(source: TableSource, id_column: str | None = None) -> Table:
    """Read a CSV, TSV or xlsx file, or a DataFrame."""
    if isinstance(source, pd.DataFrame):
        frame = source.reset_index(
            names=[name or "" for name in source.index.names], allow_duplicates=True
        )
        frame = frame.loc[:, ~frame.columns.duplicated() | ~frame.columns.isin(source.index.names)]
        rows = [list(map(str, frame.columns)), *_text_rows(frame)]
    else:
        rows = _read_rows(Path(source).expanduser())
    cells = _under_header([[" ".join(cell.split()) for cell in row] for row in rows])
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
    session_column = _named(cells, SESSION_NAMES)
    keys = pd.DataFrame({"subject": cells.index.map(bare_id)})
    if session_column:
        keys["session"] = cells[session_column].map(bare_id).to_numpy()
    if (repeated := keys.duplicated().to_numpy()).any():
        raise VoxelgramError(
            f"The table has conflicting rows for {listing(cells.index[repeated].unique())}. "
            "Keep one row a subject, or tell visits apart in a column called session_id."
        )
    return Table(cells, session_column)


def _text_rows(frame: pd.DataFrame) -> list[list[str]]:
    return [["" if pd.isna(cell) else str(cell) for cell in row] for row in frame.to_numpy(object)]


def _read_rows(path: Path) -> list[list[str]]:
    if not path.is_file():
        raise VoxelgramError(f"The table {path} does not exist.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise VoxelgramError(f"{path} is over the limit of 200 MiB. Keep the columns you need.")
    try:
        if path.suffix.lower() == ".xlsx":
            sheet = pd.read_excel(path, header=None, dtype=str, na_filter=False, engine="openpyxl")
            return _text_rows(sheet)
        text = path.read_text(encoding="utf-8-sig")
        head = text.split("\n", 50)[:50]
        delimiter = max(DELIMITERS, key=lambda mark: _table_width(csv.reader(head, delimiter=mark)))
        return list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
    except (UnicodeDecodeError, csv.Error, BadZipFile) as error:
        raise VoxelgramError(f"{path} is not a UTF-8 CSV or TSV file, or xlsx: {error}.") from None


def _table_width(rows: Iterable[list[str]]) -> tuple[int, int]:
    """How many rows share the commonest width of two or more cells, and that width."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _under_header(rows: list[list[str]]) -> pd.DataFrame:
    """The rows below the header, past any title: a row that is short or mostly empty."""
    rows = [row for row in rows if any(row) and not row[0].startswith("# ")]
    filled = [1 + sum(map(bool, row[1:])) for row in rows]  # row names have an empty header
    fullest, width = max(filled, default=0), _table_width(rows)[1]
    headers = (
        i
        for i, row in enumerate(rows)
        if 2 * filled[i] > fullest
        and (len(row) >= width or any(plain_name(cell) in ID_NAMES for cell in row))
    )
    start = next(headers, 0)
    if len(rows) < start + 2:
        raise VoxelgramError("The table needs a header and at least one row.")
    header = rows[start]
    body = [row for row in rows[start + 1 :] if row != header]
    named = max(i for i, name in enumerate(header) if name) + 1
    for row in body:
        if len(row) < named or any(row[len(header) :]):
            raise VoxelgramError(
                f"The table's header has {named} cells, but this row has {len(row)}: "
                f"{listing(row, 4)}. Mend or delete it."
            )
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise VoxelgramError(f"The table has two columns called {listing(twice)}: rename one.")
    frame = pd.DataFrame([row[:named] for row in body], columns=header[:named], dtype=object)
    # R and pandas write row names with no header. Unless they just count, they may be the IDs.
    counts = all(cell.isdigit() for cell in frame.iloc[:, 0]) and int(frame.iloc[0, 0]) <= 1
    if not header[0] and not counts and frame.iloc[:, 0].is_unique and frame.iloc[:, 0].all():
        frame.columns = [ROW_NAMES, *frame.columns[1:]]
    return frame.loc[:, frame.columns != ""]


def _named(cells: pd.DataFrame, names: Iterable[str]) -> str | None:
    columns = {plain_name(column): column for column in cells}
    return next((columns[name] for name in names if name in columns), None)


def _guess_id_column(cells: pd.DataFrame) -> str:
    if column := _named(cells, ID_NAMES):
        return column
    # Numbers in an unknown column could as well be ages or scores.
    first = cells.iloc[:, 0]
    if first.is_unique and (first.name == ROW_NAMES or as_numbers(first).isna().all()):
        return str(cells.columns[0])
    raise VoxelgramError(f"Name the column of subject IDs with --id-column: {listing(cells, 30)}.")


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
