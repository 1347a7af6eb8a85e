"""One BLAS thread per worker: faster than nested threads, and the same bits on any core count."""

from functools import cache
from typing import Any

import numpy as np  # noqa: F401 - its BLAS must be loaded before it can be found
from threadpoolctl import ThreadpoolController


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


def single_threaded_blas() -> Any:
    """Takes effect at once. Used as a context manager, it restores the old limits."""
    return _controller().limit(limits=1, user_api="blas")
