"""List columns of one length, such as embeddings, whose elements are features."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mahalpipe.formats.arrow import is_number, numbers, truths


class LengthError(ValueError):
    """The list in this row has another length."""

    def __init__(self, row: int, length: int) -> None:
        self.row = row
        self.length = length


def is_vector(kind: pa.DataType) -> bool:
    lists = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(test(kind) for test in lists) and is_number(kind.value_type)


def element_names(column: str, length: int) -> list[str]:
    return [f"{column}[{place}]" for place in range(length)]


def lengths_of(lists: pa.Array) -> NDArray[Any]:
    """Zero for a null."""
    if not is_vector(lists.type):  # a file that has only nulls
        return np.zeros(len(lists), int)
    if pa.types.is_fixed_size_list(lists.type):
        lengths = np.full(len(lists), lists.type.list_size)
    else:
        lengths = np.diff(numbers(lists.offsets))
    return lengths * truths(lists.is_valid()) if lists.null_count else lengths


def as_matrix(lists: pa.Array, length: int) -> NDArray[Any]:
    """(n_rows, length): a view where nothing is missing. A null or empty list gives NaN."""
    lengths = lengths_of(lists)
    whole = lengths == length
    if (wrong := ~whole & (lengths > 0)).any():
        raise LengthError(int(wrong.argmax()), int(lengths[wrong][0]))
    if whole.all():
        return numbers(lists.flatten()).reshape(-1, length)
    matrix = np.full((len(lists), length), np.nan)
    if whole.any():
        matrix[whole] = numbers(lists.flatten()).reshape(-1, length)
    return matrix
