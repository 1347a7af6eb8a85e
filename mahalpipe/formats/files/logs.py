"""Dead files: those that a writer's log excludes from a folder, though they still lie in it."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import compress
from urllib.parse import unquote

from mahalpipe.errors import DataError
from mahalpipe.formats.files.kinds import suffix_of
from mahalpipe.formats.tables.iceberg_metadata import NUMBERED
from mahalpipe.storage import Store

IsLive = Callable[[str], bool]  # of a file's path below the folder that has the log

_STREAM_LOG = "_spark_metadata"
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}
_TABLE_SUFFIXES = (".parquet", ".orc", ".avro", "")
READ_TABLES = ("Delta", "Iceberg")
# Hive pads its write ids to seven digits, which tells them from dates such as base_20260105.
_HIVE_FOLDER = re.compile(r"(base|(delete_)?delta_\d{7})_\d{7}(_\d+)?(_v\d+)?")
_TRANSACTION = re.compile(r"-tid-(\d+)-")


@dataclass(frozen=True, repr=False)
class Logs:
    """The logs in and above the folders of one input. Each is read once."""

    # By folder, and by whether it was listed: asking by name finds no transaction markers.
    _rules: dict[tuple[str, bool], list[IsLive]] = field(default_factory=dict)

    def dead_files(
        self, store: Store, top: str, files: Iterable[str], seen: Mapping[str, Collection[str]]
    ) -> set[str]:
        """Among `files`, which are relative to `top`. `seen` has the names in each folder that
        was listed, also by relative path, so that those folders cost no further request."""
        top = store.canonical(top or "/").rstrip("/")
        names = {f"{top}/{folder}".rstrip("/"): each for folder, each in seen.items()}
        by_folder: dict[str, list[str]] = {}
        for file in files:
            by_folder.setdefault(f"{top}/{file}".rpartition("/")[0], []).append(file)
        dead: set[str] = set()
        for folder, members in by_folder.items():
            for above in _upwards(folder):
                key = (above, above in names)
                if key not in self._rules:
                    known = names[above] if above in names else _log_folders(store, above)
                    self._rules[key] = list(_rules_of(store, above, known))
                for is_live in self._rules[key]:
                    dead.update(f for f in members if not is_live(f"{top}/{f}"[len(above) + 1 :]))
        return dead


def _upwards(folder: str) -> Iterator[str]:
    """The folder and each above it, short of the disk's root."""
    while folder and not folder.endswith(":/"):
        yield folder
        folder = folder.rpartition("/")[0]


def _log_folders(store: Store, folder: str) -> list[str]:
    """Asked for by name: a folder above the input may be vast, or not ours to list."""

    def is_there(name: str) -> bool:
        with suppress(PermissionError):
            return store.is_folder(f"{folder}/{name}")
        return False

    names = (*_TABLE_LOGS, _STREAM_LOG)
    return list(compress(names, store.each(is_there, names)))


def _rules_of(store: Store, folder: str, names: Collection[str]) -> Iterator[IsLive]:
    parent, _, own_name = folder.rpartition("/")
    if _HIVE_FOLDER.fullmatch(own_name):
        yield _refusal(parent, "Hive ACID")
    if kind := table_format(store, folder, names):
        yield _refusal(folder, kind)
    if _STREAM_LOG in names:
        yield _streamed(store, f"{folder}/{_STREAM_LOG}")
    if markers := [name for name in names if name.startswith(("_started_", "_committed_"))]:
        yield _committed(store, folder, markers)


def table_format(store: Store, folder: str, names: Collection[str]) -> str | None:
    """The format of the table whose root this folder is, given the names in it."""
    for name, kind in _TABLE_LOGS.items():
        with suppress(PermissionError):
            if name in names and (
                kind != "Iceberg" or any(map(NUMBERED.fullmatch, store.names(f"{folder}/{name}")))
            ):
                return kind
    return None


def _refusal(root: str, kind: str) -> IsLive:
    remedy = "Export the current rows as plain Parquet, to a folder outside it."
    if kind in READ_TABLES:
        remedy = "Give that folder as the only path, and narrow it with `where`."

    def is_live(path: str) -> bool:
        if suffix_of(path) in _TABLE_SUFFIXES:
            raise DataError(
                f"{root} is a table in {kind} format. Its files include deleted and replaced rows, "
                f"which only its log can tell apart. {remedy}"
            )
        return True

    return is_live


def _committed(store: Store, folder: str, markers: list[str]) -> IsLive:
    """Databricks marks each transaction in every folder that it writes to. It clears old markers
    away, so a file whose transaction has none is live."""
    marked = {name.rpartition("_")[2] for name in markers}
    added: set[str] = set()
    removed: set[str] = set()
    for name in markers:
        if re.fullmatch(r"_committed_(vacuum)?\d+", name):
            with _parsing(f"{folder}/{name}"):
                commit = json.loads(store.read(f"{folder}/{name}") or b"")
                added.update(commit.get("added", ()))
                removed.update(commit.get("removed", ()))

    def is_live(path: str) -> bool:
        transaction = None if "/" in path else _TRANSACTION.search(path)
        uncommitted = transaction and transaction[1] in marked and path not in added
        return not uncommitted and path not in removed

    return is_live


def _streamed(store: Store, log: str) -> IsLive:
    """Spark's streaming sink logs each batch's files, and now and then all so far (`.compact`)."""
    found = (re.fullmatch(r"(\d+)(\.compact)?", name) for name in sorted(store.names(log)))
    batches = {int(match[1]): match[0] for match in found if match}
    first = max((n for n, name in batches.items() if name.endswith(".compact")), default=0)
    logged: dict[str, set[str]] = {}  # full paths, by the file's own name
    for number in range(first, max(batches, default=-1) + 1):
        path = f"{log}/{batches.get(number, number)}"
        with _parsing(path):
            _version, *lines = (store.read(path) or b"").splitlines()
            for entry in map(json.loads, filter(None, lines)):
                written = "/" + unquote(entry["path"])
                namesakes = logged.setdefault(written.rpartition("/")[2], set())
                if entry.get("action") == "delete":
                    namesakes.discard(written)
                else:
                    namesakes.add(written)

    def is_live(path: str) -> bool:
        # By the path's end, since the folder may have been moved or mounted elsewhere.
        return any(each.endswith(f"/{path}") for each in logged.get(path.rpartition("/")[2], ()))

    return is_live


@contextmanager
def _parsing(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError, KeyError, TypeError, AttributeError:
        raise DataError(
            f"{path} is part of the log that says which files are live, and it is missing, damaged "
            "or still being written. Wait for the writer, or export the rows as plain Parquet."
        ) from None
