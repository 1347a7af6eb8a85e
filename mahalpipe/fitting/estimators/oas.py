"""Oracle approximating shrinkage of the correlation matrix."""

from dataclasses import replace

from mahalpipe.fitting.estimators import Estimate, sample_estimate
from mahalpipe.fitting.training import Training
from mahalpipe.stats.shrinkage import oas_intensity, shrunk


def estimate(training: Training) -> Estimate:
    sample = sample_estimate(training)
    intensity = oas_intensity(sample.covariance, sample.dof + 1)
    return replace(sample, covariance=shrunk(sample.covariance, intensity))
