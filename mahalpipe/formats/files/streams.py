"""A file's bytes, whatever they are compressed with."""

import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import pyarrow as pa

from mahalpipe.errors import DataError, listed
from mahalpipe.formats.files.kinds import compression_of
from mahalpipe.formats.files.listing import SourceFile


@contextmanager
def open_bytes(file: SourceFile) -> Iterator[Any]:
    """Damage is raised as an OSError, as Arrow raises it."""
    compression = compression_of(file.path)
    try:
        with ExitStack() as stack:
            raw = stack.enter_context(file.store.open(file.path, streaming=True))
            if compression == "zip":
                yield stack.enter_context(_only_member(file, zipfile.ZipFile(raw)))
            elif compression == "xz":
                yield stack.enter_context(lzma.open(raw))
            else:
                yield stack.enter_context(pa.input_stream(raw, compression))
    except (zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError) as error:
        raise OSError(str(error)) from None


def _only_member(file: SourceFile, archive: zipfile.ZipFile) -> IO[bytes]:
    members = [
        each
        for each in archive.infolist()
        if not each.is_dir() and not each.filename.rpartition("/")[2].startswith(".")
    ]
    if len(members) != 1:
        names = listed(each.filename for each in members)
        raise DataError(f"{file.path} holds {len(members)} files ({names}), not one. Unpack it.")
    try:
        return archive.open(members[0])
    except RuntimeError as error:  # a password, or a rare method of compression
        raise DataError(f"{file.path} cannot be opened: {error}. Unpack it.") from None


class ChunkStream(io.RawIOBase):
    """A readable file whose bytes are made as they are asked for."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size
