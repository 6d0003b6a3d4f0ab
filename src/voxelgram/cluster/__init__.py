"""Where the work runs, how much memory it may plan for, and its progress."""

from voxelgram.cluster.blas import one_blas_thread
from voxelgram.cluster.connection import ClusterOptions, connect, current_resources, open_console
from voxelgram.cluster.resources import Resources
from voxelgram.cluster.runner import Cluster, tracked

__all__ = [
    "Cluster",
    "ClusterOptions",
    "Resources",
    "connect",
    "current_resources",
    "one_blas_thread",
    "open_console",
    "tracked",
]
