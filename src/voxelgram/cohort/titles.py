"""Find a table's header among its titles and comments, and the rows under it."""

from collections import Counter
from itertools import chain

import pandas as pd

from voxelgram.cohort.cells import table_width
from voxelgram.cohort.columns import plain_name
from voxelgram.errors import VoxelgramError, listing

ROW_NAMES = "row names"
# In order of preference, as `plain_name` writes them.
ID_NAMES = (
    *("participantid", "subjectid", "subid", "scandirid", "subject", "subj", "participant"),
    *("sub", "patientid", "ptid", "rid", "eid", "id"),
)


def under_header(rows: list[list[str]]) -> pd.DataFrame:
    rows = _without_comments([row for row in rows if any(row)])
    start = _header_position(rows)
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
    # R and pandas write row names with no header.
    if not header[0] and frame.iloc[:, 0].is_unique and frame.iloc[:, 0].all():
        frame.columns = [ROW_NAMES, *frame.columns[1:]]
    return frame.loc[:, frame.columns != ""]


def _without_comments(rows: list[list[str]]) -> list[list[str]]:
    """The last comment above the data may be the header, as NumPy writes it."""
    plain = [row for row in rows if not row[0].startswith("# ")]
    if plain and (above := rows[: rows.index(plain[0])]) and not _has_id(plain[0]):
        header = [above[-1][0].removeprefix("# "), *above[-1][1:]]
        if len(header) == len(plain[0]) and _has_id(header):
            return [header, *plain]
    return plain


def _header_position(rows: list[list[str]]) -> int:
    """Past any title: a row that is short, mostly empty, or emptier than one that names the IDs."""
    filled = [1 + sum(map(bool, row[1:])) for row in rows]  # row names have an empty header
    fullest, width = max(filled, default=0), table_width(rows)[1]
    full = [i for i, count in enumerate(filled) if 2 * count > fullest]
    with_ids = (i for i in full[:5] if _has_id(rows[i]) and filled[i] > max([0, *filled[:i]]))
    return next(chain(with_ids, (i for i in full if len(rows[i]) >= width)), 0)


def _has_id(header: list[str]) -> bool:
    return any(plain_name(cell) in ID_NAMES for cell in header)
