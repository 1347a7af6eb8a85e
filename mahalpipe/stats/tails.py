"""Upper tails of the laws of a squared distance, and their logarithms far out."""

import math
from collections.abc import Callable
from typing import NamedTuple
lazy from statistics import NormalDist

import numpy as np
lazy from scipy.special import betaln, chdtrc, fdtrc

from mahalpipe.stats.arrays import Floats, Ints, Mask, spans

_UNDERFLOW = 1e-280
_SERIES_TERMS = 80


def chi2_tail(squared: Floats, rank: Ints | int, log: bool = False) -> Floats:
    """P(chi-square with `rank` degrees of freedom >= `squared`), or its natural logarithm."""
    return _by_rank(_chi2_tail, rank, log, squared)


class Studentiser(NamedTuple):
    """Gives squared distances as if from an exact mean, under a covariance that owes nothing to the
    row. Each array has one factor per stratum."""

    new: Floats
    own: Floats
    leverage: Floats

    @classmethod
    @np.errstate(divide="ignore", invalid="ignore")
    def of(
        cls, count: Floats, divisor: Floats, gain: Floats | float = 1, own_gain: Floats | float = 1
    ) -> Studentiser:
        """`count` rows gave the mean, and a fitted row is one part in `divisor` of the covariance.
        The gains multiply the results for new and for fitted rows."""
        spread = np.maximum(1 - 1 / count, 1e-9)
        own = own_gain * (1 - 1 / divisor) / spread
        return cls(gain / (1 + 1 / count), own, 1 / (spread * divisor))

    def __call__(
        self, squared: Floats, codes: Ints, fitted: Mask, most: float = 1 - 2.0**-52
    ) -> Floats:
        """A fitted row's leverage is taken to be at `most` this, so that the result is finite."""
        if not fitted.any():
            return squared * self.new[codes]
        with np.errstate(invalid="ignore"):
            own = squared * self.own[codes] / (1 - np.minimum(squared * self.leverage[codes], most))
        return own if fitted.all() else np.where(fitted, own, squared * self.new[codes])


