"""Find the scans in a BIDS tree, in a flat folder or by a pattern."""

import glob
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from voxelgram.cohort.ids import loose_id
from voxelgram.cohort.names import entities, images_among, is_selected, is_text, stem, suffix
from voxelgram.errors import VoxelgramError, listing

ONE_MAP = "map"  # the tissue name of scans that have just one file
KINDS = ("task", "space", "res", "den", "seg", "atlas", "desc", "acq", "ce", "echo", "rec", "part")
REPEATS = ("dir", "run")
NOT_SERIES = ("participants", "sessions", "scans", "events", "README", "LICENSE")
NOT_WITHIN_A_WORD = r"(?!(?<=\d)\d|(?<=[A-Z])[A-Z]|(?<=[a-z])[a-z])"
FIELDS = ("{subject}", "{session}", "{tissue}")


@dataclass(frozen=True)
class ScanFiles:
    """One scan: a series, or a map for each tissue."""

    subject: str
    session: str | None
    tag: str  # tells a subject's scans apart
    files: dict[str, Path]

    @property
    def name(self) -> str:
        return self.subject + self.tag

    @property
    def first(self) -> Path:
        return self.files[min(self.files)]


@dataclass(frozen=True)
class _File:
    path: Path
    subject: str
    session: str | None = None
    run: str = ""
    tissue: str = ONE_MAP


def find_scans(
    source: str | Path,
    table_ids: Collection[str],
    select: Mapping[str, str],
    tables: Collection[Path] = (),
) -> list[ScanFiles]:
    """`select` keeps the files with those BIDS entities. `tables` are never taken for scans."""
    source = Path(source).expanduser().absolute()
    if "{subject}" in str(source):
        # In 002_S_0295_GM, the subject could end at any underscore.
        known = set(map(loose_id, table_ids))
        files = max(
            (_by_pattern(str(source), subject) for subject in ("+?", "+")),
            key=lambda own: (
                sum(loose_id(f.subject) in known for f in own),
                -len({f.tissue for f in own}),
            ),
        )
    elif not source.is_dir():
        raise VoxelgramError(f"{source} is neither a folder nor a pattern with {{subject}}.")
    elif any(folder.is_dir() for folder in source.glob("sub-*")):
        files = _by_name(_bids_images(source, select), table_ids)
    else:
        files = _by_name(_scans_among(p for p in source.iterdir() if p not in tables), table_ids)
    files = [file for file in files if is_selected(file.path, select)]
    if not files:
        raise VoxelgramError(_none_found(source, select))
    _refuse_mixtures(files)
    scans: dict[tuple[str, str | None, str], dict[str, Path]] = defaultdict(dict)
    for file in files:
        scans[file.subject, file.session, file.run][file.tissue] = file.path
    return [
        ScanFiles(subject, session, (f"_ses-{session}" if session else "") + run, paths)
        for (subject, session, run), paths in scans.items()
    ]


def _scans_among(paths: Iterable[Path]) -> list[Path]:
    """The images, else the commonest kind of text file."""
    paths = sorted(paths)
    texts = [p for p in paths if is_text(p) and p.name[0] != "." and suffix(p) not in NOT_SERIES]
    texts = [p for p in texts if entities(p).get("desc") != "confounds"]
    endings = Counter(path.suffix for path in texts).most_common(1)
    return images_among(paths) or [path for path in texts if path.suffix == endings[0][0]]


def _none_found(source: Path, select: Mapping[str, str]) -> str:
    if not (select and source.is_dir()):
        return f"Found no scans in {source}. For subfolders, give a pattern with {{subject}}."
    named = [entities(p) | {"suffix": suffix(p)} for p in _scans_among(source.rglob("*"))]
    choices = (
        f"{key} is {listing(sorted({n[key] for n in named if key in n})) or 'never named'}"
        for key in select
    )
    return f"No scan in {source} has all of {dict(select)}. There, {'; '.join(choices)}."


def _bids_images(root: Path, select: Mapping[str, str]) -> list[Path]:
    """The BOLD series, else the tissue maps; preprocessed and in a template space if any are."""
    files = (path for folder in root.glob("sub-*") for path in folder.rglob("*"))
    paths = _scans_among(path for path in files if is_selected(path, select))
    for kind in ("bold", "probseg", "timeseries"):
        paths = [path for path in paths if suffix(path) == kind] or paths
    for mark in ("_desc-preproc", "_space-"):
        paths = [path for path in paths if mark in path.name] or paths
    folders = {folder.name for folder in root.glob("sub-*") if folder.is_dir()}
    if paths and (bare := folders - {path.relative_to(root).parts[0] for path in paths}):
        warnings.warn(f"No scan like {paths[0].name} for {listing(sorted(bare))}.", stacklevel=4)
    return paths


def _by_name(paths: list[Path], table_ids: Collection[str]) -> list[_File]:
    in_bids = [re.search(r"sub-[^_]+", stem(path)) for path in paths]
    if not any(in_bids):
        return [_File(*pair) for pair in zip(paths, _plain_ids(paths, table_ids), strict=True)]
    if others := [path.name for path, subject in zip(paths, in_bids, strict=True) if not subject]:
        warnings.warn(f"Not read, with no sub- in their names: {listing(others)}.", stacklevel=4)
    files = []
    for path, subject in zip(paths, in_bids, strict=True):
        if subject:
            parts = entities(path)
            run = "".join(f"_{key}-{parts[key]}" for key in REPEATS if key in parts)
            files.append(
                _File(path, subject[0], parts.get("ses"), run, parts.get("label", ONE_MAP))
            )
    return files


