"""The report, as one HTML file that needs no network."""

import base64
import io
import warnings
from threading import Lock

import jinja2
import matplotlib
from matplotlib.figure import Figure

from voxelgram.errors import grouped
from voxelgram.report import brains, figures, words
from voxelgram.report.findings import Findings

SECTIONS = {
    "Results": (figures.against_baselines, figures.errors, figures.widths_and_vectors),
    "Maps": (brains.brain_maps, figures.frequency_profiles),
    "The scans": (figures.subjects, figures.components),
}
STYLE: dict = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # users' labels may hold dollar signs
    "axes.formatter.use_mathtext": False,
}
_drawing = Lock()  # matplotlib's settings are the whole process's


def render(study: Findings) -> str:
    with _drawing, matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        drawn = {
            title: [_embedded(*found) for draw in makers for found in draw(study)]
            for title, makers in SECTIONS.items()
        }
    sites = {
        f"{task}, {study.details['headline']['method']}": words.formatted(
            study.headline(study.sites, task), ["site", "n"]
        )
        for task in (study.tasks if len(study.sites) else [])
    }
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return pages.get_template("report.html.jinja").render(
        record=study.record,
        finding=words.finding(study),
        tables=words.readable(study),
        sites=sites,
        figures=drawn,
        left_out=grouped(study.record["left_out"]),
        misplaced=grouped(study.record["misplaced"]),
        methods=words.methods(study),
    )


def _embedded(figure: Figure, caption: str) -> dict[str, object]:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150, pil_kwargs={"compress_level": 3})
    data = base64.b64encode(buffer.getvalue()).decode()
    return {"data": data, "caption": caption, "width": round(100 * figure.get_figwidth())}
