"""Time a function in a process of its own, and print a comparison."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
from joblib.externals.loky import get_reusable_executor


@dataclass(frozen=True)
class Run:
    result: Any
    seconds: float
    gigabytes: float  # the peak, of all its processes together


def measure(function: Callable, *args: Any, load: Callable | None = None, cache: str = "") -> Run:
    """Imports, and `load(*args)` if it is given, come before the clock starts.

    voxelgram's cache is empty unless `cache` names one.
    """
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as empty, ProcessPoolExecutor(1, context) as pool:
        process, peak = psutil.Process(pool.submit(os.getpid).result()), 0
        future = pool.submit(_timed, function, args, load, cache or empty)
        while not future.done():
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
        return Run(*future.result(), peak / 1e9)


def _timed(function: Callable, args: tuple, load: Callable | None, cache: str) -> tuple[Any, float]:
    os.environ["VOXELGRAM_CACHE"] = cache
    args = load(*args) if load else args
    start = time.perf_counter()
    result, seconds = function(*args), time.perf_counter() - start
    get_reusable_executor().shutdown()  # joblib's idle workers would hold this process open
    return result, seconds


def report(work: str, ours: float, theirs: float, against: str, note: str = "") -> None:
    print(
        f"| {work} | {ours:.1f} s | {against}: {theirs:.1f} s | {theirs / ours:.2f}x | {note} |",
        flush=True,
    )


def require(agreement: bool, what: str) -> None:
    if not agreement:
        raise SystemExit(f"The results differ: {what}")
