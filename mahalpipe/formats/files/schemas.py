"""What a Parquet footer says of its columns beyond their Arrow types."""

import json
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

# Keys in a field's metadata.
INSTANTS = b"mahalpipe.instants"  # its timestamps are in UTC, though their type has no zone
IMPLIED = b"mahalpipe.implied"  # its values are not stored, but follow from the row's number


class RangeIndex(NamedTuple):
    """A named pandas index of evenly spaced numbers, for which pandas stores no column."""

    name: str
    start: int
    step: int

    @property
    def field(self) -> pa.Field:
        return pa.field(self.name, pa.int64(), metadata={IMPLIED: b""})


def range_index(schema: pa.Schema, n_rows: int) -> RangeIndex | None:
    """Other tools pass pandas' note on unchanged, so it counts only if it fits the rows."""
    note = (schema.metadata or {}).get(b"pandas", b"")
    if b'"range"' not in note:
        return None
    with suppress(ValueError, KeyError, TypeError):
        [index] = json.loads(note)["index_columns"]
        fits = len(range(index["start"], index["stop"], index["step"])) == n_rows
        if fits and index["name"] is not None and str(index["name"]) not in schema.names:
            return RangeIndex(str(index["name"]), index["start"], index["step"])
    return None


def with_instants_marked(schema: pa.Schema, parquet: pq.ParquetFile) -> pa.Schema:
    """Spark's INT96 timestamps are instants, and Arrow reads them with no zone."""
    if "int96" not in str(parquet.schema):
        return schema
    leaves = list(zip(parquet.reader.column_paths, parquet.schema, strict=True))
    names = {path[0] for path, leaf in leaves if leaf.physical_type == "INT96"}
    names -= {path[0] for path, leaf in leaves if "isAdjustedToUTC=false" in str(leaf.logical_type)}
    return pa.schema(f.with_metadata({INSTANTS: b""}) if f.name in names else f for f in schema)


def is_marked(field: pa.Field, mark: bytes) -> bool:
    return mark in (field.metadata or ())


def empty_columns(parquet: pq.ParquetFile, names: set[str]) -> set[str]:
    """Those of these plain columns that the statistics show to hold only nulls."""
    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))

    def is_empty(place: int, group: pq.RowGroupMetaData) -> bool:
        known = group.column(place).statistics
        return not group.num_rows or (known is not None and known.null_count == group.num_rows)

    return {
        path[0]
        for place, path in enumerate(parquet.reader.column_paths)
        if len(path) == 1 and path[0] in names and all(is_empty(place, each) for each in groups)
    }
