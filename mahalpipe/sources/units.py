"""Units: the pieces of work. They depend on the input alone, never on the workers."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import Protocol

import pyarrow as pa

from mahalpipe.encoding import digest
from mahalpipe.formats.csv.values import typed_columns
from mahalpipe.formats.files.footers import ParquetSource
from mahalpipe.formats.files.parquet import ReadRequest, coalesced, read_row_groups

UNIT_ROWS = 1 << 20
UNIT_BYTES = 1 << 28
# A folder with this few files gets a unit per file, so that a new file disturbs no other.
PACK_ABOVE_FILES = 32
_FILES_PER_PACK = 128


class Piece(Protocol):
    """Consecutive rows of one file or table."""

    @property
    def name(self) -> str: ...
    @property
    def identity(self) -> str: ...
    @property
    def first_row(self) -> int: ...
    @property
    def n_rows(self) -> int: ...


class Unit(Protocol):
    """The rows that one task reads, all in one partition."""

    @property
    def partition(self) -> str: ...
    @property
    def pieces(self) -> Sequence[Piece]: ...
    @property
    def n_rows(self) -> int: ...
    def read(self, request: ReadRequest) -> Iterator[pa.RecordBatch]:
        """The requested columns that it has, in the types that they are stored in."""


@dataclass(frozen=True, slots=True)
class FilePiece:
    """A run of one file's row groups. Rows that a table has deleted are not counted."""

    source: ParquetSource
    row_groups: range
    first_row: int
    n_rows: int
    n_bytes: int

    @property
    def name(self) -> str:
        return self.source.file.name

    @property
    def identity(self) -> str:
        return self.source.identity


@dataclass(frozen=True, slots=True, repr=False)
class FileUnit:
    """A unit of Parquet: part of a large file, or several small ones."""

    pieces: tuple[FilePiece, ...]
    n_rows: int
    key: str  # changes when its rows may have
    csv_types: dict[str, pa.DataType]

    @property
    def partition(self) -> str:
        return self.pieces[0].source.file.partition

    @property
    def scopes(self) -> list[str]:
        return list(dict.fromkeys(piece.source.file.scope for piece in self.pieces))

    def read(self, request: ReadRequest) -> Iterator[pa.RecordBatch]:
        def read_piece(piece: FilePiece) -> Iterator[pa.RecordBatch]:
            batches = read_row_groups(piece.source, piece.row_groups, request)
            typed = partial(typed_columns, types=self.csv_types)
            return map(typed, batches) if piece.source.file.is_text else batches

        return coalesced(chain.from_iterable(map(read_piece, self.pieces)), request.batch_rows)


def split_into_units(
    sources: list[ParquetSource], csv_types: dict[str, pa.DataType], pack_scopes: bool = True
) -> list[FileUnit]:
    """Large files are split between row groups, and the small files of a folder are packed."""

    def folder_of(source: ParquetSource) -> str:
        return source.file.partition if pack_scopes else source.file.scope

    units = []
    for _, members in groupby(sources, folder_of):
        folder = list(members)
        pieces = [piece for source in folder for piece in _split(source)]
        packs = _pack(pieces) if len(folder) > PACK_ABOVE_FILES else ([each] for each in pieces)
        for pack in packs:
            key = digest(
                [(p.name, p.identity, p.source.conversion, p.first_row, p.n_rows) for p in pack]
            )
            units.append(FileUnit(tuple(pack), sum(each.n_rows for each in pack), key, csv_types))
    return units


def scope_versions(units: Sequence[FileUnit]) -> dict[str, str]:
    """For each partition folder, or file outside one, a key that changes when its files do."""
    contents: dict[str, list[str]] = {}
    for piece in (piece for unit in units for piece in unit.pieces):
        contents.setdefault(piece.source.file.scope, []).append(piece.identity)
    return {scope: digest(identities) for scope, identities in contents.items()}


def scope_places(units: Sequence[FileUnit]) -> dict[str, str]:
    """For each file outside partition folders, a hash of its full path."""
    files = (piece.source.file for unit in units if not unit.partition for piece in unit.pieces)
    return {file.scope: digest(file.path) for file in files}


def _split(source: ParquetSource) -> Iterator[FilePiece]:
    start = first_row = n_rows = n_bytes = 0
    for place, (rows, size) in enumerate(source.live_row_groups):
        if n_rows and (n_rows + rows > UNIT_ROWS or n_bytes + size > UNIT_BYTES):
            yield FilePiece(source, range(start, place), first_row, n_rows, n_bytes)
            start = place
            first_row = first_row + n_rows
            n_rows = 0
            n_bytes = 0
        n_rows = n_rows + rows
        n_bytes = n_bytes + size
    yield FilePiece(source, range(start, len(source.row_groups)), first_row, n_rows, n_bytes)


def _pack(pieces: list[FilePiece]) -> Iterator[list[FilePiece]]:
    pack: list[FilePiece] = []
    n_rows = n_bytes = 0
    for piece in pieces:
        # Cuts that depend on the name stay where they are when other files come and go.
        cut = zlib.crc32(piece.name.encode(errors="replace")) % _FILES_PER_PACK == 0
        full = n_rows + piece.n_rows > UNIT_ROWS or n_bytes + piece.n_bytes > UNIT_BYTES
        if pack and (cut or full):
            yield pack
            pack = []
            n_rows = 0
            n_bytes = 0
        pack.append(piece)
        n_rows = n_rows + piece.n_rows
        n_bytes = n_bytes + piece.n_bytes
    yield pack
