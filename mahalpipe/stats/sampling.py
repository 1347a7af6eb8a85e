"""Seeded choices of rows that do not depend on how the rows are split into work."""

import hashlib

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints


def stream(*names: object) -> int:
    """Where the row numbers of one file, for one purpose and seed, start in the hash sequence."""
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest(), "little")


def uniform(start: int, rows: Ints) -> Floats:
    """A fixed number in [0, 1) per row number: SplitMix64 (Steele, Lea and Flood, 2014)."""
    state = rows.astype(np.uint64)
    state *= np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(start)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    state >>= np.uint64(11)
    return np.multiply(state.view(np.int64), 2.0**-53, dtype=np.float64)


def repeated(weights: Floats, limit: int) -> Ints:
    """Row numbers repeated in proportion to the weights: exactly, if whole ones sum to `limit`
    or less."""
    total = weights.sum()
    scale = min(max(total, len(weights)), max(limit, len(weights))) / total
    counts = np.diff(np.floor(np.cumsum(weights) * scale + 0.5), prepend=0)
    return np.repeat(np.arange(len(weights)), counts.astype(int))
