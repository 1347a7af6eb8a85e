"""Between Arrow and NumPy by way of buffers. PyArrow's own conversions import pandas."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
lazy import pyarrow.compute as pc

from mahalpipe.stats.arrays import Mask

_ELEMENT = re.compile(r"(.+)\[(0|[1-9]\d*)\]", re.DOTALL)
_TRAILING_ZEROS = re.compile(r"(?:(\.\d*[1-9])|\.)0+(?=Z?$)")
# Types are told apart by their ids, because hashing or comparing them is slow.
_DTYPES = {
    pa.from_numpy_dtype(dtype).id: np.dtype(dtype)
    for dtype in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")
}
_ROUNDING = {pa.float16().id: 2.0**-10, pa.float32().id: 2.0**-23}
_TEXT = {pa.string().id, pa.large_string().id, pa.string_view().id}
_NUMBERS = {*_DTYPES, pa.float16().id, pa.bool_().id}


def value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def is_number(kind: pa.DataType) -> bool:
    return value_type(kind).id in _NUMBERS or pa.types.is_decimal(value_type(kind))


def is_text(kind: pa.DataType) -> bool:
    return value_type(kind).id in _TEXT


def family(kind: pa.DataType) -> object:
    """Equal for types that differ only in width or precision."""
    if pa.types.is_timestamp(kind):
        return "instant" if kind.tz else "local time"
    return "number" if is_number(kind) else "text" if is_text(kind) else value_type(kind).id


def with_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """The type with `change` made to it, or to each plain type inside it."""

    def changed(field: pa.Field) -> pa.Field:
        return field.with_type(with_leaves(field.type, change))

    if pa.types.is_struct(kind):
        return pa.struct(map(changed, kind))
    if pa.types.is_map(kind):
        return pa.map_(changed(kind.key_field), changed(kind.item_field), kind.keys_sorted)
    if pa.types.is_list(kind):
        return pa.list_(changed(kind.value_field))
    if pa.types.is_large_list(kind):
        return pa.large_list(changed(kind.value_field))
    return change(kind)


def with_wide_codes(kind: pa.DataType) -> pa.DataType:
    """pandas codes a file's categories in 8 or 16 bits, too few for those of many files."""

    def widened(leaf: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(leaf) and leaf.index_type.bit_width < 32:
            return pa.dictionary(pa.int32(), leaf.value_type, leaf.ordered)
        return leaf

    return with_leaves(kind, widened)


def resolution(kind: pa.DataType) -> float:
    """The relative rounding error of a value of this type, once it is a float64."""
    return _ROUNDING.get(value_type(kind).id, 2.0**-52)


def numbers(array: pa.Array, null: float = np.nan) -> NDArray[Any]:
    """A read-only view where the type allows it and nothing is null."""
    dtype = _DTYPES.get(array.type.id)
    if dtype is None:
        array = array.cast(pa.float64(), safe=False)
        dtype = np.dtype(np.float64)
    if not (length := len(array)):
        return np.zeros(0, dtype)
    validity, data = array.buffers()
    values = np.frombuffer(data, dtype, length, array.offset * dtype.itemsize)
    return np.where(_bits(validity, array), values, null) if array.null_count else values


def truths(array: pa.Array) -> Mask:
    """Null counts as false."""
    if array.null_count == len(array):
        return np.zeros(len(array), bool)
    validity, data = array.buffers()
    return _bits(data, array) & _bits(validity, array) if array.null_count else _bits(data, array)


def _bits(buffer: pa.Buffer, array: pa.Array) -> Mask:
    skipped, offset = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8)[skipped:]
    return np.unpackbits(packed, count=offset + len(array), bitorder="little")[offset:].view(bool)


