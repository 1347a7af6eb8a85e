"""Keeping wild rows and undeclared no-data codes from shaping a fit."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mahalpipe.fitting.sample import Sample
from mahalpipe.fitting.survey import WILD_EXAMPLES, Survey
from mahalpipe.fitting.training import Training
from mahalpipe.model.fitted import LeftOut
from mahalpipe.model.strata import Strata
from mahalpipe.sources.selection import Fence
from mahalpipe.stats import wild
from mahalpipe.stats.arrays import (
    Floats,
    Mask,
    complete_rows,
    diagonals,
    inner_products,
    ratio,
    squared_lengths,
)
from mahalpipe.stats.factor import Factor
from mahalpipe.stats.no_data import no_data_codes

_JUDGED_FROM_ROWS = 30  # of a stratum in the sample; with fewer, its own rows are drawn
_DRAWN_ROWS = 200
_MOST_STRATA_WITH_AXES = 32
_MOST_FEATURES_WITH_AXES = 300


@dataclass(frozen=True, eq=False)
class Cleaned:
    """The training rows without those that would spoil the fit."""

    training: Training
    sample: Sample  # with its wild rows, which still count in the calibration
    wild: Mask  # which those are
    left_out: LeftOut | None = None

    @classmethod
    def untouched(cls, training: Training) -> Cleaned:
        return cls(training, training.sample, np.zeros(len(training.sample), bool))


@np.errstate(all="ignore")
def cleaned(training: Training) -> Cleaned:
    first = training
    codes = _no_data_codes(training)
    if codes:
        training = _amended(training, first, no_data=codes)
    before = training
    if fence := _fence_on_features(training):
        training = _amended(before, first, fence=fence)
    if wider := _fence_on_axes(training, fence):
        training = _amended(before, first, fence=(fence := wider))
    sample = before.sample
    if training.strata.values != before.strata.values:
        sample = sample.recoded(training.strata.codes_of(before.strata.values))
    outside = np.zeros(len(sample), bool)
    if fence:
        outside = fence.outside(sample.values, training.strata.values, sample.codes)
    survey = training.survey
    if not (codes or survey.n_wild):
        return Cleaned.untouched(first)
    left_out = LeftOut(
        survey.n_wild,
        _bounded_features(training, fence) if fence and survey.n_wild else [],
        list(survey.wild_places),
        codes,
        int(survey.n_missing.sum() - first.survey.n_missing.sum()),
    )
    return Cleaned(training, sample, outside, left_out)


def _no_data_codes(training: Training) -> dict[str, list[float]]:
    sample = training.sample
    found = no_data_codes(sample.values, sample.codes, training.strata.kind == "classes")
    return {name: codes for name, codes in zip(training.feature_names, found, strict=True) if codes}


def _amended(
    training: Training,
    first: Training,
    no_data: dict[str, list[float]] | None = None,
    fence: Fence | None = None,
) -> Training:
    """The training rows with these codes as gaps, or without those beyond this fence."""
    rows = (
        training.rows.selecting(fence=fence) if fence else training.rows.selecting(no_data=no_data)
    )
    sample = training.sample
    values = np.asarray(rows.selector.without_no_data(sample.values))
    n_coded = np.isfinite(sample.values).sum(axis=1) - np.isfinite(values).sum(axis=1)
    sample = replace(sample, values=values)
    if sample.previous is not None:
        features, context = np.split(sample.previous, [len(values)])
        previous = np.vstack([rows.selector.without_no_data(features), context])
        sample = replace(sample, previous=previous)
    outside = np.zeros(len(sample), bool)
    if fence:
        outside = fence.outside(values, training.strata.values, sample.codes)
    kept = sample.take(~outside & np.isfinite(values).any(axis=0))
    tame = training.on_sample(kept).survey
    if sample.is_whole:
        places = rows.describe_places(sample.places[:, outside][:, :WILD_EXAMPLES])
        survey = replace(
            tame,
            n_missing=tame.n_missing + n_coded,
            n_wild=int(outside.sum()),
            wild_places=tuple(places),
        )
    else:
        # Codes and axes leave no sure sign in a unit's variances, so those units are all read.
        judged = bool(fence and not len(fence.axes) and not rows.selector.no_data)
        unaffected = partial(_is_tame, training.strata, fence if judged else None)
        found = training.passes.survey_again(rows, first.rows, unaffected)
        survey = replace(
            found.placed(tame.strata, training.strata.codes_of(found.strata)), sample=kept
        )
    return Training.of(rows, training.passes, survey, training.uses_gaps, training.warnings)


def _is_tame(strata: Strata, fence: Fence | None, survey: Survey) -> bool:
    """Whether a unit's moments show that any rows of it beyond the fence are too few to matter."""
    if fence is None or survey.n_gapped.any():
        return False
    codes = replace(strata, values=fence.strata).codes_of(survey.strata)
    fenced = np.flatnonzero(codes >= 0)
    moments = survey.moments.take(fenced)
    n_features = moments.mean.shape[1]
    low = fence.low[codes[fenced], :n_features]
    high = fence.high[codes[fenced], :n_features]
    reach = 5 * np.sqrt(diagonals(moments.covariance()))
    return bool(
        np.all((moments.mean - reach >= low) & (moments.mean + reach <= high) | np.isinf(low))
    )


