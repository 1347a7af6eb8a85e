"""Moments from rows with gaps, by expectation-maximisation (Dempster, Laird and Rubin, 1977).

The result is unbiased if a gap depends only on values that the row does have.
"""

from collections.abc import Iterator

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints, Mask, diagonals, outer, ratio, spans
from mahalpipe.stats.moments import Moments

_MAX_STEPS = 100
_TOLERANCE = 0.02  # in standard errors
_RIDGE = 1e-10
_WORKING_FLOATS = 1 << 21


def completed(
    complete: Moments, values: Floats, codes: Ints, weights: Floats
) -> tuple[Moments, Floats]:
    """The moments of the `complete` rows together with these, and these with their gaps filled by
    their expected values. A feature that no row has is zero throughout."""
    n_strata, n_features = complete.mean.shape
    missing = ~np.isfinite(values)
    mean, variance = _observed(complete, values, codes, weights)
    unit = np.sqrt(variance.max(axis=0))
    inverse_unit = ratio(1.0, unit)
    covariance: Floats = outer(np.sqrt(variance)) * np.eye(n_features)
    start = covariance
    # Complete rows, where there are enough, show an exact relation that the steps only creep to.
    enough = (complete.count > 3 * n_features)[:, None, None]
    known = (diagonals(complete.scatter) > 0) == (variance > 0)
    covariance = np.where(enough & known.all(axis=1)[:, None, None], complete.covariance(), start)
    mean = np.where(enough[:, 0], complete.mean, mean)
    moments = complete
    for _ in range(_MAX_STEPS):
        standard = covariance * outer(inverse_unit)
        diagonals(standard)[...] += np.where(
            diagonals(standard) > 0, _RIDGE * diagonals(standard), _RIDGE
        )
        deviations = np.where(missing, 0.0, (values - mean[codes].T) * inverse_unit[:, None]).T
        unexplained = _fill(deviations, missing.T, codes, weights, np.linalg.inv(standard))
        filled = np.where(missing, mean[codes].T + (deviations * unit).T, values)
        moments = complete.merge(Moments.of(filled, codes, n_strata, weights))
        varies = outer((variance > 0) * 1.0)
        moments = moments.plus_scatter(unexplained * outer(unit) * varies)
        following = _steadied(moments, start)
        change = np.abs(following - covariance) * outer(ratio(1.0, np.sqrt(diagonals(following))))
        shift = ratio(np.abs(moments.mean - mean), np.sqrt(diagonals(following)))
        errors = np.maximum(change.max(axis=(1, 2)), shift.max(axis=1)) * np.sqrt(
            moments.n_effective
        )
        mean = np.where(moments.count[:, None] > 0, moments.mean, mean)
        covariance = following
        if np.quantile(errors, 0.9) < _TOLERANCE:
            break
    return _with_exact_relations(moments), filled


def _observed(
    complete: Moments, values: Floats, codes: Ints, weights: Floats
) -> tuple[Floats, Floats]:
    """Each feature's mean and variance over the rows that have it. A stratum with next to none
    takes those of all the strata."""
    n_strata = len(complete.count)
    mean, variance = np.empty((2, *complete.mean.shape))
    for feature, column in enumerate(values):
        has = np.isfinite(column)
        own = Moments.of(column[None, has], codes[has], n_strata, weights[has])
        scatter = complete.scatter[:, feature, feature, None, None]
        both = own.merge(Moments(complete.count, complete.mean[:, feature, None], scatter))
        overall = both.total() if both.count.any() else both
        mean[:, feature] = np.where(both.count > 0, both.mean[:, 0], overall.mean[0, 0])
        variance[:, feature] = np.where(
            both.count > 1, both.covariance()[:, 0, 0], overall.covariance()[0, 0, 0]
        )
    return mean, variance


def _steadied(moments: Moments, diagonal: Floats) -> Floats:
    """Covariances to predict with. Too few rows would predict each other perfectly."""
    n_features = moments.mean.shape[1]
    n_rows = moments.n_effective
    borrowed = np.maximum(3 * n_features - n_rows, 0) / 3
    share = (borrowed / np.maximum(borrowed + n_rows, 1))[:, None, None]
    return (1 - share) * moments.covariance() + share * diagonal


def _fill(
    deviations: Floats, missing: Mask, codes: Ints, weights: Floats, precision: Floats
) -> Floats:
    """Put each gap's conditional mean into `deviations` (n_rows, n_features), and give the sum of
    the conditional covariances for each stratum."""
    n_features = deviations.shape[1]
    unexplained = np.zeros(precision.size)
    for rows, gaps in _by_number_of_gaps(missing):
        strata = codes[rows, None]
        pull = np.einsum("nkf,nf->nk", precision[strata, gaps], deviations[rows])
        places = (strata[:, :, None] * n_features + gaps[:, :, None]) * n_features + gaps[:, None]
        block = precision.reshape(-1)[places]
        conditional = 1 / block if gaps.shape[1] == 1 else np.linalg.inv(block)
        deviations[rows[:, None], gaps] = -np.einsum("nkj,nj->nk", conditional, pull)
        conditional *= weights[rows, None, None]
        unexplained += np.bincount(places.ravel(), conditional.ravel(), precision.size)
    return unexplained.reshape(precision.shape)


def _by_number_of_gaps(missing: Mask) -> Iterator[tuple[Ints, Ints]]:
    """Runs of rows with equally many gaps, and the features that each lacks."""
    n_gaps = missing.sum(axis=1)
    for count in np.unique(n_gaps[n_gaps > 0]).tolist():
        chosen = np.flatnonzero(n_gaps == count)
        for run in spans(len(chosen), _WORKING_FLOATS // (count * missing.shape[1])):
            yield chosen[run], np.nonzero(missing[chosen[run]])[1].reshape(-1, count)


def _with_exact_relations(moments: Moments) -> Moments:
    """The ridge leaves a trace of spread along a relation that the rows keep exactly."""
    sd = np.sqrt(diagonals(moments.scatter))
    eigenvalues, vectors = np.linalg.eigh(moments.scatter * outer(ratio(1.0, sd)))
    trace = np.where(eigenvalues < 1e3 * _RIDGE, eigenvalues, 0.0)
    return moments.plus_scatter(
        -(vectors * trace[:, None]) @ vectors.transpose(0, 2, 1) * outer(sd)
    )
