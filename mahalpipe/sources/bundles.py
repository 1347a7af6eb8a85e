"""Many tiny units as one, since a unit's bookkeeping would take longer than its rows."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import pyarrow as pa

from mahalpipe.encoding import digest
from mahalpipe.formats.arrow import text_array
from mahalpipe.formats.files.parquet import ReadRequest, coalesced
from mahalpipe.formats.files.partitions import partition_values
from mahalpipe.sources.batches import Reader
from mahalpipe.sources.units import FilePiece, FileUnit, Unit

_FEWEST_UNITS = 128  # with fewer, each stands alone, so that a new file disturbs no other
_USUAL_MEMBERS = 64
_TINY_ROWS = 1 << 14
_TINY_BYTES = 1 << 21
_MOST_BYTES = 1 << 23
_MOST_ROWS = 1 << 17


@dataclass(frozen=True, eq=False, repr=False)
class Bundle:
    """Neighbouring units, of any partitions. Their partition values come as columns."""

    members: tuple[FileUnit, ...]
    pieces: tuple[FilePiece, ...]
    n_rows: int
    key: str
    partition_keys: tuple[str, ...]  # those that the pass uses
    partition = ""

    @classmethod
    def of(cls, members: Sequence[FileUnit], reader: Reader) -> Bundle:
        pieces = tuple(piece for unit in members for piece in unit.pieces)
        keys = tuple(key for key in partition_values(members[0].partition) if key in reader.used)
        key = digest([(unit.key, unit.partition) for unit in members])
        return cls(tuple(members), pieces, sum(unit.n_rows for unit in members), key, keys)

    def read(self, request: ReadRequest) -> Iterator[pa.RecordBatch]:
        def read_member(unit: FileUnit) -> list[pa.RecordBatch]:
            batches = list(unit.read(request))
            for key in self.partition_keys:
                value = text_array([partition_values(unit.partition)[key]])[0]
                batches = [each.append_column(key, pa.repeat(value, len(each))) for each in batches]
            return batches

        parts = self.pieces[0].source.stored.store.each(read_member, self.members)
        return coalesced(chain.from_iterable(parts), request.batch_rows)


Stored = FileUnit | Bundle  # a unit with a key


def bundled(units: Sequence[Unit], reader: Reader) -> Sequence[Unit]:
    if len(units) <= _FEWEST_UNITS:
        return units
    return [run[0] if len(run) == 1 else Bundle.of(run, reader) for run in _runs(units)]


def _runs(units: Sequence[Any]) -> Iterator[list[Any]]:
    """Cuts that depend on the names stay where they are when other files come and go."""
    run: list[Unit] = []
    room = (0, 0)  # in rows and in bytes
    for unit in units:
        n_bytes = sum(p.n_bytes for p in unit.pieces) if isinstance(unit, FileUnit) else _MOST_BYTES
        is_tiny = unit.n_rows <= _TINY_ROWS and n_bytes <= _TINY_BYTES
        cut = zlib.crc32(unit.pieces[0].name.encode(errors="replace")) % _USUAL_MEMBERS == 0
        if cut or not is_tiny or unit.n_rows > room[0] or n_bytes > room[1]:
            yield from [run] * bool(run)
            run = []
            room = (_MOST_ROWS, _MOST_BYTES) if is_tiny else (0, 0)
        run.append(unit)
        room = (room[0] - unit.n_rows, room[1] - n_bytes)
    yield run
