"""The sample covariance, regularised only where the rows cannot support it."""

from dataclasses import replace

import numpy as np

from mahalpipe.fitting.estimator import Estimate, Estimator
from mahalpipe.fitting.training import Training
from mahalpipe.stats import pooling
from mahalpipe.stats.arrays import Floats, diagonals
from mahalpipe.stats.factor import Factor, correlation
from mahalpipe.stats.moments import Moments
from mahalpipe.stats.rounding import YES_OR_NO
from mahalpipe.stats.shrinkage import oas_intensity, shrunk


def supported(training: Training, moments: Moments) -> Estimate:
    """The covariances of these moments: shrunk where rows are few, and no sharper than coarse
    readings allow."""
    estimate = Estimate.from_moments(moments, training.resolution)
    covariance = estimate.covariance
    dof = np.maximum(np.minimum(moments.count, moments.n_effective) - 1, 0)
    if not dof.any():
        return estimate
    magnitude = np.abs(moments.mean).max(axis=0, keepdims=True)
    pooled, regularised = _with_enough_rows(covariance[-1], dof.sum())
    estimate = replace(estimate, regularised=regularised)
    n_varying = np.count_nonzero(diagonals(pooled))
    if len(dof) > 1 and n_varying and dof.min() < pooling.ENOUGH_ROWS_PER_FEATURE * n_varying:
        shape = _with_enough_rows(pooling.pooled_shape(covariance[:-1], dof), dof.sum())[0]
        factor = Factor.from_covariance(
            shape[None],
            magnitude * np.sqrt(np.trace(shape) / np.trace(pooled)),
            training.resolution,
        )
        if factor.rank[0]:
            found = pooling.toward_pooled(
                covariance[:-1], dof, shape, factor.whitener[0, factor.kept[0]]
            )
            covariance = np.concatenate([found.covariance, pooled[None]])
            estimate = replace(estimate, sharpness=found.sharpness, small=found.borrowed > dof)
    elif regularised:
        covariance = np.concatenate([covariance[:-1], pooled[None]])
    return replace(estimate, covariance=_no_sharper_than_readings(training, covariance, magnitude))


def _with_enough_rows(covariance: Floats, dof: float) -> tuple[Floats, bool]:
    """Correlations are shrunk below two rows for each direction that varies, and fully so at
    one."""
    if dof >= 2 * len(covariance):
        return covariance, False
    rank = np.count_nonzero(np.linalg.eigvalsh(correlation(covariance)) > 1e-10)
    if not (need := np.clip(2 - dof / np.maximum(rank, 1), 0, 1)):
        return covariance, False
    intensity = np.maximum(oas_intensity(covariance[None], np.array([dof + 1])), 0.01)
    return shrunk(covariance[None], need * intensity)[0], True


def _no_sharper_than_readings(training: Training, covariance: Floats, magnitude: Floats) -> Floats:
    steps = training.steps
    if not steps.any():
        return covariance
    factor = Factor.from_covariance(covariance, magnitude, training.resolution)
    # Rounding cannot add more variance than a feature has, as a rare yes shows.
    variance = diagonals(training.moments.total().covariance()[0])
    if training.readings is not None:
        variance = np.fmax(variance, training.readings.var(axis=1))
    floors = np.minimum(steps**2 / 12, variance)
    floors = np.where((steps == YES_OR_NO) & (factor.sd > 0), 0.0, floors)
    return pooling.rounding_floor(covariance, (factor.whitener**2).sum(axis=1), floors)


def _estimate(training: Training) -> Estimate:
    return supported(training, training.moments)


AUTO = Estimator(_estimate, exact_law=True, cleans=True)