def _fence_on_features(training: Training) -> Fence | None:
    n_strata = len(training.strata)
    suspect, variance = _suspects(training)
    if not suspect.any():
        return None
    sample = training.sample
    thin = suspect.any(axis=1) & (np.bincount(sample.codes, minlength=n_strata) < _JUDGED_FROM_ROWS)
    if thin.any() and not sample.is_whole:
        drawn = replace(
            training,
            survey=replace(training.survey, sample=sample.take(complete_rows(sample.values))),
        )
        values, codes, *_ = drawn.draw(np.where(suspect.any(axis=1), float(_DRAWN_ROWS), 0.0))
        sample = replace(sample, values=values, codes=codes)
    low, high = np.full((2, *suspect.shape), [[[-np.inf]], [[np.inf]]])
    members = sample.by_stratum(n_strata)
    for code in np.flatnonzero(suspect.any(axis=1)):
        features = np.flatnonzero(suspect[code])
        values = sample.values[np.ix_(features, members[code])]
        low[code, features], high[code, features] = wild.bounds(values, variance[code, features])
    fenced = np.flatnonzero(np.isfinite(low).any(axis=1))
    strata = tuple(training.strata.values[code] for code in fenced)
    return Fence(strata, low[fenced], high[fenced], np.zeros((0, low.shape[1]))) if strata else None


def _suspects(training: Training) -> tuple[Mask, Floats]:
    """(n_strata, n_features): where wild values may hold most of the variance, and that variance.

    Under a variance so inflated, nearly all the rows seem to huddle at the mean.
    """
    sample = training.sample
    n_strata = len(training.strata)
    moments = training.survey.moments
    variance = np.nan_to_num(diagonals(moments.covariance()), nan=np.inf, posinf=np.inf)
    suspect = np.isinf(variance)
    at = sample.codes if n_strata > 1 else 0
    n_sampled = np.bincount(sample.codes, minlength=n_strata)
    for feature, values in enumerate(sample.values):
        squares = (values - moments.mean[at, feature]) ** 2
        apart = np.bincount(
            sample.codes[squares > 0.56 * variance[at, feature]], minlength=n_strata
        )
        suspect[:, feature] |= apart <= 0.25 * n_sampled
        # A row with a gap is not in the variance, and may be wild all the same.
        if training.survey.n_gapped.any():
            suspect[sample.codes[squares > 80 * variance[at, feature]], feature] = True
    if not sample.is_whole:  # where the sample says little, the other strata must agree
        loud = ~(variance < wild.INFLATION * np.median(variance, axis=0))
        suspect &= loud | (n_sampled >= _JUDGED_FROM_ROWS)[:, None]
    return suspect & ((variance > 0) | (training.survey.n_gapped > 0)[:, None]), variance


def _fence_on_axes(training: Training, fence: Fence | None) -> Fence | None:
    """The fence, with bounds on the combinations of features that a few rows inflate although no
    single feature shows it: those that break a tight correlation."""
    moments = training.survey.moments
    n_strata, n_features = moments.mean.shape
    too_many = n_strata > _MOST_STRATA_WITH_AXES or n_features > _MOST_FEATURES_WITH_AXES
    allowance = wild.MOST_WILD - training.survey.n_wild / training.survey.n_eligible
    if too_many or allowance <= 0 or n_features < 2 or not np.isfinite(moments.scatter).all():
        return None
    sample = training.sample
    sample = sample.take(complete_rows(sample.values)).thinned(
        sample.rate * 16_384 / max(len(sample), 16_384)
    )
    factor = Factor.from_covariance(moments.covariance(), moments.mean, training.resolution)
    found = []
    for code, members in enumerate(sample.by_stratum(n_strata)):
        whitener = factor.whitener[code, factor.kept[code]]
        if len(members) < 5 * n_features + 10 or len(whitener) < 2:
            continue
        values = sample.values.take(members, axis=1)
        whitened = whitener @ (values - moments.mean[code, :, None])
        squared = squared_lengths(whitened)
        core = whitened.compress(squared < np.quantile(squared, 0.95), axis=1)
        if core.shape[1] <= n_features:
            continue
        core -= core.mean(axis=1, keepdims=True)
        variances, vectors = np.linalg.eigh(inner_products(core, core) / core.shape[1])
        # With next to no spread, the core lies on a plane, and the other rows are merely off it.
        axes = vectors.T[(variances < 1 / wild.INFLATION) & (variances > 1e-7)] @ whitener
        if not len(axes):
            continue
        ends = wild.bounds(axes @ values, np.ones(len(axes)), allowance).T
        found += [
            (code, axis, end) for axis, end in zip(axes, ends, strict=True) if np.isfinite(end[0])
        ]
    if not found:
        return None
    shape = (n_strata, n_features + len(found))
    low, high = np.full((2, *shape), [[[-np.inf]], [[np.inf]]])
    if fence:
        codes = training.strata.codes_of(fence.strata)
        low[codes, :n_features] = fence.low
        high[codes, :n_features] = fence.high
    for place, (code, _, bounds) in enumerate(found, n_features):
        low[code, place], high[code, place] = bounds
    return Fence(training.strata.values, low, high, np.array([axis for _, axis, _ in found]))


def _bounded_features(training: Training, fence: Fence) -> list[str]:
    names = training.feature_names
    bounded = np.isfinite(fence.low[:, : len(names)]).any(axis=0)
    sd = np.sqrt(diagonals(training.survey.moments.covariance()).mean(axis=0))
    for loadings in np.abs(fence.axes) * sd:
        bounded |= ratio(loadings, loadings.max()) > 0.3
    return [names[place] for place in np.flatnonzero(bounded)]
