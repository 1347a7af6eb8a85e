"""Which files an input names, in the input's order."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile

from mahalpipe.errors import DataError, JobError, listed
from mahalpipe.formats.files.kinds import Format, formats_of
from mahalpipe.formats.files.logs import READ_TABLES, Logs, table_format
from mahalpipe.formats.files.partitions import is_partition, partition_order, partition_values
from mahalpipe.formats.tables.iceberg_metadata import is_metadata_file
from mahalpipe.formats.tables.reading import Snapshots
from mahalpipe.formats.tables.snapshot import LiveFile, Snapshot
from mahalpipe.job import Source
from mahalpipe.storage import Stat, Store, check_utf8, is_url, store_for

_Seen = dict[str, set[str]]  # the names in each folder that was listed, by its relative path

MAX_FILES = 1_000_000
# Starts the names under which an output knows the files of a table, which come and go.
OF_TABLE = "table:"
_TEMPORARY = (
    *(".tmp", ".temp", ".part", ".partial", ".inprogress", ".crdownload", "._copying_"),
    *(".crc", ".swp", ".bak", "~", "_$folder$"),
)


@dataclass(frozen=True, slots=True)
class SourceFile:
    """One file of an input, as it was when listed."""

    path: str
    name: str  # relative to the input, so that moving the whole input changes nothing
    partition: str  # its `key=value` folders, or ""
    stat: Stat
    format: Format
    store: Store = field(repr=False)
    live: LiveFile | None = field(default=None, repr=False)  # if it belongs to a table

    @property
    def is_converted(self) -> bool:
        """Whether its rows are read from a Parquet copy."""
        return self.format is not Format.PARQUET

    @property
    def is_text(self) -> bool:
        """Whether its cells have no types of their own."""
        return self.format in (Format.TEXT, Format.WORKBOOK)

    @property
    def scope(self) -> str:
        """What is rescored, or kept as history, as a whole: its partition folder, or itself."""
        return self.partition + "/" if self.partition else self._mark + self.name

    @property
    def member(self) -> str:
        """Its name within its partition folder, which no change to the input's paths alters."""
        return f"{self._mark}{self.partition}/{self.name.rpartition('/')[2]}"

    @property
    def _mark(self) -> str:
        return OF_TABLE if self.live else ""


@dataclass(frozen=True)
class Listing:
    """All the files of an input, in order."""

    title: str  # the input, for messages
    files: list[SourceFile]
    warnings: list[str]
    snapshot: Snapshot | None = None  # if the input is a table

    @property
    def partition_columns(self) -> list[str]:
        return list(partition_values(self.files[0].partition))


def list_files(source: Source, snapshots: Snapshots | None = None) -> Listing:
    """By partition folder, then by place in a list of paths, then by path."""
    paths = source.path or []
    stores = [store_for(path, source.storage_options) for path in paths]
    located = [_locate(store, path) for store, path in zip(stores, paths, strict=True)]
    folders = [_above_partitions(folder) + "/" for folder, _ in located]
    levels = zip(*(folder.split("/")[:-1] for folder in folders), strict=False)
    base = "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))

    files: dict[str, SourceFile] = {}
    skipped: list[str] = []
    excluded: list[str] = []
    logs = Logs()
    seen_in: dict[str, _Seen] = {}
    for path, store, (folder, pattern), top in zip(paths, stores, located, folders, strict=True):
        found = []
        seen = seen_in.setdefault(folder, {})
        matches = _matches(store, folder, pattern, seen)
        if len(paths) == 1 and (kind := _table_kind(store, folder, pattern, seen)):
            snapshot = (snapshots or Snapshots()).of(kind, store, path, source)
            stats = {} if pattern else matches
            return Listing(path, _table_files(snapshot, stats, source), [], snapshot)
        dead = logs.dead_files(store, folder, matches, seen)
        if matches and len(dead) == len(matches):
            raise DataError(
                f"{path} has no live files: its writer's log (`_spark_metadata`, or `_started_` "
                f"and `_committed_` files) shows {listed(sorted(dead), 3)} as uncommitted or "
                "replaced. Wait for the writer, or name the whole folder."
            )
        excluded += [f"{folder}/{name}" for name in sorted(dead)]
        stats = {f"{folder}/{name}": matches[name] for name in sorted(matches.keys() - dead)}
        formats = formats_of(store, stats)
        for full, stat in stats.items():
            if full not in formats:
                skipped.append(full)
                continue
            partition = "/".join(filter(is_partition, full[len(top) :].split("/")[:-1]))
            relative = full[len(base) :].lstrip("/")
            found.append(SourceFile(full, relative, partition, stat, formats[full], store))
        _check_entry(path, found)
        files |= {file.path: file for file in found if file.path not in files}

    if source.version is not None:
        raise JobError(
            f"`version` is set, but {listed(paths, 3)} is not a Delta or Iceberg table. Remove it."
        )
    ordered = sorted(files.values(), key=lambda file: partition_order(file.partition))
    _check_layout(ordered)
    reasons = {
        "not in the format of the other files": skipped,
        "uncommitted or replaced according to their writer's log": excluded,
    }
    warnings = [f"Skipped, as {why}: {listed(each, 3)}." for why, each in reasons.items() if each]
    return Listing(listed(paths, 3), ordered, warnings)


