"""How far apart two Gaussians are, in their means and in their spread."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtrc, digamma

from mahalpipe.stats.arrays import Floats, Ints, diagonals, outer, ratio, squared_lengths
from mahalpipe.stats.factor import Factor
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.tails import hotelling_tail

_STATED_ROWS = 1e15  # a stated Gaussian counts as very many rows


@dataclass(frozen=True, eq=False)
class Side:
    """One of the two sets of Gaussians that are compared, entry by entry."""

    mean: Floats
    covariance: Floats
    count: Floats
    dof: Floats

    @classmethod
    def of(cls, gaussians: Gaussians, codes: Ints, order: list[int]) -> Side:
        """Those strata, with their features in that order."""
        entries = gaussians.entries(codes)
        return cls(
            gaussians.mean[codes][:, order],
            gaussians.covariance[entries][:, order][:, :, order],
            np.minimum(gaussians.count[codes], _STATED_ROWS),
            np.clip(gaussians.dof[entries], 1, _STATED_ROWS),
        )


class Differences(NamedTuple):
    """The tests between two sides, with a value for each entry."""

    rank: Ints
    t_squared: Floats
    mean_p_value: Floats
    box_m: Floats
    spread_p_value: Floats
    bhattacharyya: Floats
    sd_ratio: Floats  # (n, n_features): the second's deviation over the first's


def pooled(first: Side, second: Side, resolution: Floats) -> Gaussians:
    """At the first side's means."""
    share = (second.dof / (first.dof + second.dof))[:, None, None]
    covariance = (1 - share) * first.covariance + share * second.covariance
    return Gaussians(
        first.mean, covariance, first.count, first.dof + second.dof, resolution, resolution
    )


def differences(first: Side, second: Side, resolution: Floats) -> Differences:
    halfway = Factor.from_covariance(
        (first.covariance + second.covariance) / 2, first.mean, resolution
    )
    whitener = halfway.whitener
    rank = halfway.rank
    dropped = outer(1.0 * ~halfway.kept) * np.eye(first.mean.shape[1])
    one, two = (
        whitener @ side.covariance @ whitener.transpose(0, 2, 1) for side in (first, second)
    )
    gap = whitener @ (second.mean - first.mean)[:, :, None]

    # Krishnamoorthy and Yu (2004): Hotelling's test, without assuming equal covariances.
    errors = [one / first.count[:, None, None], two / second.count[:, None, None]]
    scale = diagonals(errors[0] + errors[1]).max(axis=1)[:, None, None]
    inverse = np.linalg.pinv(errors[0] + errors[1] + dropped * scale, 1e-15, hermitian=True)
    t_squared = (gap.transpose(0, 2, 1) @ inverse @ gap)[:, 0, 0]
    doubt = sum(
        (np.einsum("nij,nji->n", part, part) + diagonals(part).sum(axis=1) ** 2) / side.dof
        for side, part in zip((first, second), (each @ inverse for each in errors), strict=True)
    )
    dof = ratio(rank + rank**2, doubt)
    mean_p_value = np.where(dof >= rank, hotelling_tail(t_squared, rank, dof), np.nan)

    def log_volume(covariance: Floats) -> Floats:
        eigenvalues = np.linalg.eigvalsh(covariance + dropped)
        return np.log(np.where(eigenvalues > 1e-13, eigenvalues, 0.0)).sum(axis=1)

    volumes = np.array([log_volume(one), log_volume(two)])
    dofs = np.array([first.dof, second.dof])
    share = (dofs[1] / dofs.sum(axis=0))[:, None, None]
    box_m = (dofs * (log_volume((1 - share) * one + share * two) - volumes)).sum(axis=0)
    variances = [diagonals(side.covariance) for side in (first, second)]
    return Differences(
        rank,
        t_squared,
        mean_p_value,
        box_m,
        np.where(dofs.min(axis=0) >= rank, _box_p_value(np.maximum(box_m, 0), rank, dofs), np.nan),
        squared_lengths(gap)[:, 0] / 8 + np.maximum(-volumes.mean(axis=0), 0) / 2,
        np.where(variances[0] == variances[1], 1.0, np.sqrt(variances[1] / variances[0])),
    )


def _box_p_value(box_m: Floats, rank: Ints, dofs: Floats) -> Floats:
    """Box's (1949) test of equal covariances, as a chi-square with the statistic's exact mean."""

    def bias(dof: Floats) -> Floats:
        """`dof` times the expected log determinant of a sample covariance of white noise."""
        steps = np.arange(rank.max())
        terms = digamma(np.maximum(dof[:, None] - steps, 1) / 2) - np.log(dof[:, None] / 2)
        exact = dof * (terms * (steps < rank[:, None])).sum(axis=1)
        return np.where(dof > 1e6, -rank * (rank + 1) / 2, exact)

    n_entries = rank * (rank + 1) / 2
    expected = bias(dofs.sum(axis=0)) - bias(dofs[0]) - bias(dofs[1])
    return chdtrc(n_entries, box_m * ratio(n_entries, expected))
