"""The threads and memory that a graph may plan for."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dask.utils import format_bytes, parse_bytes
from distributed.system import MEMORY_LIMIT

from voxelgram.errors import VoxelgramError

PROCESS_BYTES = 350 * 2**20  # Python with its libraries loaded, before any data
PAUSE_SHARE = 0.8  # of its memory limit, at which Dask pauses a worker
LOOPBACK = "127.0.0.1"
# Dask makes its workers' glibc hand memory back at once, and every temporary array then costs
# page faults. These are the limits that glibc would reach by itself.
WORKER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": 2**25, "MALLOC_TRIM_THRESHOLD_": 2**26}

_room = threading.Condition()
_reserved: list[int] = []  # by the tasks that this process is running


@dataclass(frozen=True)
class Resources:
    threads: int
    bytes_per_thread: int  # of data
    threads_per_worker: int = 1

    @classmethod
    def sharing(cls, total: int | None, threads: int, workers: int, processes: int) -> "Resources":
        """Without a `total`, half of this machine's memory."""
        libraries = processes * PROCESS_BYTES
        free = MEMORY_LIMIT // 2 if total is None else total - libraries
        if free <= 0:
            raise VoxelgramError(
                f"--memory is too small: Python and its libraries take {format_bytes(libraries)}."
            )
        return cls(threads, free // threads, threads // workers)

    @classmethod
    def of_workers(cls, workers: int, threads_each: int, limit_each: int) -> "Resources":
        total = int(workers * limit_each * PAUSE_SHARE) or None
        return cls.sharing(total, workers * threads_each, workers, workers)

    def require(self, needed: float, what: str, mend: str) -> None:
        if needed > self.bytes_per_thread:
            raise VoxelgramError(
                f"Not enough memory for {what}: each of {self.threads} threads needs "
                f"{format_bytes(int(needed))}, and has {format_bytes(self.bytes_per_thread)}. "
                f"Raise --memory, lower --workers, or {mend}."
            )

    @contextmanager
    def reserve(self, needed: int, what: str, mend: str) -> Iterator[None]:
        """On a worker: wait until its other threads leave room for a task larger than its share."""
        whole = self.bytes_per_thread * self.threads_per_worker
        Resources(self.threads // self.threads_per_worker, whole).require(needed, what, mend)
        with _room:
            _room.wait_for(lambda: sum(_reserved) + needed <= whole)
            _reserved.append(needed)
        try:
            yield
        finally:
            with _room:
                _reserved.remove(needed)
                _room.notify_all()


def parse_memory(memory: str | int | None) -> int | None:
    try:
        return None if memory is None else parse_bytes(memory)
    except ValueError:
        raise VoxelgramError(f"--memory takes a size such as 4GB, not {memory!r}.") from None
