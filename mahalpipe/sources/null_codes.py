"""`null_values`: codes such as -9999 that stand for a missing value."""

import contextlib
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
lazy import pyarrow.compute as pc

from mahalpipe.formats.arrow import is_number, nulled, numbers, text_array, truths, value_type
from mahalpipe.stats.arrays import Mask

_FILL_VALUES = 1e20


def without_codes(array: pa.Array, codes: list[str]) -> pa.Array:
    if not codes:
        return array
    if is_number(array.type):
        return nulled(array, is_code(numbers(array), codes, array.type))
    return nulled(array, truths(pc.is_in(array.cast(pa.string()), text_array(codes))))


def is_code(values: NDArray[Any], codes: list[str], kind: pa.DataType) -> Mask:
    found = np.zeros(len(values), bool)
    for code in codes:
        # A code that is no number is a marker for CSV. One too large for the type matches nothing.
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            number = float(code)
            if pa.types.is_decimal(value_type(kind)):
                found |= np.isclose(values, number, rtol=1e-15, atol=0)
            elif _FILL_VALUES <= abs(number) < np.inf:  # as a tool prints it, to a few digits
                last_digit = 10.0 ** int(Decimal(code).as_tuple().exponent)
                found |= np.abs(values - np.float64(number)) <= min(last_digit, abs(number) / 500)
            else:
                found |= values == (np.float16(number) if kind == pa.float16() else number)
    return found


def is_numeric_code(code: str) -> bool:
    try:
        return bool(np.isfinite(float(code)))
    except ValueError:
        return False
