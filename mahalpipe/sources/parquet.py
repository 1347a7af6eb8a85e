"""Decoding Parquet in bounded memory."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from mahalpipe.sources.arrow import one_batch
from mahalpipe.sources.footers import ParquetSource, check_unchanged, open_parquet, reading

BATCH_BYTES = 1 << 25
# What a column's reader holds while it streams: a dictionary, a page, and their decoded forms.
_READER_BYTES = 4 << 20
_COLUMNS_IN_STEP = 32
_SMALL_FILE_BYTES = 1 << 20
_PREFETCH_BYTES = 1 << 28


@dataclass(frozen=True)
class ReadRequest:
    columns: tuple[str, ...]
    batch_rows: int
    keys: tuple[str, ...] = ()  # text columns that may stay dictionary-coded
    unsized: tuple[str, ...] = ()  # carried columns whose values may be of any length
    threads: bool = False  # decode columns in parallel, when there are cores to spare


def decoding_bytes(n_rows: int, n_columns: int) -> int:
    """What decoding a row group holds besides the batch in hand."""
    if _by_column(n_rows, n_columns):
        return 8 * n_rows * n_columns + _COLUMNS_IN_STEP * _READER_BYTES // 2
    return n_columns * min(_READER_BYTES, 32 * n_rows)


def _by_column(n_rows: int, n_columns: int) -> bool:
    """Whether a wide row group takes less memory whole than its columns' readers do in step."""
    return n_columns > _COLUMNS_IN_STEP and 8 * n_rows < _READER_BYTES


def read_row_groups(
    source: ParquetSource, row_groups: range, request: ReadRequest
) -> Iterator[pa.RecordBatch]:
    stored, largest = source.stored, max(source.row_groups, default=(0, 0))
    small = stored.stat.size <= _SMALL_FILE_BYTES
    with reading(stored), ExitStack() as stack:
        options = {"pre_buffer": False, "buffer_size": 0 if small else 1 << 16}
        if small:
            handle = pa.BufferReader(stored.store.read_end(stored.path, *[stored.stat.size] * 2))
        elif stored.store.remote:
            handle = stack.enter_context(stored.store.open(stored.path))
            options = {"pre_buffer": largest[1] < _PREFETCH_BYTES, "buffer_size": 1 << 21}
        else:
            handle = stack.enter_context(pa.OSFile(stored.path))
        parquet = open_parquet(handle, read_dictionary=request.keys or None, **options)

        # One call per row group lets go of what was fetched for the one before.
        runs = [[place] for place in row_groups] if options["pre_buffer"] else [list(row_groups)]
        if _by_column(largest[0], len(request.columns)):
            for place in row_groups:
                yield from _read_by_column(parquet, place, request)
        elif row_groups:
            n_rows = sum(source.row_groups[place][0] for place in row_groups)
            batch_rows = _batch_rows(parquet, row_groups[0], n_rows, request)
            for run in runs:
                yield from parquet.iter_batches(batch_rows, run, request.columns, request.threads)
    check_unchanged(stored)


def _batch_rows(parquet: pq.ParquetFile, row_group: int, n_rows: int, request: ReadRequest) -> int:
    """Footers do not give the decoded size of text, so the first rows are measured."""
    if request.unsized and n_rows > 4096:
        for first in parquet.iter_batches(256, [row_group], request.unsized, use_threads=False):
            fitting = BATCH_BYTES * len(first) // max(first.nbytes, 1)
            return min(request.batch_rows, max(fitting, 16))
    return request.batch_rows


def _read_by_column(
    parquet: pq.ParquetFile, row_group: int, request: ReadRequest
) -> Iterator[pa.RecordBatch]:
    columns: dict[str, pa.ChunkedArray] = {}
    for start in range(0, len(request.columns), _COLUMNS_IN_STEP // 2):
        names = request.columns[start : start + _COLUMNS_IN_STEP // 2]
        part = parquet.read_row_group(row_group, names, use_threads=request.threads)
        columns |= zip(part.column_names, part.columns, strict=True)
    table = pa.Table.from_arrays(list(columns.values()), names=list(columns))
    yield from table.to_batches(request.batch_rows)


def coalesced(batches: Iterable[pa.RecordBatch], batch_rows: int) -> Iterator[pa.RecordBatch]:
    """Joins runs of small batches, which cost as many calls each as large ones."""
    run: list[pa.RecordBatch] = []
    n_rows = n_bytes = 0
    for batch in filter(len, batches):
        if run and (n_rows + len(batch) > batch_rows or batch.schema != run[0].schema):
            yield one_batch(pa.Table.from_batches(run))
            run, n_rows, n_bytes = [], 0, 0
        run.append(batch)
        n_rows, n_bytes = n_rows + len(batch), n_bytes + batch.get_total_buffer_size()
        if 2 * n_rows > batch_rows or 2 * n_bytes > BATCH_BYTES:
            yield batch if len(run) == 1 else one_batch(pa.Table.from_batches(run))
            run, n_rows, n_bytes = [], 0, 0
    if run:
        yield one_batch(pa.Table.from_batches(run))
