"""The columns of an input, matched by name, with one type each across all its files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from mahalpipe.errors import DataError, nearest
from mahalpipe.formats.arrow import (
    as_element,
    is_number,
    is_text,
    resolution,
    value_type,
    with_leaves,
    with_wide_codes,
)
from mahalpipe.formats.files.schemas import IMPLIED, INSTANTS, is_marked
from mahalpipe.sources import vectors


@dataclass(frozen=True)
class Catalog:
    """The columns of an input, over all its files."""

    schemas: list[tuple[str, pa.Schema]]  # each distinct schema, with a file that has it
    partition_columns: list[str] = field(default_factory=list)

    date_format: str | None = None  # of dates in columns of text
    # Columns that have passed as features, with their rounding. Each pass asks again.
    _features: dict[str, float] = field(default_factory=dict, init=False)

    @cached_property
    def _types(self) -> dict[str, dict[pa.DataType, str]]:
        types: dict[str, dict[pa.DataType, str]] = {}
        for path, schema in self.schemas:
            for name, kind in zip(schema.names, schema.types, strict=True):
                stored = types.setdefault(name, {})
                if not pa.types.is_null(kind):
                    stored.setdefault(kind, path)
        return types | {key: {pa.string(): "the folder names"} for key in self.partition_columns}

    @cached_property
    def _fields(self) -> dict[str, tuple[str, dict[pa.DataType, str]]]:
        """The fields of structs by their dotted names, each with its column and its types. A
        column of the same name wins."""
        fields: dict[str, tuple[str, dict[pa.DataType, str]]] = {}
        for column, stored in self._types.items():
            for kind, path in stored.items():
                for name, inner in _fields_of(column, kind):
                    if name not in self._types:
                        kinds = fields.setdefault(name, (column, {}))[1]
                        if not pa.types.is_null(inner):
                            kinds.setdefault(inner, path)
        return fields

    @property
    def names(self) -> list[str]:
        """The columns that patterns choose from."""
        return [name for name in self._types if name not in self._implied]

    @property
    def all_names(self) -> list[str]:
        """With any index that the files only imply."""
        return list(self._types)

    @cached_property
    def _implied(self) -> set[str]:
        lasts = [schema.field(-1) for _, schema in self.schemas if len(schema)]
        return {last.name for last in lasts if is_marked(last, IMPLIED)}

    @property
    def field_names(self) -> list[str]:
        return list(self._fields)

    def column_of(self, name: str) -> str:
        """The stored column that holds a column, a field or an element."""
        if element := self.element(name):
            name = element[0]
        if void := self._void_around(name):
            name = void
        return self._fields[name][0] if name not in self._types and name in self._fields else name

    def is_vector(self, name: str) -> bool:
        """Whether it is a list of numbers."""
        kinds = self.stored_types(name) if name in self._types or name in self._fields else {}
        return bool(kinds) and all(map(vectors.is_vector, kinds))

    def element(self, name: str) -> tuple[str, int] | None:
        """The list and the place in it, for a name such as `embedding[3]`."""
        found = None if name in self._types else as_element(name)
        return found if found and self.is_vector(found[0]) else None

    def _void_around(self, name: str) -> str | None:
        """A column or field that would hold this field or element, had it any value."""
        if name in self._types or name in self._fields:
            return None
        for end in re.finditer(r"[.\[]", name):
            outer = name[: end.start()]
            if outer in self._types or outer in self._fields:
                kinds = self.stored_types(outer)
                if all(map(_is_list_of_nulls, kinds)):
                    return outer
        return None

    def __contains__(self, name: object) -> bool:
        if name in self._types or name in self._fields:
            return True
        return bool(self.element(str(name)) or self._void_around(str(name)))

    def stored_types(self, name: str) -> dict[pa.DataType, str]:
        """Each type that the column has where it has values, with a file that stores it so."""
        if element := self.element(name):
            return {kind.value_type: path for kind, path in self.stored_types(element[0]).items()}
        if self._void_around(name):
            return {}
        return self._types[name] if name in self._types else self._fields[name][1]

    def require(self, name: str, setting: str, everywhere: bool = True) -> None:
        """`setting` is the one that names the column."""
        if name in self.partition_columns:
            return
        if name not in self:
            raise DataError(
                f"{self.schemas[0][0]} has no column `{name}`, which `{setting}` names. "
                + nearest(name, self.names)
            )
        for path, schema in self.schemas:
            found = len(schema.get_all_field_indices(self.column_of(name)))
            if found > 1:
                raise DataError(f"{path} has {found} columns named `{name}`. Rename them.")
            if everywhere and not found:
                raise DataError(
                    f"{path} has no column `{name}`, which `{setting}` names and other files have. "
                    "Leave the file out or, if a pattern took the column, list the others by name."
                )

    def require_number(self, name: str, setting: str) -> float:
        """Gives the column's `resolution`."""
        if name in self._features:
            return self._features[name]
        self.require(name, setting)
        for kind, path in self.stored_types(name).items():
            if not is_number(kind):
                raise DataError(
                    f"`{name}` is {'text' if is_text(kind) else kind} in {path}, but `{setting}` "
                    "needs numbers. Leave it out, or derive a number with an expression such as "
                    f"{{{name}_number: 'CAST(\"{name}\" AS DOUBLE)'}}."
                )
        return self._features.setdefault(name, self.resolution(name))

    def require_plain(self, name: str, setting: str, everywhere: bool = True) -> None:
        self.require(name, setting, everywhere)
        for kind, path in self.stored_types(name).items():
            if pa.types.is_nested(kind):
                raise DataError(
                    f"`{name}` is {kind} in {path}, but `{setting}` needs plain values."
                )

    def resolution(self, name: str) -> float:
        return max(map(resolution, self.stored_types(name)), default=2.0**-52)

    def type_of(self, name: str) -> pa.DataType:
        """The narrowest type that holds the column's values from every file."""
        stored = self.stored_types(name)
        if len(stored) <= 1:
            return next(iter(stored), pa.null())
        kinds = list(dict.fromkeys(map(value_type, stored)))
        if all(map(is_text, kinds)):
            return pa.string() if kinds == [pa.string()] else pa.large_string()
        if all(map(is_number, kinds)):
            if any(map(pa.types.is_floating, kinds)):
                return pa.float64()
            if pa.uint64() in kinds and any(map(pa.types.is_signed_integer, kinds)):
                return pa.decimal128(20, 0)
            kinds = [kind for kind in kinds if kind != pa.bool_()] or kinds
        if len(
            {each.tz for kind in kinds for each in _timestamps(kind)}
        ) > 1 and self._are_instants(name):
            kinds = [with_leaves(kind, _in_utc) for kind in kinds]
        try:
            schemas = [pa.schema([(name, kind)]) for kind in kinds]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            found = " and ".join(f"{kind} in {path}" for kind, path in list(stored.items())[:3])
            raise DataError(
                f"`{name}` is {found}, and no type holds both. Rewrite the files with one type, or "
                "leave the column out of `output.keep`."
            ) from None

    def carried_type(self, name: str) -> pa.DataType:
        """The type in which the column means to other readers what it did in the input."""
        kind = self.type_of(name)
        if any(not each.tz for each in _timestamps(kind)) and self._are_instants(name):
            kind = with_leaves(kind, _in_utc)
        return with_wide_codes(kind)

    def _are_instants(self, name: str) -> bool:
        """Whether no file has local times in the column, whose zone is unknown."""
        column = self.column_of(name)
        for _, schema in self.schemas:
            for stored in map(schema.field, schema.get_all_field_indices(column)):
                kinds = {column: stored.type} | dict(_fields_of(column, stored.type))
                times = _timestamps(kinds.get(name, pa.null()))
                if not is_marked(stored, INSTANTS) and not all(each.tz for each in times):
                    return False
        return True


def _is_list_of_nulls(kind: pa.DataType) -> bool:
    return kind in (pa.list_(pa.null()), pa.large_list(pa.null()))


def _timestamps(kind: pa.DataType) -> Iterator[pa.DataType]:
    if pa.types.is_timestamp(kind):
        yield kind
    for place in range(kind.num_fields):
        yield from _timestamps(kind.field(place).type)


def _in_utc(kind: pa.DataType) -> pa.DataType:
    return pa.timestamp(kind.unit, "UTC") if pa.types.is_timestamp(kind) else kind


def _fields_of(name: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    for inner in kind if pa.types.is_struct(kind) else ():
        yield f"{name}.{inner.name}", inner.type
        yield from _fields_of(f"{name}.{inner.name}", inner.type)
