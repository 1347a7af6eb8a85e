"""Squared distances from many Gaussians at once, as one product with a row's quadratic terms.

With a 1 appended to the row, each term is the product of two entries that lie some steps apart
round a circle. So one multiplication makes them all.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mahalpipe.stats.arrays import Floats, scratch, spans

_LARGEST = 1e100  # so that no term overflows
_TERMS_AT_ONCE = 1 << 18


def coefficients(whitener: Floats, mean: Floats) -> Floats:
    """(..., n_terms), from whiteners (..., n_directions, n_features) and means. The first is the
    constant's. Digits are lost with the square of a whitened mean, so centre rows and means."""
    affine = np.concatenate([-whitener @ mean[..., None], whitener], axis=-1)
    form = np.swapaxes(affine, -1, -2) @ affine
    size = form.shape[-1]
    steps, first = np.divmod(np.arange((size // 2 + 1) * size), size)
    return form[..., first, (first + steps) % size] * np.where(2 * steps % size, 2.0, 1.0)


def evaluate(forms: Floats, centred: Floats) -> Floats:
    """(n_blocks, n_forms, width) in a scratch buffer, from coefficients (n_blocks, n_forms,
    n_terms) and rows (n_features, n_blocks, width)."""
    n_features, n_blocks, width = centred.shape
    size = n_features + 1
    n_steps = size // 2 + 1
    circle = scratch("circle", size + n_steps - 1, n_blocks, width + 8)[..., :width]
    circle[0] = 1.0
    np.clip(centred, -_LARGEST, _LARGEST, out=circle[1:size])
    circle[size:] = circle[: n_steps - 1]
    ahead = np.moveaxis(sliding_window_view(circle, size, axis=0), -1, 1)
    found = scratch("forms", n_blocks, forms.shape[1], width + 8)[..., :width]
    n_rows = max(_TERMS_AT_ONCE // (n_steps * size), 128) + 8
    for blocks in spans(n_blocks, 2 * n_rows // width):
        for rows in spans(width, n_rows if width > 2 * n_rows else width):
            own = ahead[:, :, blocks, rows]
            terms = np.multiply(own, own[0], out=scratch("terms", *own.shape))
            by_block = terms.reshape(-1, *own.shape[2:]).transpose(1, 0, 2)
            np.matmul(forms[blocks], by_block, out=found[blocks, :, rows])
    return found
