"""Unit-free, rank-aware factors of covariance matrices."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints, Mask, diagonals, outer, ratio

# Relative to the largest eigenvalue, what summing and `eigh` can leave of a zero one.
EIGENVALUE_NOISE = 1e-14
PERFECT = 1 - 1e-12  # a correlation that is one but for rounding


def correlation(covariance: Floats) -> Floats:
    """Zero in the row and column of a feature with no variance."""
    return covariance * outer(ratio(1.0, np.sqrt(diagonals(covariance))))


@dataclass(frozen=True, eq=False)
class Factor:
    """The eigensystem of each correlation matrix in a stack. Every array leads with the stack."""

    sd: Floats  # (n, n_features); zero for a constant feature
    eigenvalues: Floats  # (n, n_directions)
    directions: Floats  # (n, n_directions, n_features)
    kept: Mask  # (n, n_directions): directions with more spread than rounding explains
    relations: Mask  # (n, n_directions): directions in which varying features cancel

    @classmethod
    def from_covariance(cls, covariance: Floats, mean: Floats, resolution: Floats) -> Factor:
        """`resolution` is each feature's relative rounding error as stored."""
        sd = np.sqrt(diagonals(covariance))
        rounding = resolution * np.hypot(mean, sd)
        sd = np.where(sd > rounding, sd, 0.0)
        inverse_sd = ratio(1.0, sd)
        matrices = covariance * outer(inverse_sd)
        # An eigenvalue of -1 keeps constant features apart from the relations, at zero.
        diagonals(matrices)[...] = np.where(sd > 0, 1.0, -1.0)
        eigenvalues, vectors = np.linalg.eigh(matrices)
        # Pickling would lay a transposed view out anew, and a worker's BLAS would round otherwise.
        directions = np.ascontiguousarray(vectors.transpose(0, 2, 1))
        kept = eigenvalues > noise_variance(eigenvalues, directions, rounding * inverse_sd)
        return cls(sd, eigenvalues, directions, kept, ~kept & (eigenvalues > -0.5))

    @cached_property
    def rank(self) -> Ints:
        return self.kept.sum(axis=1)

    @cached_property
    def whitener(self) -> Floats:
        """(n, n_directions, n_features): takes a centred row to unit variance in each kept
        direction, and to zero in the others."""
        gain = np.sqrt(ratio(1.0, self.eigenvalues * self.kept))
        return gain[:, :, None] * self.directions * ratio(1.0, self.sd)[:, None, :]

    def dependent_features(self) -> Mask:
        """(n, n_features): the features that take part in a linear relation."""
        return np.einsum("nk,nkf->nf", self.relations, self.directions**2) > 1e-6

    def log_determinant(self, unit: Floats) -> Floats:
        """Of each covariance within its kept directions, with the features measured in `unit`."""
        basis = self.kept[:, :, None] * self.directions * ratio(self.sd, unit)[:, None, :]
        volume = basis @ basis.transpose(0, 2, 1)
        diagonals(volume)[...] += ~self.kept
        spread = np.log(np.where(self.kept, self.eigenvalues, 1.0)).sum(axis=1)
        return spread + np.linalg.slogdet(volume).logabsdet


def noise_variance(eigenvalues: Floats, directions: Floats, rounding: Floats) -> Floats:
    """The variance that rounding alone can put in each direction. `rounding` is in deviations."""
    floor = EIGENVALUE_NOISE * np.maximum(eigenvalues[:, -1:], 1.0)
    return floor + np.einsum("nkf,nkf,nf->nk", directions, directions, rounding**2)
