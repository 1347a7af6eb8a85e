"""Shrinking small strata toward the pooled covariance, as far as the strata resemble each other.

Each stratum's covariance is a scale of its own times a shape. How much scales and shapes vary is
estimated from all the strata (empirical Bayes), and decides how much each borrows.
"""

from typing import NamedTuple

import numpy as np

from mahalpipe.stats.arrays import Floats, diagonals, outer, ratio, spans

ENOUGH_ROWS_PER_FEATURE = 10  # from here on, a stratum has its own sample covariance
_PRIOR_SCALE_VARIANCE = 0.5  # of log variances, before the strata are seen
_SHAPE_ROUNDS = 6


class Sharpness(NamedTuple):
    """How well each covariance is known. For a sample covariance, these are its degrees of freedom,
    the same again, and ones."""

    dof: Floats
    divisor: Floats  # a fitted row is one part in this many of it
    gain: Floats  # multiplies a squared distance before the F law with `dof` applies
    fitted_gain: Floats  # likewise, for a fitted row


class Shrunk(NamedTuple):
    """The covariances of the strata, and the pooled one."""

    covariance: Floats
    pooled: Floats
    sharpness: Sharpness
    borrowed: Floats  # rows' worth of the pooled covariance


def pooled_shape(covariance: Floats, dof: Floats) -> Floats:
    """The pooled covariance, once each stratum is scaled to the same size, so that no loud one
    dominates it."""
    variances = diagonals(covariance)
    informative = dof > 0
    typical = np.median(variances[informative], axis=0)
    typical = np.where(typical > 0, typical, dof @ variances / dof.sum())
    weights = dof
    for _ in range(_SHAPE_ROUNDS):
        size = variances @ ratio(1.0, typical) / np.maximum(np.count_nonzero(typical), 1)
        weights = ratio(dof, size)
        typical = ratio(weights @ variances, dof[size > 0].sum())
    return ratio(np.tensordot(weights, covariance, 1), dof[size > 0].sum())


def shrunk_scales(log_scales: Floats, noise: Floats) -> tuple[Floats, Floats, float]:
    """Log scales drawn toward their common value, the weight of each one's own evidence, and the
    variance between them. `noise` is each one's variance: infinite where nothing is known."""
    known = np.isfinite(noise)
    if not known.any():
        return np.zeros(len(noise)), np.zeros(len(noise)), _PRIOR_SCALE_VARIANCE
    log_scales = np.where(known, log_scales, 0.0)
    between = _PRIOR_SCALE_VARIANCE
    for _ in range(4):
        precision = 1 / (noise + between)
        centre = precision @ log_scales / precision.sum()
        share = precision / precision.sum()
        surplus = ratio((log_scales - centre)[known] ** 2, 1 - share[known]) - noise[known]
        weights = (precision * (1 - share))[known] ** 2
        prior = 0.25 / (_PRIOR_SCALE_VARIANCE + np.median(noise[known])) ** 2
        between = (weights @ surplus + prior * _PRIOR_SCALE_VARIANCE) / (weights.sum() + prior)
        between = max(float(between), 1e-4)
    own = between / (between + noise)
    return centre + own * (log_scales - centre), own, between


def toward_pooled(covariance: Floats, dof: Floats, pooled: Floats, whitener: Floats) -> Shrunk:
    """`whitener` is that of `pooled`, with a row for each direction that it keeps."""
    rank = len(whitener)
    traces, squares = np.empty((2, len(dof)))
    for run in spans(len(dof), (1 << 20) // pooled.size):
        whitened = whitener @ covariance[run] @ whitener.T
        traces[run] = diagonals(whitened).sum(axis=1)
        squares[run] = np.einsum("nij,nij->n", whitened, whitened)
    informative = (dof > 0) & (traces > 0)
    values = np.where(informative, dof * rank, np.nan)
    alike = _rows_worth(ratio(squares, traces**2)[informative], dof[informative], rank)
    # The logarithm of a chi-square over its degrees of freedom has about this mean and variance.
    bias = -1 / values - 1 / (3 * values**2)
    noise = np.nan_to_num(2 / values + 2 / values**2 + 2 / (rank * alike), nan=np.inf)
    log_scales, own, between = shrunk_scales(
        np.log(np.where(informative, traces / rank, 1)) - bias, noise
    )

    borrowed = np.clip(ENOUGH_ROWS_PER_FEATURE * rank - dof, 0, alike)
    total = dof + borrowed
    share = borrowed / total
    result = covariance * (1 - share)[:, None, None]
    result += (share * np.exp(log_scales))[:, None, None] * pooled

    shape_dof = total**2 / (dof + borrowed**2 * (1 / alike + 1 / dof.sum()))
    shape_dof = np.maximum(np.where(borrowed > 0, shape_dof, dof), rank + 1.5)
    scale_variance = between * (1 - own)
    tail_dof = np.maximum(1 / (1 / (shape_dof - rank + 1) + share**2 * scale_variance / 2), 2.5)
    effective = np.where(borrowed > 0, tail_dof + rank - 1, dof)
    gain = (shape_dof - rank + 1) / shape_dof * (tail_dof + rank - 1) / tail_dof
    influence = 1 / total + share * (ratio(own, np.nan_to_num(values)) + 1 / dof.sum())
    # Leaving a row out takes one of the scale's values with each of its features.
    usual_influence = influence + share * (rank - 1) * ratio(own, np.nan_to_num(values))
    fitted_gain = gain * np.maximum(1 - usual_influence, 0.1) / (1 - influence)
    typical = np.exp(np.average(log_scales, weights=dof)) * pooled
    return Shrunk(result, typical, Sharpness(effective, 1 / influence, gain, fitted_gain), borrowed)


def _rows_worth(concentration: Floats, dof: Floats, rank: int) -> float:
    """How many of a stratum's own rows the pooled shape is worth, from how far their shapes stray
    from it beyond chance. `concentration` is tr(S^2) / tr(S)^2, as in John's (1971) test."""
    if rank < 2:
        return 2.0 * ENOUGH_ROWS_PER_FEATURE
    straying = (rank * concentration - 1) * rank / ((rank - 1) * (rank + 2))
    chance = rank / (dof * rank + 2)
    apart = 1 - dof / dof.sum()  # a large stratum is near the pool because it is most of it
    room = apart * (1 - chance * rank / (rank + 2) * (1 + 2 / rank))  # one row has no shape
    prior = 1 / (4 * rank)
    weights = (apart * room / (chance + prior)) ** 2
    surplus = ratio(straying - chance * apart, apart * room)
    weight_of_prior = 1 / (1 / rank + prior) ** 2
    variance = (weights @ surplus + weight_of_prior * prior) / (weights.sum() + weight_of_prior)
    return float(np.clip(1 / max(variance, 1e-9) + rank, rank + 2, 1e4 * rank))


def rounding_floor(covariance: Floats, precision_diagonal: Floats, floors: Floats) -> Floats:
    """The covariance with each variance raised so that, given the other features, it is at least
    its floor. `precision_diagonal` is zero for a constant feature."""
    lacking = np.maximum(floors - ratio(1.0, precision_diagonal), 0.0)
    return covariance + outer(np.sqrt(lacking)) * np.eye(covariance.shape[-1])
