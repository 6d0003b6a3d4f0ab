"""Workers from a batch queue, through dask-jobqueue."""

import asyncio
import logging
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
import dask_jobqueue
import yaml
from dask.utils import parse_bytes
from distributed import Security, Status
from platformdirs import user_cache_dir
from rich.console import Console

from voxelgram.cluster.resources import LOOPBACK, WORKER_ENVIRONMENT, Resources
from voxelgram.errors import VoxelgramError, listing

QUEUES: dict[str, Any] = {
    "slurm": dask_jobqueue.SLURMCluster,
    "pbs": dask_jobqueue.PBSCluster,
    "sge": dask_jobqueue.SGECluster,
    "lsf": dask_jobqueue.LSFCluster,
}
# Dask gives up on a task after 3 deaths of its workers, which a queue can cause by itself.
DASK_SETTINGS = {
    "distributed.scheduler.allowed-failures": 20,
    "distributed.deploy.lost-worker-timeout": "3s",
}
FIRST_NOTICE, LATER_NOTICES = 10, 120  # seconds without a worker


@dataclass(frozen=True)
class BatchConfig:
    """Each job is one worker, with a thread for each of its cores."""

    scheduler: str
    fewest: int
    most: int
    walltime_seconds: int
    options: dict[str, Any]  # dask-jobqueue's

    @property
    def resources(self) -> Resources:
        memory = parse_bytes(self.options["memory"])
        return Resources.of_workers(self.most, self.options["cores"], memory)


def read_config(source: str | Path | Mapping[str, Any]) -> BatchConfig:
    try:
        if isinstance(source, Mapping):
            options = dict(source)
        else:
            text = Path(source).expanduser().read_bytes()
            options = dict(yaml.safe_load(text))
            # YAML reads a bare 12:00:00 as the number 43200, which SLURM would take for minutes.
            options["walltime"] = yaml.load(text, yaml.BaseLoader).get("walltime")
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise VoxelgramError(
            f"{source} is not a YAML file of `key: value` lines: {error}"
        ) from None
    if missing := [
        key for key in ("scheduler", "cores", "memory", "walltime") if not options.get(key)
    ]:
        raise VoxelgramError(f"The cluster's configuration lacks {listing(missing)}.")
    scheduler, jobs = str(options.pop("scheduler")).lower(), options.pop("jobs", 1)
    if scheduler not in QUEUES:
        raise VoxelgramError(f"The cluster's scheduler must be {listing(QUEUES)}, not {scheduler}.")
    counts = [*(jobs if isinstance(jobs, list | tuple) else [jobs] * 2), options["cores"]]
    if (
        len(counts) != 3
        or not all(isinstance(n, int) and n > 0 for n in counts)
        or counts[0] > counts[1]
    ):
        raise VoxelgramError(
            "`cores` takes a count, and `jobs` a count or [fewest, most], from 1 up."
        )
    if not re.fullmatch(r"[\d.]+ ?[MGT]i?B?", str(options["memory"]), re.IGNORECASE):
        raise VoxelgramError(f"`memory` takes a size such as 32GB, not {options['memory']}.")
    if own := {"processes", "n_workers", "security", "protocol"} & options.keys():
        raise VoxelgramError(f"voxelgram sets {listing(own)} itself: one worker a job, over TLS.")
    options["walltime"] = str(options["walltime"])
    return BatchConfig(
        scheduler, counts[0], counts[1], _seconds(options["walltime"], scheduler), options
    )


def _seconds(walltime: str, scheduler: str) -> int:
    """Only forms that cannot be misread: to SLURM 1:30 is 90 seconds, and to LSF 90 minutes."""
    form = {"lsf": "HH:MM", "slurm": "[D-]HH:MM:SS"}.get(scheduler, "HH:MM:SS")
    pattern = form.replace("[D-]", r"(?:(?P<d>\d+)-)?")
    for field in ("HH", "MM", "SS"):
        pattern = pattern.replace(field, rf"(?P<{field}>\d+)")
    units = {"d": 86400, "HH": 3600, "MM": 60, "SS": 1}
    found = re.fullmatch(pattern, walltime)
    seconds = sum(int(n) * units[unit] for unit, n in found.groupdict("0").items()) if found else 0
    if not seconds:
        raise VoxelgramError(f"Write the walltime for {scheduler} as {form}, not as {walltime}.")
    return seconds


