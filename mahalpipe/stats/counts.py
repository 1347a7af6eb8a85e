"""Sparse counts of whole numbers: histograms, rows per group and confusion matrices."""

from dataclasses import dataclass

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class Counts:
    """How often each whole number occurs."""

    values: Ints  # ascending
    counts: Ints

    @classmethod
    def empty(cls) -> Counts:
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int64))

    @classmethod
    def repeated(cls, value: int, times: int) -> Counts:
        return cls(np.array([value]), np.array([times])) if times else cls.empty()

    @classmethod
    def of(cls, values: Ints) -> Counts:
        """The values must span a range that fits in memory."""
        if not len(values):
            return cls.empty()
        least = int(values.min())
        if least == values.max():  # the usual case for notes and codes, and `bincount`'s slowest
            return cls.repeated(least, len(values))
        counts = np.bincount(values - least if least else values)
        found = np.flatnonzero(counts)
        return cls(found + least, counts[found])

    def merge(self, other: Counts) -> Counts:
        if not len(self.values) or not len(other.values):
            return self if len(self.values) else other
        if len(self.values) == len(other.values) and (self.values == other.values).all():
            return Counts(self.values, self.counts + other.counts)
        values, places = np.unique(np.concatenate([self.values, other.values]), return_inverse=True)
        counts = np.zeros(len(values), np.int64)
        counts[places[: len(self.values)]] = self.counts
        counts[places[len(self.values) :]] += other.counts
        return Counts(values, counts)

    def dense(self, length: int) -> Ints:
        counts = np.zeros(length, np.int64)
        counts[self.values] = self.counts
        return counts


def log_bins(values: Floats, bits: int) -> Ints:
    """A positive float's leading bits are a logarithmic scale, with 2**bits bins per doubling."""
    return values.view(np.int64) >> (52 - bits)


def bin_edges(bins: Ints, bits: int) -> Floats:
    """The lower edge of each."""
    return (bins.astype(np.int64) << (52 - bits)).view(np.float64)
