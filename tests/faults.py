"""Killing a run at a chosen step, and damaging files."""

import itertools
import os
from contextlib import contextmanager

import pytest

from mahalpipe.storage import Store


class Killed(BaseException):
    pass


@contextmanager
def failing_at(step, error, after):
    """The given file operation fails, just before or just after it takes effect."""
    counter = itertools.count()

    def wrap(operation):
        def wrapped(*arguments):
            due = next(counter) == step
            if after or not due:
                operation(*arguments)
            if due:
                raise error

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "move", "delete", "prune"):
            patch.setattr(Store, name, wrap(getattr(Store, name)))
        yield counter


def zero_a_block(path):
    """As a power cut can, it leaves the size and the time."""
    stat = path.stat()
    data = bytearray(path.read_bytes())
    data[len(data) // 3 : len(data) // 3 + 200] = bytes(200)
    path.write_bytes(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