@contextmanager
def batch_cluster(config: BatchConfig, refusals: list[Exception]) -> Iterator[Any]:
    """A scheduler with no jobs yet. What the queue says of a job it refuses goes to `refusals`."""
    queue, options = QUEUES[config.scheduler], dict(config.options)

    class Job(queue.job_cls):  # type: ignore[name-defined]
        async def start(self) -> None:
            try:
                await super().start()
            except (OSError, RuntimeError) as error:
                refusals.append(error)  # dask-jobqueue would only log it, and wait for ever
                self.status = Status.failed

    # Workers hand over their results before the walltime ends, and not all at once.
    margin = min(config.walltime_seconds / 2, max(120, config.walltime_seconds / 10))
    options["worker_extra_args"] = [
        *("--lifetime", f"{config.walltime_seconds - margin:g}s"),
        *("--lifetime-stagger", f"{margin / 4:g}s"),
        *("--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"),
        *options.get("worker_extra_args", []),
    ]
    options["scheduler_options"] = {
        "dashboard_address": f"{LOOPBACK}:0",
        **options.get("scheduler_options", {}),
    }
    exports = [f"export {name}={value}" for name, value in WORKER_ENVIRONMENT.items()]
    site_wide = dask.config.get(f"jobqueue.{config.scheduler}.job-script-prologue") or []
    options["job_script_prologue"] = [*exports, *options.get("job_script_prologue", site_wide)]
    options.setdefault("job_name", "voxelgram")
    shared = Path(options.pop("shared_temp_directory", user_cache_dir("voxelgram"))).expanduser()
    shared.mkdir(0o700, parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="keys-", dir=shared) as keys,
        dask.config.set(DASK_SETTINGS),
    ):
        options |= {"processes": 1, "security": _temporary_keys(Path(keys))}
        try:
            cluster = queue(job_cls=Job, silence_logs=logging.CRITICAL, **options)
        except (TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0].partition(". Very likely")[0]
            raise VoxelgramError(f"dask-jobqueue refused the configuration: {reason}") from None
        with cluster:
            yield cluster


def _temporary_keys(folder: Path) -> Security:
    """The files, like their folder, can be read by their owner alone."""
    made = Security.temporary()
    for name, text in (("key", made.tls_worker_key), ("cert", made.tls_worker_cert)):
        (folder / name).touch(0o600)
        (folder / name).write_text(text)
    roles = ("client", "scheduler", "worker")
    files = {f"tls_{role}_{name}": str(folder / name) for role in roles for name in ("key", "cert")}
    return Security(require_encryption=True, tls_ca_file=str(folder / "cert"), **files)


@contextmanager
def running_jobs(config: BatchConfig, console: Console) -> Iterator[Any]:
    """Submit jobs and replace those that end. Gives the cluster once it has a worker."""
    refusals: list[Exception] = []
    with batch_cluster(config, refusals) as cluster:
        cluster.scale(jobs=config.fewest)
        watch = _watch(cluster, config, refusals, console)
        watching = asyncio.run_coroutine_threadsafe(watch, cluster.loop.asyncio_loop)
        try:
            while not cluster.scheduler.workers:
                if watching.done():
                    watching.result()
                time.sleep(0.1)
            if config.most > config.fewest:
                # A worker idles between a study's phases, and a new one would queue again.
                cluster.adapt(minimum=config.fewest, maximum=config.most, wait_count=60)
            yield cluster
        finally:
            watching.cancel()


async def _watch(
    cluster: Any, config: BatchConfig, refusals: list[Exception], console: Console
) -> None:
    since, notice, started = time.monotonic(), FIRST_NOTICE, False
    while True:
        await cluster  # submits a job for each that is wanted and has ended
        if cluster.scheduler.workers:
            since, notice, started = time.monotonic(), FIRST_NOTICE, True
        if refusals:
            said = str(refusals[0]).rpartition("stderr:")[2].strip()
            if not started:
                raise VoxelgramError(f"The {config.scheduler} queue refused a job: {said}")
            console.print(
                f"The {config.scheduler} queue refused a job, and will be asked again: {said}"
            )
            refusals.clear()
            for name in [name for name, job in cluster.workers.items() if job.job_id is None]:
                del cluster.workers[name]
            await asyncio.sleep(LATER_NOTICES)
        if (waited := time.monotonic() - since) > notice:
            jobs = listing(job.job_id for job in cluster.workers.values())
            console.print(
                f"The {config.scheduler} queue has given no workers yet, after {waited:.0f} s "
                f"(jobs {jobs}). If they have left the queue, their logs say why."
            )
            notice += LATER_NOTICES
        await asyncio.sleep(0.5)
