"""Writing a score file, with each column encoded in the way that is quick for its values."""

from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mahalpipe.formats.files.parquet import coalesced
from mahalpipe.sources.batches import BATCH_ROWS
from mahalpipe.storage import Store, start_flushing

_PROBE_ROWS = 4096


def write_scores(
    store: Store,
    path: str,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    n_carried: int,
    metadata: Callable[[], dict[str, str]],
    even_if_empty: bool = False,
) -> bool:
    """Says whether it wrote a file. `metadata` is asked for once the batches have run out."""
    row_groups = coalesced(batches, BATCH_ROWS)
    batch = next(row_groups, None)
    if batch is None and not even_if_empty:
        return False
    options = writer_options(batch, n_carried)
    with store.writing(path) as draft, pa.OSFile(draft, "wb") as file:
        with pq.ParquetWriter(file, schema, **options) as writer:
            while batch is not None:
                writer.write_batch(batch)
                del batch  # see `Reader.batches`
                batch = next(row_groups, None)
            writer.add_key_value_metadata(metadata())
        if not store.remote:
            start_flushing(file.fileno())
    return True


class SmallFiles:
    """Encodes many small score files alike, each in memory."""

    def __init__(self, schema: pa.Schema, example: pa.RecordBatch | None, n_carried: int) -> None:
        self._schema = schema
        self._options = writer_options(example, n_carried)

    def encoded(self, batches: Iterable[pa.RecordBatch], metadata: dict[str, str]) -> pa.Buffer:
        with pq.ParquetWriter(
            sink := pa.BufferOutputStream(), self._schema, **self._options
        ) as writer:
            for batch in filter(len, batches):
                writer.write_batch(batch)
            writer.add_key_value_metadata(metadata)
        return sink.getvalue()


def writer_options(batch: pa.RecordBatch | None, n_carried: int) -> dict[str, Any]:
    # Some readers lack version 2 data pages.
    always = {"data_page_version": "1.0", "write_page_checksum": True}
    return always if batch is None else always | _encodings(batch, n_carried)


def _encodings(batch: pa.RecordBatch, n_carried: int) -> dict[str, Any]:
    """Floats that do not repeat gain nothing from a dictionary or from compression, and trying
    either takes longer than the statistics do."""
    dictionary = []
    statistics = []
    encodings = dict[str, str]()
    compression = dict[str, str]()
    inner_paths = set[str]()
    for place, (field, column) in enumerate(zip(batch.schema, batch.columns, strict=True)):
        name = field.name
        kind = field.type
        if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
            leaves = _leaves(field)
            inner_paths.update(leaf.path for leaf in leaves)
            dictionary += [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]
            compression |= {
                leaf.path: "snappy"
                for leaf in leaves
                if leaf.physical_type not in ("FLOAT", "DOUBLE")
            }
        elif pa.types.is_floating(kind):
            if place < n_carried and _repeats(column):
                dictionary.append(name)
        elif not pa.types.is_boolean(kind):
            statistics.append(name)
            if pa.types.is_integer(kind) or pa.types.is_timestamp(kind) or pa.types.is_date(kind):
                encodings[name] = "DELTA_BINARY_PACKED"
                continue
            compression[name] = "snappy"
            if place >= n_carried or _repeats(column):
                dictionary.append(name)
    return {
        "use_dictionary": dictionary,
        "write_statistics": statistics,
        # Options go by path, which a column `a.b` shares with the field `b` of a struct `a`.
        "column_encoding": {
            name: how for name, how in encodings.items() if name not in inner_paths
        },
        "compression": compression or "none",
        "max_rows_per_page": BATCH_ROWS,
    }


def _repeats(column: pa.Array) -> bool:
    probe = column[:_PROBE_ROWS]
    try:
        return 2 * len(probe.unique()) < len(probe)
    except pa.ArrowNotImplementedError:
        return False


def _leaves(field: pa.Field) -> list[pq.ColumnSchema]:
    buffer = pa.BufferOutputStream()
    pq.ParquetWriter(buffer, pa.schema([field])).close()
    return list(pq.read_metadata(pa.BufferReader(buffer.getvalue())).schema)
