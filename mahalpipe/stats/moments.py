"""Counts, means and scatter matrices that merge: the summary behind every fit."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from mahalpipe.stats.arrays import (
    Columns,
    Floats,
    Ints,
    centred,
    diagonals,
    inner_products,
    outer,
    ratio,
    select,
    stacked,
    sums_by,
    tiles,
)
from mahalpipe.stats.blocks import Blocks

_ORIGIN_ROWS = 128


@dataclass(frozen=True, eq=False)
class Moments:
    """One entry per group or class. A plain fit has one, and an empty entry is all zeros."""

    count: Floats  # (n_groups,), the sum of the weights
    mean: Floats  # (n_groups, n_features)
    scatter: Floats  # (n_groups, n_features, n_features), centred and not yet divided
    squared_weight: Floats | None = None  # (n_groups,): their sum, unless every weight is one

    @classmethod
    def empty(cls, n_groups: int, n_features: int) -> Moments:
        shape = (n_groups, n_features, n_features)
        return cls(np.zeros(shape[:1]), np.zeros(shape[:2]), np.zeros(shape))

    @classmethod
    def from_columns(cls, columns: Columns, weights: Floats | None = None) -> Moments:
        """Summarise rows of one group. Weights must be positive."""
        n_features = len(columns)
        n_rows = len(columns[0])
        if not n_rows:
            return cls.empty(1, n_features)
        origin = _origin(columns, weights)
        roots = None if weights is None else np.sqrt(weights)
        sums = np.zeros(n_features)
        products = np.zeros((n_features, n_features))
        for rows in tiles(columns):
            tile = centred(select(columns, rows), origin)
            if roots is not None:
                tile *= roots[rows]
            sums += inner_products(tile, np.ones(tile.shape[1]) if roots is None else roots[rows])
            products += inner_products(tile, tile)
        count = float(n_rows if weights is None else weights.sum())
        products -= count * outer(offset := sums / count)
        squared_weight = None if weights is None else np.array([weights @ weights])
        return cls(np.array([count]), (origin + offset)[None], products[None], squared_weight)

    @classmethod
    def from_groups(
        cls, columns: Columns, codes: Ints, n_groups: int, weights: Floats | None = None
    ) -> Moments:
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

    @classmethod
    def of(
        cls, columns: Columns, codes: Ints | None, n_groups: int, weights: Floats | None = None
    ) -> Moments:
        if codes is None or n_groups == 1:
            return cls.from_columns(columns, weights)
        return cls.from_groups(columns, codes, n_groups, weights)

    @property
    def _squares(self) -> Floats:
        return self.count if self.squared_weight is None else self.squared_weight

    @property
    def n_effective(self) -> Floats:
        """As many rows of equal weight would tell as much (Kish, 1965)."""
        return self.count if self.squared_weight is None else ratio(self.count**2, self._squares)

    def plus_scatter(self, scatter: Floats) -> Moments:
        return replace(self, scatter=self.scatter + scatter)

    def merge(self, other: Moments) -> Moments:
        """Summarise both sets of rows, entry by entry (Chan, Golub and LeVeque, 1979)."""
        count = self.count + other.count
        share = ratio(other.count, count)
        # Work from the gap between means: raw sums of squares cancel far from zero.
        gap = other.mean - self.mean
        scatter = outer(gap * np.sqrt(self.count * share)[:, None])
        scatter += self.scatter
        scatter += other.scatter
        weighted = self.squared_weight is not None or other.squared_weight is not None
        squared_weight = self._squares + other._squares if weighted else None
        return Moments(count, self.mean + share[:, None] * gap, scatter, squared_weight)

    def take(self, groups: Ints) -> Moments:
        squared_weight = None if self.squared_weight is None else self.squared_weight[groups]
        return Moments(self.count[groups], self.mean[groups], self.scatter[groups], squared_weight)

    def placed(self, groups: Ints, n_groups: int) -> Moments:
        """These entries at the given places in a stack of `n_groups`; the rest are empty."""
        if np.array_equal(groups, np.arange(n_groups)):
            return self
        stack = Moments.empty(n_groups, self.mean.shape[1])
        stack.count[groups] = self.count
        stack.mean[groups] = self.mean
        stack.scatter[groups] = self.scatter
        if self.squared_weight is None:
            return stack
        return replace(stack, squared_weight=sums_by(groups, self.squared_weight, n_groups))

    def total(self) -> Moments:
        """All the groups' rows as one group."""
        if len(self.count) == 1:
            return self
        filled = self.count > 0
        between = Moments.from_columns(self.mean[filled].T, self.count[filled])
        scatter = between.scatter + self.scatter.sum(axis=0)
        squared_weight = None if self.squared_weight is None else self._squares.sum(keepdims=True)
        return Moments(between.count, between.mean, scatter, squared_weight)

    def covariance(self) -> Floats:
        """Divisor n - 1; zeros for an entry with a single row."""
        return ratio(self.scatter, (self.count - 1)[:, None, None])


def _origin(columns: Columns, weights: Floats | None) -> Floats:
    """The mean of a few rows, spread evenly by weight. That is near enough to the mean of all for
    sums about it not to cancel."""
    rows: slice | Ints = slice(None, None, max(len(columns[0]) // _ORIGIN_ROWS, 1))
    if weights is not None:
        ends = np.cumsum(weights)
        rows = ends.searchsorted((np.arange(_ORIGIN_ROWS) + 0.5) / _ORIGIN_ROWS * ends[-1])
    few = stacked(select(columns, rows))
    # Differences from the first row keep a constant column's mean exact.
    return few[:, 0] + (few - few[:, :1]).sum(axis=1) / few.shape[1]


def _group_moments(columns: Columns, codes: Ints, n_groups: int, weights: Floats | None) -> Moments:
    blocks = Blocks(codes, n_groups)
    packed = blocks.pack(columns)
    weight = blocks.weights(weights)
    first = packed[:, blocks.starts, 0]
    packed -= first[:, blocks.owner, None]
    by_block = packed.transpose(1, 0, 2)
    count = blocks.totals(weight.sum(axis=1))
    offset = blocks.totals((by_block @ weight[:, :, None])[:, :, 0]) / count[:, None]
    if weights is None:  # the spare slots are zero
        scatter = blocks.totals(by_block @ by_block.transpose(0, 2, 1))
        shift = outer(offset * np.sqrt(count)[:, None])
        scatter -= shift
    # Sums about a first row that lies far out would cancel.
    if weights is not None or not (diagonals(shift) <= 30 * diagonals(scatter)).all():
        packed -= offset.T[:, blocks.owner, None]
        packed *= np.sqrt(weight)
        scatter = blocks.totals(by_block @ by_block.transpose(0, 2, 1))
    squared_weight = None if weights is None else blocks.totals((weight**2).sum(axis=1))
    return Moments(count, first.T + offset, scatter, squared_weight).placed(blocks.groups, n_groups)
