"""Counts, means and scatter matrices that merge: the summary behind every fit."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from mahalpipe.stats.arrays import (
    Columns,
    Floats,
    Ints,
    centred,
    outer,
    ratio,
    select,
    spans,
)
from mahalpipe.stats.blocks import Blocks


@dataclass(frozen=True, eq=False)
class Moments:
    """One entry per group or class. A plain fit has one, and an empty entry is all zeros."""

    count: Floats  # (n_groups,), the sum of the weights
    mean: Floats  # (n_groups, n_features)
    scatter: Floats  # (n_groups, n_features, n_features), centred and not yet divided

    @classmethod
    def empty(cls, n_groups: int, n_features: int) -> "Moments":
        shape = (n_groups, n_features, n_features)
        return cls(np.zeros(shape[:1]), np.zeros(shape[:2]), np.zeros(shape))

    @classmethod
    def from_columns(cls, columns: Columns, weights: Floats | None = None) -> "Moments":
        """Summarise rows of one group. Weights must be positive."""
        tiles = [
            _tile_moments(select(columns, rows), None if weights is None else weights[rows])
            for rows in spans(len(columns[0]))
        ]
        return reduce(cls.merge, tiles) if tiles else cls.empty(1, len(columns))

    @classmethod
    def from_groups(
        cls, columns: Columns, codes: Ints, n_groups: int, weights: Floats | None = None
    ) -> "Moments":
        """Summarise the rows with each code from 0 to `n_groups` - 1."""
        if not len(codes):
            return cls.empty(n_groups, len(columns))
        blocks = Blocks(codes, n_groups)
        packed, weight = blocks.pack(columns), blocks.weights(weights)
        first = packed[:, blocks.starts, 0]
        packed -= first[:, blocks.owner, None]
        count = blocks.totals(weight.sum(axis=1))
        offset = blocks.totals(np.einsum("fbr,br->bf", packed, weight)) / count[:, None]
        packed -= offset.T[:, blocks.owner, None]
        packed *= weight if weights is None else np.sqrt(weight)
        tiles = packed.transpose(1, 0, 2)
        scatter = blocks.totals(tiles @ tiles.transpose(0, 2, 1))
        return cls(count, first.T + offset, scatter).placed(blocks.groups, n_groups)

    def merge(self, other: "Moments") -> "Moments":
        """Summarise both sets of rows, entry by entry (Chan, Golub and LeVeque, 1979)."""
        count = self.count + other.count
        share = ratio(other.count, count)
        # Work from the gap between means: raw sums of squares cancel far from zero.
        gap = other.mean - self.mean
        scatter = outer(gap * np.sqrt(self.count * share)[:, None])
        scatter += self.scatter
        scatter += other.scatter
        return Moments(count, self.mean + share[:, None] * gap, scatter)

    def take(self, groups: Ints) -> "Moments":
        return Moments(self.count[groups], self.mean[groups], self.scatter[groups])

    def placed(self, groups: Ints, n_groups: int) -> "Moments":
        """These entries at the given places in a stack of `n_groups`; the rest are empty."""
        if np.array_equal(groups, np.arange(n_groups)):
            return self
        stack = Moments.empty(n_groups, self.mean.shape[1])
        stack.count[groups], stack.mean[groups] = self.count, self.mean
        stack.scatter[groups] = self.scatter
        return stack

    def total(self) -> "Moments":
        """All the groups' rows as one group."""
        if len(self.count) == 1:
            return self
        filled = self.count > 0
        between = Moments.from_columns(self.mean[filled].T, self.count[filled])
        return Moments(between.count, between.mean, between.scatter + self.scatter.sum(axis=0))

    def covariance(self) -> Floats:
        """Divisor n - 1; zeros for an entry with a single row."""
        return ratio(self.scatter, (self.count - 1)[:, None, None])


def _tile_moments(columns: Columns, weights: Floats | None) -> Moments:
    # Averaging differences from the first row keeps a constant column's mean exact.
    first = np.array([column[0] for column in columns], np.float64)
    tile = centred(columns, first)
    weight = np.ones(tile.shape[1]) if weights is None else weights
    count = weight.sum()
    offset = tile @ weight / count
    tile -= offset[:, None]
    if weights is not None:
        tile *= np.sqrt(weights)
    return Moments(np.array([count]), (first + offset)[None], (tile @ tile.T)[None])
