"""The command line. Each command passes the options it was given to the function of its name."""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import voxelgram as vg
from voxelgram.errors import VoxelgramError


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    command, debug = options.pop("command"), options.pop("debug", False)
    # A queue ends a job with SIGTERM, which must cancel our own jobs as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
            print(_run(command, options))
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes.", file=sys.stderr)
        return 130
    except Exception as error:
        if debug:
            raise
        expected = isinstance(error, VoxelgramError | OSError)
        message = str(error) if expected else f"{error!r}. Add --debug for the traceback."
        print(f"error: {message}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _run(command: str, options: dict[str, Any]) -> str:
    if command == "info":
        return vg.info(**options)
    if command == "ingest":
        return vg.info(vg.ingest(**options))
    if command == "simulate":
        simulate = getattr(vg, f"simulate_{options.pop('kind')}")
        return f"Wrote a simulated cohort to {simulate(**options)}"
    if command == "preprocess":
        counts = vg.preprocess(**options)["status"].value_counts()
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        summary = f"Scans: {summary}. Look through {options['out']}/qc.html"
        if "failed" in counts:
            raise VoxelgramError(summary)
        return summary
    if command == "predict":
        return f"Wrote {len(vg.predict(**options))} predictions to {options['out']}"
    if command == "demo":
        studies = "\n\n".join(map(repr, vg.demo(**options)))
        return f"{studies}\n\nThese scans were simulated. The results are in {options['out']}"
    return f"{getattr(vg, command)(**options)!r}\n\nThe results are in {options['out']}"


class _Pairs(argparse.Action):
    """`a=1,b=2`, or the option given several times, as a dictionary."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        pairs = [pair.partition("=") for pair in values.split(",")]
        if not all(map(all, pairs)):
            parser.error(f"{option} takes {self.metavar}, not {values!r}")
        new = {key.strip(): value.strip() for key, _, value in pairs}
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | new)


class _Joined(argparse.Action):
    """An option that is given again adds to itself. `const` joins the two."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, self.const.format(earlier, values) if earlier else values)


LIST: dict[str, Any] = {"action": _Joined, "const": "{},{}", "metavar": "A,B"}
ALL_OF: dict[str, Any] = {"action": _Joined, "const": "({}) and ({})", "metavar": "EXPR"}


def fold_count(text: str) -> int | str:
    return "loo" if text.lower() == "loo" else int(text)


def sizes(text: str) -> list[int]:
    return [int(size) for size in text.lower().replace("x", ",").split(",")]


def _command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    # Options that are not given stay out, so each default is written once, in Python.
    parser = commands.add_parser(
        name, help=summary, description=summary, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="voxelgram", description=vg.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    preprocess = _command(commands, "preprocess", "take raw scans to template space")
    add = preprocess.add_argument
    add("bids", metavar="BIDS_DIR", help="raw T1w and bold scans")
    add("--out", required=True, metavar="DIR", help="a new folder, or one to finish or add to")
    add("--template", metavar="FILE", help="a T1 image; default: ICBM 2009a")
    add("--anat-only", action="store_true", help="make the tissue maps, and skip the series")
    add("--bold-mm", type=float, metavar="MM", help="the series' voxel size; default: 3")
    add("--map-mm", type=float, metavar="MM", help="the tissue maps' voxel size; default: 2")
    add("--smooth-fwhm", type=float, metavar="MM", help="of the series; default: 8")

    ingest = _command(commands, "ingest", "read scans and a table into a store")
    add = ingest.add_argument
    add("scans", nargs="?", metavar="SCANS", help="a BIDS or flat folder, or a {subject} pattern")
    add("--table", nargs="+", action="extend", metavar="FILE", help="CSV, TSV or xlsx; or several")
    add("--out", required=True, metavar="STORE", help="a new store, or one to add to")
    add("--id-column", metavar="COL", help="the table's subject IDs")
    add("--tr-column", metavar="COL", help="the table's column of each series' TR")
    add(
        "--resample",
        nargs="?",
        const=True,
        metavar="LIKE",
        help="scans on other grids: to the commonest, or to that of an image or a store",
    )
    add("--time-axis", choices=["rows", "columns"], help="of text files that do not show it")
    add("--keep-flagged", action="store_true", help="take scans that preprocess flagged, too")
    for add in (preprocess.add_argument, ingest.add_argument):
        add("--tr", type=float, metavar="SECONDS", help="of all series, in place of the files' own")
        add("--select", action=_Pairs, metavar="KEY=VALUE", help="BIDS entities, such as task=rest")

    _command(commands, "info", "describe a store").add_argument("cohort", metavar="STORE")

    classify = _command(commands, "classify", "predict a diagnosis")
    _add_study_options(classify)
    add = classify.add_argument_group("classification").add_argument
    add("--control", metavar="LABEL", help="add the task of this class against all others")
    add("--relabel", action=_Pairs, metavar="OLD=NEW", help="rename or merge classes")
    add("--components", type=float, metavar="N", help="of PCA-t: a count or a share; default 0.99")
    add("--st-components", type=float, metavar="N", help="of PCA-st and kPCA-st; default: all")
    add("--sigma", type=float, help="kPCA's kernel width; default: tuned")
    add("--C", type=float, help="the SVM's penalty; default: tuned")
    add("--imaging-weight", type=float, metavar="W", help="against phenotypes, 0-1; default: tuned")
    add("--preset", choices=["sidhu2012"], help="the paper's settings, with no tuning")

    regress = _command(commands, "regress", "predict a clinical score")
    _add_study_options(regress)
    add = regress.add_argument_group("regression").add_argument
    add("--learners", **LIST, help="default: rvr,svr")
    add("--rfe", action="store_true", help="thin the regions by recursive feature elimination")
    add("--bag-size", type=int, metavar="K", help="scans that a bag leaves out; default: a tenth")
    add("--max-bags", type=int, metavar="N", help="default: enough to leave every scan out once")
    add("--weighting", choices=["equal", "performance"], help="of the bags; default: equal")
    add("--visits", choices=["mean", "change", "rate"], help="of the target, from baseline scans")
    add("--visit-time", metavar="COL", help="each visit's time, as a number or a date")
    add("--preset", choices=["wang2010"], help="the paper's protocol")

    predict = _command(commands, "predict", "apply a study's model to new scans")
    add = predict.add_argument
    add("results", metavar="DIR", help="a study's folder")
    add("cohort", metavar="STORE", help="the new subjects")
    add("--out", required=True, metavar="FILE.tsv")
    add("--task", choices=["two-class", "multi-class"], help="default: the study's first")
    add("--training-store", metavar="STORE", help="where a kernel model's training scans are now")
    add("--id-column", metavar="COL", help="the subject IDs of a table alone")

    simulate = commands.add_parser("simulate", help="write a simulated cohort")
    kinds = simulate.add_subparsers(dest="kind", required=True)
    fmri = _command(kinds, "fmri", "resting-state scans from several sites")
    add = fmri.add_argument
    add("--subjects", type=int, metavar="N", help="default: 120")
    add("--shape", type=sizes, metavar="X,Y,Z", help="default: 19,22,16; at most 57,67,50")
    add("--effect", type=float, metavar="SIZE", help="of the diagnosis; default 1, and 0 for none")
    add("--site-effect", type=float, metavar="SIZE", help="default: 1")
    atrophy = _command(kinds, "atrophy", "tissue maps that thin in three regions")
    add = atrophy.add_argument
    add("--subjects", type=int, metavar="N", help="default: 20")
    add("--shape", type=sizes, metavar="X,Y,Z", help="3D heads; default: the paper's 2D shapes")
    for add in (fmri.add_argument, atrophy.add_argument):
        add("--out", required=True, metavar="DIR")
        add("--seed", type=int, help="default: 0")
        add("--store", action="store_true", help="write a store, as an --out ending in .zarr does")

    demo = _command(commands, "demo", "run both studies on small simulated cohorts")
    demo.add_argument("--out", default="voxelgram-demo", metavar="DIR")

    for command in (preprocess, ingest, classify, regress, predict, fmri, atrophy, demo):
        add = command.add_argument_group("where it runs").add_argument
        add("--workers", type=int, metavar="N", help="processes; default: a thread on each core")
        add(
            "--memory", metavar="SIZE", help="for all of them together; default: half the machine's"
        )
        add("--scheduler", metavar="ADDRESS", help="a running Dask scheduler")
        add("--cluster", metavar="FILE.yaml", help="workers from a SLURM, PBS, SGE or LSF queue")
        if command in (classify, regress, predict):
            add("--cache", metavar="DIR|none", help="where summaries of the scans are kept")
        add("--quiet", action="store_true", help="no progress bars or notes")
    return parser


def _add_study_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cohort", metavar="STORE", help="a store, or a table alone")
    add("--target", required=True, metavar="COL", help="the column to predict")
    add("--out", required=True, metavar="DIR", help="the folder for the results")

    add = parser.add_argument_group("table").add_argument
    add("--phenotypes", **LIST, help="columns to predict from, alone and with the scans")
    add("--categorical", **LIST, help="phenotypes whose numbers are codes")
    add("--site", metavar="COL", help="the scanning site: a phenotype, and a row of its own")
    add("--where", **ALL_OF, help='the rows to use, such as "Site != 2"')
    add("--id-column", metavar="COL", help="the subject IDs of a table alone")

    add = parser.add_argument_group("evaluation").add_argument
    add("--folds", type=fold_count, metavar="N|loo", help="default: 10")
    add("--fold-column", metavar="COL", help="a fold for each of its values, such as sites")
    add("--groups", metavar="COL", help="rows to keep in one fold, such as families")
    add("--holdout", metavar="STORE", help="a second cohort, which is only predicted")
    add("--seed", type=int, help="of the folds; default: 0")
    add("--repeats", type=int, metavar="N", help="of the cross-validation, on new folds")
    add("--permutations", type=int, metavar="N", help="of the target, within sites and groups")
    add("--model", metavar="METHOD", help="the method to save; default: auto")

    add = parser.add_argument_group("features").add_argument
    add("--methods", **LIST, help="default: all")
    add("--confounds", **LIST, help="columns to regress out of the scans, in each fold")
    add("--combat", action="store_true", help="harmonise the sites by ComBat, in each fold")
    add("--average", type=int, metavar="K", help="average K x K x K voxels; default: 1")
    add("--mask", metavar="FILE", help="the voxels to use; default: found without the labels")
    add("--smooth-fwhm", type=float, metavar="MM", help="default: 8 to regress on maps, else 0")
    add("--tissues", **LIST, help="the maps to use; default: all")
    add("--normalize", metavar="HOW", help="of series: zn2 (the default), zscore, psc or none")
    add("--duration", type=float, metavar="SECONDS", help="default: the shortest scan's")
    add("--sample-period", type=float, metavar="SECONDS", help="default: the one TR, else 0.5")
