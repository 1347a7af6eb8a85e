"""Decoding Parquet in bounded memory."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mahalpipe.formats.arrow import one_batch, to_arrow
from mahalpipe.formats.files.footers import ParquetSource, check_unchanged, open_parquet, reading
from mahalpipe.storage import ObjectStore
from mahalpipe.storage.ranges import BLOCK_BYTES

BATCH_BYTES = 1 << 24
# What a column's reader holds while it streams: a dictionary, a page, and their decoded forms.
READER_BYTES = 4 << 20
STREAMED_ROWS = 1 << 17
_FEW_ROWS = 4096  # are read in one call
_UNEVENNESS = 16  # how many times their average length the values of some stretch may have
_SMALL_FILE_BYTES = 1 << 20
PREFETCH_BYTES = 1 << 28


@dataclass(frozen=True)
class ReadRequest:
    """Which columns to decode, and in what batches."""

    columns: tuple[str, ...]
    batch_rows: int
    keys: tuple[str, ...] = ()  # text columns that may stay dictionary-coded
    unsized: tuple[str, ...] = ()  # carried columns whose values may be of any length
    threads: bool = False  # decode columns in parallel, when there are cores to spare
    vectors: dict[str, int] = field(default_factory=dict)  # lists of numbers, with their lengths


def decodes_by_column(n_rows: int, request: ReadRequest) -> bool:
    """Whether to decode a row group whole, a column at a time. Below this size that takes less
    memory than the columns' readers do in step, and it is kinder to the processor's cache."""
    worthwhile = len(request.columns) > 32 or (n_rows >= 1 << 16 and not request.unsized)
    return worthwhile and not request.vectors and 8 * n_rows <= READER_BYTES


def read_row_groups(
    source: ParquetSource, row_groups: range, request: ReadRequest
) -> Iterator[pa.RecordBatch]:
    if source.projection:
        return _of_table(source, row_groups, request)
    batches = _decoded(source, row_groups, request)
    index = source.index
    if index is None or index.name not in request.columns:
        return batches
    end = _rows_before(source, row_groups)

    def with_index(batch: pa.RecordBatch) -> pa.RecordBatch:
        nonlocal end
        rows = np.arange(end, end + len(batch), dtype=np.int64)
        end += len(batch)
        return batch.append_column(index.name, to_arrow(index.start + index.step * rows))

    return map(with_index, batches)


def _rows_before(source: ParquetSource, row_groups: range) -> int:
    return sum(n_rows for n_rows, _ in source.row_groups[: row_groups.start])


def _of_table(
    source: ParquetSource, row_groups: range, request: ReadRequest
) -> Iterator[pa.RecordBatch]:
    """The live rows, under the names and in the types that the table now has."""
    live = source.file.live
    projection = source.projection
    assert live and projection
    stored = replace(
        request,
        columns=projection.stored_names(request.columns),
        keys=projection.stored_names(request.keys),
        unsized=projection.stored_names(request.unsized),
    )
    batches = _decoded(source, row_groups, stored)
    if live.deleted:
        batches = live.deleted.removed_from(batches, _rows_before(source, row_groups))
    with reading(source.file):  # values may not fit the table's types
        applied = partial(projection.applied, request.columns, request.keys, live.constants)
        yield from map(applied, batches)


class _Leaves:
    """The places in Parquet's schema of what each column holds. Asked by name, PyArrow would take
    `a.b` for both that column and the field `b` of a struct `a`."""

    def __init__(self, parquet: pq.ParquetFile) -> None:
        self._places: dict[str, list[int]] = {}
        for place, path in enumerate(parquet.reader.column_paths):
            self._places.setdefault(path[0], []).append(place)

    def of(self, names: Iterable[str]) -> list[int]:
        return [place for name in names for place in self._places.get(name, ())]


def _decoded(
    source: ParquetSource, row_groups: range, request: ReadRequest
) -> Iterator[pa.RecordBatch]:
    stored = source.stored
    largest = max(source.row_groups, default=(0, 0))
    n_rows = sum(source.row_groups[place][0] for place in row_groups)
    with reading(stored), ExitStack() as stack:
        buffer_size = 1 << 14
        remote = None
        if isinstance(stored.store, ObjectStore):
            remote = stack.enter_context(stored.store.open_version(stored.path, stored.stat))
            remote.fetch([(stored.stat.size - source.footer_bytes, stored.stat.size)], False)
        if remote and stored.stat.size <= BLOCK_BYTES:
            handle = pa.BufferReader(remote.read_buffer(stored.stat.size))
            buffer_size = 0
        elif remote:
            handle = remote
            buffer_size = (
                0 if decodes_by_column(largest[0], request) and not request.unsized else 1 << 20
            )
        elif stored.stat.size <= _SMALL_FILE_BYTES:
            contents = stored.store.read_end(stored.path, stored.stat.size, stored.stat.size)
            handle = pa.BufferReader(contents)
            buffer_size = 0
        else:
            handle = stack.enter_context(pa.OSFile(os.fsencode(stored.path)))
            if decodes_by_column(largest[0], request) and not request.unsized:
                buffer_size = 0  # each column in one read
        parquet = open_parquet(
            handle,
            read_dictionary=request.keys or None,
            pre_buffer=False,
            buffer_size=buffer_size,
        )

        leaves = _Leaves(parquet)
        wanted = leaves.of(request.columns)

        def fetched() -> Iterator[int]:
            """The row groups, each on its way before it is read."""
            if handle is not remote or remote is None:
                yield from row_groups
                return
            ranges = [_ranges(parquet.metadata.row_group(place), wanted) for place in row_groups]
            remote.fetch(chain.from_iterable(ranges), may_hold=False)
            for place, own in zip(row_groups, ranges, strict=True):
                remote.fetch(own, may_hold=largest[1] < PREFETCH_BYTES)
                yield place

        batch_rows = partial(_batch_rows, handle, parquet, leaves, request)
        if n_rows <= min(_FEW_ROWS, request.batch_rows) and all(
            batch_rows(place) >= n_rows for place in row_groups
        ):
            whole = parquet.reader.read_row_groups(list(fetched()), wanted, use_threads=False)
            yield from whole.to_batches(request.batch_rows)
        elif decodes_by_column(largest[0], request):
            for place in fetched():
                yield from _read_by_column(parquet, leaves, place, request, batch_rows(place))
        else:
            apart = remote or request.unsized
            for run in ([place] for place in fetched()) if apart else [list(row_groups)]:
                yield from parquet.reader.iter_batches(
                    batch_rows(run[0]), run, wanted, request.threads
                )
    if not stored.store.remote:  # each of its requests has checked
        check_unchanged(stored)


def _ranges(group: pq.RowGroupMetaData, leaves: list[int]) -> list[tuple[int, int]]:
    """Of the bytes that hold these columns."""
    chunks = list(map(group.column, leaves))
    starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
    return [(at, at + each.total_compressed_size) for at, each in zip(starts, chunks, strict=True)]


def _batch_rows(
    handle: Any, parquet: pq.ParquetFile, leaves: _Leaves, request: ReadRequest, row_group: int
) -> int:
    """As many rows as keep a batch of the unsized columns small, wherever their long values lie."""
    most = min(request.batch_rows, STREAMED_ROWS)
    if not request.unsized:
        return most
    group = parquet.metadata.row_group(row_group)
    chunks = list(map(group.column, leaves.of(request.unsized)))
    stored_bytes = sum(max(each.total_uncompressed_size, 8 * each.num_values) for each in chunks)
    if stored_bytes * group.num_rows <= 4 * BATCH_BYTES:  # even if every row repeats the longest
        return most
    row_bytes = stored_bytes / group.num_rows * (_UNEVENNESS if stored_bytes > BATCH_BYTES else 1)
    # The footer does not show how long a value is that a dictionary holds for many rows.
    coded = [
        each.path_in_schema
        for each in chunks
        if each.has_dictionary_page and each.physical_type == "BYTE_ARRAY"
    ]
    if coded:
        probe = open_parquet(
            handle,
            metadata=parquet.metadata,
            read_dictionary=coded,
            pre_buffer=False,
            buffer_size=1 << 14,
        )
        for first in islice(probe.iter_batches(1, [row_group], coded, use_threads=False), 1):
            row_bytes += sum(map(_longest_in_dictionary, first.columns))
    return int(min(max(BATCH_BYTES // row_bytes, 4), most))


def _longest_in_dictionary(array: pa.Array) -> int:
    if pa.types.is_struct(array.type):
        return sum(map(_longest_in_dictionary, array.flatten()))
    if pa.types.is_nested(array.type):
        return _longest_in_dictionary(array.values) * max(len(array.values), 1)
    if not pa.types.is_dictionary(array.type) or not len(values := array.dictionary):
        return 0
    wide = pa.types.is_large_string(values.type) or pa.types.is_large_binary(values.type)
    offsets = np.frombuffer(values.buffers()[1], np.int64 if wide else np.int32, len(values) + 1)
    return int(np.diff(offsets).max())


def _read_by_column(
    parquet: pq.ParquetFile, leaves: _Leaves, row_group: int, request: ReadRequest, batch_rows: int
) -> Iterator[pa.RecordBatch]:
    """Columns whose values may be of any length are streamed all the same."""
    n_rows = parquet.metadata.row_group(row_group).num_rows
    # Several columns to a call where calls are dear beside the rows, or can use spare cores.
    step = max((1 << 17) // max(n_rows, 1), 4 if request.threads else 1)
    sized = [name for name in request.columns if name not in request.unsized]
    columns: dict[str, pa.ChunkedArray] = {}
    for start in range(0, len(sized), step):
        part = parquet.reader.read_row_group(
            row_group, leaves.of(sized[start : start + step]), request.threads
        )
        columns |= zip(part.column_names, part.columns, strict=True)
    table = pa.Table.from_arrays(list(columns.values()), names=list(columns))
    streamed = leaves.of(request.unsized)
    if not streamed:
        if not columns:  # it has no length without one
            table = parquet.reader.read_row_group(row_group, [])
        yield from table.to_batches(-(-n_rows // max(-(-n_rows // request.batch_rows), 1)) or 1)
        return
    start = 0
    for batch in parquet.reader.iter_batches(batch_rows, [row_group], streamed, request.threads):
        arrays = [*table[start : start + len(batch)].columns, *batch.columns]
        yield from pa.Table.from_arrays(arrays, [*columns, *batch.schema.names]).to_batches()
        start += len(batch)


def coalesced(batches: Iterable[pa.RecordBatch], batch_rows: int) -> Iterator[pa.RecordBatch]:
    """Joins runs of small batches, which cost as many calls each as large ones."""
    run: list[pa.RecordBatch] = []
    n_rows = n_bytes = 0

    def flush() -> pa.RecordBatch:
        nonlocal run, n_rows, n_bytes
        joined = run[0] if len(run) == 1 else one_batch(pa.Table.from_batches(run))
        run = []
        n_rows = 0
        n_bytes = 0
        return joined

    for batch in filter(len, batches):
        if run and (n_rows + len(batch) > batch_rows or batch.schema != run[0].schema):
            yield flush()
        run.append(batch)
        n_rows = n_rows + len(batch)
        n_bytes = n_bytes + batch.get_total_buffer_size()
        del batch  # see `Reader.batches`
        if 2 * n_rows >= batch_rows or 2 * n_bytes > BATCH_BYTES:
            yield flush()
    if run:
        yield flush()
