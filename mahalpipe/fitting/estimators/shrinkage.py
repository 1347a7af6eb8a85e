"""Shrinking the correlation matrix toward the identity, with the variances kept."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mahalpipe.fitting.estimator import Estimate, Estimator, sample_estimate
from mahalpipe.fitting.training import Training
from mahalpipe.sources.selection import Selection
from mahalpipe.stats.arrays import Floats, centred, diagonals, ratio, select, spans
from mahalpipe.stats.shrinkage import ledoit_wolf_intensity, oas_intensity, shrunk


@dataclass(frozen=True, eq=False)
class _Sums:
    """Sums over rows."""

    values: Floats  # of |z|^4, one per covariance

    def merge(self, other: _Sums) -> _Sums:
        return _Sums(self.values + other.values)


def _ledoit_wolf(training: Training) -> Estimate:
    sample = sample_estimate(training)
    count = np.append(sample.count, sample.count.sum())[: len(sample.covariance)]
    precision = ratio(1.0, diagonals(sample.covariance) * (sample.dof / count)[:, None])
    sums = training.sweep("Shrinking", partial(_fourth_powers, sample.mean, precision))
    intensity = ledoit_wolf_intensity(sample.covariance, count, sums.values / count)
    return replace(sample, covariance=shrunk(sample.covariance, intensity))


def _fourth_powers(mean: Floats, precision: Floats, rows: Selection) -> _Sums:
    assert rows.codes is not None
    own, pooled = np.empty((2, len(rows)))
    for run in spans(len(rows)):
        codes = rows.codes[run]
        origin = mean[0] if len(mean) == 1 else mean.T.take(codes, axis=1)
        squares = centred(select(rows.columns, run), origin)
        np.square(squares, out=squares)
        pooled[run] = precision[-1] @ squares
        if len(mean) > 1:
            own[run] = np.einsum("fn,nf->n", squares, precision[codes])
    weights = 1.0 if rows.weights is None else rows.weights
    sums = np.bincount(rows.codes, weights * own**2, len(mean)) if len(mean) > 1 else np.zeros(0)
    return _Sums(np.append(sums, (weights * pooled**2).sum()))


def _oas(training: Training) -> Estimate:
    sample = sample_estimate(training)
    intensity = oas_intensity(sample.covariance, sample.dof + 1)
    return replace(sample, covariance=shrunk(sample.covariance, intensity))


LEDOIT_WOLF = Estimator(_ledoit_wolf, passes=("shrink",))
OAS = Estimator(_oas)
