"""What a Parquet file says of itself, without decoding any data."""

import json
import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mahalpipe.encoding import digest
from mahalpipe.errors import BadFilesError, DataError, InputChangedError
from mahalpipe.formats.arrow import family
from mahalpipe.formats.files.listing import SourceFile
from mahalpipe.formats.files.partitions import partition_values
from mahalpipe.formats.files.schemas import (
    RangeIndex,
    empty_columns,
    range_index,
    with_instants_marked,
)
from mahalpipe.formats.tables.columns import Projection
from mahalpipe.formats.tables.snapshot import LiveFile
from mahalpipe.storage import ObjectStore, Stat, Store, has_expired, refusal
from mahalpipe.storage.ranges import BLOCK_BYTES

_FIRST_READ = 16_384
_CHECKED_ROWS = 1024
_BULKY_BYTES = 4096
_SIGNATURE_BYTES = 28
RequireFooter = Callable[[str, int], None]
OR_SKIP = ", or set `input.on_bad_file: skip`"
_REMEDY = f"Replace or remove it{OR_SKIP}."
_ENCRYPTED = "is encrypted Parquet, which is not read. Write a decrypted copy with its keys."
# How other files start, in lower case, each with what to do about it.
_IMPOSTORS = {
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the data with `git lfs pull`.",
    (b"<!doctype", b"<html", b"<head", b"<?xml"): "an HTML or XML page. Download the data again.",
    (b"pk\x03\x04", b"\x1f\x8b", b"\x28\xb5\x2f\xfd"): "a compressed file. Unpack it.",
    (b"arrow1",): "Feather. Give it the suffix .feather.",
}


@dataclass(frozen=True, slots=True)
class ParquetSource:
    """An input file, and the Parquet that holds its rows: itself, or a CSV's converted copy."""

    file: SourceFile
    stored: SourceFile
    checksum: int  # of the file's end: tells a rewrite that kept the size and the time
    conversion: str  # a hash of the settings that a CSV file was read with, or of a table's columns
    row_groups: tuple[tuple[int, int], ...]  # rows, and bytes before compression
    footer_bytes: int
    bulky_columns: tuple[tuple[str, int], ...] = ()  # each with its bytes per row, at the most
    index: RangeIndex | None = None
    projection: Projection | None = None  # if it belongs to a table
    deleted_rows: tuple[int, ...] = ()  # in each row group, if the table has deleted any
    deletions: str = ""  # a hash of which they are

    @property
    def n_rows(self) -> int:
        return sum(n_rows for n_rows, _ in self.row_groups) - sum(self.deleted_rows)

    @property
    def live_row_groups(self) -> Sequence[tuple[int, int]]:
        """`row_groups`, counting no deleted rows."""
        pairs = zip(self.row_groups, self.deleted_rows, strict=False)
        return [(n_rows - gone, size) for (n_rows, size), gone in pairs] or self.row_groups

    @property
    def identity(self) -> str:
        name = self.file.path.rpartition("/")[2]
        (size, version) = self.file.stat
        return f"{name}:{size}:{version}:{self.checksum:x}{self.deletions}"


def open_parquet(source: Any, **options: Any) -> pq.ParquetFile:
    # At the default of nanoseconds, INT96 dates outside 1677 to 2262 wrap around.
    return pq.ParquetFile(
        source, coerce_int96_timestamp_unit="us", page_checksum_verification=True, **options
    )


@contextmanager
def reading(file: SourceFile) -> Iterator[None]:
    """Turns a failure to read into an error that names the file and the likely cause."""
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException) as error:
        if isinstance(error, MemoryError) or has_expired(error):
            raise
        if isinstance(error, PermissionError):
            raise bad_file(file, f"cannot be read: {refusal(error)}") from None
        check_unchanged(file)
        if file.live and isinstance(error, FileNotFoundError):
            fault = "is in the table's snapshot, but missing. If it was vacuumed away, choose a "
            raise bad_file(file, fault + "later `version`.") from None
        if getattr(error, "errno", None) or isinstance(error, ConnectionError | TimeoutError):
            raise  # the disk or the network failed, not the file
        if re.search("(en|de)crypt", str(error), re.IGNORECASE):  # columns under a plain footer
            raise bad_file(file, _ENCRYPTED) from None
        raise bad_file(file, f"is damaged or cut short ({str(error).strip()}). {_REMEDY}") from None


