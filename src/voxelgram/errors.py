"""The error that users are meant to read."""

from collections.abc import Iterable, Mapping


class VoxelgramError(ValueError):
    """Bad input or a failed run. The message names the cause and, where there is one, the mend."""


def listing(items: Iterable[object], most: int = 8, separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    texts = [str(item) for item in items]
    rest = [f"and {len(texts) - most} more"] if len(texts) > most else []
    return separator.join(texts[:most] + rest)


def grouped(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    """From each name's reason to each reason's names."""
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(reason, []).append(name)
    return names
