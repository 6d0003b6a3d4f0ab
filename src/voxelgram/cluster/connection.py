"""Choose where the work runs, and start it if need be."""

import asyncio
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypedDict

import dask
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, default_client
from distributed.utils import format_dashboard_link
from rich.console import Console

from voxelgram.cache import Cache, source_hash
from voxelgram.cluster.blas import one_blas_thread
from voxelgram.cluster.resources import LOOPBACK, WORKER_ENVIRONMENT, Resources, parse_memory
from voxelgram.cluster.runner import Cluster
from voxelgram.errors import VoxelgramError, listing

# By default Dask gives up for good on a worker that is not back 15 s after it died.
KEEP_RESTARTING = {
    "distributed.deploy.lost-worker-timeout": "365d",
    "distributed.scheduler.allowed-failures": 10,
}


class ClusterOptions(TypedDict, total=False):
    """The options of `connect`, which every command takes."""

    workers: int | None
    memory: str | int | None
    scheduler: str | None
    cluster: str | Path | Mapping[str, Any] | None
    cache: str | Path | None
    quiet: bool


def open_console(quiet: bool) -> Console:
    """Messages go to standard error, and users' text in them is never read as markup."""
    return Console(
        stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True
    )


def current_resources() -> Resources:
    """The resources of the active Dask client, else of this machine."""
    client = _active_client()
    return _resources_of(client, None) if client else Resources.sharing(None, CPU_COUNT, 1, 1)


@contextmanager
def connect(
    *,
    workers: int | None = None,
    memory: str | int | None = None,
    scheduler: str | None = None,
    cluster: str | Path | Mapping[str, Any] | None = None,
    cache: str | Path | None = None,
    quiet: bool = False,
) -> Iterator[Cluster]:
    """Use a batch `cluster`, a `scheduler` or new `workers`; else the active client, or threads."""
    if sum(option is not None for option in (workers, scheduler, cluster)) > 1 or (
        cluster and memory
    ):
        raise VoxelgramError(
            "Give one of --workers, --scheduler and --cluster. A cluster's file sets its memory."
        )
    if workers is not None and workers < 1:
        raise VoxelgramError(f"--workers takes a count of 1 or more, not {workers}.")
    total, console, own = parse_memory(memory), open_console(quiet), None
    with ExitStack() as stack:
        stack.enter_context(one_blas_thread())
        if cluster:
            from voxelgram.cluster.batch import read_config, running_jobs  # slow to import

            config = read_config(cluster)
            resources, own = config.resources, stack.enter_context(running_jobs(config, console))
        elif workers or not (scheduler or _active_client()):
            resources = Resources.sharing(
                total, workers or CPU_COUNT, workers or 1, 1 + (workers or 0)
            )
            own = stack.enter_context(_local_cluster(workers))
        if own or scheduler:
            client = stack.enter_context(Client(own or scheduler, set_as_default=False))
        else:
            client = default_client()
        if own:
            own.loop.asyncio_loop.set_exception_handler(_unless_a_timer)
            link = format_dashboard_link(LOOPBACK, own.scheduler_info["services"]["dashboard"])
        else:
            if not client.nthreads():
                console.print("The scheduler has no workers yet. Waiting for one.")
            link, resources = client.dashboard_link, _resources_of(client, total)
        if cluster or not own:
            _require_same_code(client)
        console.print(f"Dashboard: {link}")
        kept = Cache.at(cache)
        yield Cluster(client, resources, console, kept)
        kept.trim()


@contextmanager
def _local_cluster(workers: int | None) -> Iterator[LocalCluster]:
    environment = "distributed.nanny.pre-spawn-environ"
    settings = {**KEEP_RESTARTING, environment: dask.config.get(environment) | WORKER_ENVIRONMENT}
    with dask.config.set(settings if workers else {}), _started(workers) as cluster:
        yield cluster


def _started(workers: int | None, attempts: int = 3) -> LocalCluster:
    # Threads start at once and share their results, and the heavy steps release the GIL.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Couldn't detect a suitable IP")  # none is needed
        try:
            return LocalCluster(
                n_workers=workers or 1,
                threads_per_worker=1 if workers else CPU_COUNT,
                processes=bool(workers),
                dashboard_address=f"{LOOPBACK}:0",
                worker_dashboard_address=f"{LOOPBACK}:0",
                memory_limit=0,  # Blocks are planned to fit; Dask would count the caller's data.
                silence_logs=logging.CRITICAL,  # A failed task reaches the caller as an exception.
            )
        except RuntimeError:  # a worker that dies as it starts is not restarted
            if attempts == 1:
                raise
    return _started(workers, attempts - 1)


def _unless_a_timer(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Dask paces its messages with timeouts, and one that fires as its loop stops is not news."""
    if not isinstance(context.get("exception"), TimeoutError):
        loop.default_exception_handler(context)


def _active_client() -> Client | None:
    try:
        return default_client()
    except ValueError:
        return None


def _resources_of(client: Client, total: int | None) -> Resources:
    """Any task may land on the smallest worker."""
    client.wait_for_workers(1)
    workers = list(client.scheduler_info(n_workers=-1)["workers"].values())
    count, threads = len(workers), max(worker["nthreads"] for worker in workers)
    if total is not None:
        return Resources.sharing(total, count * threads, count, count)
    return Resources.of_workers(count, threads, min(w["memory_limit"] or 0 for w in workers))


def _require_same_code(client: Client) -> None:
    def found() -> str | None:  # local, so that it travels by value to a process without voxelgram
        try:
            from voxelgram.cache import source_hash
        except ImportError:
            return None
        return source_hash()

    theirs = {"the scheduler": client.run_on_scheduler(found), **client.run(found)}
    if others := [name for name, code in theirs.items() if code != source_hash()]:
        raise VoxelgramError(
            f"Another version of voxelgram, or none, is installed on {listing(others, 3)}. "
            "Start the scheduler and workers from the same environment as this program."
        )
