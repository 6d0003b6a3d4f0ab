"""Run the comparisons, and print them as the rows of a Markdown table."""

import argparse
import importlib
import tempfile
from pathlib import Path

COMPARISONS = {
    "study": "sidhu",
    "scikit_learn": "sidhu",
    "pca_t": "sidhu",
    "gram": "sidhu",
    "ingest": "sidhu",
    "permutations": "reuse",
    "saving": "reuse",
    "small_work": "scale",
    "growth": "scale",
    "full_resolution": "scale",
    "many_subjects": "scale",
    "protocol": "wang",
    "solver": "rvr",
    "kills": "kills",
    "motion": "raw",
    "anatomy": "raw",
    "whole_subjects": "raw",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(COMPARISONS)}")
    parser.add_argument("--scratch", help="where the simulated cohorts go until the run ends")
    options = parser.parse_args()
    if unknown := set(options.names) - set(COMPARISONS):
        parser.error(f"no comparison is called {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        from benchmarks import ours
        from benchmarks.cohorts import fmri_store

        # numba compiles once after an install, which is not what is being compared.
        ours.study(fmri_store(Path(scratch), 30, (5, 5, 5)), {"folds": 3, "cache": "none"})
        print("| Work | voxelgram | Against | Speed | Notes |\n|---|---|---|---|---|")
        for name in options.names or COMPARISONS:
            getattr(importlib.import_module(f"benchmarks.{COMPARISONS[name]}"), name)(Path(scratch))


if __name__ == "__main__":
    main()