def _table_kind(store: Store, folder: str, pattern: str | list[str], seen: _Seen) -> str | None:
    """The format of the table that the path names as a whole, if it is one that is read."""
    if isinstance(pattern, str):
        return "Iceberg" if is_metadata_file(pattern) else None
    kind = None if pattern else table_format(store, folder, seen.get("", ()))
    return kind if kind in READ_TABLES else None


def _table_files(snapshot: Snapshot, stats: dict[str, Stat], source: Source) -> list[SourceFile]:
    """By partition, then from the oldest. `stats` has those that a listing has found already."""
    if len(snapshot.files) > MAX_FILES:
        raise DataError(f"{snapshot.root} has over {MAX_FILES:,} files. Compact the table.")
    stores = {is_url(each.path): each.path for each in snapshot.files}
    store_of = {remote: store_for(path, source.storage_options) for remote, path in stores.items()}

    def source_file(live: LiveFile) -> SourceFile:
        store = store_of[is_url(live.path)]
        name = live.path.removeprefix(snapshot.root + "/")
        # A missing file is listed, so that it fails by name and only if it is read.
        stat = stats.get(name) or store.stat(live.path) or Stat(live.size, "")
        return SourceFile(live.path, name, live.partition, stat, Format.PARQUET, store, live)

    ordered = sorted(snapshot.files, key=lambda f: (partition_order(f.partition), f.added, f.path))
    if all(each.path.removeprefix(snapshot.root + "/") in stats for each in ordered):
        return list(map(source_file, ordered))
    return store_of[max(store_of)].each(source_file, ordered)


def overlapping_path(source: Source, folder: str) -> str | None:
    """A path of the source that lies in `folder`, or that would take in files written there."""
    for path in source.path or []:
        store = store_for(path, source.storage_options)
        root, pattern = _locate(store, path)
        if isinstance(pattern, str):
            root = f"{root}/{pattern}"
            pattern = []
        root = store.canonical(root).rstrip("/") + "/"
        if root.startswith(folder + "/"):
            return path
        if folder.startswith(root) and _glob(folder[len(root) :].split("/"), pattern, True):
            return path
    return None


def _locate(store: Store, path: str) -> tuple[str, str | list[str]]:
    """A folder, and in it one file's name or the parts of a glob (none for everything).

    A path that exists is never a glob, whatever brackets it has.
    """
    folder, _, name = path.rpartition("/")
    if store.stat(path):
        return folder, name
    parts: list[str] = []
    while re.search(r"[*?\[]", path) and not store.is_folder(path):
        path, _, part = path.rpartition("/")
        parts.insert(0, part)
    return path, parts


def _above_partitions(folder: str) -> str:
    parts = folder.split("/")
    return "/".join(parts[: len(parts) - len(list(takewhile(is_partition, reversed(parts))))])


def _is_marker(name: str) -> bool:
    hidden = name.startswith((".", "~$")) or (name.startswith("_") and not is_partition(name))
    return hidden or (name.lower().endswith(_TEMPORARY) and not is_partition(name))


def _matches(store: Store, folder: str, pattern: str | list[str], seen: _Seen) -> dict[str, Stat]:
    """By relative path. Adds to `seen` all that it passes, which includes any logs."""
    if isinstance(pattern, str):
        if not seen:
            with suppress(PermissionError):  # the right to read a file is enough
                seen[""] = set(store.names(folder))
        stat = store.stat(f"{folder}/{pattern}")
        return {pattern: stat} if stat else {}

    def is_wanted(relative: str, is_folder: bool = False) -> bool:
        parent, _, name = relative.rpartition("/")
        seen.setdefault(parent, set()).add(name)
        return not _is_marker(name) and _glob(relative.split("/"), pattern, is_folder)

    found = store.walk(folder, lambda relative: is_wanted(relative, is_folder=True))
    return {name: stat for name, stat in found.items() if is_wanted(name)}


def _glob(parts: list[str], pattern: list[str], is_folder: bool = False) -> bool:
    """Whether the path matches, lies in a folder that does, or is a folder that may hold one."""
    if not pattern or not parts:
        return not pattern or is_folder
    if pattern[0] == "**":
        return _glob(parts, pattern[1:], is_folder) or _glob(parts[1:], pattern, is_folder)
    return fnmatchcase(parts[0], pattern[0]) and _glob(parts[1:], pattern[1:], is_folder)


def _check_entry(path: str, found: list[SourceFile]) -> None:
    if not found:
        raise DataError(f"No files found at {path}. Check the path.")
    if len(found) > MAX_FILES:
        raise DataError(f"{path} has over {MAX_FILES:,} files. Compact them, or narrow the path.")
    if other := next((file for file in found if file.format != found[0].format), None):
        raise DataError(
            f"{path} holds both Parquet and CSV ({found[0].name}, {other.name}), which may be the "
            "same rows twice. Use a glob such as *.parquet, or list both kinds."
        )


def _check_layout(files: list[SourceFile]) -> None:
    keys = list(partition_values(files[0].partition))
    for file in {file.partition: file for file in files}.values():
        check_utf8(file.partition)
        if list(partition_values(file.partition)) != keys:
            raise DataError(
                f"{files[0].path} and {file.path} lie under different partition keys. Move one, or "
                "use a glob that takes one layout."
            )
