"""A table's columns as they are now, and how to get them from a file written at any time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
lazy from pyarrow.compute import CastOptions

from mahalpipe.encoding import digest


@dataclass(frozen=True, eq=False, repr=False)
class Column:
    """A column of the table, or a field inside one."""

    name: str
    type: pa.DataType
    field_id: int | None  # None if files are matched by name alone
    stored_names: tuple[str, ...]  # in files that have no field ids
    children: tuple[Column, ...] = ()  # a struct's fields, a list's item, a map's key and item
    default: Any = None  # in files older than the column

    def filled(self, n_rows: int, value: Any) -> pa.Array:
        if value is None:
            return pa.nulls(n_rows, self.type)
        return pa.repeat(pa.scalar(value, self.type), n_rows)


@dataclass(frozen=True, eq=False, repr=False)
class Match:
    """Where one file keeps a column."""

    column: Column
    stored_name: str | None  # None if the file lacks it
    children: tuple[Match, ...] = ()  # none if all lie as the table has them

    @property
    def spelled(self) -> object:
        inner = [child.spelled for child in self.children]
        return self.column.name, self.stored_name, str(self.column.default), inner

    def conformed(self, array: pa.Array) -> pa.Array:
        """The stored values, under the table's names and in its types."""
        if self.children:
            array = self._rebuilt(array)
        if array.type == self.column.type:
            return array
        return array.cast(options=CastOptions(self.column.type, allow_time_truncate=True))

    def _rebuilt(self, array: pa.Array) -> pa.Array:
        kind = self.column.type
        if pa.types.is_struct(kind):
            fields = [
                each.column.filled(len(array), each.column.default)
                if each.stored_name is None
                else each.conformed(array.field(each.stored_name))
                for each in self.children
            ]
            return pa.StructArray.from_arrays(fields, fields=list(kind), mask=array.is_null())
        if pa.types.is_map(kind):
            pairs = zip(self.children, array.values.flatten(), strict=True)
            halves = [each.conformed(half) for each, half in pairs]
            values = pa.StructArray.from_arrays(halves, fields=list(kind.field(0).type))
        else:
            array = array.cast(pa.list_(array.type.value_field))
            values = self.children[0].conformed(array.values)
            kind = pa.list_(values.type)
        buffers = array.buffers()[:2]
        return pa.Array.from_buffers(kind, len(array), buffers, -1, array.offset, [values])


@dataclass(frozen=True, eq=False, repr=False)
class Projection:
    """The table's columns, for all its files that have one schema."""

    matches: dict[str, Match]

    @classmethod
    def of(cls, columns: Sequence[Column], stored: pa.Schema) -> Projection:
        """Raises ValueError, with what is wrong with the file, if the two do not fit."""
        if not any(map(_field_id, stored)) and not any(each.stored_names for each in columns):
            raise ValueError("has no field ids, and the table has no name mapping")
        return cls({match.column.name: match for match in _matched(columns, list(stored))})

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema((name, match.column.type) for name, match in self.matches.items())

    @cached_property
    def key(self) -> str:
        """A new column of nulls leaves it as it is."""
        return digest(
            [
                (match.spelled, str(match.column.type))
                for match in self.matches.values()
                if match.stored_name is not None or match.column.default is not None
            ]
        )

    def stored_names(self, names: Iterable[str]) -> tuple[str, ...]:
        found = (self.matches[name].stored_name for name in names if name in self.matches)
        return tuple(name for name in found if name is not None)

    def column_holding(self, path: str) -> str | None:
        """For a path in Parquet's schema."""
        held = (n for n, m in self.matches.items() if f"{path}.".startswith(f"{m.stored_name}."))
        return next(held, None)

    def applied(
        self,
        names: Sequence[str],
        coded: Sequence[str],
        constants: Mapping[str, Any],
        batch: pa.RecordBatch,
    ) -> pa.RecordBatch:
        """Those of `names` that the table has. The `coded` may stay so, and `constants` stand in
        for columns that the file lacks."""
        stored = dict(zip(batch.schema.names, batch.columns, strict=True))

        def values(match: Match) -> pa.Array:
            column = match.column
            if match.stored_name is None:
                return column.filled(len(batch), constants.get(column.name, column.default))
            array = stored[match.stored_name]
            asked_coded = pa.types.is_dictionary(array.type) and column.name in coded
            return array if asked_coded else match.conformed(array)

        arrays = {name: values(self.matches[name]) for name in names if name in self.matches}
        return pa.RecordBatch.from_arrays([*arrays.values()], [*arrays]) if arrays else batch


def _field_id(field: pa.Field) -> bytes | None:
    return (field.metadata or {}).get(b"PARQUET:field_id")


def _matched(columns: Sequence[Column], fields: list[pa.Field]) -> list[Match]:
    by_id = {int(found): field for field in fields if (found := _field_id(field))}
    # Spark ignores the case of names.
    by_name = {field.name.lower(): field for field in fields} | {f.name: f for f in fields}

    def stored(column: Column) -> pa.Field | None:
        if by_id and column.field_id is not None:
            return by_id.get(column.field_id)
        names = (*column.stored_names, *map(str.lower, column.stored_names))
        return next((by_name[name] for name in names if name in by_name), None)

    return [_match(column, stored(column)) for column in columns]


def _match(column: Column, field: pa.Field | None) -> Match:
    if field is None:
        return Match(column, None)
    kind = field.type
    if not column.children or pa.types.is_null(kind):
        return Match(column, field.name)
    inner = inner_fields(kind)
    if pa.types.is_struct(kind) and pa.types.is_struct(column.type):
        children = _matched(column.children, inner)
        in_place = [each.name for each in inner] == column.type.names
        in_place = in_place and all(each.stored_name == each.column.name for each in children)
    elif len(inner) == len(column.children):
        children = list(map(_match, column.children, inner, strict=True))
        in_place = True
    else:
        raise ValueError(f"stores `{column.name}` as {kind}, where the table has {column.type}")
    if in_place and not any(each.children for each in children):
        return Match(column, field.name)
    return Match(column, field.name, tuple(children))


def inner_fields(kind: pa.DataType) -> list[pa.Field]:
    if pa.types.is_map(kind):
        return [kind.key_field, kind.item_field]
    return [kind.field(place) for place in range(kind.num_fields)]


def struct_of(children: Iterable[Column]) -> pa.DataType:
    return pa.struct((child.name, child.type) for child in children)
