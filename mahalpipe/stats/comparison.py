"""How far apart two Gaussians are."""

from typing import NamedTuple

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints, diagonals, ratio
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.reasons import leading_reasons
from mahalpipe.stats.tails import exact_tail


class Comparison(NamedTuple):
    """The distances and the test between two Gaussians."""

    mahalanobis: float  # between the means, under the pooled covariance
    rank: int
    t_squared: float  # Hotelling's
    p_value: float
    bhattacharyya: float
    shift: Floats  # per feature, in pooled deviations
    share: Floats  # per feature, of the squared distance


def compare(first: Gaussians, second: Gaussians) -> Comparison:
    """Each is a single Gaussian on the same features. A stated one counts as very many rows."""
    counts = np.minimum([first.count[0], second.count[0]], 1e15)
    dof = np.array([counts.sum() - 2])
    resolution = np.maximum(first.resolution, second.resolution)
    both = np.concatenate([first.covariance, second.covariance])

    def blend(weights: Floats) -> Gaussians:
        covariance = np.tensordot(weights / weights.sum(), both, 1)[None]
        return Gaussians(first.mean, covariance, first.count, dof, resolution, resolution)

    pooled = blend(counts - 1)
    halfway = blend(np.ones(2))
    other = second.mean.T
    squared = pooled.squared_distance(other)
    rank = int(pooled.factor.rank[0])
    t_squared, p_value = _hotelling(squared, counts[:1], counts[1:], rank, dof)

    unit = halfway.factor.sd[0]
    bhattacharyya = np.inf
    if first.factor.rank[0] == second.factor.rank[0] == halfway.factor.rank[0]:
        volumes = [each.factor.log_determinant(unit)[0] for each in (halfway, first, second)]
        spread = max(volumes[0] - (volumes[1] + volumes[2]) / 2, 0.0)
        bhattacharyya = halfway.squared_distance(other)[0] / 8 + spread / 2

    reasons = leading_reasons(pooled, other, np.zeros(1, int), len(other))
    share = reasons.share[0][np.argsort(reasons.feature[0])]
    shift = ratio((second.mean - first.mean)[0], np.sqrt(diagonals(pooled.covariance[0])))
    return Comparison(
        float(np.sqrt(squared[0])),
        rank,
        float(t_squared[0]),
        float(p_value[0]),
        float(bhattacharyya),
        shift,
        share,
    )


def compare_groups(
    first: Gaussians, codes: Ints, means: Floats, counts: Floats
) -> tuple[Floats, Floats, Ints]:
    """For later `means` of the groups `codes`, each under its covariance in `first`: the distance,
    its p-value, and the features that moved most."""
    squared = first.squared_distance(means.T, codes)
    entries = first.entries(codes)
    rank = first.factor.rank[entries]
    p_values = _hotelling(squared, first.count[codes], counts, rank, first.dof[entries])[1]
    return np.sqrt(squared), p_values, leading_reasons(first, means.T, codes).feature


def _hotelling(
    squared: Floats, first: Floats, second: Floats, rank: Ints | int, dof: Floats
) -> tuple[Floats, Floats]:
    """T^2 and its p-value, for means of `first` and `second` rows.

    T^2 has the law of a new row's distance from a mean that is known exactly.
    """
    t_squared = squared * first * second / (first + second)
    known = np.full(len(squared), 1e18)
    new = np.zeros(len(squared), bool)
    return t_squared, np.where(dof >= rank, exact_tail(t_squared, rank, known, dof, new), np.nan)
