"""What an estimator is, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mahalpipe.fitting.training import Training
from mahalpipe.stats.arrays import Floats, Mask, ratio
from mahalpipe.stats.moments import Moments
from mahalpipe.stats.pooling import Sharpness


@dataclass(frozen=True, eq=False)
class Estimate:
    """A mean for each stratum, with each one's own covariance and then the pooled one."""

    count: Floats  # (n_strata,)
    mean: Floats  # (n_strata, n_features)
    covariance: Floats  # (n_strata + 1, n_features, n_features); one matrix for one stratum
    resolution: Floats  # (n_features,): spread below this, relative to the mean, is rounding
    # For an estimator that deals with small strata itself: how well each stratum's covariance is
    # known, and which lean on the pooled one.
    sharpness: Sharpness | None = None
    small: Mask | None = None
    regularised: bool = False  # it is no sample covariance this time, so no exact law holds

    @classmethod
    def from_moments(cls, moments: Moments, resolution: Floats) -> Estimate:
        """The sample covariances: divisor n - 1, and n - strata for the pooled one."""
        count = moments.count
        covariance = moments.covariance()
        if len(count) > 1:
            pooled = ratio(moments.scatter.sum(axis=0), np.maximum(count - 1, 0).sum())
            covariance = np.concatenate([covariance, pooled[None]])
        return cls(count, moments.mean, covariance, resolution)

    def as_moments(self) -> Moments:
        own = self.covariance[: len(self.count)]
        return Moments(self.count, self.mean, own * np.maximum(self.count - 1, 0)[:, None, None])

    @property
    def dof(self) -> Floats:
        """One per covariance."""
        own = np.maximum(self.count - 1, 0)
        return np.append(own, own.sum()) if len(own) > 1 else own


def sample_estimate(training: Training) -> Estimate:
    return Estimate.from_moments(training.moments, training.resolution)


def _no_bytes(n_rows: int, n_features: int) -> int:
    return 0


@dataclass(frozen=True)
class Estimator:
    """All that the rest of the code needs to know of one way to estimate a covariance."""

    estimate: Callable[[Training], Estimate]
    passes: tuple[str, ...] = ()  # its own passes over the rows, as `check` lists them
    seeded: bool = False  # `model.seed` can change its result
    exact_law: bool = False  # distances of Gaussian rows follow the Beta and F laws
    needs_rows: bool = False  # more rows than features, since it is a sample covariance of some
    cleans: bool = False  # wild rows and no-data codes are left out before it runs
    follows_spread: bool = True  # a stratum's covariance grows with its spread
    robust: bool = False  # far rows have no say, so it also serves for the principal components
    mixes: bool = False  # each stratum also gets a mixture, which rows are then judged by
    driver_bytes: Callable[[int, int], int] = _no_bytes  # by rows and features
