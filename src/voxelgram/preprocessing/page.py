"""The quality page and table of a folder of derivatives."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2
import pandas as pd

from voxelgram.files import write_whole
from voxelgram.preprocessing.jobs import PICTURE
from voxelgram.preprocessing.quality import LIMITS, RESTLESS_MM, Record
from voxelgram.tsv import write_tsv


def write_page(out: Path, records: Sequence[Record]) -> pd.DataFrame:
    """Subjects stand in the order of their first record. Returns what `qc.tsv` holds."""
    subjects: dict[str, list[Record]] = {}
    for record in records:
        subjects.setdefault(record.subject, []).append(record)
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    page = pages.get_template("qc.html.jinja").render(
        subjects=subjects,
        counts=Counter(record.status for record in records),
        limits=LIMITS,
        restless=RESTLESS_MM,
        picture=PICTURE,
    )
    write_whole(out / "qc.html", page.encode())
    table = pd.DataFrame(
        {"subject": r.subject, "scan": r.scan, "status": r.status, "problem": r.problem}
        | r.measures
        for r in records
    )
    write_tsv(table.round(4), out / "qc.tsv")
    return table