def hotelling_tail(squared: Floats, rank: Ints | int, dof: Floats, log: bool = False) -> Floats:
    """The law of a studentised distance, under a covariance with `dof` >= `rank`: a scaled F.
    For a fitted row that comes to Wilks' (1963) Beta law."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return _by_rank(_beta_tail, rank, log, squared / dof, (dof - rank + 1) / 2)


def normal_quantile(probability: float) -> float:
    return NormalDist().inv_cdf(probability)


def squared_at(deviations: float | Floats, rank: Ints, dof: Floats) -> Floats:
    """About the squared distance from a known mean that is as rare as a normal score of
    `deviations`, under a covariance with `dof` degrees of freedom (Paulson, 1942)."""
    rank = np.maximum(rank, 1)
    spare = np.maximum(dof - rank + 1, 1 + deviations**2 / 3)  # the formula has a pole below this
    first = 2 / (9 * rank)
    second = 2 / (9 * spare)
    spread = (1 - second) ** 2 * first + (1 - first) ** 2 * second - deviations**2 * first * second
    root = (1 - first) * (1 - second) + deviations * np.sqrt(np.maximum(spread, 0))
    ratio = np.maximum(root / ((1 - second) ** 2 - deviations**2 * second), 1e-3) ** 3
    return rank * ratio * (1 + (rank - 1) / spare)


def _by_rank(tail: Callable[..., Floats], rank: Ints | int, log: bool, *arrays: Floats) -> Floats:
    """The series need one rank at a time. With rank 0, only a broken constraint surprises."""
    ranks = [int(rank)] if np.ndim(rank) == 0 else np.flatnonzero(np.bincount(rank)).tolist()
    with np.errstate(all="ignore"):
        if len(ranks) == 1 and ranks[0] > 0:
            tiles = [
                tail(ranks[0], log, *(a[rows] for a in arrays)) for rows in spans(len(arrays[0]))
            ]
            return np.concatenate(tiles) if tiles else np.zeros(0)
        result = np.where(np.isinf(arrays[0]), 0.0, 1.0)
        result = np.log(result) if log else result
        for each in filter(None, ranks):
            rows = np.flatnonzero(rank == each)
            result[rows] = tail(each, log, *(array[rows] for array in arrays))
        return result


def _chi2_tail(rank: int, log: bool, squared: Floats) -> Floats:
    if rank > 256:
        tail = chdtrc(rank, squared)
    else:
        # For a whole rank the tail is a finite series (Abramowitz and Stegun, 26.4.4 and 26.4.5),
        # several times faster than the general function. Beyond the cap it is zero anyway.
        half = np.minimum(squared * 0.5, 1400.0)
        coefficients = [1 / math.gamma(term + rank % 2 / 2) for term in range(rank // 2, 0, -1)]
        tail = np.full_like(half, coefficients[0] if coefficients else 0.0)
        for coefficient in coefficients[1:]:
            tail *= half
            tail += coefficient
        if rank % 2:
            root = np.sqrt(half)
            tail += _erfc_series(half)
            tail *= root
        decay = np.exp(half * -0.5)  # applied twice: exp(-half) would underflow too soon
        tail *= decay
        tail *= decay
        if rank % 2:
            tail += np.where(root < 2 * math.pi, 2 / (1 + np.exp(root * (4 * math.pi))), 0.0)
        np.minimum(tail, 1.0, out=tail)
    if not log:
        return tail
    far = (tail < _UNDERFLOW) & np.isfinite(squared)
    shape = rank / 2
    half = squared[far] / 2
    series = _series(lambda k: (shape - k) / half)
    tail = np.log(tail)
    tail[far] = (shape - 1) * np.log(half) - half - math.lgamma(shape) + np.log(series)
    return tail


def _erfc_series(square: Floats) -> Floats:
    """S(x^2) in erfc(x) = x exp(-x^2) S + 2 / (1 + exp(4 pi x)), less the last term for x > 2 pi.

    The midpoint rule with a step of 1/2, whose error is below rounding (Hunter and Regan, 1972).
    Importing SciPy for its `erfc` would be a fifth of a small job.
    """
    total = np.zeros_like(square)
    term = np.empty_like(square)
    for node in np.arange(0.25, 6.5, 0.5) ** 2:
        total += np.divide(math.exp(-node) / math.pi, np.add(square, node, out=term), out=term)
    return total


def _beta_tail(rank: int, log: bool, odds: Floats, shape: Floats) -> Floats:
    """I(1 / (1 + odds); shape, rank / 2)."""
    if rank % 2 or rank > 32:
        tail = fdtrc(rank, 2 * shape, odds * (2 * shape / rank))
    else:
        share = 1 / (1 + 1 / odds)
        tail = np.ones_like(odds)
        for term in range(rank // 2 - 1, 0, -1):
            tail *= share * (shape + (term - 1)) / term
            tail += 1
        tail = np.minimum(tail * np.exp(-shape * np.log1p(odds)), 1.0)
    if not log:
        return tail
    far = (tail < _UNDERFLOW) & np.isfinite(odds)
    tail = np.log(tail)
    if far.any():
        a = shape[far]
        b = rank / 2
        odds = odds[far]
        series = _series(lambda k: (b - k) / ((a + k) * odds))
        density = -a * np.log1p(odds) - (b - 1) * np.log1p(1 / odds) - betaln(a, b)
        tail[far] = density - np.log(a) + np.log(series)
    return tail


def _series(step: Callable[[int], Floats]) -> Floats:
    """1 + step(1) + step(1) step(2) + ..., whose terms fall fast where a tail underflows."""
    total = np.ones_like(step(1))
    for k in range(_SERIES_TERMS if total.size else 0, 0, -1):
        total = 1 + step(k) * total
    return total
