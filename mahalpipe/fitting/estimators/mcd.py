"""Minimum covariance determinant: a search on a sample of each stratum, then a reweighting."""

from dataclasses import replace
from functools import partial

import numpy as np

from mahalpipe.engine import budget
from mahalpipe.fitting.estimator import Estimate, Estimator
from mahalpipe.fitting.estimators.auto import supported
from mahalpipe.fitting.training import Draw, Training
from mahalpipe.sources.selection import Selection
from mahalpipe.stats import mcd
from mahalpipe.stats.arrays import Floats, Ints, diagonals, select, spans
from mahalpipe.stats.factor import Factor
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.moments import Moments
from mahalpipe.stats.sampling import repeated
from mahalpipe.stats.tails import normal_quantile, squared_at

_SEARCHED_ROWS = 50_000
_SEARCHED_VALUES = 2_000_000
_FEWEST_ROWS_PER_FEATURE = 20
_PLENTY_PER_FEATURE = 2_000
_STACK_VALUES = 1 << 19


def _estimate(training: Training) -> Estimate:
    count = training.moments.count
    n_strata = len(count)
    n_features = len(training.feature_names)
    budget_rows = min(_SEARCHED_ROWS, _SEARCHED_VALUES // n_features)
    size = max(_FEWEST_ROWS_PER_FEATURE * n_features, budget_rows // n_strata)
    drawn = training.draw(np.full(n_strata, float(size)))
    rank = _rank(drawn, training.resolution)
    rows, spread, ridge, tail, edge = _cores(drawn, n_strata, size, rank, training.seed)
    moments = Moments.of(drawn.values.take(rows, axis=1), drawn.codes[rows], n_strata)
    gain = np.array([mcd.consistency_factor(1 - each, rank) for each in tail.tolist()])
    weights = drawn.weights
    n_drawn = np.bincount(drawn.codes, minlength=n_strata)
    if n_drawn.min() >= _PLENTY_PER_FEATURE * n_features and not training.is_weighted:
        share = n_drawn / count  # more rows would tell next to nothing
        moments = Moments(
            moments.count / share, moments.mean, moments.scatter / share[:, None, None]
        )
    elif (
        (drawn.chances < 1).any() or (weights % 1).any() or weights.sum() > max(size, len(weights))
    ):
        covariance = moments.covariance() * gain[:, None, None]
        diagonals(covariance)[...] += ridge * spread**2
        exact = np.zeros(n_features)
        core = Gaussians(moments.mean, covariance, count, moments.count - 1, exact, exact)
        deviations = np.array([normal_quantile(1 - max(each, 1e-12)) for each in tail.tolist()])
        cutoff = squared_at(deviations, np.array([rank]), moments.count - 1)
        cutoff = np.where(tail > 0, np.maximum(cutoff, edge), np.inf)
        moments = training.sweep("Reweighting", partial(_moments_within, core, cutoff))
    moments = replace(moments, scatter=moments.scatter * gain[:, None, None])
    return _without_ties(training, supported(training, moments), spread)


def _rank(drawn: Draw, resolution: Floats) -> int:
    """Less any relations that hold in all ordinary rows. Wild rows would only fake some."""
    values = drawn.values[
        :, :: -(-len(drawn.codes) // (_FEWEST_ROWS_PER_FEATURE * len(resolution) + 1000))
    ]
    reach = np.abs(mcd.robust_scores(values)[0]).max(axis=0)
    ordinary = Moments.from_columns(values[:, reach <= np.maximum(1e3, np.median(reach))])
    return max(
        int(Factor.from_covariance(ordinary.covariance(), ordinary.mean, resolution).rank[0]), 1
    )


def _cores(
    drawn: Draw, n_strata: int, size: int, rank: int, seed: int
) -> tuple[Ints, Floats, Floats, Floats, Floats]:
    """The rows of every stratum's core, each stratum's robust deviations and ridges, and its core's
    `tail` and `edge`. Strata of about one size are searched together."""
    n_features = len(drawn.values)
    order = np.argsort(drawn.codes, kind="stable")
    members = np.split(order, np.cumsum(np.bincount(drawn.codes, minlength=n_strata))[:-1])
    by_size: dict[int, list[int]] = {}
    for code, rows in enumerate(members):
        weights = drawn.weights[rows]
        if len(rows) and weights.min() < weights.max():
            n_rows = float(np.clip(weights.sum(), len(rows), size))
            members[code] = rows = rows[repeated(weights, n_rows)]
        whole = len(rows) and drawn.chances[rows].min() == 1
        # A drawn stratum may as well lose a few rows, if that lets it share a search.
        by_size.setdefault(len(rows) if whole else _round_down(len(rows)), []).append(code)
    cores = []
    spread = np.zeros((n_strata, n_features))
    ridge = np.zeros((n_strata, n_features))
    tail = np.zeros(n_strata)
    edge = np.zeros(n_strata)
    for n_rows, codes in by_size.items():
        for run in spans(len(codes) * bool(n_rows), _STACK_VALUES // max(n_rows * n_features, 1)):
            rows = np.array(
                [
                    members[code][np.linspace(0, len(members[code]) - 1, n_rows).astype(int)]
                    for code in codes[run]
                ]
            )
            scores, spread[codes[run]] = mcd.robust_scores(drawn.values[:, rows].transpose(1, 0, 2))
            if n_rows > n_features + 2:
                scores = np.ascontiguousarray(scores)
                ridge[codes[run]] = own = mcd.ridges(scores)
                core = mcd.core_of(scores, mcd.best_subset(scores, seed, own), own, rank)
                tail[codes[run]] = core.tail
                edge[codes[run]] = core.edge
                rows = rows[core.members]
            cores.append(rows.ravel())
    return np.sort(np.concatenate(cores)), spread, ridge, tail, edge


def _round_down(n_rows: int) -> int:
    """To four binary digits."""
    spare = max(n_rows.bit_length() - 4, 0)
    return n_rows >> spare << spare


def _moments_within(core: Gaussians, cutoff: Floats, rows: Selection) -> Moments:
    inside = np.flatnonzero(core.squared_distance(rows.columns, rows.codes) <= cutoff[rows.codes])
    weights = None if rows.weights is None else rows.weights[inside]
    return Moments.of(select(rows.columns, inside), rows.codes[inside], len(cutoff), weights)


def _without_ties(training: Training, estimate: Estimate, spread: Floats) -> Estimate:
    """Where the core is constant or on a plane and the other rows are not, the ridge keeps those
    rows at a finite distance. A relation that all the rows keep stays exact."""
    n_matrices = len(estimate.covariance)
    spread = np.vstack([spread, np.median(spread, axis=0)])[:n_matrices]
    mean = np.vstack([estimate.mean, np.abs(estimate.mean).max(axis=0)])[:n_matrices]
    core = Gaussians(
        mean,
        estimate.covariance,
        estimate.count,
        estimate.dof,
        estimate.resolution,
        estimate.resolution,
    )
    if core.constraints is None:
        return estimate
    sample = training.filled_sample
    broken = core.measure(sample.values, sample.codes)[1]
    tied = np.bincount(sample.codes[broken], minlength=n_matrices) > 0
    tied[-1] = tied.any()
    covariance = estimate.covariance.copy()
    diagonals(covariance)[tied] += mcd.RIDGE * spread[tied] ** 2
    return replace(estimate, covariance=covariance)


MCD = Estimator(
    _estimate,
    passes=("reweight",),
    seeded=True,
    exact_law=True,
    needs_rows=True,
    robust=True,
    driver_bytes=budget.search_bytes,
)
