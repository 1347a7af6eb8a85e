"""Estimators. `model.estimator: NAME` calls `estimate(training)` in the module of that name."""

from dataclasses import dataclass
from importlib import import_module

import numpy as np

from mahalpipe.fitting.training import Training
from mahalpipe.stats.arrays import Floats, ratio
from mahalpipe.stats.moments import Moments


@dataclass(frozen=True, eq=False)
class Estimate:
    count: Floats  # (n_groups,)
    mean: Floats  # (n_groups, n_features)
    covariance: Floats  # each group's own, then the pooled one; just one matrix for one group
    resolution: Floats  # (n_features,): spread below this, relative to the mean, is rounding

    @classmethod
    def from_moments(cls, moments: Moments, resolution: Floats) -> "Estimate":
        """The sample covariances: divisor n - 1, and n - groups for the pooled one."""
        count, covariance = moments.count, moments.covariance()
        if len(count) > 1:
            pooled = ratio(moments.scatter.sum(axis=0), np.maximum(count - 1, 0).sum())
            covariance = np.concatenate([covariance, pooled[None]])
        return cls(count, moments.mean, covariance, resolution)

    @property
    def dof(self) -> Floats:
        """One per covariance."""
        own = np.maximum(self.count - 1, 0)
        return np.append(own, own.sum()) if len(own) > 1 else own


def sample_estimate(training: Training) -> Estimate:
    return Estimate.from_moments(training.moments, training.plan.reader.resolution)


def estimate(training: Training) -> Estimate:
    return import_module(f"{__name__}.{training.plan.job.model.estimator}").estimate(training)