def bad_file(file: SourceFile, fault: str) -> BadFilesError:
    return BadFilesError({file.path: f"{file.path} {fault}"})


def check_unchanged(file: SourceFile) -> None:
    if file.stat.version and file.store.stat(file.path) != file.stat:
        raise InputChangedError(f"{file.path} changed during the run. Run the job again.")


def end_checksum(file: SourceFile) -> int:
    """For a file with no footer."""
    with reading(file):
        return zlib.crc32(file.store.read_end(file.path, file.stat.size, _FIRST_READ))


def footer_bytes(
    store: Store, path: str, stat: Stat, require: RequireFooter | None = None, eager: bool = False
) -> bytes | None:
    """None unless the file ends as Parquet does. `require` may refuse a long footer. If `eager`,
    the rows will be read too, so a small remote file is fetched whole, and kept."""
    size = stat.size
    if eager and isinstance(store, ObjectStore) and size <= BLOCK_BYTES:
        with store.open_version(path, stat) as file:
            file.fetch([(0, size)], may_hold=False)
            file.seek(max(size - _FIRST_READ, 0))
            end = file.readall()
    else:
        end = store.read_end(path, size, _FIRST_READ) if size else b""
    length = int.from_bytes(end[-8:-4], "little") + 8
    if end[-4:] != b"PAR1" or length > size:
        return None
    if length <= len(end):
        return end[-length:]
    if require:
        require(path, length)
    return store.read_end(path, size, length)


def read_footer(
    file: SourceFile, stored: SourceFile, require: RequireFooter, eager: bool = False
) -> tuple[ParquetSource, pa.Schema]:
    with reading(stored):
        footer = footer_bytes(stored.store, stored.path, stored.stat, require, eager)
        if footer is None:
            check_unchanged(stored)
            raise bad_file(stored, _why_no_footer(stored))
        parquet = open_parquet(pa.BufferReader(footer), pre_buffer=False)
        metadata = parquet.metadata
        # A signature follows the footer of encrypted columns, whose statistics abort PyArrow.
        if len(footer) == metadata.serialized_size + 8 + _SIGNATURE_BYTES:
            raise bad_file(stored, "is encrypted in part. Export it without encryption.")
        schema = parquet.schema_arrow
        groups = [metadata.row_group(place) for place in range(metadata.num_row_groups)]
    checksum = zlib.crc32(footer)
    sizes = tuple((group.num_rows, group.total_byte_size) for group in groups)
    source = ParquetSource(file, stored, checksum, "", sizes, len(footer), _bulky(groups))
    if file.live:
        return _in_table(source, file.live, schema)
    for key in partition_values(file.partition).keys() & set(schema.names):
        _check_single_valued(file, key, groups)
    conversion = ""
    index = range_index(schema, metadata.num_rows)
    schema = with_instants_marked(schema, parquet).remove_metadata()
    if index:
        schema = schema.append(index.field)
    if file.is_converted:  # its copy says where it came from
        checksum, conversion = json.loads(metadata.metadata[b"mahalpipe.source"])
    if file.is_text:  # and what types its text could have
        schema = schema.with_metadata({b"mahalpipe.csv": metadata.metadata[b"mahalpipe.csv"]})
    return replace(source, checksum=checksum, conversion=conversion, index=index), schema


def _in_table(
    source: ParquetSource, live: LiveFile, schema: pa.Schema
) -> tuple[ParquetSource, pa.Schema]:
    """With the columns and the rows that the table's log gives the file."""
    try:
        projection = live.schema.projection(schema)
    except ValueError as error:
        raise bad_file(source.file, f"{error}. Rewrite it{OR_SKIP}.") from None
    bulky = ((projection.column_holding(path), size) for path, size in source.bulky_columns)
    source = replace(
        source,
        conversion=digest(projection.key, str(live.constants)),
        bulky_columns=tuple((name, size) for name, size in bulky if name),
        projection=projection,
    )
    if live.deleted:
        if live.deleted.end > source.n_rows:
            raise bad_file(source.file, f"lacks rows that the table deletes from it. {_REMEDY}")
        counts = live.deleted.counts([n_rows for n_rows, _ in source.row_groups])
        source = replace(source, deleted_rows=counts, deletions=f":{live.deleted.key}")
    return source, projection.schema


