"""The identity matrix, which gives the Euclidean distance."""

from dataclasses import replace

import numpy as np

from mahalpipe.fitting.estimators import Estimate, sample_estimate
from mahalpipe.fitting.training import Training


def estimate(training: Training) -> Estimate:
    sample = sample_estimate(training)
    n_matrices, n_features, _ = sample.covariance.shape
    identity = np.tile(np.eye(n_features), (n_matrices, 1, 1))
    return replace(sample, covariance=identity, resolution=np.zeros(n_features))
