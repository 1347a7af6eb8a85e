"""`null_values`: codes such as -9999 that stand for a missing value."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mahalpipe.sources.arrow import is_number, nulled, numbers, text_array, truths, value_type
from mahalpipe.stats.arrays import Mask


def without_codes(array: pa.Array, codes: list[str]) -> pa.Array:
    if not codes:
        return array
    if is_number(array.type):
        return nulled(array, is_code(numbers(array), codes, array.type))
    import pyarrow.compute as pc

    return nulled(array, truths(pc.is_in(array.cast(pa.string()), text_array(codes))))


def is_code(values: NDArray[Any], codes: list[str], kind: pa.DataType) -> Mask:
    found = np.zeros(len(values), bool)
    for code in codes:
        # A code that is no number is a marker for CSV. One too large for the type matches nothing.
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            number = float(code)
            if pa.types.is_decimal(value_type(kind)):
                found |= np.isclose(values, number, rtol=1e-15, atol=0)
            else:
                found |= values == (np.float16(number) if kind == pa.float16() else number)
    return found
