"""A store's root metadata: its format, grid and table, and which scans are complete."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from voxelgram.cohort.grid import Grid
from voxelgram.cohort.location import absolute, is_url, open_file
from voxelgram.cohort.scan import StoredScan
from voxelgram.cohort.table import Table
from voxelgram.errors import VoxelgramError
from voxelgram.files import write_whole

FORMAT_VERSION = 1


@dataclass
class Entry:
    subject: str
    session: str | None
    source: list[list]  # the path, size and modification time of each file
    scan: StoredScan | None = None  # None until the scan is completely written
    problem: str = "ingest was interrupted"
    given_tr: float | None = None  # from --tr, which holds until another is given
    mean_fd: float | None = None
    outline: str | None = None


@dataclass
class Manifest:
    store: str
    grid: Grid
    tissues: list[str] | None  # None for 4D series
    table: Table | None = None
    entries: dict[str, Entry] = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)  # scans that had no row in the table
    flagged: dict[str, str] = field(default_factory=dict)  # scans that `preprocess` warned of

    def merged(self, newer: Table | None) -> Table | None:
        return self.table.updated(newer) if self.table and newer else newer or self.table

    def save(self) -> None:
        table = self.table and {
            "subjects": list(self.table.cells.index),
            "session_column": self.table.session_column,
            "columns": self.table.cells.to_dict("list"),
        }
        fields = {
            "format": FORMAT_VERSION,
            "shape": self.grid.shape,
            "affine": self.grid.affine.tolist(),
            "parts": self.grid.parts,
            "tissues": self.tissues,
            "table": table,
            "scans": {name: _entry_fields(entry) for name, entry in self.entries.items()},
            "unmatched": self.unmatched,
            "flagged": self.flagged,
        }
        _write_group(Path(self.store), {"voxelgram": fields})
        _write_group(Path(self.store, "scans"), {})

    @classmethod
    def load(cls, store: str | Path) -> "Manifest":
        store = absolute(store)
        try:
            with open_file(store, "zarr.json") as file:
                fields = json.load(file)["attributes"]["voxelgram"]
        except (FileNotFoundError, NotADirectoryError, KeyError, json.JSONDecodeError):
            exists = is_url(store) or Path(store).exists()
            fault = "is not a store made by `voxelgram ingest`" if exists else "does not exist"
            raise VoxelgramError(f"{store} {fault}.") from None
        if fields["format"] > FORMAT_VERSION:
            raise VoxelgramError(
                f"{store} has format {fields['format']}, and this voxelgram reads up to "
                f"{FORMAT_VERSION}. Upgrade voxelgram."
            )
        if table := fields["table"]:
            cells = pd.DataFrame(table["columns"], index=table["subjects"], dtype=object)
            table = Table(cells, table["session_column"])
        parts = tuple(map(tuple, fields.get("parts", ())))
        grid = Grid(tuple(fields["shape"]), np.array(fields["affine"]), parts)
        entries = {name: _entry(store, name, entry) for name, entry in fields["scans"].items()}
        left_out = fields["unmatched"], fields.get("flagged", {})
        return cls(store, grid, fields["tissues"], table, entries, *left_out)


def _write_group(folder: Path, attributes: dict) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    write_whole(folder / "zarr.json", json.dumps(group).encode())


def _entry_fields(entry: Entry) -> dict:
    fields = asdict(entry)
    if entry.scan:
        del fields["problem"], fields["scan"]["store"], fields["scan"]["name"]
    return fields


def _entry(store: str, name: str, fields: dict) -> Entry:
    if scan := fields["scan"]:
        facts: dict = {key: tuple(v) if isinstance(v, list) else v for key, v in scan.items()}
        scan = StoredScan(store, name, **facts)
    return Entry(**{**fields, "scan": scan})
