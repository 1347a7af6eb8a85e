"""Lets a long task in a thread stop soon after its run has failed or been interrupted."""

import threading
from concurrent.futures import CancelledError

_local = threading.local()


def watch(stop: threading.Event) -> None:
    _local.stop = stop


def check_cancelled() -> None:
    """Call between batches."""
    stop = getattr(_local, "stop", None)
    if stop is not None and stop.is_set():
        raise CancelledError
