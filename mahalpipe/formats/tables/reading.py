"""From a table's path to its snapshot."""

from dataclasses import dataclass, field
from importlib.util import find_spec

from mahalpipe.errors import DataError, missing_extra
from mahalpipe.formats.tables.delta import delta_snapshot
from mahalpipe.formats.tables.snapshot import Snapshot
from mahalpipe.job import Source
from mahalpipe.storage import Store, refusal
lazy from mahalpipe.formats.tables.iceberg import iceberg_snapshot


@dataclass(frozen=True, repr=False)
class Snapshots:
    """The tables of one run. Each is read once, so that all its uses see the same rows."""

    _read: dict[tuple[str, int | None], Snapshot] = field(default_factory=dict)

    def of(self, kind: str, store: Store, path: str, source: Source) -> Snapshot:
        path = store.canonical(path).rstrip("/")
        key = (path, source.version)
        if key not in self._read:
            try:
                self._read[key] = _snapshot(kind, store, path, source)
            except PermissionError as error:
                raise DataError(f"The table {path} cannot be read: {refusal(error)}") from None
        snapshot = self._read[key]
        if not snapshot.files:
            at = "" if snapshot.version is None else f" at version {snapshot.version}"
            raise DataError(f"The table {path} has no rows{at}. Write some, or set `version`.")
        return snapshot


def _snapshot(kind: str, store: Store, path: str, source: Source) -> Snapshot:
    if kind == "Delta":
        return delta_snapshot(store, path, source.version)
    if find_spec("pyiceberg") is None:
        raise missing_extra("Iceberg tables", "iceberg")
    return iceberg_snapshot(store, path, source.version, source.storage_options)
