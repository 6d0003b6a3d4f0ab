"""Match subject IDs that file names and tables write in different ways."""

import re
from collections import defaultdict
from collections.abc import Iterable

from voxelgram.errors import VoxelgramError, listing


def bare_id(text: str) -> str:
    """An ID without its BIDS prefix or letter case."""
    return re.sub(r"^(sub|ses)-", "", text.casefold())


def loose_id(text: str) -> str:
    """An ID as a spreadsheet may leave it: no leading zeros, and no trailing `.0`."""
    number = re.fullmatch(r"0*(\d+)(\.0)?", bare_id(text))
    return number[1] if number else bare_id(text)


def match_ids(wanted: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Map each wanted ID to the one known ID that means it, leaving out those with none."""
    alike, claims = defaultdict(list), defaultdict(list)
    for name in dict.fromkeys(known):
        alike[loose_id(name)].append(name)
    for name in dict.fromkeys(wanted):
        similar = alike[loose_id(name)]
        found = [other for other in similar if bare_id(other) == bare_id(name)] or similar
        if len(found) > 1:
            raise VoxelgramError(f"ID {name} could be any of {listing(found)}: keep one spelling.")
        if found:
            claims[found[0]].append(name)
    for other, names in claims.items():
        if len(names) > 1:
            raise VoxelgramError(f"IDs {listing(names)} all match {other}: keep one spelling.")
    return {names[0]: other for other, names in claims.items()}
