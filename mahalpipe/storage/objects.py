"""Object stores. Each request takes tens of milliseconds, so many are kept in flight."""

import io
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import IO, Any

lazy from obstore import exceptions

from mahalpipe.errors import InputChangedError, JobError
from mahalpipe.storage.clients import client_for
from mahalpipe.storage.local import Stat, Store, has_expired
from mahalpipe.storage.ranges import IN_FLIGHT, RemoteFile

_STREAM_BYTES = 1 << 23
_CONFLICT_ATTEMPTS = 5
_last_written = threading.local()


def _repeated[**P, S](request: Callable[P, S]) -> Callable[P, S]:
    """The client does not know that it is safe to repeat these after a broken connection."""

    @wraps(request)
    def repeating(*arguments: P.args, **keywords: P.kwargs) -> S:
        for _ in range(2):
            with suppress(ConnectionError):
                return request(*arguments, **keywords)
        return request(*arguments, **keywords)

    return repeating


class ObjectStore(Store):
    """S3 or Azure through obstore, whose client retries transient errors."""

    remote = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = dict(options)

    @contextmanager
    def _at(self, path: str) -> Iterator[tuple[Any, str]]:
        """The client and the key. Failures become those that a disk would give."""
        scheme, _, rest = path.partition("://")
        bucket, _, key = rest.partition("/")
        client = client_for(f"{scheme}://{bucket}", self.options)
        try:
            yield client, key
        except exceptions.PreconditionError:
            raise InputChangedError(f"{path} changed during the run. Run the job again.") from None
        except exceptions.AlreadyExistsError as error:
            raise FileExistsError(_cause(error)) from None
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
            kind = ConnectionError if has_expired(error) else PermissionError
            raise kind(_cause(error)) from None
        except exceptions.BaseError as error:
            cause = _cause(error)
            if "NoSuchBucket" in cause or "ContainerNotFound" in cause:
                raise JobError(
                    f"{scheme}://{bucket} does not exist. Create it, or correct the URL."
                ) from None
            refused = "403 Forbidden" in cause and not has_expired(error)
            raise (PermissionError if refused else ConnectionError)(cause) from None

    def each[T, S](self, function: Callable[[T], S], items: Iterable[T]) -> list[S]:
        pool = ThreadPoolExecutor(IN_FLIGHT)
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)

    def stat(self, path: str) -> Stat | None:
        try:
            with self._at(path) as (client, key):
                return _stat(client.head(key)) if key else None
        except FileNotFoundError:
            return None
        except (PermissionError, ConnectionError) as error:
            self.is_folder(path)  # a refusal of this has a body, which gives the cause
            if isinstance(error, ConnectionError):
                raise
            return None  # a policy on `in/*` forbids asking about `in`

    def stat_of_written(self, path: str) -> Stat | None:
        written, stat = getattr(_last_written, "file", (None, None))
        return stat if written == path else self.stat(path)

    def is_folder(self, path: str) -> bool:
        with self._at(path) as (client, key):
            return bool(next(iter(client.list(key, chunk_size=1)), None))

    def names(self, folder: str) -> list[str]:
        with self._at(folder) as (client, key):
            found = client.list_with_delimiter(key)
        paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return [path.rpartition("/")[2] for path in paths if path != key]

    def walk(self, folder: str, enter: Callable[[str], bool] = lambda _: True) -> dict[str, Stat]:
        with self._at(folder) as (client, key):
            objects = client.list(key).collect()
        stats = {each["path"][len(key) :].lstrip("/"): _stat(each) for each in objects}
        folders = {name: [name[:at] for at, c in enumerate(name) if c == "/"] for name in stats}
        # Consoles make a folder as an empty object.
        markers = {"", *(each for above in folders.values() for each in above)}
        return {
            name: stat
            for name, stat in stats.items()
            if (stat.size or not (name in markers or "=" in name.rpartition("/")[2]))
            and all(map(enter, folders[name]))
        }

    def canonical(self, path: str) -> str:
        return path

    def open(self, path: str, streaming: bool = False) -> IO[bytes]:
        if (stat := self.stat(path)) is None:
            raise FileNotFoundError(path)
        file: Any = self.open_version(path, stat)
        return io.BufferedReader(file, _STREAM_BYTES) if streaming else file

    def open_version(self, path: str, stat: Stat) -> RemoteFile:
        """Reading fails if the file is no longer as `stat` has it."""
        return RemoteFile(partial(self._read_range, path, stat.version), (path, stat), stat.size)

    def _read_range(self, path: str, version: str, start: int, stop: int) -> memoryview:
        options: dict[str, Any] = {"range": (start, stop)}
        options |= {"if_match": f'"{version}"'} if version else {}
        with self._at(path) as (client, key):
            return memoryview(client.get(key, options=options).bytes())

    def read(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError), self._at(path) as (client, key):
            return bytes(client.get(key).bytes())
        return None

    def read_end(self, path: str, size: int, length: int) -> bytes:
        return bytes(self._read_range(path, "", max(size - length, 0), size)) if size else b""

    @contextmanager
    def writing(self, path: str) -> Iterator[str]:
        # Streaming straight to the store would publish a short file after an error.
        with tempfile.TemporaryDirectory(prefix="mahalpipe-") as folder:
            draft = Path(folder, "draft")
            yield str(draft)
            with self._at(path) as (client, key):
                answer = client.put(key, draft, max_concurrency=8)
            _last_written.file = (path, _stat(answer | {"size": draft.stat().st_size}))

    def write(self, path: str, data: bytes) -> None:
        with self._at(path) as (client, key):
            client.put(key, data)

    def write_in_place(self, path: str, data: Any) -> None:
        self.write(path, bytes(data))

    @_repeated
    def create(self, path: str, data: bytes) -> bool:
        """Write only if nothing is there, and say whether that was so."""
        for attempt in range(_CONFLICT_ATTEMPTS):
            try:
                with self._at(path) as (client, key):
                    client.put(key, data, mode="create")
                return True
            except FileExistsError as error:
                if "409" not in str(error) or "BlobAlreadyExists" in str(error):
                    break
                time.sleep(0.05 * 2**attempt)  # two writes met, and neither may have won
        return False

    @_repeated
    def move(self, source: str, target: str) -> None:
        """The source stays, for `move_all` to delete with the others."""
        with self._at(source) as (client, key):
            client.copy(key, target.split("/", 3)[3])

    def move_all(self, moves: Sequence[tuple[str, str]]) -> list[str]:
        moved = self.each(lambda move: self._moved(*move), moves)
        self.delete(*(source for source, _ in moves))
        return [source for (source, _), done in zip(moves, moved, strict=True) if not done]

    def delete(self, *paths: str) -> None:
        @_repeated
        def delete_some(some: Sequence[str]) -> None:
            with suppress(FileNotFoundError), self._at(some[0]) as (client, _):
                client.delete([path.split("/", 3)[3] for path in some])

        # Only S3 goes on with a batch past a file that is missing.
        step = 100 if paths and paths[0].startswith("s3:") else 1
        self.each(delete_some, (paths[at : at + step] for at in range(0, len(paths), step)))

    def flush(self, paths: Iterable[str]) -> None:
        """An object is durable once it is written."""

    def changed_since(self, other: str, paths: Iterable[str]) -> list[str]:
        return []  # the store keeps checksums of its own

    def prune(self, folder: str, top: str) -> None:
        """An object store has no empty folders."""


def _stat(facts: Mapping[str, Any]) -> Stat:
    return Stat(facts["size"], (facts["e_tag"] or "").strip('"'))


def refusal(error: PermissionError) -> str:
    """The reason and the remedy. A store's reason is a code within a page of XML."""
    if code := re.search(r"<Code>(\w+)</Code>", str(error)):
        return f"{code[1]}. Grant access, or correct the credentials in `storage_options`."
    return f"{error}. Grant access to it."


def _cause(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nDebug source")[0].split())
