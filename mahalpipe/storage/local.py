"""The few file operations that a run needs, as a disk does them."""

import errno
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR
from typing import IO, Any, NamedTuple

from mahalpipe.errors import DataError

_FLUSHERS = 32


class Stat(NamedTuple):
    """What tells one state of a file from another."""

    size: int
    version: str  # changes when the file is rewritten

    @property
    def modified(self) -> float:
        """In seconds since 1970. Zero in an object store, whose versions are not times."""
        return int(self.version) / 1e9 if self.version.isdigit() and len(self.version) < 20 else 0.0


def is_url(location: str) -> bool:
    return "://" in location


def check_utf8(text: str) -> None:
    """Refuses text with a file or folder name in it whose bytes are not UTF-8."""
    if found := re.search(r"[\w=.-]{0,200}[\udc80-\udcff][\w=.\udc80-\udcff-]*", text):
        shown = os.fsencode(found[0]).decode(errors="backslashreplace")
        raise DataError(
            f"The file or folder name `{shown}` is not UTF-8, and may be Latin-1. Rename it, for "
            "example with `convmv -f latin1 -t utf8`."
        ) from None


def has_expired(error: BaseException) -> bool:
    """Whether a store refused a request for its token's age. By the words, since this
    has the type of any refusal."""
    words = r"ExpiredToken|TokenRefreshRequired|token.{0,40} (expired|must be refreshed)"
    return bool(re.search(words, str(error), re.IGNORECASE))


class Store:
    """Local files. Writes appear whole or not at all."""

    remote = False

    def each[T, S](self, function: Callable[[T], S], items: Iterable[T]) -> list[S]:
        """For work that waits on this store: as many at once as pays."""
        return list(map(function, items))

    def together(self, *calls: Callable[[], Any]) -> list[Any]:
        """The results of calls that do not depend on each other."""
        return self.each(lambda call: call(), calls)

    def stat(self, path: str) -> Stat | None:
        """None unless this is a file."""
        try:
            found = os.stat(path)
        except FileNotFoundError, NotADirectoryError:
            return None
        return None if S_ISDIR(found.st_mode) else Stat(found.st_size, str(found.st_mtime_ns))

    def stat_of_written(self, path: str) -> Stat | None:
        """Of a file that this thread has just written."""
        return self.stat(path)

    def is_folder(self, path: str) -> bool:
        return Path(path).is_dir()

    def names(self, folder: str) -> list[str]:
        return [child.name for child in Path(folder).iterdir()] if self.is_folder(folder) else []

    def walk(self, folder: str, enter: Callable[[str], bool] = lambda _: True) -> dict[str, Stat]:
        """The files at any depth, by relative path, in the subfolders that `enter` accepts."""
        found: dict[str, Stat] = {}

        def visit(path: str, prefix: str, above: tuple[str, ...]) -> None:
            """`above` is the real path of each folder on the way here, so that a loop ends."""
            with os.scandir(path) as entries:
                for entry in entries:
                    if not entry.is_dir():
                        # A dangling link is listed, so that reading it fails by name.
                        found[prefix + entry.name] = self.stat(entry.path) or Stat(0, "")
                    elif enter(prefix + entry.name):
                        real = os.path.join(above[-1], entry.name)
                        real = os.path.realpath(real) if entry.is_symlink() else real
                        if real not in above:
                            visit(entry.path, f"{prefix}{entry.name}/", (*above, real))

        if self.is_folder(folder):
            visit(folder, "", (os.path.realpath(folder),))
        return found

    def canonical(self, path: str) -> str:
        return Path(path).resolve().as_posix()

    def open(self, path: str, streaming: bool = False) -> IO[bytes]:
        return open(path, "rb", buffering=-1 if streaming else 0)

    def read(self, path: str) -> bytes | None:
        try:
            with self.open(path) as file:
                return file.read()
        except FileNotFoundError, NotADirectoryError:
            return None

    def read_end(self, path: str, size: int, length: int) -> bytes:
        with self.open(path) as file:
            file.seek(max(size - length, 0))
            return file.read(length)

    @contextmanager
    def writing(self, path: str) -> Iterator[str]:
        """A local path to write to, which becomes `path` only if the block succeeds."""
        draft = f"{_made_folder(path)}/.{uuid.uuid4().hex}.tmp"
        try:
            yield draft
            os.replace(draft, path)
        except BaseException:
            with suppress(FileNotFoundError):
                os.unlink(draft)
            raise

    def write(self, path: str, data: bytes) -> None:
        with self.writing(path) as draft, open(draft, "wb") as file:
            file.write(data)

    def write_in_place(self, path: str, data: Any) -> None:
        """Quicker, for a file that nothing trusts until the write has returned."""
        _made_folder(path)
        with open(path, "wb") as file:
            file.write(data)

    def flush(self, paths: Iterable[str]) -> None:
        """Returns once these files and folders would survive a power cut. Many at a time, so
        that they share the disk's writes."""
        paths = list(paths)
        runs = [paths[start::_FLUSHERS] for start in range(min(len(paths), _FLUSHERS))]
        if len(runs) < 2:
            return _flush(paths)
        with ThreadPoolExecutor(len(runs)) as pool:
            list(pool.map(_flush, runs))

    def changed_since(self, other: str, paths: Iterable[str]) -> list[str]:
        """Those that were written to after `other` was, whatever time they claim."""
        moment = os.stat(other).st_ctime_ns
        return [path for path in paths if os.stat(path).st_ctime_ns > moment]

    def move(self, source: str, target: str) -> None:
        _made_folder(target)
        os.replace(source, target)

    def move_all(self, moves: Sequence[tuple[str, str]]) -> list[str]:
        """Gives the sources that were missing, with no target to show for an earlier move."""
        return [source for source, target in moves if not self._moved(source, target)]

    def _moved(self, source: str, target: str) -> bool:
        try:
            self.move(source, target)
        except FileNotFoundError:
            return self.stat(target) is not None
        return True

    def delete(self, *paths: str) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                os.unlink(path)

    def prune(self, folder: str, top: str) -> None:
        """Remove `folder` and its parents below `top`, as far as they are empty."""
        path = Path(folder)
        with suppress(OSError):
            while path != Path(top):
                with suppress(FileNotFoundError):
                    path.rmdir()
                path = path.parent


def _flush(paths: list[str]) -> None:
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:  # a folder that a commit has emptied
            continue
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot
                raise
        finally:
            os.close(descriptor)


def start_flushing(descriptor: int) -> None:
    """Has the system write a file out in the background, so that a later flush is short."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _made_folder(path: str) -> str:
    if not os.path.isdir(folder := os.path.dirname(path)):
        os.makedirs(folder, exist_ok=True)
    return folder
