"""Rows of many series in time order, and their moving averages."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mahalpipe.stats.arrays import Floats, Ints, Mask

_BLOCK = 32
_FLOOR = -7.0  # keeps a row at the very mean from dragging the average down
_CEILING = 10.0  # keeps one glitch from holding the average up for long


@dataclass(frozen=True, eq=False)
class Order:
    """Some rows, series by series and then by time. Ties keep their places."""

    rows: Ints
    starts: Ints  # where in `rows` each series begins
    codes: Ints  # of each series

    @classmethod
    def of(cls, codes: Ints, times: Floats) -> Order:
        # NumPy sorts 16-bit keys by radix, in linear time.
        rows = np.argsort(codes.astype(np.min_scalar_type(codes.max(initial=0))), kind="stable")
        counts = np.bincount(codes)
        present = np.flatnonzero(counts)
        order = cls(rows, (np.cumsum(counts) - counts)[present], present)
        if (times[1:] >= times[:-1]).all():
            return order
        goes_back = np.diff(times[rows]) < 0
        goes_back[order.starts[1:] - 1] = False
        return (
            cls(np.lexsort((times, codes)), order.starts, order.codes) if goes_back.any() else order
        )

    @cached_property
    def lengths(self) -> Ints:
        return np.diff(self.starts, append=len(self.rows))

    @property
    def lasts(self) -> Ints:
        """Where in `rows` each series ends."""
        return self.starts + self.lengths - 1

    @cached_property
    def depths(self) -> Ints:
        """For each of `rows`, how many of its series come before it."""
        return np.arange(len(self.rows)) - self.starts.repeat(self.lengths)

    def recoded(self, codes: Ints) -> Order:
        """With each series' code replaced by its entry of `codes`."""
        order = Order(self.rows, self.starts, codes[self.codes])
        vars(order)["depths"] = self.depths
        return order

    def only(self, kept: Mask) -> Order:
        among = kept[self.rows]
        codes = self.codes.repeat(self.lengths)[among]
        starts = np.flatnonzero(np.diff(codes, prepend=-1))
        return Order(self.rows[among], starts, codes[starts])

    def previous(self, values: NDArray[Any], before: Floats | float) -> NDArray[Any]:
        """For values (..., n_rows), those of the row before. `before` precedes each series."""
        earlier = np.empty(len(self.rows), np.intp)
        earlier[self.rows] = np.roll(self.rows, 1)
        found = values.take(earlier, axis=-1)
        found[..., self.rows[self.starts]] = before
        return found

    def averaged(self, values: Floats, before: Floats | float, weight: float) -> Floats:
        """The exponential moving average of each series, from `before`. NaN for other rows."""
        # One filter runs through all the series, and each is then cleared of the one before.
        running = _filtered(weight * values[self.rows], 1 - weight)
        surplus = before - np.where(self.starts > 0, running[self.starts - 1], 0.0)
        decay = _powers(1 - weight, np.arange(1, self.lengths.max(initial=0) + 1))
        running += surplus.repeat(self.lengths) * decay[self.depths]
        found = np.full(len(values), np.nan)
        found[self.rows] = running
        return found


def _filtered(values: Floats, decay: float) -> Floats:
    """y[i] = values[i] + decay y[i - 1], by a product within blocks and recursion between them."""
    blocks = np.append(values, np.zeros(-len(values) % _BLOCK)).reshape(-1, _BLOCK)
    lags = np.arange(_BLOCK) - np.arange(_BLOCK)[:, None]
    within = blocks @ np.triu(_powers(decay, np.abs(lags)))
    if len(within) > 1:
        ends = _filtered(within[:-1, -1], decay**_BLOCK)
        within[1:] += ends[:, None] * _powers(decay, np.arange(1, _BLOCK + 1))
    return within.reshape(-1)[: len(values)]


@np.errstate(under="ignore")
def _powers(base: float, exponents: Ints) -> Floats:
    powers = np.float64(base) ** exponents
    return np.where(powers < 1e-30, 0.0, powers)  # subnormal numbers are slow


def bounded(levels: Floats) -> Floats:
    """Log squared distances over their 1% point, as they enter a moving average."""
    return np.clip(levels, _FLOOR, _CEILING)


@np.errstate(all="ignore")
def chance_of_count(count: Floats, trials: Floats, share: float) -> Floats:
    """Chernoff's bound on the chance of so many, where `share` of the trials are expected."""
    found = count / trials
    divergence = found * np.log(found / share)
    divergence += np.where(found < 1, (1 - found) * np.log((1 - found) / (1 - share)), 0.0)
    return np.where(found > share, np.exp(-trials * divergence), 1.0)
