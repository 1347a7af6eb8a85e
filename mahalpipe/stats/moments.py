"""Counts, means and scatter matrices that merge: the summary behind every fit."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from mahalpipe.stats.arrays import (
    Columns,
    Floats,
    Ints,
    centred,
    inner_products,
    outer,
    ratio,
    select,
    stacked,
    tiles,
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
        parts = [
            _tile_moments(select(columns, rows), None if weights is None else weights[rows])
            for rows in tiles(columns)
        ]
        return reduce(cls.merge, parts) if parts else cls.empty(1, len(columns))

    @classmethod
    def from_groups(
        cls, columns: Columns, codes: Ints, n_groups: int, weights: Floats | None = None
    ) -> "Moments":
        """Summarise the rows with each code from 0 to `n_groups` - 1."""
        parts = [
            _group_moments(
                select(columns, rows),
                codes[rows],
                n_groups,
                None if weights is None else weights[rows],
            )
            for rows in tiles(columns, n_groups)
        ]
        return reduce(cls.merge, parts) if parts else cls.empty(n_groups, len(columns))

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
    # The origin is the mean of a few rows. That is near enough for the correction below not to
    # cancel, and taking differences from the first row keeps a constant column's mean exact.
    step = 1 if weights is not None else max(len(columns[0]) // 64, 1)
    few = stacked(select(columns, slice(None, None, step)))
    shares = np.ones(few.shape[1]) if weights is None else weights
    origin = few[:, 0] + (few - few[:, :1]) @ shares / shares.sum()
    tile = centred(columns, origin)
    root = np.ones(tile.shape[1]) if weights is None else np.sqrt(weights)
    if weights is not None:
        tile *= root
    count = float(tile.shape[1] if weights is None else weights.sum())
    offset = inner_products(tile, root) / count
    scatter = inner_products(tile, tile) - count * outer(offset)
    return Moments(np.array([count]), (origin + offset)[None], scatter[None])


def _group_moments(columns: Columns, codes: Ints, n_groups: int, weights: Floats | None) -> Moments:
    blocks = Blocks(codes, n_groups)
    packed, weight = blocks.pack(columns), blocks.weights(weights)
    first = packed[:, blocks.starts, 0]
    packed -= first[:, blocks.owner, None]
    by_block = packed.transpose(1, 0, 2)
    count = blocks.totals(weight.sum(axis=1))
    offset = blocks.totals((by_block @ weight[:, :, None])[:, :, 0]) / count[:, None]
    packed -= offset.T[:, blocks.owner, None]
    packed *= weight if weights is None else np.sqrt(weight)
    scatter = blocks.totals(by_block @ by_block.transpose(0, 2, 1))
    return Moments(count, first.T + offset, scatter).placed(blocks.groups, n_groups)
