"""Log likelihoods of rows under every class of a stack of Gaussians."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mahalpipe.stats import quadrics
from mahalpipe.stats.arrays import (
    Columns,
    Floats,
    centred,
    panels,
    scratch,
    spans,
    squared_lengths,
)
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.marginal import partial_distance

_MOST_QUADRIC_FEATURES = 64


@dataclass(frozen=True, eq=False)
class Discriminant:
    """Gaussians that compete for each row, with their priors."""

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
    def _panels(self) -> list[tuple[int, Floats]]:
        """Every class's whitener, for rows about the origin with a 1 appended. Rotated to be
        triangular and cut into panels, so that most zeros are skipped: each panel is its first
        column, and an array (n_classes, height, columns from there on)."""
        offsets = -self._whitened_means[:, :, None]
        parts = [np.broadcast_arrays(self.gaussians.factor.whitener, offsets)[0], offsets]
        triangles = np.asarray(np.linalg.qr(np.concatenate(parts, axis=2), mode="r"))
        runs = panels(len(self._origin))
        return [(rows.start, triangles[:, rows, rows.start :].copy()) for rows in runs]

    @cached_property
    def _forms(self) -> Floats | None:
        """For `quadrics`, where that is quicker than whitening and loses at most a few digits."""
        factor = self.gaussians.factor
        n_classes, n_features = self.gaussians.mean.shape
        if self.gaussians.shared or n_classes < n_features or n_features > _MOST_QUADRIC_FEATURES:
            return None
        offsets = self.gaussians.mean - self._origin
        reach = np.abs(factor.whitener) @ (np.abs(offsets) + factor.sd)[:, :, None]
        is_benign = factor.kept.all() and squared_lengths(reach).max() < 1e5
        return quadrics.coefficients(factor.whitener, offsets) if is_benign else None

    @cached_property
    def peaks(self) -> Floats:
        """(n_classes, 1): the log joint at each class's own mean."""
        return (self.log_prior - self.gaussians.log_determinant / 2)[:, None]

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
        if not self.gaussians.shared:
            return self.peaks - self.squared_distances(columns) / 2
        means = self._whitened_means
        joint = (means @ self.gaussians.factor.whitener[0]) @ centred(columns, self._origin)
        joint += (self.log_prior - squared_lengths(means.T) / 2)[:, None]
        return joint

    def squared_distances(self, columns: Columns) -> Floats:
        """(n_classes, n_rows), within the kept directions."""
        if self._forms is not None:
            tile = centred(columns, self._origin)
            return np.abs(quadrics.evaluate(self._forms[None], tile[:, None])[0])
        affine = scratch("affine", len(columns) + 1, len(columns[0]) + 8)[:, :-8]
        centred(columns, self._origin, out=affine[:-1])
        affine[-1] = 1.0
        squared = np.zeros((len(self.log_prior), affine.shape[1]))
        for rows in spans(affine.shape[1], 2048 if len(affine) <= 64 else 512):
            width = rows.stop - rows.start
            for first, panel in self._panels:
                for classes in spans(len(panel), max(240 // panel.shape[1], 1)):
                    whiteners = panel[classes].reshape(-1, panel.shape[2])
                    whitened = scratch("whitened", len(whiteners), width + 8)[:, :width]
                    np.matmul(whiteners, affine[first:, rows], out=whitened)
                    squared[classes, rows] += squared_lengths(
                        whitened.reshape(-1, panel.shape[1], width)
                    )
        return squared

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
