"""Distances between points that the caller has in hand."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mahalpipe.api.order import require_one_order
from mahalpipe.errors import DataError
from mahalpipe.stats.pairwise import all_pairs, definite_factor, precision_root


def distance(
    u: ArrayLike,
    v: ArrayLike,
    *,
    covariance: ArrayLike | None = None,
    precision: ArrayLike | None = None,
) -> Any:
    """The Mahalanobis distance (not its square), under a covariance or its inverse.

    Two vectors give a float. Matrices hold a point per row and give every pair, with shape
    (len(u), len(v)); a vector beside a matrix gives one distance per row.
    """
    if (covariance is None) == (precision is None):
        raise DataError("Pass exactly one of `covariance` and `precision`.")
    try:
        first = np.asarray(u, np.float64)
        second = np.asarray(v, np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"`u` and `v` must hold numbers ({error}).") from None
    if {first.ndim, second.ndim} - {1, 2} or not 0 < first.shape[-1] == second.shape[-1]:
        raise DataError(
            f"`u` has shape {first.shape} and `v` {second.shape}. Pass vectors, or matrices with "
            "a point per row, that have the same number of features."
        )
    name, matrix = ("covariance", covariance) if precision is None else ("precision", precision)
    require_one_order({"u": u, "v": v, name: matrix})
    try:
        factor = definite_factor(matrix, first.shape[-1])
    except ValueError as error:
        raise DataError(f"`{name}` {error}.") from None
    whitener = factor.whitener[0] if precision is None else precision_root(factor)
    with np.errstate(invalid="ignore"):
        pairs = all_pairs(np.atleast_2d(first), np.atleast_2d(second), whitener)
    shape = first.shape[:-1] + second.shape[:-1]
    return pairs.reshape(shape) if shape else float(pairs[0, 0])
