"""Write tables that spreadsheets open safely."""

import re
from pathlib import Path

import pandas as pd

from voxelgram.files import write_whole

FORMULA = re.compile(r"[=+\-@\t\r](?![\d.]*$)")  # what a spreadsheet would run


def write_tsv(table: pd.DataFrame, path: Path) -> None:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    texts = (name for name in table if table[name].dtype.kind == "O")
    cells = {name: [v for v in table[name].unique() if isinstance(v, str)] for name in texts}
    quoted = {name: {v: f"'{v}" for v in own if FORMULA.match(v)} for name, own in cells.items()}
    safe = table.replace({name: own for name, own in quoted.items() if own})
    write_whole(path, safe.to_csv(sep="\t", index=False, na_rep="n/a").encode())
