"""One BLAS thread per worker: faster than nested threads, and the same bits on any core count."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np  # noqa: F401 - its BLAS must be loaded before it can be found
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limits: list[Any] = []  # one per block in progress; the first remembers the caller's own


@cache
def _libraries() -> tuple[ThreadpoolController, ThreadpoolController]:
    """Those whose limit is the whole process's, and OpenMP's, whose limit is each thread's."""
    found = ThreadpoolController()
    blas = found.select(user_api="blas")
    uses_openmp = any(each.get("threading_layer") == "openmp" for each in blas.info())
    return blas, found.select(user_api="openmp" if uses_openmp else [])


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Every thread that does arithmetic enters this. The last to leave lifts the limit."""
    blas, openmp = _libraries()
    with openmp.limit(limits=1):
        with _lock:
            _limits.append(_limits[0] if _limits else blas.limit(limits=1))
        try:
            yield
        finally:
            with _lock:
                limit = _limits.pop()
                if not _limits:
                    limit.restore_original_limits()
