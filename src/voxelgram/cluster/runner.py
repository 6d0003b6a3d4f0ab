"""Run graphs on a Dask client, and show their progress."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dask
from dask.delayed import Delayed
from dask.utils import format_bytes
from distributed import Client, Future, KilledWorker, as_completed
from rich.console import Console
from rich.progress import track

from voxelgram.cache import Cache
from voxelgram.cluster.resources import Resources
from voxelgram.errors import VoxelgramError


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
        try:
            for future, result in tracked(done, len(futures), title, self.console):
                if future.cancelled():
                    raise VoxelgramError(f"{title} was cancelled, or the scheduler was lost.")
                yield future, result
        except KilledWorker as error:
            raise VoxelgramError(
                f"Workers keep dying while they run {error.task}. Their logs say why; if they run "
                "out of memory, lower --memory."
            ) from None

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
        markers = [dask.delayed(progress)(step) for step in [*steps, *results]]
        running = self.client.persist([*results, *markers], optimize_graph=False)
        self.compute(running[len(results) :], title)
        return running[: len(results)]


def tracked(steps: Iterable[Any], count: int, title: str, console: Console) -> Iterable[Any]:
    return track(steps, f"{title:<20}", count, console=console, disable=console.quiet)


def progress(_: object) -> None:
    pass