def _plain_ids(paths: list[Path], table_ids: Collection[str]) -> list[str]:
    """The names, less any common start and end that the table lacks, or their longest number."""
    names = [stem(path) for path in paths]
    start, end = (
        len(os.path.commonprefix(texts).rstrip("0123456789"))  # noqa: RUF071 (these are not paths)
        for texts in (names, [name[::-1] for name in names])
    )
    known = set(map(loose_id, table_ids))
    readings = [[name[a : len(name) - b] for name in names] for a in (0, start) for b in (0, end)]
    numbers = [sorted(re.findall(r"\d+", name), key=len, reverse=True) or [name] for name in names]
    longest = [own[0] for own in numbers]
    best = max([*readings, longest], key=lambda ids: sum(loose_id(name) in known for name in ids))
    if best is not longest:
        return best
    for name, own in zip(names, numbers, strict=True):
        if others := known.intersection(map(loose_id, own)) - {loose_id(own[0])}:
            raise VoxelgramError(
                f"In {name}, the ID could be {own[0]} or {listing(sorted(others))}. "
                "Give a pattern with {subject}."
            )
    return longest


def _by_pattern(pattern: str, subject_repeat: str) -> list[_File]:
    wildcards, expression = "", ""
    pattern = re.sub(r"\.img(?=(\.gz)?$)", ".hdr", pattern)  # a pair is found by its header
    parts = re.split(r"(\{\w+\}|\*)", pattern)
    for i, part in enumerate(parts):
        if not part and "*" in parts[i - 1 : i + 2]:  # or 12 would be subject 1, and its run 2
            expression += NOT_WITHIN_A_WORD
        elif part == "*":
            wildcards, expression = wildcards + "*", expression + r"([^/\\]*)"
        elif part in FIELDS:
            name = part[1:-1]
            seen = f"(?P<{name}>" in expression
            repeat = subject_repeat if name == "subject" else "+?"
            expression += f"(?P={name})" if seen else rf"(?P<{name}>[^/\\]{repeat})"
            wildcards += "*"
        else:
            wildcards, expression = wildcards + glob.escape(part), expression + re.escape(part)
    files, fields = [], re.compile(expression)
    for path in _scans_among(map(Path, glob.glob(wildcards))):  # noqa: PTH207 (the pattern is absolute)
        if found := fields.fullmatch(str(path)):
            named = found.groupdict()
            starred = set(range(1, fields.groups + 1)) - set(fields.groupindex.values())
            run = "".join(f"_{found[i].strip('_')}" for i in sorted(starred) if found[i])
            session = named.get("session", entities(path).get("ses"))
            files.append(_File(path, named["subject"], session, run, named.get("tissue", ONE_MAP)))
    return files


def require_one_kind(paths: Iterable[Path], keys: Iterable[str] = KINDS[:2]) -> None:
    named = [entities(path) for path in paths]
    choices = {key: sorted({parts[key] for parts in named if key in parts}) for key in keys}
    if options := [f"{key}={' or '.join(own)}" for key, own in choices.items() if len(own) > 1]:
        raise VoxelgramError(
            f"A store holds one kind of scan. Choose with --select: {'; '.join(options)}."
        )


def _refuse_mixtures(files: list[_File]) -> None:
    """Other tasks, spaces or kinds of image must not pass for repeated scans."""
    paths = defaultdict(list)
    for file in files:
        paths[file.subject].append(file.path)
    # Sites may differ in how they acquire, but one subject's scans are of one kind.
    named = [[entities(path) for path in own] for own in paths.values()]
    mixed = [key for key in KINDS if any(len({n.get(key) for n in own}) > 1 for own in named)]
    require_one_kind([file.path for file in files], dict.fromkeys([*KINDS[:2], *mixed]))
    slots = Counter((file.subject, file.session, file.run, file.tissue) for file in files)
    if crowded := [f.path.name for f in files if slots[f.subject, f.session, f.run, f.tissue] > 1]:
        raise VoxelgramError(
            f"Several files fit one scan: {listing(crowded, 4)}. Give a pattern such as "
            "'folder/{subject}_bold.nii.gz' or 'folder/{subject}_{tissue}.nii.gz'."
        )


def require_plain_repeats(maps: Sequence[ScanFiles]) -> None:
    """`mwp*{subject}.nii` finds two tissues, which must not pass for two visits."""
    visits = defaultdict(list)
    for scan in maps:
        parts = entities(scan.first)
        visits[scan.subject, scan.session, *map(parts.get, REPEATS)].append(scan.first.name)
    if unclear := next((names for names in visits.values() if len(names) > 1), None):
        raise VoxelgramError(
            f"One subject has {listing(unclear, 3)}. In the pattern, write {{tissue}} or "
            "{session} in place of the * that tells them apart."
        )
