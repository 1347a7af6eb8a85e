"""Minimum covariance determinant: a search on a sample, then a reweighting over every row."""

from dataclasses import replace
from functools import partial

import numpy as np

from mahalpipe.engine import budget
from mahalpipe.errors import DataError
from mahalpipe.fitting.covariances import pooled_gaussians, require_enough_rows
from mahalpipe.fitting.estimator import Estimate, Estimator
from mahalpipe.fitting.training import Training
from mahalpipe.sources.selection import Selection
from mahalpipe.stats import mcd
from mahalpipe.stats.arrays import Floats, Mask, diagonals, select
from mahalpipe.stats.factor import Factor
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.moments import Moments
from mahalpipe.stats.sampling import repeated
from mahalpipe.stats.tails import chi2_quantile

_REWEIGHTED_SHARE = 0.975


def _estimate(training: Training) -> Estimate:
    resolution = training.resolution
    n_features = len(training.feature_names)
    size = max(20 * n_features, min(50_000, 2_000_000 // n_features))
    sample = training.sample(size)
    values = sample.values.take(repeated(sample.weights, size), axis=1)

    scores, spread = mcd.robust_scores(values)
    moments = training.moments
    with np.errstate(all="ignore"):  # a feature whose scatter overflowed certainly varies
        varying = ~(
            np.sqrt(diagonals(moments.covariance()[0])) <= resolution * np.abs(moments.mean[0])
        )
    if (tied := varying & (spread == 0)).any():
        raise _exact_fit(training, tied, "share one value in")
    # Relations that hold in all ordinary rows lower the rank. Wild rows would only fake some.
    reach = np.abs(scores).max(axis=0)
    ordinary = _gaussian(values[:, reach <= max(1e3, np.median(reach))], resolution)
    require_enough_rows(training, ordinary, MCD)
    rank = int(ordinary.factor.rank[0])

    subset = mcd.best_subset(scores[_independent(ordinary.factor)], training.seed)
    raw = _gaussian(values[:, subset], resolution)
    _require_rank(training, raw, ordinary)
    factor = mcd.consistency_factor(len(subset) / values.shape[1], rank)
    cutoff = factor * chi2_quantile(_REWEIGHTED_SHARE, rank)
    core = training.sweep("Reweighting", partial(_moments_within, raw, cutoff))
    result = Estimate.from_moments(core, resolution)
    _require_rank(training, pooled_gaussians(result), ordinary)
    return replace(
        result, covariance=result.covariance * mcd.consistency_factor(_REWEIGHTED_SHARE, rank)
    )


def _gaussian(values: Floats, resolution: Floats) -> Gaussians:
    return pooled_gaussians(Estimate.from_moments(Moments.from_columns(values), resolution))


def _independent(factor: Factor) -> np.ndarray | slice:
    """As many features as the rank, from which the rest follow."""
    if factor.kept.all():
        return slice(None)
    from scipy.linalg import qr

    pivots = qr(factor.directions[0, factor.kept[0]], mode="r", pivoting=True)[1]
    return np.sort(pivots[: factor.rank[0]])


def _moments_within(raw: Gaussians, cutoff: float, rows: Selection) -> Moments:
    inside = np.flatnonzero(raw.squared_distance(rows.columns) <= cutoff)
    weights = None if rows.weights is None else rows.weights[inside]
    return Moments.from_columns(select(rows.columns, inside), weights)


def _require_rank(training: Training, core: Gaussians, ordinary: Gaussians) -> None:
    if core.factor.rank[0] < ordinary.factor.rank[0]:
        newly_constant = (core.factor.sd[0] == 0) & (ordinary.factor.sd[0] > 0)
        involved = core.factor.dependent_features()[0] | newly_constant
        raise _exact_fit(training, involved, "lie exactly on one line or plane in")


def _exact_fit(training: Training, features: Mask, fault: str) -> DataError:
    return DataError(
        f"`mcd` cannot fit {training.title}: at least half the rows {fault} "
        f"{training.listed_features(features)}, so every other row would be infinitely far away. "
        "Remove those features, leave the repeated rows out with `train.where`, or use "
        "`estimator: sample`."
    )


MCD = Estimator(
    _estimate,
    passes=("sample", "reweight"),
    seeded=True,
    needs_rows=True,
    robust=True,
    driver_bytes=budget.search_bytes,
)
