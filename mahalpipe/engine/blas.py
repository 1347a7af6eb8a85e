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
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


def limit_blas() -> Any:
    """For the rest of this process."""
    return _controller().limit(limits=1, user_api="blas")


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """The limit is the whole process's, so it is lifted when the last thread leaves."""
    with _lock:
        _limits.append(_limits[0] if _limits else limit_blas())
    try:
        yield
    finally:
        with _lock:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()
