"""Region time series in a text file, as ABIDE, ADHD-200, XCP-D, NumPy, pandas and R save them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from voxelgram.cohort.cells import read_rows
from voxelgram.cohort.columns import MISSING_WORDS
from voxelgram.cohort.grid import Grid
from voxelgram.cohort.images import Header, require_fetched, require_within_limits
from voxelgram.errors import VoxelgramError, listing

NOT_REGIONS = re.compile(
    r"file|sub-brick|t|tr|onset|time.?(point|\(s\))?|volume|frame|index|subject(.?id)?",
    re.IGNORECASE,
)
VARIED = 1.2  # lengths that differ by less may be of files that lack a few regions
COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")  # and not a spreadsheet's error
TIME_AXES = ("rows", "columns")

Cells: TypeAlias = Sequence[str]
Names: TypeAlias = tuple[str, ...] | None


@dataclass(frozen=True)
class TextHeader(Header):
    names: tuple[Names, ...] = ()  # of the rows and of the columns, if it has any

    def read(self) -> np.ndarray:
        values = _numbers(_parse(self.path)[0], self.path)
        return (values.T if self.time_first else values)[:, None, None]

    def turned(self) -> "TextHeader":
        """The same file, read with a region in each row."""
        grid = Grid.of_regions(self.names[0] or self.volumes)
        return replace(self, grid=grid, volumes=self.grid.shape[0], time_first=False)


def read_text_header(path: Path) -> TextHeader:
    """With a volume in each row, until `time_is_in_rows` says otherwise."""
    require_fetched(path)
    cells, rows, columns = _parse(path)
    shape = len(cells), len(cells[0])
    require_within_limits(path, Grid.of_regions(max(shape)), min(shape), 8)
    grid = Grid.of_regions(columns or shape[1])
    return TextHeader(
        path, path, grid, shape[0], np.dtype(float), time_first=True, names=(rows, columns)
    )


def time_is_in_rows(headers: Sequence[TextHeader], given: str | None, held: Grid | None) -> bool:
    """As given; else the regions lie along the axis that has names, or has one length in all."""
    if given:
        if given not in TIME_AXES:
            raise VoxelgramError(f"--time-axis takes rows or columns, not {given!r}.")
        return given == "rows"
    rows, columns = ({h.volumes for h in headers}, {h.grid.shape[0] for h in headers})
    named = [all(header.names[axis] for header in headers) for axis in (0, 1)]
    if held:
        steady = [own == {held.shape[0]} for own in (rows, columns)]
    else:
        pairs = (rows, columns), (columns, rows)
        steady = [len(own) == 1 and max(other) > VARIED * min(other) for own, other in pairs]
    if len(votes := {across for down, across in (named, steady) if down != across}) == 1:
        return votes.pop()
    raise VoxelgramError(
        f"{headers[0].path} has {headers[0].volumes} rows of {headers[0].grid.shape[0]} numbers, "
        "and either could be the volumes. Say which with --time-axis rows or --time-axis columns."
    )


def _parse(path: Path) -> tuple[list[list[str]], Names, Names]:
    """The rows of cells that should be numbers, and the names of those rows and columns."""
    header, body = _header_and_body(path)
    width, skipped = len(body[0]), 0

    def column(index: int) -> list[str]:
        return [row[index].strip() for row in body]

    if len(header) == width - 1 and _is_label(column(0), column(-1)):  # as R writes row names
        header = ["", *header]
    header = header if len(header) == width else []
    others = {i for i, name in enumerate(header) if NOT_REGIONS.fullmatch(name)}
    while skipped < width - 1 and (
        skipped in others
        or header[skipped : skipped + 1] == [""]
        or _is_label(column(skipped), column(-1))
    ):
        skipped += 1
    for index in sorted(others - set(range(skipped + 1)), reverse=True):
        for row in (header, *body):
            del row[index]
    rows = _names(column(0)) if skipped == 1 and _number(body[0][0]) is None else None
    return [row[skipped:] for row in body], rows, _names(header[skipped:])


def _header_and_body(path: Path) -> tuple[list[str], list[list[str]]]:
    rows = [row for row in read_rows(path) if any(map(str.strip, row))]
    first = next((i for i, row in enumerate(rows) if _is_data(row)), len(rows))
    first += len(rows) > first + 1 and _is_axis(rows[first][1:], rows[first + 1][1:])
    above = [[cell.strip() for cell in row] for row in rows[:first]]
    body = [row for row in rows[first:] if not COMMENT.match(row[0])]
    if len(body) < 2:
        raise VoxelgramError(f"{path} does not hold rows of numbers.")
    # Below a title, and above any row of units; else the last comment.
    fitting = (
        r for r in above if not COMMENT.match(r[0]) and _filled(r) >= _filled(body[0]) - 1 > 0
    )
    header = next(fitting, above[-1] if above else [])
    header = header[header[:1] == ["#"] :]
    while header and not header[-1]:  # a delimiter may end each line
        header.pop()
    width = max(len(header) * (len(header) == len(body[0])), *map(_filled, body))
    if uneven := [i + 1 for i, row in enumerate(body) if len(row) < width]:
        raise VoxelgramError(
            f"{path} has {width} cells a row, but not in row {listing(uneven, 3)}."
        )
    return header, [row[:width] for row in body]


def _filled(row: list[str]) -> int:
    return len(row) - next(i for i, cell in enumerate(reversed(row)) if cell.strip())


def _is_missing(cell: str) -> bool:
    return cell.strip().casefold() in MISSING_WORDS


def _number(cell: str) -> float | None:
    try:
        return np.nan if _is_missing(cell) else float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None


def _numbers(rows: list[list[str]], path: Path) -> np.ndarray:
    with suppress(ValueError):
        return np.array(rows, float)
    cells = [cell for row in rows for cell in row]
    has_points = any("." in cell for cell in cells)  # and so no decimal commas
    numbers = [None if has_points and "," in cell else _number(cell) for cell in cells]
    if None in numbers:
        raise VoxelgramError(f"{path} has {cells[numbers.index(None)]!r} among its numbers.")
    return np.array(numbers).reshape(len(rows), -1)


def _is_data(row: list[str]) -> bool:
    numbers = [_number(cell) for cell in row if not _is_missing(cell)]
    is_heading = COMMENT.match(row[0]) or any(map(NOT_REGIONS.fullmatch, row))
    return not is_heading and 2 * numbers.count(None) <= len(numbers)


def _is_axis(cells: Cells, beside: Cells) -> bool:
    """Times rise evenly, and labels are distinct whole numbers beside fractions."""
    values, others = (np.array([*map(_number, own)], float) for own in (cells, beside))
    if len(values) < 3 or len(set(values)) < len(values):
        return False
    steps = np.diff(values)
    is_even = np.allclose(steps, steps[0], rtol=1e-3) and steps[0] > 0
    return bool(is_even or ((values % 1 == 0).all() and (others % 1 > 0).any()))


def _is_label(column: Cells, beside: Cells) -> bool:
    return _is_axis(column, beside) or all(_number(cell) is None for cell in column)


def _names(cells: Cells) -> Names:
    """None for labels that only count, as 0, 1, 2 and V1, V2, V3 do."""
    bare = [cell.removeprefix("V").removeprefix("X") for cell in cells]
    counts = any(bare == [str(i + start) for i in range(len(bare))] for start in (0, 1))
    return None if counts else tuple(cell.lstrip("# ") for cell in cells)
