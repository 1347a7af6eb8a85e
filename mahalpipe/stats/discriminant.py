"""Log likelihoods of rows under every class of a stack of Gaussians."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mahalpipe.stats.arrays import (
    Columns,
    Floats,
    centred,
    scratch,
    spans,
    squared_lengths,
)
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.marginal import partial_distance


@dataclass(frozen=True, eq=False)
class Discriminant:
    gaussians: Gaussians
    log_prior: Floats  # (n_classes,)

    @cached_property
    def _origin(self) -> Floats:
        return self.gaussians.mean.mean(axis=0)

    @cached_property
    def _whitened_means(self) -> Floats:
        offsets = self.gaussians.mean - self._origin
        return (self.gaussians.factor.whitener @ offsets[:, :, None])[:, :, 0]

    @cached_property
    def _affine_whiteners(self) -> Floats:
        """(n_classes, n_features, n_features + 1), for rows about the origin with a 1 appended."""
        parts = [self.gaussians.factor.whitener, -self._whitened_means[:, :, None]]
        return np.concatenate(parts, axis=2)

    @cached_property
    def _constraints_differ(self) -> bool:
        """Whether a constraint tells classes apart, as a feature constant within each does."""
        mean = self.gaussians.mean
        broken = self.gaussians.measure(mean.T, np.zeros(len(mean), int))[1]
        return broken is not None and bool(broken.any())

    def log_joint(self, columns: Columns) -> Floats:
        """(n_classes, n_rows): log prior plus log likelihood, up to a constant per row."""
        if self._constraints_differ:
            return self.log_joint_by_class(np.array(columns, np.float64))
        tile = centred(columns, self._origin)
        if self.gaussians.shared:
            means = self._whitened_means
            joint = (means @ self.gaussians.factor.whitener[0]) @ tile
            joint += (self.log_prior - squared_lengths(means.T) / 2)[:, None]
            return joint

        n_features, n_rows = tile.shape
        joint = np.empty((len(self.log_prior), n_rows))
        for rows in spans(n_rows, 2048):
            width = rows.stop - rows.start
            affine = scratch("affine", n_features + 1, width + 8)[:, :width]
            affine[:-1], affine[-1] = tile[:, rows], 1.0
            for classes in spans(len(joint), max(128 // n_features, 1)):
                whiteners = self._affine_whiteners[classes].reshape(-1, n_features + 1)
                whitened = scratch("whitened", len(whiteners), width + 8)[:, :width]
                np.matmul(whiteners, affine, out=whitened)
                joint[classes, rows] = squared_lengths(whitened.reshape(-1, n_features, width))
        joint *= -0.5
        joint += (self.log_prior - self.gaussians.log_determinant / 2)[:, None]
        return joint

    def log_joint_by_class(self, values: Floats) -> Floats:
        """The same, class by class, for rows that may have gaps or break a class's constraints."""
        n_rows = values.shape[1]
        joint = np.empty((len(self.log_prior), n_rows))
        broken = np.empty(joint.shape, bool)
        for code, log_prior in enumerate(self.log_prior):
            found = partial_distance(self.gaussians, values, np.full(n_rows, code))
            joint[code] = log_prior - (found.squared + found.log_determinant) / 2
            broken[code] = found.broken
        # A row that fits no class still gets the nearest one, at an infinite distance.
        joint[broken & ~broken.all(axis=0)] = -np.inf
        return joint
