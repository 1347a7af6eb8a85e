"""One state of a table, whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from mahalpipe.errors import DataError
from mahalpipe.formats.files.partitions import partition_values
from mahalpipe.formats.tables.columns import Column, Projection
from mahalpipe.formats.tables.deleted import Deleted
from mahalpipe.storage import is_url
from mahalpipe.storage.clients import SCHEMES


@dataclass(frozen=True, eq=False, repr=False)
class TableSchema:
    """The columns of a snapshot, less those that become partition folders."""

    columns: tuple[Column, ...]
    _projections: dict[bytes, Projection] = field(default_factory=dict)

    def projection(self, stored: pa.Schema) -> Projection:
        """Thousands of files share a few."""
        key = stored.remove_metadata().serialize().to_pybytes()
        if key not in self._projections:
            self._projections[key] = Projection.of(self.columns, stored)
        return self._projections[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return TableSchema, (self.columns,)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class LiveFile:
    """A data file of a snapshot, with all that the log says of it."""

    path: str
    size: int
    partition: str  # as `key=value` folders
    added: int  # larger for a later commit
    schema: TableSchema
    deleted: Deleted | None = None
    constants: Mapping[str, Any] = field(default_factory=dict)  # for columns that it may lack


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """The live files of a table at one version."""

    format: str
    root: str
    version: int | None  # None before an Iceberg table's first write
    files: list[LiveFile]
    metadata: str | None = None  # the Iceberg metadata file that it came from

    @property
    def facts(self) -> dict[str, Any]:
        """For the run's summary."""
        facts = {"format": self.format, "path": self.root, "version": self.version}
        return facts | ({"metadata": self.metadata} if self.metadata else {})


def partition_folders(values: Mapping[str, str | None]) -> str:
    """The folders from which `partition_values` gives these back."""

    def folder(key: str, value: str | None) -> str:
        start = quote(key, safe="") + "="
        if value is None:
            return start + "__HIVE_DEFAULT_PARTITION__"
        text = quote(value, safe="")
        if partition_values(start + text)[key] is None:  # text that spells a null
            text = f"%{ord(text[0]):02X}{text[1:]}"
        return start + text

    return "/".join(folder(key, value) for key, value in values.items())


def as_path(location: str, root: str) -> str:
    """A location in the log of the table at `root`, as our stores spell it."""
    scheme, _, rest = location.partition(":")
    if scheme == "file":
        return "/" + rest.lstrip("/")
    if scheme in ("s3a", "s3n"):
        return f"s3:{rest}"
    if is_url(location) and scheme not in SCHEMES:
        raise DataError(
            f"{root} keeps files outside its folder, at {scheme}:// locations, which are not read. "
            "Copy the table into one folder."
        )
    return location if is_url(location) or location.startswith("/") else f"{root}/{location}"
