"""From reference distances to p-values: ranks, and a fitted tail beyond them.

A curve takes a level, the logarithm of a squared distance, to the log odds of a smaller one. It is
piecewise linear and strictly rising, so p-values fall strictly with distance.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints, spans

LEVEL_LIMIT = 720.0  # beyond the logarithm of any float
_SPACING = 2048.0  # between curves that are laid end to end
_TIED = 1e-7  # levels this close are one value, reached by different roundings
_CELLS = 4096  # of the table that finds knots
_CELLS_PER_UNIT = 512
_BULK_KNOTS = 48
_TAIL_ROWS = 100
_FAR_STEPS = 1.35 ** np.arange(-6, 22)  # in mean excesses
# The tail's hazard is exp(shape x excess). Zero is a power law, and a Gaussian's is about 0.35 from
# the median and less from further out.
_SHAPES = np.linspace(1e-9, 0.9, 13)[:, None]


@dataclass(frozen=True, eq=False)
class Curves:
    """One curve for each pool of strata, laid end to end so that one search serves all."""

    pool: Ints  # (n_strata,)
    levels: Floats
    log_odds: Floats

    @classmethod
    def fitted_to(cls, pool: Ints, references: Sequence[Floats], members: bool) -> Curves:
        """`members` says that the rows to be judged are the reference rows themselves."""
        knots = [_knots(np.sort(reference), members) for reference in references]
        levels = [each + place * _SPACING for place, (each, _) in enumerate(knots)]
        return cls(pool, np.concatenate(levels), np.concatenate([odds for _, odds in knots]))

    def log_odds_at(self, levels: Floats, codes: Ints) -> Floats:
        log_odds = np.empty(len(levels))
        for rows in spans(len(levels)):
            pool = self.pool[codes[rows]] if self._has_pools else np.zeros(1, int)
            within = np.clip(levels[rows], -LEVEL_LIMIT, LEVEL_LIMIT)
            along = within + pool * _SPACING
            if len(levels) < _CELLS:
                knot = self._knots_before(along)
            else:  # a search costs more than all the rest, so a table spares most rows theirs
                with np.errstate(invalid="ignore"):
                    cell = (within * _CELLS_PER_UNIT + _CELLS // 2).astype(np.intp)
                knot = self._knots_by_cell.take(np.clip(cell, 0, _CELLS - 1) + pool * _CELLS)
                unsure = np.flatnonzero(knot < 0)
                knot[unsure] = self._knots_before(along[unsure])
            along -= self.levels.take(knot)
            along *= self._slopes.take(knot)
            np.add(along, self.log_odds.take(knot), out=log_odds[rows])
        return log_odds

    def _knots_before(self, along: Floats) -> Ints:
        return self.levels.searchsorted(along, side="right") - 1

    @cached_property
    def _has_pools(self) -> bool:
        return bool(self.pool.any())

    @cached_property
    def _slopes(self) -> Floats:
        return np.append(np.diff(self.log_odds) / np.diff(self.levels), 0.0)

    @cached_property
    def _knots_by_cell(self) -> Ints:
        """For each pool's cells, the knot before all of the cell, or -1 if there is no one such."""
        starts = (np.arange(_CELLS) - _CELLS // 2) / _CELLS_PER_UNIT
        starts = starts + np.arange(self.pool.max() + 1)[:, None] * _SPACING
        knots = self._knots_before(starts - _TIED)
        knots[knots != self._knots_before(starts + (1 / _CELLS_PER_UNIT + _TIED))] = -1
        knots[:, [0, -1]] = -1
        return knots.ravel()


def _knots(ordered: Floats, members: bool) -> tuple[Floats, Floats]:
    n_rows = len(ordered)
    start = max(n_rows - 1 - min(_TAIL_ROWS, (n_rows + 1) // 2), 0)
    # The tail starts below any tie, and ranks serve where ties leave it too few values.
    tail_is_tied = np.count_nonzero(np.diff(ordered[start:]) > _TIED) < (n_rows - start) // 2
    last = n_rows - 1 if tail_is_tied else start
    odds = np.geomspace(1 / n_rows, (last + 1) / (n_rows - last), _BULK_KNOTS)
    places = np.clip(np.round(odds / (1 + odds) * (n_rows + 1)).astype(int) - 1, 0, last)
    below = np.unique(ordered.searchsorted(ordered[places] - _TIED))
    levels = ordered[below]
    log_p = np.log((n_rows - below) / (n_rows + 1))
    if tail_is_tied:
        step = max((ordered[-1] - np.median(ordered)) / np.log(n_rows + 1), 0.1)
        far = (ordered[-1] + step * _FAR_STEPS, log_p[-1] - _FAR_STEPS)
    else:
        excess, log_share = _tail(ordered[start + 1 :] - ordered[start], members)
        far = (ordered[start] + excess, np.log((n_rows - start) / (n_rows + 1)) + log_share)
    levels = np.concatenate([levels, far[0]])
    log_p = np.minimum.accumulate(np.concatenate([log_p, far[1]]))
    return _spanning(levels, np.log(-np.expm1(log_p)) - log_p)


def _tail(excesses: Floats, members: bool) -> tuple[Floats, Floats]:
    """Excesses over the tail's start, and the log chance that one more row of the tail passes each.

    The chance is averaged over the tail's unknown scale and shape, so it holds for a few rows too.
    """
    unit = excesses.mean()
    seen = excesses / unit
    n_rows = len(seen)
    hazards = np.expm1(_SHAPES * seen) / _SHAPES
    total = hazards.sum(axis=1, keepdims=True)
    log_rates = _SHAPES * seen.sum()

    def log_chance(log_rates: Floats, without: Floats, with_it: Floats, n_rows: int) -> Floats:
        evidence = np.logaddexp.reduce(log_rates - n_rows * np.log(without))
        return np.asarray(np.logaddexp.reduce(log_rates - n_rows * np.log(with_it)) - evidence)

    points = np.append(seen[-1:], seen[-1] + _FAR_STEPS) if members else _FAR_STEPS
    beyond = np.expm1(np.minimum(_SHAPES * points, 600.0)) / _SHAPES
    log_share = log_chance(log_rates, total, total + beyond, n_rows)
    if members and n_rows > 1:  # each is judged by the others
        others = np.maximum(total - hazards, 1e-9 * total)
        own = log_chance(log_rates - _SHAPES * seen, others, total, n_rows - 1)
        points = np.append(seen, points[1:])
        log_share = np.append(own, log_share[1:] + own[-1] - log_share[0])
    return unit * points, log_share


def _spanning(levels: Floats, log_odds: Floats) -> tuple[Floats, Floats]:
    """The knots that rise in both, with straight ends out to any level."""
    rising = (np.diff(levels, prepend=-np.inf) > _TIED) & (np.diff(log_odds, prepend=-np.inf) > 0)
    inside = rising & (np.abs(levels) < LEVEL_LIMIT)
    levels = levels[inside]
    log_odds = log_odds[inside]
    slope = (log_odds[-1] - log_odds[-2]) / (levels[-1] - levels[-2])
    first = log_odds[0] - (LEVEL_LIMIT + levels[0])
    last = log_odds[-1] + slope * (LEVEL_LIMIT - levels[-1])
    return np.r_[-LEVEL_LIMIT, levels, LEVEL_LIMIT], np.r_[first, log_odds, last]
