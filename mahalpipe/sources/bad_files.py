"""Input files that cannot be read: naming them all, or going on without them."""

import time
from collections.abc import Callable, Sequence

from mahalpipe.errors import BadFilesError
from mahalpipe.formats.files.footers import ParquetSource, every_page, reading

_SEARCH_SECONDS = 3


def without_bad_files[T](attempt: Callable[[], T], found: dict[str, str]) -> T:
    """Damage inside a file shows only when a pass meets it. So each attempt adds to `found`, for
    the `Opener` of the next to act on."""
    while True:
        try:
            return attempt()
        except BadFilesError as error:
            if error.faults.keys() <= found.keys():
                raise
            found |= error.faults


def damage_within(sources: Sequence[ParquetSource]) -> dict[str, str]:
    """The faults of files whose footers are sound, so that one error can name them all. It looks
    for a few seconds at most."""
    faults: dict[str, str] = {}
    deadline = time.monotonic() + _SEARCH_SECONDS
    for source in (each for each in sources if not each.file.is_converted):
        try:
            with reading(source.file):
                for _ in every_page(source.file.store, source.file.path):
                    if time.monotonic() > deadline:
                        return faults
        except BadFilesError as error:
            faults |= error.faults
    return faults
