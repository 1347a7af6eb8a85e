"""JSON Lines and Feather files, whose values have types, as Arrow batches."""

import io
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.json

from mahalpipe.errors import DataError
from mahalpipe.formats.files.kinds import Format
from mahalpipe.formats.files.listing import SourceFile
from mahalpipe.formats.files.streams import open_bytes

_BLOCK_BYTES = 1 << 23


def typed_batches(file: SourceFile, preview: bool) -> pa.RecordBatchReader:
    """A `preview` takes the types from the first rows, and gives only those."""
    if file.format is Format.FEATHER:
        with file.store.open(file.path) as handle:
            schema = pa.ipc.open_file(handle).schema
        return pa.RecordBatchReader.from_batches(schema, _feather(file, preview))
    # A field may first appear, or first have a fraction, on any line.
    schemas = [table.schema for table in _json_blocks(file, None, preview)]
    try:
        schema = pa.unify_schemas(schemas or [pa.schema([])], promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"{file.path}: {error}. Give that field one type.") from None
    tables = _json_blocks(file, schema, preview)
    return pa.RecordBatchReader.from_batches(schema, (b for t in tables for b in t.to_batches()))


def _feather(file: SourceFile, preview: bool) -> Iterator[pa.RecordBatch]:
    with file.store.open(file.path) as handle:
        reader = pa.ipc.open_file(handle)
        yield from map(reader.get_batch, range(reader.num_record_batches)[: 1 if preview else None])


def _json_blocks(file: SourceFile, schema: pa.Schema | None, preview: bool) -> Iterator[pa.Table]:
    first_line = 1
    with open_bytes(file) as stream:
        buffered = io.BufferedReader(stream)
        while block := buffered.read(_BLOCK_BYTES) + buffered.readline():
            try:
                yield pyarrow.json.read_json(
                    pa.BufferReader(block),
                    pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
                    pyarrow.json.ParseOptions(explicit_schema=schema),
                )
            except pa.ArrowInvalid as error:
                raise DataError(
                    f"{file.path}: {error} (row 0 is line {first_line:,}). Each line must be one "
                    "JSON object, and each field keep its type."
                ) from None
            if preview:
                return
            first_line += block.count(b"\n")
