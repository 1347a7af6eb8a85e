"""Array types, and the steps that every kernel starts with."""

import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]  # always float64, unless a name says otherwise
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
# One array per feature, of any numeric type. A (features, rows) matrix will do.
Columns = Sequence[NDArray[Any]] | NDArray[Any]

# Long enough to hide the cost of a NumPy call, short enough to stay in the processor's cache.
TILE_ROWS = 32_768
TILE_FLOATS = 1 << 22

_buffers = threading.local()


def keep_freed_memory() -> None:
    """Once glibc has freed one large block, it stops handing smaller ones back to the system.
    Otherwise each batch's temporary arrays would be faulted in afresh."""
    np.empty(31 << 20, np.uint8)


def scratch(name: str, *shape: int) -> Floats:
    """This thread's buffer of that name, valid until the next call that asks for it.

    Fresh large arrays cost more in page faults than the arithmetic done on them.
    """
    size = math.prod(shape)
    buffer = getattr(_buffers, name, None)
    if buffer is None or buffer.size < size:
        buffer = np.empty(size)
        setattr(_buffers, name, buffer)
    return buffer[:size].reshape(shape)


def spans(length: int, step: int = TILE_ROWS) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def tiles(columns: Columns, n_groups: int = 1) -> Iterator[slice]:
    """Runs of rows to work on at a time: shorter for many features, longer for many groups."""
    step = min(TILE_ROWS, max(TILE_FLOATS // len(columns), 2048))
    # Features that lay a power of two apart in a tile would share cache sets.
    return spans(len(columns[0]), max(step, 256 * n_groups) + 8)


def panels(n_features: int) -> list[slice]:
    """Runs of a triangular matrix's rows, to be multiplied without the zeros before them. The
    widths of the usual BLAS kernels divide 24, and a ragged edge costs them a tenth."""
    height = 8 if n_features <= 32 else 24 * round(n_features**0.5 / 8)
    return list(spans(n_features, height))


def select(columns: Columns, rows: slice | Ints | Mask) -> Columns:
    if isinstance(columns, np.ndarray):
        return columns[:, rows]
    if isinstance(rows, np.ndarray) and rows.dtype == bool:
        rows = np.flatnonzero(rows)
    return [column[rows] for column in columns]


def stacked(columns: Columns) -> Floats:
    """A new float64 matrix, (n_features, n_rows)."""
    return np.array(columns, dtype=np.float64, order="C")


def centred(columns: Columns, origin: Floats, out: Floats | None = None) -> Floats:
    """`columns` less `origin` (a number or a row of numbers per feature), in a scratch buffer
    unless `out` is given."""
    if out is None and isinstance(columns, np.ndarray) and columns.strides[0] < columns.strides[1]:
        out = scratch("centred", *columns.shape[::-1]).T  # stored by row, and left so
    tile = scratch("centred", len(columns), len(columns[0])) if out is None else out
    if isinstance(columns, np.ndarray):
        return np.subtract(columns, origin.reshape(len(columns), -1), out=tile)
    for column, value, row in zip(columns, origin, tile, strict=True):
        np.subtract(column, value, out=row, dtype=np.float64)
    return tile


def complete_rows(columns: Columns) -> Mask:
    """Which rows have no NaN or infinity."""
    complete = np.isfinite(columns[0])
    for column in columns[1:]:
        complete &= np.isfinite(column)
    return complete


def inner_products(left: Floats, right: Floats) -> Floats:
    """Of each row of `left` with each row of `right`, which may be a single vector.

    `@` holds the GIL whenever its result is small, however long the rows are. `dot` never does,
    but it copies a matrix that is not contiguous.
    """
    return np.dot(left, right.T)


def squared_lengths(vectors: Floats) -> Floats:
    """(..., n_features, n_rows) to (..., n_rows)."""
    return np.einsum("...ij,...ij->...j", vectors, vectors)


def diagonals(matrices: Floats) -> Floats:
    return np.einsum("...ii->...i", matrices)


def outer(vectors: NDArray[Any]) -> NDArray[Any]:
    return vectors[..., :, None] * vectors[..., None, :]


def ratio(numerator: Any, denominator: Any) -> Floats:
    """The quotient, and zero where the denominator is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


def masked(columns: Columns, codes: Sequence[Sequence[float]]) -> Columns:
    """With NaN for each column's codes."""
    return [
        np.where(np.isin(column, own), np.nan, column) if own else column
        for column, own in zip(columns, codes, strict=True)
    ]


def sums_by(codes: Ints, weights: Floats | None, n_codes: int) -> Floats:
    """The total weight of the rows with each code."""
    return np.bincount(codes, weights, n_codes).astype(np.float64)


def highest(scores: Floats) -> tuple[Floats, Ints]:
    """The maximum down each column of (..., n_rows, n_columns), and the first row that has it.
    `argmax` would transpose the table."""
    best = scores.max(axis=-2)
    n_rows = scores.shape[-2]
    places = np.arange(n_rows, 0, -1, dtype=np.min_scalar_type(n_rows))[:, None]
    return best, n_rows - np.maximum(((scores == best[..., None, :]) * places).max(axis=-2), 1)
