"""Squared Mahalanobis distances from a stack of means and covariances."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mahalpipe.stats.arrays import (
    Columns,
    Floats,
    Ints,
    Mask,
    centred,
    panels,
    ratio,
    scratch,
    select,
    spans,
    squared_lengths,
    tiles,
)
from mahalpipe.stats.blocks import Blocks
from mahalpipe.stats.factor import EIGENVALUE_NOISE, Factor, noise_variance
from mahalpipe.stats.rounding import printed_steps


@dataclass(frozen=True, eq=False)
class Constraints:
    """What rows must keep to where a covariance has lost rank. Arrays lead with the stack."""

    features: Ints  # (n_constant,): constant in at least one entry
    margin: Floats  # (n, n_constant): how far each may stray
    relations: Floats  # (n, n_relations, n_features): zero when applied to a centred row
    base: Floats  # (n, n_relations): a relation's tolerance at the mean ...
    slope: Floats  # (n, n_relations): ... and its growth with distance

    def broken(
        self, deviations: Floats, entries: Ints, squared: Floats, errors: Floats | None = None
    ) -> Mask:
        """For centred tiles (n_tiles, n_features, n_rows), each under its own entry. Each value
        may be off by its entry of `errors`."""
        margin = self.margin[entries, :, None]
        tolerance = self.slope[entries, :, None] * np.sqrt(squared)[:, None]
        tolerance += self.base[entries, :, None]
        if errors is not None:
            margin = margin + errors[:, self.features]
            tolerance += np.abs(self.relations[entries]) @ errors
        strayed = np.abs(deviations[:, self.features]) > margin
        unbalanced = np.abs(self.relations[entries] @ deviations) > tolerance
        return np.logical_or(strayed.any(axis=1), unbalanced.any(axis=1))


@dataclass(frozen=True, eq=False)
class Gaussians:
    """A mean per group or class, with a covariance each or one for all."""

    mean: Floats  # (n_groups, n_features)
    covariance: Floats  # (n_groups or 1, n_features, n_features)
    count: Floats  # (n_groups,): rows behind each mean; infinite for a stated one
    dof: Floats  # (n_groups or 1,): degrees of freedom behind each covariance
    resolution: Floats  # (n_features,): relative rounding of the training values; decides rank
    # (n_features,): the same for the rows to score, which widens the constraints. Infinite for a
    # feature that the fit never saw.
    slack: Floats

    @classmethod
    def from_known(cls, mean: Floats, covariance: Floats) -> Gaussians:
        """Means (n_groups, n_features) under one covariance, all taken as exact."""
        exact = np.zeros(mean.shape[1])
        endless = np.full(len(mean), np.inf)
        return cls(mean, covariance[None], endless, endless[:1], exact, exact)

    @property
    def shared(self) -> bool:
        return len(self.covariance) == 1

    def entries(self, codes: Ints) -> Ints:
        """Which covariance serves each of these groups."""
        return np.zeros_like(codes) if self.shared else codes

    def take(self, codes: Ints) -> Gaussians:
        entries = codes[:1] * 0 if self.shared else codes
        own = {"mean": self.mean[codes], "count": self.count[codes]}
        return replace(self, covariance=self.covariance[entries], dof=self.dof[entries], **own)

    @cached_property
    def _magnitude(self) -> Floats:
        return np.abs(self.mean).max(axis=0, keepdims=True) if self.shared else self.mean

    @cached_property
    def factor(self) -> Factor:
        return Factor.from_covariance(self.covariance, self._magnitude, self.resolution)

    @cached_property
    def log_determinant(self) -> Floats:
        """Up to a constant that all entries share."""
        return self.factor.log_determinant(self.factor.sd.max(axis=0))

    @cached_property
    def constraints(self) -> Constraints | None:
        factor = self.factor
        if factor.kept.all():
            return None
        unknown = np.isinf(self.slack)
        rounding = np.where(unknown, 0.0, self.slack) * np.hypot(self._magnitude, factor.sd)
        features = np.flatnonzero((factor.sd == 0).any(axis=0))
        margin = np.where((factor.sd == 0) & ~unknown, 8 * rounding, np.inf)[:, features]

        inverse_sd = ratio(1.0, factor.sd)
        used = np.flatnonzero(factor.relations.any(axis=0))
        directions = factor.directions[:, used] * factor.relations[:, used, None]
        slope = np.sqrt(noise_variance(factor.eigenvalues, directions, rounding * inverse_sd))
        # A dropped eigenvalue could all come from one training row, which must not break it.
        rows = np.where(np.isfinite(self.dof), self.dof + 1, 1.0)[:, None]
        lone_row = np.sqrt(rows * EIGENVALUE_NOISE * np.maximum(factor.eigenvalues[:, -1:], 1.0))
        relations = directions * inverse_sd[:, None, :]
        return Constraints(features, margin, relations, lone_row + 4 * slope, slope)

    def breaks_beyond_rounding(self, values: Floats, codes: Ints, squared: Floats) -> Mask:
        """For rows that break a constraint: whether their printed digits cannot explain it."""
        assert self.constraints is not None
        entries = self.entries(codes)
        mean = self.mean[codes]
        sd = self.factor.sd[entries]
        steps = printed_steps(values).T
        # Values as coarse as this were not rounded from finer ones: they are what they say.
        steps *= steps <= np.where(sd > 0, 0.05 * sd, 1e-3 * np.abs(mean))
        deviations = (values.T - mean)[:, :, None]
        found = self.constraints.broken(
            deviations, entries, squared[:, None], steps[:, :, None] / 2
        )
        return found[:, 0] | np.isnan(values).any(axis=0)

    def squared_distance(self, columns: Columns, codes: Ints | None = None) -> Floats:
        """Each row's from its own group (the first, without `codes`), within the kept directions.
        Not finite for a row with a missing value."""
        return self.measure(columns, codes)[0]

    def measure(self, columns: Columns, codes: Ints | None = None) -> tuple[Floats, Mask | None]:
        """The squared distance within the kept directions, and which rows break a constraint."""
        n_rows = len(columns[0])
        if not self.shared and n_rows:
            assert codes is not None
            return self._measure_in_blocks(columns, codes)
        squared = np.empty(n_rows)
        broken = None if self.constraints is None else np.empty(n_rows, bool)
        for rows in tiles(columns):
            origin = self.mean[0]
            if codes is not None and len(self.mean) > 1:
                origin = self.mean.T.take(codes[rows], axis=1)
            tile = centred(select(columns, rows), origin)
            squared[rows] = self._squared_lengths(tile)
            if self.constraints is not None and broken is not None:
                first = np.zeros(1, int)
                broken[rows] = self.constraints.broken(tile[None], first, squared[None, rows])[0]
        return squared, broken

    def _measure_in_blocks(self, columns: Columns, codes: Ints) -> tuple[Floats, Mask | None]:
        blocks = Blocks(codes, len(self.mean))
        packed = blocks.pack(columns)
        n_features, n_blocks, width = packed.shape
        squared = np.empty((n_blocks, width))
        broken = np.empty((n_blocks, width), bool)
        for run in spans(n_blocks, (1 << 17) // (n_features * max(width, n_features))):
            entries = blocks.codes[run]
            packed[:, run] -= self.mean.T[:, entries, None]
            deviations = packed[:, run].transpose(1, 0, 2)
            squared[run] = squared_lengths(self.factor.whitener[entries] @ deviations)
            if self.constraints is not None:
                broken[run] = self.constraints.broken(deviations, entries, squared[run])
        return blocks.unpack(squared), None if self.constraints is None else blocks.unpack(broken)

    @cached_property
    def _panels(self) -> list[tuple[slice, Floats]]:
        """The first whitener. A large one is rotated to have zeros below the diagonal, and cut
        into runs of rows that each start on it: about half the arithmetic."""
        whitener = self.factor.whitener[0]
        if len(whitener) < 24:
            return [(slice(0, None), whitener)]
        triangle = np.asarray(np.linalg.qr(whitener, mode="r"))
        return [(rows, triangle[rows, rows.start :]) for rows in panels(len(triangle))]

    def _squared_lengths(self, tile: Floats) -> Floats:
        n_features = len(tile)
        squared = np.empty(tile.shape[1])
        for rows in spans(len(squared), max((1 << 15) // n_features, 1024) + 8):
            whitened = scratch("whitened", n_features, rows.stop - rows.start)
            for directions, panel in self._panels:
                np.matmul(panel, tile[directions.start :, rows], out=whitened[directions])
            squared[rows] = squared_lengths(whitened)
        return squared
