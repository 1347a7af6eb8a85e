"""Fitting one stratum's clusters to its rows in memory."""

from typing import NamedTuple

import numpy as np

from mahalpipe.stats import mcd
from mahalpipe.stats.arrays import Floats, Ints, Mask, highest, squared_lengths
from mahalpipe.stats.moments import Moments

_STEPS = 5  # of k-means. The cells need to be local, not optimal
_CORE_SHARE = 0.8
_FAR_DECILES = 1.5
_MOST_STRAYS = 0.02


class Cells(NamedTuple):
    """Gaussians with their weights, heaviest first."""

    weight: Floats
    mean: Floats
    covariance: Floats


def cells(values: Floats, n_cells: int, seed: int) -> Cells:
    """The Gaussians of k-means cells. Each leans on their pooled covariance by as many rows as
    there are features."""
    n_features, n_rows = values.shape
    moments = Moments.from_groups(values, _nearest_centres(values, n_cells, seed), n_cells)
    order = np.argsort(-moments.count, kind="stable")
    moments = moments.take(order[moments.count[order] > 0])
    pooled = moments.scatter.sum(axis=0) / max(n_rows - len(moments.count), 1)
    covariance = moments.scatter + n_features * pooled
    covariance /= (moments.count + n_features)[:, None, None]
    return Cells(moments.count / n_rows, moments.mean, covariance)


def _nearest_centres(values: Floats, n_cells: int, seed: int) -> Ints:
    n_rows = values.shape[1]
    centres = values.T[np.random.default_rng(seed).choice(n_rows, n_cells, replace=False)]
    for _ in range(_STEPS):
        codes = highest(centres @ values - squared_lengths(centres.T)[:, None] / 2)[1]
        members = (codes == np.arange(n_cells)[:, None]) * 1.0
        counts = members.sum(axis=1, keepdims=True)
        centres = np.where(counts > 0, members @ values.T / np.maximum(counts, 1), centres)
    return codes.astype(np.intp)


def core(values: Floats, ridge: Floats) -> Cells:
    """The Gaussian of the rows that are nearest to each other, starting from the median."""
    size = int(_CORE_SHARE * values.shape[1])
    radius = squared_lengths(values - np.median(values, axis=1, keepdims=True))
    start = radius <= np.partition(radius, size)[size]
    [members] = mcd.concentrated(values[None], start[None], np.array([size]), ridge[None])
    moments = Moments.from_columns(values[:, members])
    return Cells(np.ones(1), moments.mean, moments.covariance())


def strays(values: Floats, core: Cells, ridge: Floats) -> Mask:
    """Rows far beyond the core, if they are few. With a cell of their own they would seem
    ordinary."""
    whitener = np.linalg.inv(np.linalg.cholesky(core.covariance[0] + np.diag(ridge)))
    levels = np.log1p(squared_lengths(whitener @ (values - core.mean.T)))
    low, middle, high = np.quantile(levels, [0.1, 0.5, 0.9])
    far = levels > middle + _FAR_DECILES * (high - low)
    return far & (far.mean() <= _MOST_STRAYS)
