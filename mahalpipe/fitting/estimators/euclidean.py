"""The covariances that give Euclidean distances, standardised or plain."""

from dataclasses import replace

import numpy as np

from mahalpipe.fitting.estimator import Estimate, Estimator, sample_estimate
from mahalpipe.fitting.training import Training


def _diagonal(training: Training) -> Estimate:
    sample = sample_estimate(training)
    return replace(sample, covariance=sample.covariance * np.eye(sample.mean.shape[1]))


def _identity(training: Training) -> Estimate:
    sample = sample_estimate(training)
    n_matrices, n_features, _ = sample.covariance.shape
    identity = np.tile(np.eye(n_features), (n_matrices, 1, 1))
    return replace(sample, covariance=identity, resolution=np.zeros(n_features))


DIAGONAL = Estimator(_diagonal)
IDENTITY = Estimator(_identity, follows_spread=False)
