"""Distances between given points under a given covariance or precision."""

from typing import Any

import numpy as np

from mahalpipe.stats.arrays import Floats, diagonals, outer, spans, squared_lengths
from mahalpipe.stats.factor import EIGENVALUE_NOISE, Factor


def definite_factor(matrix: Any, n_features: int) -> Factor:
    """Raises ValueError, with a phrase that follows the matrix's name, unless it is symmetric and
    positive definite."""
    try:
        matrix = np.asarray(matrix, np.float64)
    except ValueError:
        raise ValueError("must be rows of numbers, all of one length") from None
    if matrix.shape != (n_features, n_features):
        raise ValueError(f"has shape {matrix.shape}, but there are {n_features} features")
    if not np.isfinite(matrix).all() or (diagonals(matrix) <= 0).any():
        raise ValueError("must be finite, with a positive diagonal, to be positive definite")
    skew = np.abs(matrix - matrix.T) / outer(np.sqrt(diagonals(matrix)))
    if skew.max() > 1e-6:
        i, j = np.unravel_index(skew.argmax(), skew.shape)
        raise ValueError(
            f"is not symmetric: row {i + 1}, column {j + 1} holds {matrix[i, j]:g}, "
            f"but row {j + 1}, column {i + 1} holds {matrix[j, i]:g}"
        )
    exact = np.zeros(n_features)
    factor = Factor.from_covariance((matrix + matrix.T)[None] / 2, exact[None], exact)
    if not factor.kept.all() or factor.eigenvalues.min() <= EIGENVALUE_NOISE:
        raise ValueError(
            "is not positive definite: scaled to a unit diagonal, its least eigenvalue is "
            f"{np.linalg.eigvalsh(matrix / outer(factor.sd[0]))[0]:.3g}"
        )
    return factor


def precision_root(factor: Factor) -> Floats:
    """The whitener, given the factor of a precision matrix."""
    return np.sqrt(factor.eigenvalues[0])[:, None] * factor.directions[0] * factor.sd[0]


def all_pairs(first: Floats, second: Floats, whitener: Floats) -> Floats:
    """(n_first, n_second), for points given as rows."""
    finite = first[np.isfinite(first).all(axis=1)]
    origin = finite.mean(axis=0) if len(finite) else 0.0
    left = whitener @ (first - origin).T
    right = whitener @ (second - origin).T
    left_squared = squared_lengths(left)
    right_squared = squared_lengths(right)
    left = np.vstack([-2 * left, left_squared, np.ones(len(first))]).T
    right = np.vstack([right, np.ones(len(second)), right_squared])
    distances = np.empty((len(first), len(second)))
    for rows in spans(len(first), (1 << 18) // max(len(second), 1)):
        squared = np.matmul(left[rows], right, out=distances[rows])
        # |a|^2 + |b|^2 - 2 a.b cancels for near points, which are redone from their differences.
        near = np.flatnonzero(squared < 1e-3 * left_squared[rows, None])
        i, j = np.divmod(near, len(second))
        for part in spans(len(near)):
            gaps = first[rows][i[part]] - second[j[part]]
            squared[i[part], j[part]] = squared_lengths(whitener @ gaps.T)
        np.sqrt(squared, out=squared)
    return distances
