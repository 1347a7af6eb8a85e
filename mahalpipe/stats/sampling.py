"""Seeded choices of rows that do not depend on how the rows are split into work."""

import hashlib
import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from mahalpipe.stats.arrays import Columns, Floats, Ints, spans

Bits = NDArray[np.uint64]

_BLOCK_ROWS = 1024


def stream(*names: object) -> int:
    """Where the row numbers of one file, for one purpose and seed, start in the hash sequence."""
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest(), "little")


def uniform(start: int, rows: Ints) -> Floats:
    """A fixed number in [0, 1) per row number: SplitMix64 (Steele, Lea and Flood, 2014)."""
    state = rows.astype(np.uint64)
    state *= np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(start)
    return _as_share(_mixed(state))


def _mixed(state: Bits) -> Bits:
    """In place."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    return state


def _as_share(state: Bits) -> Floats:
    return np.multiply((state >> np.uint64(11)).view(np.int64), 2.0**-53, dtype=np.float64)


def row_hashes(columns: Columns, salts: Sequence[int]) -> Bits:
    """64 bits per row from its values alone, whatever their type. Each column has its own salt."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for rows in spans(len(hashes)):
        for column, salt in zip(columns, salts, strict=True):
            values = np.add(column[rows], 0.0, dtype=np.float64)  # which also makes -0.0 zero
            values[np.isnan(values)] = np.nan
            hashes[rows] += salted(values.view(np.uint64), salt)
    return _mixed(hashes)


def salted(bits: Bits, salt: int) -> Bits:
    """Hashes that can be added up over columns."""
    return _mixed(bits ^ np.uint64(salt))


def uniform_by_value(columns: Columns, salts: Sequence[int]) -> Floats:
    """A fixed number in [0, 1) per row, the same for rows that are equal."""
    return _as_share(row_hashes(columns, salts))


@cache
def _shuffle() -> Ints:
    return np.argsort(uniform(0, np.arange(_BLOCK_ROWS)))


def least_priorities(start: int, first: int, stop: int, rate: float) -> tuple[Ints, Floats]:
    """The row numbers from `first` to `stop` whose priority is below `rate`, and those priorities.

    A row's priority is a fixed, uniform number: its place in a shuffle of its block, which each
    block turns by a random amount. So the work is in proportion to the rows that are drawn.
    """
    blocks = np.arange(first // _BLOCK_ROWS, -(-stop // _BLOCK_ROWS))[:, None]
    turn, fraction = np.divmod(uniform(start, blocks) * _BLOCK_ROWS, 1.0)
    places = np.arange(math.ceil(min(rate, 1.0) * _BLOCK_ROWS))
    rows = blocks * _BLOCK_ROWS + (_shuffle()[places] + turn.astype(int)) % _BLOCK_ROWS
    priorities = (places + fraction) / _BLOCK_ROWS
    drawn = (priorities < rate) & (rows >= first) & (rows < stop)
    order = np.argsort(rows[drawn])
    return rows[drawn][order], priorities[drawn][order]


def repeated(weights: Floats, size: float) -> Ints:
    """About `size` row numbers, each repeated in proportion to its weight."""
    counts = np.diff(np.floor(np.cumsum(weights) * (size / weights.sum()) + 0.5), prepend=0)
    return np.repeat(np.arange(len(weights)), counts.astype(int))
