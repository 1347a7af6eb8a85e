"""Principal components from a mean and a covariance."""

from dataclasses import dataclass

import numpy as np

from mahalpipe.stats.arrays import Columns, Floats, centred, diagonals, outer, ratio
from mahalpipe.stats.factor import Factor


@dataclass(frozen=True, eq=False)
class Pca:
    """A projection on the leading principal components."""

    mean: Floats  # (n_features,)
    loadings: Floats  # (n_components, n_features), with any standardisation folded in
    variance: Floats  # (n_components,), divisor n - 1
    variance_ratio: Floats  # (n_components,)

    @classmethod
    def from_covariance(
        cls, mean: Floats, covariance: Floats, components: float, standardize: bool
    ) -> Pca:
        """`components` is a number of them or, below 1, the share of the variance to explain.

        Each component's largest entry is positive, as in scikit-learn.
        """
        scale = ratio(1.0, np.sqrt(diagonals(covariance))) if standardize else np.ones(len(mean))
        eigenvalues, vectors = np.linalg.eigh(covariance * outer(scale))
        return cls._leading(mean, scale, eigenvalues, vectors.T, components)

    @classmethod
    def from_factor(cls, mean: Floats, factor: Factor, components: float) -> Pca:
        """Standardised, from the first of a stack that has been decomposed already."""
        scale = ratio(1.0, factor.sd[0])
        return cls._leading(mean, scale, factor.eigenvalues[0], factor.directions[0], components)

    @classmethod
    def _leading(
        cls, mean: Floats, scale: Floats, eigenvalues: Floats, directions: Floats, components: float
    ) -> Pca:
        variance = np.maximum(eigenvalues[::-1], 0)
        axes = directions[::-1]
        shares = ratio(variance, variance.sum())
        if components < 1:
            components = int(np.searchsorted(np.cumsum(shares), components, side="right")) + 1
        axes = axes[: int(components)]
        # Rounded, so that a tie between two entries is not settled by noise.
        largest = np.abs(axes).round(12).argmax(axis=1)
        axes = axes * np.sign(axes[np.arange(len(axes)), largest])[:, None]
        return cls(mean, axes * scale, variance[: len(axes)], shares[: len(axes)])

    def project(self, columns: Columns) -> Floats:
        """(n_components, n_rows)."""
        return self.loadings @ centred(columns, self.mean)
