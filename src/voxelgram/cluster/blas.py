"""One BLAS thread for each Dask thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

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