def to_arrow(values: NDArray[Any], valid: Mask | None = None) -> pa.Array:
    """Numbers or booleans, null where not `valid`."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    validity = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [validity, pa.py_buffer(np.ascontiguousarray(data))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def text_array(texts: Sequence[str | None]) -> pa.Array:
    encoded = [b"" if text is None else text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    validity = np.packbits(np.array([text is not None for text in texts], bool), bitorder="little")
    buffers = map(pa.py_buffer, (validity, offsets, b"".join(encoded)))
    return pa.Array.from_buffers(pa.string(), len(texts), list(buffers))


def nulled(array: pa.Array, missing: Mask) -> pa.Array:
    return array.take(to_arrow(np.arange(len(array)), ~missing)) if missing.any() else array


def filtered(table: pa.RecordBatch, kept: Mask) -> pa.RecordBatch:
    def pick(column: pa.Array) -> pa.Array:
        try:
            return column.take(rows)  # quicker than `filter`, which branches on each row
        except pa.ArrowNotImplementedError:  # Arrow cannot take from its view types
            runs = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2)
            return pa.concat_arrays([column[:0], *(column[start:stop] for start, stop in runs)])

    rows = to_arrow(np.flatnonzero(kept))
    return pa.RecordBatch.from_arrays(list(map(pick, table.columns)), schema=table.schema)


def one_batch(table: pa.Table) -> pa.RecordBatch:
    def joined(column: pa.ChunkedArray) -> pa.Array:
        if column.num_chunks == 1:
            return column.chunk(0)
        try:
            return column.combine_chunks()
        except pa.ArrowInvalid:
            return column.cast(with_wide_codes(column.type)).combine_chunks()

    return pa.RecordBatch.from_arrays(list(map(joined, table.columns)), table.column_names)


@dataclass(frozen=True, eq=False)
class MatrixBatch:
    """Rows of a NumPy matrix, with as much of a RecordBatch's interface as a pass uses. Arrow
    would need them transposed, which takes longer than the statistics do."""

    matrix: NDArray[Any]  # (n_rows, n_columns)
    schema: pa.Schema
    names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.matrix)

    def column(self, place: int) -> pa.Array:
        return to_arrow(self.matrix[:, place])

    @property
    def columns(self) -> list[pa.Array]:
        return list(map(self.column, range(len(self.names))))


def texts_of(array: pa.Array) -> list[str | None]:
    """As text. For plain strings, `to_pylist` takes several times as long."""
    if array.type != pa.string() or array.null_count or not len(array):
        return array.cast(pa.string()).to_pylist()
    _, offsets, data = array.buffers()
    ends = np.frombuffer(offsets, np.int32, len(array) + 1, 4 * array.offset).tolist()
    encoded = data.to_pybytes()
    return [encoded[start:stop].decode() for start, stop in pairwise(ends)]


def spelled(values: pa.Array) -> list[str | None]:
    """As text, alike however wide or fine the type that a file stores them in."""
    kind = values.type
    if pa.types.is_floating(kind):
        return list(map(_float_text, numbers(values).astype(np.float64).tolist()))
    if pa.types.is_timestamp(kind) and kind.tz:
        values = values.cast(pa.timestamp(kind.unit, "UTC"))
    try:
        texts = texts_of(values)
    except pa.ArrowException:  # binary ids and the like
        return [None if value is None else str(value) for value in values.to_pylist()]
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        return [text and _TRAILING_ZEROS.sub(r"\1", text) for text in texts]
    return texts


def _float_text(value: float) -> str | None:
    if value.is_integer():  # pandas stores whole numbers as floats once one is missing
        return str(int(value))
    single = np.float32(value)  # 0.1 is one stratum as a float32, widened or not, and as a float64
    return None if value != value else str(single if float(single) == value else value)


def as_element(name: str) -> tuple[str, int] | None:
    """The column and the place, if the name has that form."""
    match = _ELEMENT.fullmatch(name) if name.endswith("]") else None
    return (match[1], int(match[2])) if match else None


def stored_in(table: pa.RecordBatch, name: str) -> pa.Array:
    """A column, a struct's field by dotted name, or a list's element. Nulls of no type if it has
    no value."""
    if (place := table.schema.get_field_index(name)) >= 0:
        array = table.column(place)
        return pa.nulls(len(array)) if 0 < len(array) == array.null_count else array
    if (element := as_element(name)) and (lists := stored_in(table, element[0])).type.num_fields:
        place = element[1]
        return pc.list_slice(lists, place, place + 1, return_fixed_size_list=True).values
    for dot in re.finditer(r"\.", name):
        outer = stored_in(table, name[: dot.start()])
        if (
            pa.types.is_struct(outer.type)
            and (at := outer.type.get_field_index(name[dot.end() :])) >= 0
        ):
            return outer.flatten()[at]
    return pa.nulls(len(table))
