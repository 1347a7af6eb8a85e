"""Reading a remote file by ranges: many at once, and each only once where there is room."""

import io
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import IO, Any

import pyarrow as pa

IN_FLIGHT = 32
BLOCK_BYTES = 1 << 22
FETCHING_BLOCKS = 16
Range = tuple[int, int]


class _Spool:
    """Fetched blocks in a nameless temporary file, which the system removes however the run ends.
    Passes read in one order, so it keeps the first blocks rather than the latest."""

    def __init__(self, limit_bytes: int, files: ExitStack) -> None:
        self._limit_bytes = limit_bytes
        self._files = files
        self._file: IO[bytes] | None = None
        self._end = 0
        self._lock = threading.Lock()
        self.places: dict[Hashable, int] = {}

    def reserve(self, n_bytes: int) -> int | None:
        with self._lock:
            if self._file is None:
                self._file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
                self._limit_bytes = min(self._limit_bytes, free_bytes // 4)
            if self._end + n_bytes > self._limit_bytes:
                return None
            self._end += n_bytes
            return self._end - n_bytes

    @property
    def descriptor(self) -> int:
        assert self._file is not None
        return self._file.fileno()


_spools: list[_Spool] = []


@contextmanager
def spooling(limit_bytes: int) -> Iterator[None]:
    """Until the block ends, this process keeps so many bytes of what it fetches."""
    with ExitStack() as files:
        _spools.append(spool := _Spool(limit_bytes, files))
        try:
            yield
        finally:
            _spools.remove(spool)


@cache
def _fetchers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(FETCHING_BLOCKS, "mahalpipe-fetch")


class RemoteFile(io.RawIOBase):
    """A seekable file. What `fetch` has asked for is read from blocks, and the rest by request."""

    def __init__(
        self, read: Callable[[int, int], memoryview], identity: Hashable, size: int
    ) -> None:
        self._read = read
        self._identity = identity
        self._size = size
        self._position = 0
        # With several runs in one process, another's spool could close during a read.
        self._spool = _spools[0] if len(_spools) == 1 else None
        self._blocks: dict[int, Future[int | memoryview]] = {}  # a place in the spool, or the bytes
        self._held: list[int] = []  # those in memory

    def fetch(self, ranges: Iterable[Range], may_hold: bool) -> None:
        """Starts on these ranges. What the spool has no room for is fetched only if it `may_hold`
        it in memory, in place of what it last held."""
        for block in self._held if may_hold else ():
            self._blocks.pop(block, None)
        spool = self._spool
        wanted = {b for start, stop in ranges for b in _blocks_of(start, stop)}
        wanted = wanted - self._blocks.keys()
        for block in sorted(wanted):
            start = block * BLOCK_BYTES
            stop = min(start + BLOCK_BYTES, self._size)
            known = spool.places.get((self._identity, block)) if spool else None
            place = spool.reserve(stop - start) if spool and known is None else None
            found: Future[int | memoryview] = Future()
            if known is not None:
                found.set_result(known)
            elif place is None and not may_hold:
                continue
            elif self._size <= BLOCK_BYTES:  # so that small files do not queue behind each other
                found.set_result(self._fetched(block, start, stop, place))
            else:
                found = _fetchers().submit(self._fetched, block, start, stop, place)
            self._blocks[block] = found
            self._held += [block] * (known is None and place is None)

    def _fetched(self, block: int, start: int, stop: int, place: int | None) -> int | memoryview:
        data = self._read(start, stop)
        if self._spool is None or place is None:
            return data
        try:
            if os.pwrite(self._spool.descriptor, data, place) < len(data):
                return data
        except OSError:  # the disk is full
            return data
        self._spool.places[self._identity, block] = place
        return place

    def read_buffer(self, size: int) -> pa.Buffer:
        """What Arrow calls. Its allocator reuses memory, where fresh bytes would be faulted in."""
        buffer = pa.allocate_buffer(max(min(size, self._size - self._position), 0))
        self.readinto(buffer)
        return buffer

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start = self._position
        stop = max(min(start + len(target), self._size), start)
        self._position = stop
        blocks = _blocks_of(start, stop)
        if not all(block in self._blocks for block in blocks):
            target[: stop - start] = self._read(start, stop)
            return stop - start
        for block in blocks:
            first = max(start, block * BLOCK_BYTES)
            part = target[first - start : min(stop, (block + 1) * BLOCK_BYTES) - start]
            found = self._blocks[block].result()
            if isinstance(found, memoryview):
                part[:] = found[first % BLOCK_BYTES :][: len(part)]
            elif self._spool:
                os.preadv(self._spool.descriptor, [part], found + first % BLOCK_BYTES)
        return stop - start

    def readall(self) -> bytes:
        return self.read_buffer(self._size).to_pybytes()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        """No fetch may write to the spool after its run."""
        for found in self._blocks.values():
            if not found.cancel():
                found.exception()
        self._blocks = {}
        super().close()


def _blocks_of(start: int, stop: int) -> range:
    return range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)) if stop > start else range(0)
