"""An Iceberg table's manifests, decoded by pyiceberg from bytes that our own stores fetch."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast
from uuid import UUID

import numpy as np
import pyarrow as pa
from pyiceberg import types
from pyiceberg.exceptions import ValidationError
from pyiceberg.manifest import DataFileContent, FileFormat, ManifestEntry, read_manifest_list
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.transforms import IdentityTransform
lazy from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
lazy from pyiceberg.table.puffin import PuffinFile

from mahalpipe.errors import DataError, JobError, listed
from mahalpipe.formats.arrow import numbers, spelled
from mahalpipe.formats.files.footers import open_parquet
from mahalpipe.formats.tables.columns import Column, struct_of
from mahalpipe.formats.tables.deleted import Deleted
from mahalpipe.formats.tables.iceberg_metadata import current_metadata, read_metadata
from mahalpipe.formats.tables.snapshot import (
    LiveFile,
    Snapshot,
    TableSchema,
    as_path,
    partition_folders,
)
from mahalpipe.stats.arrays import Ints
from mahalpipe.storage import Store, store_for

_TYPES = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
    "timestamp_ns": pa.timestamp("ns"),
    "timestamptz_ns": pa.timestamp("ns", "UTC"),
    "string": pa.string(),
    "uuid": pa.uuid(),
    "unknown": pa.null(),
}
_REWRITE = "Rewrite its data files (`rewrite_data_files`), or export its rows as plain Parquet."


@dataclass(frozen=True, repr=False)
class _Files:
    """The table's files, wherever its folder has been moved. It serves as pyiceberg's FileIO."""

    root: str
    written_at: str
    options: Mapping[str, Any] | None

    def path_of(self, location: str) -> str:
        return as_path(location.removeprefix(self.written_at.rstrip("/") + "/"), self.root)

    def read(self, location: str) -> bytes:
        path = self.path_of(location)
        if (data := store_for(path, self.options).read(path)) is None:
            raise DataError(
                f"{path} is part of the table's snapshot, and is missing. If the snapshot has "
                "expired, choose a later one."
            )
        return data

    def new_input(self, location: str) -> Any:
        return _Fetched(self.read(location))


@dataclass(frozen=True, repr=False)
class _Fetched:
    """As much of pyiceberg's InputFile as its Avro reader uses."""

    data: bytes

    def open(self, seekable: bool = True) -> io.BytesIO:
        return io.BytesIO(self.data)


def iceberg_snapshot(
    store: Store, path: str, version: int | None, options: Mapping[str, Any] | None
) -> Snapshot:
    """`path` is the table's folder, or one of its metadata files."""
    if store.stat(path):
        document = read_metadata(store, path)
    else:
        path, document = current_metadata(store, path)
    try:
        metadata = TableMetadataUtil.parse_obj(document)
        above, _, folder = path.rpartition("/")[0].rpartition("/")
        root = above if folder == "metadata" else as_path(metadata.location, path)
        files = _Files(root, metadata.location, options)
        return _snapshot(store, files, metadata, version, path)
    except (ValidationError, ValueError, EOFError, NotImplementedError) as error:
        raise DataError(
            f"{path} describes a table in Iceberg format that cannot be read "
            f"({' '.join(str(error).split())[:300]}). Export its rows as plain Parquet."
        ) from None


def _snapshot(
    store: Store, files: _Files, metadata: TableMetadata, version: int | None, path: str
) -> Snapshot:
    chosen = metadata.current_snapshot() if version is None else metadata.snapshot_by_id(version)
    if chosen is None:
        if version is None:
            return Snapshot("iceberg", files.root, None, [], path)
        known = listed(each.snapshot_id for each in reversed(metadata.snapshots)) or "none"
        raise JobError(f"{files.root} has no snapshot {version}. Set `version` to one of: {known}.")
    schema = metadata.schema()
    if version is not None and chosen.schema_id is not None:
        schema = metadata.schema_by_id(chosen.schema_id) or schema
    manifests = read_manifest_list(files.new_input(chosen.manifest_list))
    fetched = store.each(lambda each: each.fetch_manifest_entry(cast(Any, files)), manifests)
    entries = [entry for each in fetched for entry in each]
    _require_readable(files.root, entries)
    data = [entry for entry in entries if entry.data_file.content == DataFileContent.DATA]
    deleted = _deleted_rows(files, entries, data)

    # For each partition spec in use: where in its records the values of whole columns are.
    specs = metadata.specs()
    places = {
        spec_id: {
            each.source_id: place
            for place, each in enumerate(specs[spec_id].fields)
            if isinstance(each.transform, IdentityTransform)
        }
        for spec_id in sorted({entry.data_file.spec_id for entry in data})
    }
    fields = {each.field_id: each for each in schema.fields}
    oldest = next(iter(places.values()), {})
    keys = [fields[n] for n in oldest if n in fields and all(n in own for own in places.values())]
    mapping = list(metadata.name_mapping() or ())
    columns = TableSchema(tuple(_column(f, mapping) for f in schema.fields if f not in keys))

    def live_file(entry: ManifestEntry) -> LiveFile:
        file = entry.data_file
        values = {
            fields[n].name: _plain(file.partition[place])
            for n, place in places[file.spec_id].items()
            if n in fields
        }
        texts = {key.name: _text(key, values.pop(key.name)) for key in keys}
        return LiveFile(
            files.path_of(file.file_path),
            file.file_size_in_bytes,
            partition_folders(texts),
            entry.sequence_number or 0,
            columns,
            deleted.get(file.file_path),
            values,
        )

    return Snapshot("iceberg", files.root, chosen.snapshot_id, list(map(live_file, data)), path)


