"""Rows of many groups arranged in equal blocks, so that one matmul serves every group."""

import numpy as np

from mahalpipe.stats.arrays import Columns, Floats, Ints, scratch


class Blocks:
    """Each group fills one or more whole blocks; spare slots repeat the group's first row."""

    def __init__(self, codes: Ints, n_groups: int) -> None:
        counts = np.bincount(codes, minlength=n_groups)
        self.groups = np.flatnonzero(counts)  # the groups that have rows
        counts = counts[self.groups]
        # Half the mean group wastes a quarter of the slots; longer blocks gain nothing.
        self.width = int(np.clip(len(codes) // (2 * len(counts)), 4, 512))
        if counts.max() <= min(3 * self.width, 512):  # groups of one size take a block each
            self.width = int(counts.max())
        per_group = -(-counts // self.width)
        self.starts = np.cumsum(per_group) - per_group  # each group's first block
        self.owner = np.repeat(np.arange(len(counts)), per_group)  # by block, into `groups`
        self.codes = self.groups[self.owner]  # by block

        # NumPy sorts 16-bit keys by radix, in linear time.
        keys = codes.astype(np.uint16) if n_groups <= 1 << 16 else codes
        order = np.argsort(keys, kind="stable")
        firsts = (np.cumsum(counts) - counts)[self.owner, None]
        depths = (np.arange(len(self.owner)) - self.starts[self.owner]) * self.width
        places = depths[:, None] + np.arange(self.width)  # within the group
        self._used = places < counts[self.owner, None]
        places *= self._used
        places += firsts
        self._rows = order.take(places.reshape(-1), mode="clip")
        self._n_rows = len(codes)

    def pack(self, columns: Columns) -> Floats:
        """(n_features, n_blocks, width), in a scratch buffer."""
        packed = scratch("packed", len(columns), len(self._rows))
        for column, out in zip(columns, packed, strict=True):
            column[::8].max()  # reading it in order brings it into the cache several times faster
            np.take(column.astype(np.float64, copy=False), self._rows, out=out, mode="clip")
        return packed.reshape(len(columns), -1, self.width)

    def weights(self, weights: Floats | None) -> Floats:
        """(n_blocks, width): each row's weight, and zero in the spare slots."""
        return self._used * (
            1.0 if weights is None else weights[self._rows].reshape(-1, self.width)
        )

    def totals(self, per_block: Floats) -> Floats:
        """Sum the first axis over each group's blocks."""
        if len(per_block) == len(self.starts):
            return per_block
        totals = per_block[self.starts]
        counts = np.diff(self.starts, append=len(per_block))
        # One step per block of the longest group: `add.reduceat` is slow on stacked matrices.
        if counts.max() > len(counts):
            return np.add.reduceat(per_block, self.starts)
        for depth in range(1, counts.max()):
            deeper = np.flatnonzero(counts > depth)
            totals[deeper] += per_block[self.starts[deeper] + depth]
        return totals

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """(n_blocks, width) back to one value per row, in the rows' own order."""
        values = np.empty(self._n_rows, packed.dtype)
        values[self._rows] = packed.reshape(-1)
        return values
