"""Variances only, which gives the standardised Euclidean distance."""

from dataclasses import replace

import numpy as np

from mahalpipe.fitting.estimators import Estimate, sample_estimate
from mahalpipe.fitting.training import Training


def estimate(training: Training) -> Estimate:
    sample = sample_estimate(training)
    return replace(sample, covariance=sample.covariance * np.eye(sample.mean.shape[1]))
