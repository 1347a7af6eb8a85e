"""Which of an Iceberg table's metadata files is current, with no catalog to ask."""

import gzip
import json
import re
from collections import Counter
from typing import Any

from mahalpipe.errors import DataError, listed
from mahalpipe.storage import Store

_SUFFIX = r"(\.gz)?\.metadata\.json(\.gz)?"
NUMBERED = re.compile(rf"v?(\d+)(-[\w-]+)?{_SUFFIX}")


def is_metadata_file(name: str) -> bool:
    return re.search(_SUFFIX + "$", name) is not None


def read_metadata(store: Store, path: str) -> dict[str, Any]:
    data = store.read(path) or b""
    try:
        document = json.loads(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)
    except ValueError, EOFError, gzip.BadGzipFile:
        document = None
    if not isinstance(document, dict) or "format-version" not in document:
        raise DataError(
            f"{path} is not the metadata of a table in Iceberg format, or is damaged. Name the "
            "metadata file that the table's catalog gives."
        )
    return document


def current_metadata(store: Store, root: str) -> tuple[str, dict[str, Any]]:
    """Its path and contents. A commit that loses a race leaves a file with the winner's number,
    and a table that is dropped leaves all of its own."""
    folder = f"{root}/metadata"
    found = map(NUMBERED.fullmatch, sorted(store.names(folder)))
    numbers = {match[0]: int(match[1]) for match in found if match}
    highest = max(numbers.values())
    newest = [name for name, number in numbers.items() if number == highest]
    # A hint that is a mere number may lag behind, and its files commit by being there.
    hint = (store.read(f"{folder}/version-hint.text") or b"").decode(errors="replace").strip()
    hinted = [name for name in (hint, f"{hint}.metadata.json") if name in numbers]
    name, *rivals = hinted or newest
    document = read_metadata(store, f"{folder}/{name}")
    if not (hinted or rivals):
        log = document.get("metadata-log") or ()
        own = {name, *(entry["metadata-file"].rpartition("/")[2] for entry in log)}
        strays = sorted(numbers.keys() - own, key=numbers.__getitem__, reverse=True)
        uses = Counter(numbers.values())
        suspects = list({*strays[:1], *[each for each in strays if uses[numbers[each]] > 1][:16]})
        ids = store.each(lambda each: _table_id(store, f"{folder}/{each}"), suspects)
        known = (None, document.get("table-uuid"))
        rivals = [each for each, other in zip(suspects, ids, strict=True) if other not in known]
    if rivals:
        raise DataError(
            f"{folder} has files that may each be current ({listed([name, *sorted(rivals)], 4)}), "
            "left by a failed commit or a dropped table. Only the catalog can tell: set the path "
            "to the metadata file that it gives."
        )
    return f"{folder}/{name}", document


def _table_id(store: Store, path: str) -> str | None:
    try:
        return read_metadata(store, path).get("table-uuid")
    except DataError:  # its writer failed midway, so it was never current
        return None
