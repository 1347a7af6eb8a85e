"""Squared distances from many Gaussians at once, as one product with a row's quadratic terms."""

import numpy as np

from mahalpipe.stats.arrays import Floats, scratch

_LARGEST = 1e100  # so that no term overflows


def coefficients(whitener: Floats, mean: Floats) -> Floats:
    """(..., n_terms), from whiteners (..., n_directions, n_features) and means. Digits are lost
    with the square of a whitened mean, so rows and means should be centred first."""
    affine = np.concatenate([whitener, -whitener @ mean[..., None]], axis=-1)
    form = np.swapaxes(affine, -1, -2) @ affine
    rows, columns = np.triu_indices(form.shape[-1])
    return form[..., rows, columns] * np.where(rows == columns, 1.0, 2.0)


def terms(centred: Floats) -> Floats:
    """(n_terms, ...) in a scratch buffer, for values (n_features, ...), which it clips."""
    n_features = len(centred)
    np.clip(centred, -_LARGEST, _LARGEST, out=centred)
    found = scratch("terms", (n_features + 1) * (n_features + 2) // 2, *centred.shape[1:])
    start = 0
    for feature in range(n_features):
        stop = start + n_features - feature
        np.multiply(centred[feature:], centred[feature], out=found[start:stop])
        found[stop] = centred[feature]
        start = stop + 1
    found[-1] = 1.0
    return found