def _require_readable(root: str, entries: Sequence[ManifestEntry]) -> None:
    for file in (entry.data_file for entry in entries):
        if file.content == DataFileContent.EQUALITY_DELETES:
            found = "equality deletes"
        elif file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
            found = f"{FileFormat(file.file_format).name} files"
        elif file.key_metadata:
            found = "encrypted files"
        else:
            continue
        raise DataError(f"{root} has {found} ({file.file_path}), which are not read. {_REWRITE}")


def _deleted_rows(
    files: _Files, entries: Sequence[ManifestEntry], data: Sequence[ManifestEntry]
) -> dict[str, Deleted | None]:
    """By the location of the data file. A delete reaches no file that was added after it."""
    live = {entry.data_file.file_path: entry for entry in data}
    deletes = {
        entry.data_file.file_path: entry
        for entry in sorted(entries, key=lambda entry: entry.sequence_number or 0)
        if entry.data_file.content == DataFileContent.POSITION_DELETES
    }
    deleted: dict[str, Deleted | None] = {}
    for location, entry in deletes.items():
        read = _vectors if entry.data_file.file_format == FileFormat.PUFFIN else _positions
        for target, positions in read(files.read(location)):
            hit = live.get(target)
            if hit is None or (hit.sequence_number or 0) > (entry.sequence_number or 0):
                continue
            if ((positions < 0) | (positions >= hit.data_file.record_count)).any():
                raise ValueError(f"{location} deletes rows that {target} does not have")
            deleted[target] = Deleted.of(positions, deleted.get(target))
    return deleted


def _positions(data: bytes) -> Iterator[tuple[str, Ints]]:
    parquet = open_parquet(pa.BufferReader(data), read_dictionary=["file_path"], pre_buffer=False)
    for batch in parquet.iter_batches(1 << 20, columns=["file_path", "pos"], use_threads=False):
        targets = batch["file_path"].dictionary.to_pylist()
        codes = numbers(batch["file_path"].indices)
        order = np.argsort(codes, kind="stable")
        ends = codes[order].searchsorted(np.arange(1, len(targets)))
        yield from zip(targets, np.split(numbers(batch["pos"])[order], ends), strict=False)


def _vectors(data: bytes) -> Iterator[tuple[str, Ints]]:
    for vector in deletion_vectors_from_puffin_file(PuffinFile(data)):
        for chunk in vector.to_vector().chunks:
            yield vector.referenced_data_file, numbers(chunk)


def _plain(value: Any) -> Any:
    return value.bytes if isinstance(value, UUID) else value


def _text(field: types.NestedField, value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(field.field_type, types.UUIDType):
        return str(UUID(bytes=value))
    return spelled(pa.array([value], _column(field, []).type))[0]


def _column(field: types.NestedField, mapping: Sequence[MappedField]) -> Column:
    mapped = next((each for each in mapping if each.field_id == field.field_id), None)
    inner = [] if mapped is None else mapped.fields
    declared = field.field_type
    children: tuple[Column, ...] = ()
    if isinstance(declared, types.StructType):
        children = tuple(_column(each, inner) for each in declared.fields)
        kind = struct_of(children)
    elif isinstance(declared, types.ListType):
        children = (_column(declared.element_field, inner),)
        kind = pa.list_(children[0].type)
    elif isinstance(declared, types.MapType):
        children = (_column(declared.key_field, inner), _column(declared.value_field, inner))
        kind = pa.map_(children[0].type, children[1].type)
    elif isinstance(declared, types.DecimalType):
        kind = pa.decimal128(declared.precision, declared.scale)
    elif isinstance(declared, types.FixedType):
        kind = pa.binary(len(declared))
    else:
        kind = _TYPES.get(str(declared), pa.binary())  # which holds shapes too
    names = () if mapped is None else tuple(mapped.names)
    return Column(field.name, kind, field.field_id, names, children, _plain(field.initial_default))
