"""From an estimate to the Gaussians that rows are measured against, with what must be said of
constant features, small groups and singular classes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mahalpipe.errors import DataError
from mahalpipe.fitting.calibration import Measurer
from mahalpipe.fitting.estimator import Estimate, Estimator
from mahalpipe.fitting.training import Training
from mahalpipe.stats.arrays import Mask, ratio
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.pooling import Sharpness


def pooled_gaussians(estimate: Estimate) -> Gaussians:
    return _gaussians(estimate, slice(-1, None))


def _gaussians(estimate: Estimate, matrices: slice | np.ndarray) -> Gaussians:
    covariance = estimate.covariance[matrices]
    dof = estimate.dof[matrices]
    resolution = estimate.resolution
    return Gaussians(estimate.mean, covariance, estimate.count, dof, resolution, resolution)


def group_gaussians(estimate: Estimate) -> tuple[Gaussians, Mask]:
    """Also which groups are too small for a covariance of their own, and borrow the pooled one."""
    n_groups, n_features = estimate.mean.shape
    if estimate.small is not None:
        return _gaussians(estimate, slice(-1)), estimate.small
    small = estimate.count < n_features + 2
    return _gaussians(estimate, np.where(small, -1, np.arange(n_groups))), small


def class_gaussians(estimate: Estimate) -> tuple[Gaussians, Mask]:
    """Also which classes have a singular covariance, and are shrunk toward the pooled one."""
    own = _gaussians(estimate, slice(-1))
    pooled = pooled_gaussians(estimate)
    singular = own.factor.rank < pooled.factor.rank[0]
    if not singular.any():
        return own, singular
    borrowed = estimate.mean.shape[1] * singular
    dof = own.dof + borrowed
    share = (borrowed / np.maximum(dof, 1))[:, None, None]
    covariance = (1 - share) * own.covariance + share * pooled.covariance
    return replace(own, covariance=covariance, dof=dof), singular


def require_enough_rows(training: Training, pooled: Gaussians, estimator: Estimator) -> None:
    n_rows = pooled.count.sum()
    rank = pooled.factor.rank[0]
    n_groups, n_features = pooled.mean.shape
    within = f" in {n_groups:,} groups or classes" * (n_groups > 1)
    needs_rows = bool(estimator.needs_rows and not estimator.robust and pooled.dof[0] <= rank)
    if needs_rows or not (rank or pooled.dof[0]):
        needed = n_groups + (n_features + 1 if needs_rows else 1)
        weighed = " by weight" * bool(training.rows.selector.weights)
        advice = "Add rows" + ", use fewer features, or set `model.estimator: auto`" * needs_rows
        if n_rows < training.n_fitted:
            advice = "A weight counts rows, so scale the weights up to a mean of 1"
        raise DataError(
            f"{training.title} has too few rows: {n_rows:,.10g}{weighed}{within}, but "
            f"{n_features} features need at least {needed:,}. {advice}."
        )
    if not rank:
        raise DataError(
            f"Every feature of {training.title} is constant{within} "
            f"({training.listed_features(np.ones(n_features, bool))}), so there is no distance to "
            "measure. Choose features that vary."
        )


def rank_warnings(training: Training, gaussians: Gaussians) -> Iterator[str]:
    factor = gaussians.factor
    if factor.kept.all():
        return
    faults = {
        "constant": (factor.sd == 0) & ~training.unseen_features,
        "linearly dependent": factor.dependent_features(),
    }
    for fault, features in faults.items():
        if (affected := features.any(axis=1)).any():
            each = " within each group or class" * (len(gaussians.mean) > 1)
            place = each if affected.all() else f" in {training.strata.listed(affected)}"
            yield (
                f"Features that are {fault}{place}: "
                f"{training.listed_features(features.any(axis=0))}. The rank falls to "
                f"{factor.rank[affected].max()} of {features.shape[1]}, and a row that departs "
                "from this is noted as `breaks_constraint`."
            )


def measurer(
    training: Training, estimator: Estimator, estimate: Estimate, method: str | None
) -> tuple[Measurer, Mask | None]:
    """The Gaussians that rows are measured against, and which strata lean on the pooled one."""
    gaussians = pooled_gaussians(estimate)
    require_enough_rows(training, gaussians, estimator)
    small = None
    sharpness = None
    own = len(training.strata) > 1 and method in (None, "maximum_likelihood")
    if own:
        gaussians, small = class_gaussians(estimate) if method else group_gaussians(estimate)
        sharpness = estimate.sharpness
    gaussians = replace(
        gaussians, slack=np.where(training.unseen_features, np.inf, gaussians.slack)
    )
    moments = training.moments
    equal_weights = np.allclose(moments.n_effective, moments.count)
    trusted = estimator.exact_law and equal_weights and not estimate.regularised
    if estimate.regularised or not (estimator.exact_law or estimator.needs_rows):
        sharpness = None
    elif sharpness is None:
        dof = gaussians.dof * (
            ratio(moments.n_effective, moments.count)
            if own
            else moments.n_effective.sum() / moments.count.sum()
        )
        # A covariance needs both of its features in a row.
        sharpness = Sharpness(
            *np.broadcast_arrays(
                dof * training.share_present**2, dof, *np.ones((2, len(gaussians.count)))
            )
        )
    return Measurer(
        gaussians, sharpness, trusted, own and estimator.follows_spread, estimator.robust
    ), small
