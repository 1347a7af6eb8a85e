"""Rows that a table has deleted from a file without rewriting it."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mahalpipe.encoding import digest
from mahalpipe.formats.arrow import filtered
from mahalpipe.stats.arrays import Ints, Mask


@dataclass(frozen=True, slots=True, repr=False)
class Deleted:
    """A set of row numbers, small enough to go with each task."""

    bitmap: bytes  # compressed
    end: int  # one past the last of them

    @classmethod
    def of(cls, positions: Ints, others: Deleted | None = None) -> Deleted | None:
        if not len(positions):
            return others
        end = max(int(positions.max()) + 1, others.end if others else 0)
        mask = _unpacked(others._bits(), 0, end) if others else np.zeros(end, bool)
        mask[positions] = True
        return cls(zlib.compress(np.packbits(mask).tobytes(), 1), end)

    def _bits(self) -> bytes:
        return zlib.decompress(self.bitmap)

    @property
    def key(self) -> str:
        return digest(self._bits())

    def counts(self, sizes: list[int]) -> tuple[int, ...]:
        """In each of the file's row groups, which have these numbers of rows."""
        bits = self._bits()
        starts = np.cumsum([0, *sizes]).tolist()
        return tuple(
            int(np.count_nonzero(_unpacked(bits, start, size)))
            for start, size in zip(starts, sizes, strict=False)
        )

    def removed_from(
        self, batches: Iterator[pa.RecordBatch], start: int
    ) -> Iterator[pa.RecordBatch]:
        """The batches are consecutive, from row `start` of the file."""
        bits = self._bits()

        def live(batch: pa.RecordBatch) -> pa.RecordBatch:
            nonlocal start
            gone = _unpacked(bits, start, len(batch))
            start += len(batch)
            if not batch.num_columns:
                return batch.slice(0, len(batch) - int(gone.sum()))
            return filtered(batch, ~gone) if gone.any() else batch

        return map(live, batches)


def _unpacked(bits: bytes, start: int, length: int) -> Mask:
    first, offset = divmod(start, 8)
    n_bytes = (offset + length + 7) // 8
    packed = np.frombuffer(bits[first : first + n_bytes].ljust(n_bytes, b"\0"), np.uint8)
    return np.unpackbits(packed)[offset : offset + length].view(bool)
