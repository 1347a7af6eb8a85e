"""Fitting what context and the row before explain, and taking it out of the training rows."""

from dataclasses import replace

import numpy as np

from mahalpipe.errors import DataError, JobError, nearest
from mahalpipe.fitting.sample import Sample
from mahalpipe.fitting.training import Training
from mahalpipe.model.spec import FitSpec
from mahalpipe.stats import adjustment as adjustments
from mahalpipe.stats.adjustment import Adjustment
from mahalpipe.stats.arrays import Floats, Mask, complete_rows

_FEWEST_ROWS = 5  # for each column of context, and for the persistence


def stated_wandering(spec: FitSpec, names: tuple[str, ...]) -> Mask | None:
    """None if the data is to decide."""
    stated = spec.time.wandering if spec.time else []
    if stated == "auto":
        return None
    if unknown := next((name for name in stated if name not in names), None):
        raise JobError(f"`time.wandering` names `{unknown}`, no feature. {nearest(unknown, names)}")
    return np.isin(names, stated)[None]


def fit_adjustment(training: Training, wandering: Mask | None) -> Adjustment:
    """`wandering` is (n_strata or 1, n_features), or None to find it."""
    sample = training.filled_sample
    context = _context(sample)
    known = np.asarray(np.isfinite(context).all(axis=0))
    if not known.any():
        raise DataError(f"No training row of {training.title} has all of `context`. Check it.")
    sample = sample.take(known)
    context = _context(sample)
    n_strata, n_features = training.moments.mean.shape
    members = sample.by_stratum(n_strata)
    usable = [
        (code, rows)
        for code, rows in enumerate(members)
        if len(rows) >= _FEWEST_ROWS * max(len(context), 1)
    ]
    width = adjustments.n_knots_for(max(map(len, members)), len(context))
    # A stratum with too few rows has no effects, and the range of them all.
    knots = np.empty((n_strata, len(context), width))
    knots[:] = context.max(axis=1)[:, None]
    knots[:, :, 0] = context.min(axis=1)
    effects = np.zeros((*knots.shape, n_features))
    for code, rows in usable if len(context) else ():
        knots[code], effects[code] = adjustments.context_effects(
            sample.values[:, rows], context[:, rows], sample.weights[rows], width
        )
    mean = training.moments.mean
    found = Adjustment(knots, effects, mean, np.zeros(mean.shape))
    if sample.previous is None:
        return found

    def departures(values: Floats, context: Floats) -> Floats:
        return values - found.of_context(context, sample.codes) - mean[sample.codes].T

    now = departures(sample.values, context)
    before = departures(*np.split(sample.previous, [n_features]))
    persistence = np.zeros(mean.shape)
    for code, rows in usable:
        chosen = (
            adjustments.wanders(now[:, rows])
            if wandering is None
            else wandering[code % len(wandering)]
        )
        persistence[code] = chosen * adjustments.persistence(now[:, rows], before[:, rows])
    return replace(found, persistence=persistence)


def _context(sample: Sample) -> Floats:
    return np.zeros((0, len(sample))) if sample.context is None else sample.context


def adjusted_values(sample: Sample, adjustment: Adjustment | None) -> Floats:
    if adjustment is None:
        return sample.values
    return adjustment.applied(sample.values, _context(sample), sample.previous, sample.codes)


def adjusted(training: Training, adjustment: Adjustment) -> Training:
    """The sample's adjusted rows. A stratum that the sample lacks was not adjusted, and keeps its
    moments."""
    sample = training.sample
    values = adjusted_values(sample, adjustment)
    usable = np.asarray(np.isfinite(values).any(axis=0))
    if sample.previous is not None and (whole := complete_rows(values)).any():
        usable[whole] = adjustments.is_tame(
            values[:, whole] - adjustment.mean[sample.codes[whole]].T
        )
    found = training.on_sample(replace(sample, values=values).take(usable))
    moments = found.survey.moments
    lacking = np.flatnonzero(np.bincount(found.sample.codes, minlength=len(moments.count)) == 0)
    kept = training.survey.moments.take(lacking).placed(lacking, len(moments.count))
    survey = replace(found.survey, moments=moments.merge(kept))
    return replace(found, survey=survey, warnings=training.warnings, readings=sample.values)
