"""Checking the score files against the manifest, which may be lost, stale or right."""

import re
from base64 import b64decode
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

from mahalpipe.formats.files.footers import every_page, footer_bytes
from mahalpipe.output.manifest import Entry, Manifest, entry_from_metadata
from mahalpipe.storage import Stat, Store

_SCORE_FILE = re.compile(r"(?:(.*)/)?part-\d{6,}-([0-9a-f]{16})\.parquet")


def is_score_file(path: str) -> bool:
    """By its name alone."""
    return bool(_SCORE_FILE.fullmatch(path))


def parquet_files(store: Store, folder: str) -> dict[str, Stat]:
    """Those that a reader of the folder would take for scores."""
    return {
        path: stat
        for path, stat in store.walk(folder).items()
        if path.endswith(".parquet") and not path.rpartition("/")[2].startswith((".", "_"))
    }


def is_whole(store: Store, path: str) -> bool:
    """Reads every page of a Parquet file, and checks it against its checksum."""
    try:
        deque(every_page(store, path), 0)
        # The footer has no checksum, but it holds the columns twice.
        with store.open(path) as file:
            footer = pq.read_metadata(file)
        written = pa.ipc.read_schema(pa.py_buffer(b64decode(footer.metadata[b"ARROW:schema"])))
        return bool(written.names == footer.schema.to_arrow_schema().names)
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        if getattr(error, "errno", None) or isinstance(error, MemoryError):
            raise
        return False


def with_unlisted(
    manifest: Manifest, store: Store, folder: str, present: Mapping[str, Stat]
) -> Manifest:
    """The manifest, with entries for any of our files that it lacks. Each file's footer says what
    it holds. Those files are later than the manifest, so they replace entries that have none."""
    unlisted = sorted(present.keys() - {entry.path for entry in manifest.entries})
    found = [each for path in unlisted if (each := _entry_of(store, folder, path, present[path]))]
    if not found:
        return manifest
    covered = {scope for entry in found for scope in entry.scopes}
    kept = [e for e in manifest.entries if e.path in present or covered.isdisjoint(e.scopes)]
    return replace(manifest, entries=kept + found, result_key=None)


def _entry_of(store: Store, folder: str, path: str, stat: Stat) -> Entry | None:
    try:
        footer = footer_bytes(store, f"{folder}/{path}", stat) or b""
        metadata = pq.read_metadata(pa.BufferReader(footer)).metadata or {}
        return entry_from_metadata(metadata, path, stat.size)
    except (OSError, ValueError, KeyError, TypeError) as error:
        if getattr(error, "errno", None):
            raise
    if not (name := _SCORE_FILE.fullmatch(path)):
        return None
    partition = name[1] or ""
    scopes = {f"{partition}/": ""} if partition else {}
    return Entry(name[2], "", "", partition, scopes, size=stat.size, path=path, damaged=True)


def with_damage_marked(
    manifest: Manifest, store: Store, folder: str, present: Mapping[str, Stat], suspects: set[str]
) -> Manifest:
    """A file is read only if it is among the `suspects`, or has an unexpected size."""

    def checked(entry: Entry) -> Entry:
        stat = present.get(entry.path or "")
        if stat is None or (stat.size == entry.size and entry.path not in suspects):
            return entry
        whole = stat.size == entry.size and is_whole(store, f"{folder}/{entry.path}")
        return replace(entry, damaged=None if whole else True)

    return replace(manifest, entries=list(map(checked, manifest.entries)))
