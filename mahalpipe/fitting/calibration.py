"""Finding out which law the training rows' distances follow, fitted and held out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mahalpipe.errors import UserError
from mahalpipe.fitting.adjusting import adjusted_values
from mahalpipe.fitting.cleaning import Cleaned
from mahalpipe.fitting.estimators.mixture import FITTED_ROWS
from mahalpipe.fitting.sample import Sample
from mahalpipe.fitting.training import Training
from mahalpipe.model.distances import measure, under_mixture
from mahalpipe.model.law import (
    EXACT_BELOW_ROWS_PER_FEATURE,
    Calibration,
    GaussianLaw,
    Trend,
    fingerprints,
)
from mahalpipe.model.scores import Scores
from mahalpipe.stats import reference
from mahalpipe.stats.adjustment import Adjustment
from mahalpipe.stats.arrays import Floats, Ints, Mask, ratio
from mahalpipe.stats.curves import Curves
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.mixture import Mixture
from mahalpipe.stats.pooling import Sharpness, shrunk_scales
from mahalpipe.stats.rounding import rare_answers
from mahalpipe.stats.sampling import repeated
from mahalpipe.stats.series import Order, bounded

_POOL_ROWS = 1_000  # a stratum with this many reference rows has a curve of its own
_PLENTY_PER_FEATURE = 200  # from here on, fitted rows lie as far out as new ones
_CONVINCING_ROWS = 2_000  # enough to accept a law that no theory vouches for
_MOST_REFITTED_STRATA = 256
_ORDER_ROWS = 8_192
_LEVEL_FLOOR = -50.0


@dataclass(frozen=True, eq=False)
class Measurer:
    """A fit, as far as the calibration needs to know it."""

    gaussians: Gaussians
    sharpness: Sharpness | None  # None if the size of the fit tells nothing of its law
    trusted: bool  # Gaussian rows would follow the exact law, so it stands unless shown wrong
    own_scales: bool = True  # each stratum's covariance follows its own spread
    robust: bool = False
    mixture: Mixture | None = None
    adjustment: Adjustment | None = None

    def scores(self, rows: Sample) -> Scores:
        values = adjusted_values(rows, self.adjustment)
        scores = measure(self.gaussians, values, rows.codes, partial=True)
        return under_mixture(self.mixture, values, scores)

    @property
    def law(self) -> GaussianLaw:
        gaussians = self.gaussians
        small = gaussians.count < EXACT_BELOW_ROWS_PER_FEATURE * gaussians.mean.shape[1]
        return GaussianLaw.of(gaussians, small & (self.sharpness is not None), self.sharpness)


class Reference(NamedTuple):
    """Rows whose distances stand for those of ordinary rows."""

    levels: Floats
    p_values: Floats  # under the Gaussian law
    codes: Ints
    weights: Floats
    broken: Mask
    says_yes: Mask  # in a yes/no feature that seldom does, so it is no contamination
    when: Floats  # (n_rows, 2), as in a sample in time order

    @classmethod
    def of(
        cls, law: GaussianLaw, scores: Scores, fitted: Mask, rows: Sample, *leverage: float
    ) -> Reference:
        levels = np.clip(law.levels(scores, fitted, *leverage), _LEVEL_FLOOR, 600.0)
        broken = np.zeros(len(levels), bool) if scores.broken is None else scores.broken
        weights = rows.weights
        when = np.zeros((len(rows), 0)) if rows.when is None else rows.when.T
        p_values = law.tail(scores, fitted, log=False)
        whole = cls(
            levels, p_values, scores.codes, weights, broken, rare_answers(rows.values), when
        )
        informative = law.count[scores.codes] > np.where(fitted, weights, 0)
        return whole.take(informative & ~np.isnan(levels) & (np.asarray(scores.rank) > 0))

    @classmethod
    def joined(cls, parts: list[Reference]) -> Reference:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: Ints | Mask) -> Reference:
        arrays: Any = (each[rows] for each in self)
        return self if rows.dtype == bool and rows.all() else Reference(*arrays)

    def unweighted(self) -> Reference:
        """As many rows of equal weight as would tell as much."""
        weights = self.weights
        if not len(weights) or weights.min() == weights.max():
            return self
        return self.take(repeated(weights, weights.sum() ** 2 / (weights @ weights)))


@np.errstate(all="ignore")
def calibrate(
    rows: Cleaned,
    fit: Measurer,
    refit: Callable[[Training], Measurer] | None,
    smoothing: float = 1.0,
) -> Calibration | None:
    """`refit` makes the same fit on other rows; a stated model has none. None if there are too few
    rows to learn anything from."""
    law = fit.law
    sample = rows.sample
    scores = fit.scores(sample)
    own = Reference.of(law, scores, np.full(len(sample), refit is not None), sample)
    if len(own.levels) < 2:
        return None
    in_order = refit is not None and _follows_order(rows.training.sample, fit.gaussians)
    held_out = None
    if refit and (in_order or _flatters_itself(rows, fit, scores)):
        held_out = _held_out(rows, fit, refit, in_order)
    elif refit and law.exact.any():
        fitted = np.ones(len(sample), bool)
        left_out = Reference.of(law, scores, fitted, sample, 1 - 1e-6)
        held_out = None if np.array_equal(left_out.levels, own.levels) else left_out
    new = (held_out or own).unweighted()

    log_scale = None if fit.own_scales or len(law.count) == 1 else _log_scales(new, len(law.count))
    own_pools = _Pools.of(own, fit, log_scale)
    new_pools = _Pools.of(new, fit, log_scale) if new is not own else own_pools
    holds, reason = _verdict(fit, own_pools, new_pools, log_scale, in_order)
    if holds and own.says_yes.any():
        holds = False
        reason = "a yes/no feature has a rare answer, which no Gaussian allows for"
    few = min(map(len, own_pools.levels)) < _CONVINCING_ROWS
    apart = refit is not None and (new is not own or few)
    calibration = Calibration(
        law,
        holds,
        reason,
        new_pools.curves(members=False),
        own_pools.curves(members=True) if apart else None,
        log_scale,
        break_share=float(new.broken.mean()),
        n_rows=len(new.levels),
    )
    if smoothing < 1:
        trend = _trend(held_out or own, own if apart else None, fit, log_scale, smoothing)
        calibration = replace(calibration, trend=trend)
    if refit and (sample.is_whole or fit.mixture or fit.adjustment) and (apart or law.exact.any()):
        return replace(calibration, fingerprints=np.unique(fingerprints(scores)).tobytes())
    return calibration


def _trend(
    new: Reference, own: Reference | None, fit: Measurer, log_scale: Floats | None, smoothing: float
) -> Trend:
    """The curves of the moving average, from the runs of neighbours among the reference rows."""
    count = fit.gaussians.count
    start = float(np.median(bounded(new.levels)))

    def curves(rows: Reference) -> Curves:
        if np.count_nonzero(in_run := np.isfinite(rows.when[:, 1])) > 2:
            rows = rows.take(in_run)
        levels = rows.levels if log_scale is None else rows.levels - log_scale[rows.codes]
        order = Order.of(np.unique(rows.when[:, 1], return_inverse=True)[1], rows.when[:, 0])
        averages = order.averaged(bounded(levels), start, smoothing)
        # Until it has forgotten its start, an average varies less.
        settled = order.rows[order.depths >= min(1 / smoothing, np.median(order.depths) // 4)]
        # Neighbouring averages tell the same, so the tail must not take them for more evidence.
        settled = settled[:: max(min(round(1 / smoothing), len(settled) // 20), 1)]
        averages = averages[settled]
        codes = rows.codes[settled]
        pool = _pools(np.bincount(codes, minlength=len(count)), count)
        pools = (averages[pool[codes] == each] for each in range(pool.max() + 1))
        ordinary = [each[~reference.beyond_gulf(each, fit.robust)] for each in pools]
        return Curves.fitted_to(pool, ordinary, members=False)

    return Trend(start, curves(new), curves(own) if own else None)


def _of_new_rows(fit: Measurer, rows: Sample) -> Reference:
    return Reference.of(fit.law, fit.scores(rows), np.zeros(len(rows), bool), rows)


def _follows_order(sample: Sample, gaussians: Gaussians) -> bool:
    """Whether neighbouring rows of a stratum are alike, as in a time series."""
    step = -(-len(sample) // _ORDER_ROWS)
    if len(gaussians.mean) == 1:  # runs of neighbours, from all over
        rows = np.flatnonzero(np.arange(len(sample)) // 64 % step == 0)
    else:
        rows = np.flatnonzero(sample.codes % min(step, len(gaussians.mean)) == 0)
        rows = rows[np.argsort(sample.codes[rows], kind="stable")][: 4 * _ORDER_ROWS]
    codes = sample.codes[rows]
    deviations = np.nan_to_num(
        sample.values.take(rows, axis=1) - gaussians.mean[codes].T, posinf=0, neginf=0
    )
    standard = ratio(deviations, gaussians.factor.sd[gaussians.entries(codes)].T)
    if gaussians.shared and len(standard) <= 64:  # a slow direction can hide behind noisy ones
        standard = np.vstack([standard, gaussians.factor.whitener[0] @ deviations])
    standard = ratio(
        standard,
        np.median(np.abs(standard), axis=1, keepdims=True) * 1.5
        + 0.1 * standard.std(axis=1, keepdims=True),
    )
    alike = len(rows) > 10 and reference.follows_order(standard, codes[1:] == codes[:-1])
    return alike and not reference.is_sorted_by_value(sample.values.take(rows, axis=1))


def _flatters_itself(rows: Cleaned, fit: Measurer, scores: Scores) -> bool:
    """Whether new rows would lie otherwise than the fitted ones, once the law has allowed for the
    size of the fit."""
    training = rows.training
    n_features = len(training.feature_names)
    if fit.adjustment:
        return True
    if fit.mixture:
        sizes = np.bincount(scores.codes, minlength=len(training.strata))
        return bool(sizes.min() < 10 * FITTED_ROWS or fit.gaussians.constraints)
    alone = scores.squared > 0.99 * (fit.gaussians.count[scores.codes] - 2)
    # A row that alone gives a direction its spread would break a constraint if it were held out.
    if fit.gaussians.constraints is not None or (
        (alone & ~rows.wild).any() and len(fit.gaussians.count) == 1
    ):
        return True
    plenty = np.median(training.moments.n_effective) >= _PLENTY_PER_FEATURE * n_features
    return not (fit.trusted or plenty)


def _held_out(
    rows: Cleaned, whole: Measurer, refit: Callable[[Training], Measurer], in_order: bool
) -> Reference | None:
    """Each stratum's rows in contiguous blocks, each measured by a fit on the other blocks."""
    training = rows.training
    sample = rows.sample
    wild = rows.wild
    n_strata = len(training.strata)
    n_features = len(training.feature_names)
    sizes = np.bincount(sample.codes, minlength=n_strata)
    usable = np.flatnonzero(sizes >= (2 if sample.is_whole else 2 * n_features + 10))
    if not len(usable):
        return None
    if n_strata > _MOST_REFITTED_STRATA or len(usable) < n_strata:
        most = max(_MOST_REFITTED_STRATA, int(16 * _POOL_ROWS / sizes[usable].mean()))
        usable = usable[:: -(-len(usable) // most)]
        codes = np.full(n_strata, -1)
        codes[usable] = np.arange(len(usable))
        wild = wild[codes[sample.codes] >= 0]
        sample = sample.recoded(codes)
        values = tuple(training.strata.values[code] for code in usable)
        training = replace(training, strata=replace(training.strata, values=values))
    few = np.median(sizes[usable]) < 20 * n_features and n_features <= 256
    n_blocks = 10 if few and not in_order else 5
    block = np.empty(len(sample), int)
    for code, members in enumerate(sample.by_stratum(len(usable))):
        block[members] = (np.arange(len(members)) * n_blocks // len(members) + code) % n_blocks
    parts = []
    for number in np.unique(block):
        try:
            fit = refit(training.on_sample(sample.take((block != number) & ~wild)))
        except UserError:  # too few rows are left
            continue
        found = _of_new_rows(fit, sample.take(block == number))
        codes = usable[found.codes]
        levels = found.levels
        if fit.sharpness is None and not fit.mixture:
            # more rows mean less shrinkage, and so longer distances
            levels = levels + np.log(_stretch(whole, codes) / _stretch(fit, found.codes))
        parts.append(found._replace(codes=codes, levels=levels))
    return Reference.joined(parts) if sum(len(part.levels) for part in parts) > 1 else None


def _stretch(fit: Measurer, codes: Ints) -> Floats:
    """The squared distance that white noise would have from each of these strata, on average."""
    factor = fit.gaussians.factor
    return ratio(1.0, factor.eigenvalues * factor.kept).sum(axis=1)[fit.gaussians.entries(codes)]


def _log_scales(rows: Reference, n_strata: int) -> Floats:
    """How far out each stratum's rows lie, beside the others'."""
    low, high = np.quantile(rows.levels, [0.02, 0.98])
    levels = np.clip(rows.levels, low - 2, high + 2)
    counts = np.bincount(rows.codes, minlength=n_strata)
    means = ratio(np.bincount(rows.codes, levels, n_strata), counts)
    within = ((levels - means[rows.codes]) ** 2).sum() / max(
        len(levels) - np.count_nonzero(counts), 1
    )
    scales = shrunk_scales(means, np.where(counts > 0, ratio(within + 1e-9, counts), np.inf))[0]
    return scales - np.average(scales, weights=counts)


@dataclass(frozen=True, eq=False)
class _Pools:
    """Reference rows in pools: a large stratum alone, and smaller ones with others of their
    size."""

    pool: Ints  # (n_strata,)
    levels: list[Floats]  # without contamination
    p_values: list[Floats]

    @classmethod
    def of(cls, rows: Reference, fit: Measurer, log_scale: Floats | None) -> _Pools:
        count = fit.gaussians.count
        rank = int(fit.gaussians.factor.rank.max())
        pool = _pools(np.bincount(rows.codes, minlength=len(count)), count)
        levels = rows.levels if log_scale is None else rows.levels - log_scale[rows.codes]
        members = [pool[rows.codes] == each for each in range(pool.max() + 1)]
        ordinary = [
            levels[each][
                rows.says_yes[each] | ~reference.standing_clear(levels[each], rank, fit.robust)
            ]
            for each in members
        ]
        return cls(pool, ordinary, [rows.p_values[each] for each in members])

    def curves(self, members: bool) -> Curves:
        return Curves.fitted_to(self.pool, self.levels, members)

    def follow_the_law(self) -> bool:
        return all(reference.is_uniform(each, len(self.p_values)) for each in self.p_values)


def _pools(n_rows: Ints, count: Floats) -> Ints:
    pool = np.zeros(len(count), np.intp)
    order = np.argsort(count, kind="stable")
    small = order[n_rows[order] < _POOL_ROWS]
    large = order[n_rows[order] >= _POOL_ROWS]
    ends = np.cumsum(n_rows[small])
    start = n_pools = 0
    while (
        start < len(small) and ends[-1] - (done := ends[start] - n_rows[small[start]]) >= _POOL_ROWS
    ):
        filled = ends.searchsorted(done + _POOL_ROWS) + 1
        stop = max(filled, count[small].searchsorted(2 * count[small[start]]))
        pool[small[start:]] = n_pools  # what is left over stays with the last
        start = int(stop)
        n_pools += 1
    pool[large] = n_pools + np.arange(len(large))
    return pool


def _verdict(
    fit: Measurer, own: _Pools, new: _Pools, log_scale: Floats | None, in_order: bool
) -> tuple[bool, str]:
    """Whether the Gaussian law holds, and why, in words that follow "because"."""
    if fit.mixture:
        return False, "a mixture's density has no exact law"
    p_values = np.concatenate(own.p_values)
    if log_scale is not None and np.abs(log_scale).max() > 0.15:
        return False, "the groups or classes differ in spread under one covariance"
    if not fit.trusted and len(p_values) < _CONVINCING_ROWS:
        return False, "this fit has no exact law, and too few rows to show that one holds"
    if not own.follow_the_law():
        return False, (
            "the Gaussian law would flag "
            f"{np.mean(p_values < 0.01):.1%} of the training rows at alpha 0.01"
        )
    if new is not own and not new.follow_the_law():
        cause = "neighbouring training rows are alike, and " * in_order
        return False, (
            f"{cause}the Gaussian law would flag "
            f"{np.mean(np.concatenate(new.p_values) < 0.01):.1%} of held-out rows at alpha 0.01"
        )
    if len(p_values) < reference.TESTABLE_ROWS:
        return True, "there are too few training rows to tell that they are not Gaussian"
    return True, "the training distances are those of Gaussian rows"
