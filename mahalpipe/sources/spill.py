"""Lazy tables and streams, copied to disk once so that every pass can read them."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import pyarrow as pa

from mahalpipe.errors import DataError
from mahalpipe.formats.files.parquet import ReadRequest
from mahalpipe.job import Source
from mahalpipe.sources.catalog import Catalog
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.memory import TITLE, UNIT_ROWS, TableUnit, arrow_table, kind_of
from mahalpipe.stats.arrays import spans

_UNIT_BYTES = 1 << 25


@dataclass(frozen=True, repr=False)
class SpilledUnit:
    """A run of a table's rows in an Arrow file. It is its own single piece."""

    path: str
    schema: pa.Schema
    n_rows: int
    first_row: int = 0
    partition = ""
    name = identity = TITLE

    @property
    def pieces(self) -> tuple[SpilledUnit]:
        return (self,)

    def table(self) -> pa.Table:
        """Mapped, so that only the columns in use are read."""
        with pa.memory_map(self.path) as file:
            return pa.ipc.open_stream(file).read_all()

    def read(self, request: ReadRequest) -> Iterator[pa.RecordBatch]:
        return TableUnit(self.table(), self.schema, self.first_row).read(request)


@dataclass(frozen=True, repr=False)
class Spill:
    """All the rows of a lazy table, in one or more units."""

    units: list[SpilledUnit]

    @classmethod
    def of(cls, parts: Iterable[Sequence[SpilledUnit]]) -> Spill:
        units = [unit for part in parts for unit in part]
        # A part with no rows may have any types.
        units = [unit for unit in units if unit.n_rows] or units[:1]
        starts = accumulate((unit.n_rows for unit in units), initial=0)
        return cls([replace(unit, first_row=at) for unit, at in zip(units, starts, strict=False)])

    def dataset(self, source: Source) -> Dataset[SpilledUnit]:
        schemas = dict.fromkeys(unit.schema.remove_metadata() for unit in self.units)
        catalog = Catalog([(TITLE, schema) for schema in schemas], [], source.date_format)
        return Dataset(TITLE, catalog, [unit for unit in self.units if unit.n_rows])


def spill_part(folder: str, array_names: Sequence[str] | None, part: Any) -> list[SpilledUnit]:
    """Write one table that fits in memory."""
    table = arrow_table(part, array_names)
    most_rows = min(UNIT_ROWS, 1 + _UNIT_BYTES * len(table) // max(table.nbytes, 1))
    units = []
    for rows in [table[run] for run in spans(len(table), most_rows)] or [table]:
        path = f"{folder}/{uuid.uuid4().hex}.arrow"
        with pa.OSFile(path, "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(rows)
        units.append(SpilledUnit(path, table.schema, len(rows)))
    return units


def parts_of(data: Any) -> Iterator[Any]:
    """A LazyFrame or an Arrow stream as tables that fit in memory. The last may have no rows."""
    if kind_of(data) == "lazy":
        yield from data.collect_batches()
        yield data.clear().collect()
        return
    reader = _reader(data)
    held: list[pa.RecordBatch] = []
    n_rows = 0
    n_bytes = 0
    for batch in reader:
        held.append(batch)
        n_rows += len(batch)
        n_bytes += batch.nbytes
        if n_rows >= UNIT_ROWS or n_bytes >= _UNIT_BYTES:
            yield pa.Table.from_batches(held)
            held = []
            n_rows = 0
            n_bytes = 0
    yield pa.Table.from_batches(held, reader.schema)


def _reader(data: Any) -> pa.RecordBatchReader:
    if not hasattr(data, "__arrow_c_stream__"):
        if hasattr(data, "scanner"):  # by default it reads far ahead of a slow consumer
            data = data.scanner(batch_readahead=1, fragment_readahead=1, use_threads=False)
        return data.to_reader()
    try:
        return pa.RecordBatchReader.from_stream(data)
    except pa.ArrowInvalid as error:
        raise DataError(f"Expected a stream of rows with named columns ({error}).") from None
