"""The list of what an output folder holds, and of the input that each score file came from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mahalpipe.encoding import plain, rebuilt, seal, unseal
from mahalpipe.errors import DataError
from mahalpipe.version import FORMAT_VERSION


@dataclass(frozen=True, slots=True)
class Entry:
    """The scores of one unit."""

    key: str  # of the unit's rows, the model and the settings
    settings: str  # of the settings alone
    model_id: str
    partition: str
    scopes: dict[str, str]  # the folders or files that it came from, each with its version
    rows: int = 0
    scored: int = 0
    outliers: int = 0
    size: int = 0  # of its file; zero when it had no rows to write
    path: str | None = None  # under scores/, once published
    files: list[str] = field(default_factory=list)  # of its partition folder, that start in it
    places: dict[str, str] = field(default_factory=dict)  # a hash of each file scope's full path
    damaged: bool | None = None  # its file cannot be read whole
    link: str | None = None  # under `time`: names the states around its rows, and its events

    def footer_metadata(self) -> dict[str, str]:
        """Kept in the score file too, so that a lost manifest can be rebuilt."""
        return {"model_id": self.model_id, "mahalpipe.entry": json.dumps(plain(self))}


@dataclass(frozen=True)
class Manifest:
    """What the last commit left in an output folder."""

    entries: list[Entry] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # the others of ours, beside scores/
    fit_key: str | None = None  # of the training rows and settings behind model.json
    model_id: str | None = None
    result_key: str | None = None  # of all that summary.json and the report describe
    trained: dict[str, str] | None = None  # format 1 kept the training files' identities here
    format_version: int = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        return seal(self, "manifest")

    @classmethod
    def from_bytes(cls, data: bytes | None, path: str) -> Manifest | None:
        body: dict[str, Any] | None = unseal(dict, data, "manifest")
        if body is None:
            return None
        if body["format_version"] > FORMAT_VERSION:
            raise DataError(f"{path} was written by a later release. Upgrade mahalpipe.")
        return rebuilt(cls, body | {"entries": list(map(_without_retired, body["entries"]))})


def entry_from_metadata(metadata: Mapping[bytes, bytes], path: str, size: int) -> Entry | None:
    """None unless this is the footer of a score file."""
    if b"mahalpipe.entry" not in metadata:
        return None
    values = _without_retired(json.loads(metadata[b"mahalpipe.entry"]))
    return rebuilt(Entry, values | {"path": path, "size": size})


def _without_retired(values: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had two more fields, which nothing needs."""
    return {name: value for name, value in values.items() if name not in ("origin", "checksum")}
