"""Where the work runs, how much memory it may plan for, and its progress."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import dask
from dask.delayed import Delayed
from dask.system import CPU_COUNT
from dask.utils import format_bytes, parse_bytes
from distributed import Client, Future, LocalCluster, as_completed, default_client
from distributed.system import MEMORY_LIMIT
from distributed.utils import format_dashboard_link
from rich.console import Console
from rich.progress import track
from threadpoolctl import threadpool_limits

from voxelgram.cache import Cache
from voxelgram.errors import VoxelgramError

PROCESS_BYTES = 350 * 2**20  # Python with its libraries loaded, before any data
LOOPBACK = "127.0.0.1"


class ClusterOptions(TypedDict, total=False):
    """The options of `connect`, which every command takes."""

    workers: int | None
    memory: str | int | None
    scheduler: str | None
    cache: str | Path | None
    quiet: bool


@dataclass(frozen=True)
class Resources:
    """What a graph may count on: its threads, and the bytes of data that each may hold."""

    threads: int
    bytes_per_thread: int
    threads_per_worker: int = 1

    def require(self, needed: float, what: str, mend: str) -> None:
        if needed > self.bytes_per_thread:
            raise VoxelgramError(
                f"Not enough memory for {what}: it needs {format_bytes(int(needed))} in one task, "
                f"and each of {self.threads} threads has {format_bytes(self.bytes_per_thread)}. "
                f"Raise --memory, lower --workers, or {mend}."
            )


@dataclass(frozen=True)
class Cluster:
    """A Dask client, with its resources and the console that shows its progress."""

    client: Client
    resources: Resources
    console: Console
    cache: Cache

    def announce(self, passes: int, scan_bytes: int, cache_bytes: int) -> None:
        memory = format_bytes(self.resources.threads * self.resources.bytes_per_thread)
        disk = f"up to {format_bytes(cache_bytes)} in {self.cache.folder}"
        self.console.print(
            f"Plan: {passes} pass{'es' * (passes > 1)} over {format_bytes(scan_bytes)} of scans, "
            f"with at most {memory} of data in memory and "
            f"{disk if cache_bytes and self.cache.folder else 'nothing on disk'}"
        )

    def finished(self, futures: Sequence[Future], title: str) -> Iterator[tuple[Future, Any]]:
        """Each future with its result as it ends. The first that fails raises its error."""
        done = as_completed(futures, loop=self.client.loop, with_results=True)
        yield from track(
            done, f"{title:<20}", len(futures), console=self.console, disable=self.console.quiet
        )

    def gather(self, futures: Sequence[Future], title: str) -> list[Any]:
        results = {future.key: result for future, result in self.finished(futures, title)}
        return [results[future.key] for future in futures]

    def compute(self, tasks: Sequence[Delayed], title: str) -> list[Any]:
        return self.gather(self.client.compute(list(tasks), optimize_graph=False), title)

    def persist(
        self, results: Sequence[Delayed], steps: Sequence[Delayed], title: str
    ) -> list[Delayed]:
        """Compute `results` and leave them on the workers, counting `steps` as progress too."""
        # A future on a step would pin its large result in memory; a marker does not.
        markers = [dask.delayed(_progress)(step) for step in [*steps, *results]]
        running = self.client.persist([*results, *markers], optimize_graph=False)
        self.compute(running[len(results) :], title)
        return running[: len(results)]


def _progress(_: object) -> None:
    pass


def open_console(quiet: bool) -> Console:
    """Messages go to standard error, and users' text in them is never read as markup."""
    return Console(
        stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True
    )


def current_resources() -> Resources:
    """The resources of the active Dask client, else of this machine."""
    client = _active_client()
    return _resources_of(client, None) if client else _share(None, CPU_COUNT, 1, processes=1)


@contextmanager
def connect(
    *,
    workers: int | None = None,
    memory: str | int | None = None,
    scheduler: str | None = None,
    cache: str | Path | None = None,
    quiet: bool = False,
) -> Iterator[Cluster]:
    """Use `scheduler`, else `workers` new processes, else the active client, else local threads."""
    if workers is not None and (workers < 1 or scheduler):
        raise VoxelgramError("--workers takes a count of 1 or more, and no --scheduler beside it.")
    total, link = _parse_memory(memory), None
    with ExitStack() as stack:
        stack.enter_context(one_blas_thread())
        if scheduler:
            client = stack.enter_context(Client(scheduler, set_as_default=False))
            resources = _resources_of(client, total)
        elif workers is None and (active := _active_client()):
            client, resources = active, _resources_of(active, total)
        else:
            resources = _share(
                total, workers or CPU_COUNT, workers or 1, processes=1 + (workers or 0)
            )
            local = stack.enter_context(_local_cluster(workers))
            client = stack.enter_context(Client(local, set_as_default=False))
            link = format_dashboard_link(LOOPBACK, local.scheduler_info["services"]["dashboard"])
        console = open_console(quiet)
        console.print(f"Dashboard: {link or client.dashboard_link}")
        yield Cluster(client, resources, console, Cache.at(cache))


def _local_cluster(workers: int | None) -> LocalCluster:
    # Threads start at once and share their results, and the heavy steps release the GIL.
    return LocalCluster(
        n_workers=workers or 1,
        threads_per_worker=1 if workers else CPU_COUNT,
        processes=bool(workers),
        dashboard_address=f"{LOOPBACK}:0",
        worker_dashboard_address=f"{LOOPBACK}:0",
        memory_limit=0,  # Blocks are planned to fit; Dask would count the caller's data and pause.
        silence_logs=logging.CRITICAL,  # A failed task reaches the caller as an exception.
    )


def _active_client() -> Client | None:
    try:
        return default_client()
    except ValueError:
        return None


def _parse_memory(memory: str | int | None) -> int | None:
    try:
        return None if memory is None else parse_bytes(memory)
    except ValueError:
        raise VoxelgramError(f"--memory takes a size such as 4GB, not {memory!r}.") from None


def _resources_of(client: Client, total: int | None) -> Resources:
    client.wait_for_workers(1)
    workers = list(client.scheduler_info(n_workers=-1)["workers"].values())
    if total is None:
        total = sum(worker["memory_limit"] or 0 for worker in workers) or None
    return _share(total, sum(worker["nthreads"] for worker in workers), len(workers), len(workers))


def _share(total: int | None, threads: int, workers: int, processes: int) -> Resources:
    libraries = processes * PROCESS_BYTES
    free = MEMORY_LIMIT // 2 if total is None else total - libraries
    if free <= 0:
        raise VoxelgramError(
            f"--memory is too small: Python and its libraries take {format_bytes(libraries)}."
        )
    return Resources(threads, free // threads, threads // workers)


_blas_lock = threading.Lock()
_blas_limits: list[threadpool_limits | None] = []


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS from multiplying Dask's threads by its own.

    The limit is the whole process's, so the first thread in sets it and the last out lifts it.
    """
    with _blas_lock:
        _blas_limits.append(None if _blas_limits else threadpool_limits(1, "blas"))
    try:
        yield
    finally:
        with _blas_lock:
            if limit := _blas_limits.pop():
                limit.restore_original_limits()
