"""A Delta table's log, read by deltalake."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from mahalpipe.errors import DataError, JobError, listed, missing_extra
from mahalpipe.formats.arrow import spelled, truths
from mahalpipe.formats.tables.columns import Column, inner_fields, struct_of
from mahalpipe.formats.tables.deleted import Deleted
from mahalpipe.formats.tables.snapshot import (
    LiveFile,
    Snapshot,
    TableSchema,
    as_path,
    partition_folders,
)
from mahalpipe.storage import ObjectStore, Store
from mahalpipe.storage.clients import client_for

if TYPE_CHECKING:
    from deltalake import DeltaTable

_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}


def delta_snapshot(store: Store, root: str, version: int | None) -> Snapshot:
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise missing_extra("Delta tables", "delta") from None
    options = _options(store, root) if isinstance(store, ObjectStore) else None
    try:
        table = DeltaTable(root, version, options)
        if version not in (None, table.version()):
            raise JobError(f"{root} has no version {version}. Its newest is {table.version()}.")
        if unknown := set(table.protocol().reader_features or ()) - _READER_FEATURES:
            raise DataError(
                f"{root} uses Delta features that are not read: {listed(sorted(unknown))}. Drop "
                "them from the table, or export its rows as plain Parquet."
            )
        return Snapshot("delta", root, table.version(), list(_live_files(table, root)))
    except DeltaError as error:
        at = "" if version is None else f" at version {version}"
        cause = " ".join(re.sub(r"(\x1b|\\x1b)\[\d+m", "", str(error)).split())
        if "403 Forbidden" in cause:
            raise PermissionError(cause) from None
        raise DataError(
            f"{root} is a table in Delta format whose log cannot be read{at} "
            f"({cause}). Choose another `version`, or export the rows as "
            "plain Parquet."
        ) from None


def _options(store: ObjectStore, root: str) -> dict[str, str]:
    """Those of our own client, with the region and the credentials that it has found."""
    client = client_for("/".join(root.split("/")[:3]), store.options)
    options = dict(client.config)
    transport = client.client_options or {}
    options |= {name: transport[name] for name in transport if name.startswith("allow_")}
    if root.startswith("s3:"):
        options.setdefault("region", "us-east-1")  # or deltalake would search for one
        if client.credential_provider:
            found = client.credential_provider()
            options |= {name: found[name] for name in ("access_key_id", "secret_access_key")}
            options |= {"session_token": found["token"]} if found["token"] else {}
    return {name: str(value) for name, value in options.items()}


def _live_files(table: DeltaTable, root: str) -> Iterator[LiveFile]:
    metadata = table.metadata()
    keys = metadata.partition_columns
    mapping = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
    fields = pa.schema(table.schema().to_arrow())
    schema = TableSchema(tuple(_column(each, mapping) for each in fields if each.name not in keys))
    adds = pa.RecordBatchReader.from_stream(table.get_add_actions()).read_all()
    if not len(adds):
        return
    n_vectors = 0
    if "deletion_vector" in adds.schema.names:
        n_vectors = len(adds) - adds["deletion_vector"].null_count
    vectors = dict(_deletion_vectors(table, root)) if n_vectors else {}
    paths = [as_path(unquote(path), root) for path in adds["path"].to_pylist()]
    if len(vectors.keys() & paths) != n_vectors:
        raise DataError(
            f"{root} has deletion vectors that cannot be matched with its files. Apply them with "
            "`REORG TABLE ... APPLY (PURGE)`."
        )
    values = adds.select(["partition"]).flatten() if keys else None
    texts = [spelled(values[f"partition.{key}"].combine_chunks()) for key in keys if values]
    sizes = adds["size_bytes"].to_pylist()
    times = adds["modification_time"].to_pylist()
    for path, size, time, *own in zip(paths, sizes, times, *texts, strict=True):
        partition = partition_folders(dict(zip(keys, own, strict=True)))
        yield LiveFile(path, size, partition, time, schema, vectors.get(path))


def _deletion_vectors(table: DeltaTable, root: str) -> Iterator[tuple[str, Deleted | None]]:
    start = table.table_uri.rstrip("/") + "/"
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            path = as_path(unquote(uri).removeprefix(unquote(start)), root)
            yield path, Deleted.of(np.flatnonzero(~truths(kept.values)))


def _column(field: pa.Field, mapping: str) -> Column:
    notes: dict[bytes, Any] = (field.metadata or {}) if mapping != "none" else {}
    kind = field.type
    children = tuple(_column(each, mapping) for each in inner_fields(kind))
    if pa.types.is_struct(kind):
        kind = struct_of(children)
    elif pa.types.is_map(kind):
        kind = pa.map_(children[0].type, children[1].type)
    elif children:
        kind = pa.list_(children[0].type)
    field_id = notes.get(b"delta.columnMapping.id") if mapping == "id" else None
    stored_name = notes.get(b"delta.columnMapping.physicalName", b"").decode() or field.name
    return Column(field.name, kind, int(field_id) if field_id else None, (stored_name,), children)
