"""Dataclasses as JSON and arrays. Loading builds only the classes that it is given: no pickle."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from voxelgram.errors import VoxelgramError


def save(folder: Path, value: object, classes: Mapping[str, type], version: int) -> None:
    names = {cls: name for name, cls in classes.items()}
    arrays: dict[str, Any] = {}

    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            arrays[name := str(len(arrays))] = item
            return {"array": name}
        if type(item) in names:
            fields = getattr(item, "_fields", None) or [f.name for f in dataclasses.fields(item)]
            return {
                "class": names[type(item)],
                **{name: plain(getattr(item, name)) for name in fields},
            }
        if isinstance(item, dict):
            return {"pairs": [[plain(key), plain(own)] for key, own in item.items()]}
        if isinstance(item, tuple):
            return {"tuple": [plain(own) for own in item]}
        if isinstance(item, list):
            return [plain(own) for own in item]
        return item.item() if isinstance(item, np.generic) else item

    folder.mkdir()
    (folder / "model.json").write_text(json.dumps({"format": version, "model": plain(value)}))
    # Only labels and masks compress; weights would just take long.
    whole_numbers = sum(a.nbytes for a in arrays.values() if a.dtype.kind in "bui")
    write = (
        np.savez_compressed
        if 2 * whole_numbers > sum(a.nbytes for a in arrays.values())
        else np.savez
    )
    write(folder / "arrays.npz", allow_pickle=False, **arrays)


def load(folder: Path, classes: Mapping[str, type], version: int) -> Any:
    def built(item: Any) -> Any:
        if isinstance(item, list):
            return [built(own) for own in item]
        if not isinstance(item, dict):
            return item
        if "class" in item:
            return classes[item["class"]](
                **{k: built(own) for k, own in item.items() if k != "class"}
            )
        if "pairs" in item:
            return dict(built(item["pairs"]))
        return tuple(built(item["tuple"])) if "tuple" in item else arrays[item["array"]]

    try:
        document = json.loads((folder / "model.json").read_bytes())
        if document["format"] <= version:
            with np.load(folder / "arrays.npz", allow_pickle=False) as arrays:
                return built(document["model"])
    except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
        raise VoxelgramError(f"{folder} does not hold a whole voxelgram model ({error}).") from None
    raise VoxelgramError(
        f"{folder} has format {document['format']}, and this voxelgram reads up to {version}. "
        "Upgrade voxelgram."
    )
