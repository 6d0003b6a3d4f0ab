"""The memory and disk that a study takes."""

from dataclasses import dataclass

from voxelgram.cluster import Resources
from voxelgram.learn.watershed import MAX_REGIONS
from voxelgram.reduce.graphs import even_slices

FIT_BYTES = 18  # for each pair of scans, in each thread that fits an SVM


@dataclass(frozen=True)
class Needs:
    """What the subject x subject matrices of a study take."""

    scans: int
    whole: int
    projected: int  # each has a matrix for every fold
    folds: int

    def worker_bytes(self, threads: int, folds_at_once: int = 1) -> int:
        """While they are summed in float64, with as much again to work in; or held during fits."""
        matrices = self.whole + self.projected * folds_at_once
        return self.scans**2 * max(16 * matrices, 4 * matrices + FIT_BYTES * threads)

    def batches(self, resources: Resources) -> list[slice]:
        """The folds, in as few batches as memory allows. Each batch costs a pass."""
        threads = resources.threads_per_worker
        what = f"the distances between {self.scans} scans"
        resources.require(self.worker_bytes(threads) / threads, what, "use fewer --methods")
        room = resources.bytes_per_thread * threads
        counts = range(1, self.folds + 1)
        return even_slices(
            self.folds, max(n for n in counts if self.worker_bytes(threads, n) <= room)
        )

    def cache_bytes(self, points: int) -> int:
        """At most: the matrices, and the upper triangles of PCA-t's factors."""
        matrices = 4 * self.scans**2 * (self.whole + self.projected * self.folds)
        return matrices + 5 * points**2 * self.scans * bool(self.projected)


def bag_bytes(scans: int, values: int, tissues: int) -> int:
    """A bag has a float32 map and its labels, and regional sums that are being added up."""
    return 6 * values + 4 * 8 * scans * MAX_REGIONS * tissues