def _why_no_footer(file: SourceFile) -> str:
    start = file.store.read_end(file.path, min(file.stat.size, 256), 256)
    if start.startswith(b"PARE"):
        return _ENCRYPTED
    for starts, what in _IMPOSTORS.items():
        if start.removeprefix(BOM_UTF8).lstrip().lower().startswith(starts):
            return f"is not Parquet but {what}"
    is_text = all(byte >= 32 or byte in b"\t\r\n" for byte in start)
    if is_text and not b"PAR1".startswith(start[:4]):
        return "is not Parquet but text. If it is a table, give it the suffix .csv or .jsonl."
    return (
        "is truncated, still being written, or not plain Parquet: its "
        f"{file.stat.size:,} bytes do not end in a Parquet footer. {_REMEDY}"
    )


def without_empty_types(
    footers: list[tuple[ParquetSource, pa.Schema]],
) -> list[tuple[ParquetSource, pa.Schema]]:
    """Writers give a column of nulls any type. So where files disagree on the kind of a column,
    it loses its type in those that have no value in it. Only then are footers read again."""
    families: dict[str, set[object]] = {}
    for schema in {
        id(schema): schema for found, schema in footers if not found.file.is_text
    }.values():
        for name, kind in zip(schema.names, schema.types, strict=True):
            if not pa.types.is_null(kind):
                families.setdefault(name, set()).add(family(kind))
    disputed = {name for name, found in families.items() if len(found) > 1}
    if not disputed:
        return footers
    retyped: dict[tuple[int, frozenset[str]], pa.Schema] = {}

    def settled(footer: tuple[ParquetSource, pa.Schema]) -> tuple[ParquetSource, pa.Schema]:
        source, schema = footer
        stored = source.stored
        if source.file.is_text:
            return footer
        with reading(stored):
            end = stored.store.read_end(stored.path, stored.stat.size, source.footer_bytes)
            parquet = open_parquet(pa.BufferReader(end), pre_buffer=False)
            empty = empty_columns(parquet, disputed)
        key = (id(schema), frozenset(empty))
        if empty and key not in retyped:
            retyped[key] = pa.schema(
                f.with_type(pa.null()) if f.name in empty else f for f in schema
            )
        return source, retyped.get(key, schema)

    return footers[0][0].stored.store.each(settled, footers)


def _bulky(groups: list[pq.RowGroupMetaData]) -> tuple[tuple[str, int], ...]:
    found: dict[str, int] = {}
    for group in groups:
        if group.total_byte_size > _BULKY_BYTES * max(group.num_rows, 1):
            for chunk in map(group.column, range(group.num_columns)):
                if (each := chunk.total_uncompressed_size // max(group.num_rows, 1)) > _BULKY_BYTES:
                    found[chunk.path_in_schema] = max(found.get(chunk.path_in_schema, 0), each)
    return tuple(found.items())


def is_within(path: str, columns: Collection[str]) -> bool:
    """Whether a path in Parquet's schema is one of these columns, or lies inside one."""
    return any(path == name or path.startswith(f"{name}.") for name in columns)


def _check_single_valued(file: SourceFile, key: str, groups: list[pq.RowGroupMetaData]) -> None:
    """The folder's value stands for a column of the same name, which must then be a mere copy."""
    chunks = (group.column(place) for group in groups for place in range(group.num_columns))
    known = [chunk.statistics for chunk in chunks if chunk.path_in_schema == key]
    bounds = {
        end for each in known if each and each.has_min_max for end in (each.min_raw, each.max_raw)
    }
    if len(bounds) > 1:
        raise DataError(
            f"{file.path} has a column `{key}` with several values, inside a `{key}=` partition "
            "folder. Rename the column or the folders."
        )


def every_page(store: Store, path: str) -> Iterator[None]:
    """Decodes a whole file, a little at each step, and raises where it is damaged."""
    with store.open(path) as file:
        parquet = open_parquet(file, pre_buffer=False, buffer_size=1 << 20)
        n_rows = 0
        for batch in parquet.iter_batches(_CHECKED_ROWS, use_threads=False):
            n_rows += len(batch)
            yield
        if n_rows != parquet.metadata.num_rows:
            raise pa.ArrowInvalid(f"it has {n_rows:,} of its {parquet.metadata.num_rows:,} rows")
