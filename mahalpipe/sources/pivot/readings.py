"""Long rows as plain records of numbers, which can be sorted and set aside on disk."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
lazy import polars as pl

from mahalpipe.cancellation import check_cancelled
from mahalpipe.errors import DataError, JobError, listed
from mahalpipe.formats.arrow import (
    is_number,
    is_text,
    numbers,
    text_array,
    texts_of,
    truths,
    value_type,
)
from mahalpipe.formats.csv.text import UnstatedError
from mahalpipe.formats.csv.values import NotANumberError, parse_numbers
from mahalpipe.formats.files.parquet import ReadRequest
from mahalpipe.formats.files.partitions import partition_values
from mahalpipe.job.schema import MAX_FEATURES, Pivot, seconds_in
from mahalpipe.model.spec import NullValues
from mahalpipe.sources.catalog import Catalog
from mahalpipe.sources.null_codes import is_code
from mahalpipe.sources.units import Unit
from mahalpipe.stats.arrays import Floats, Ints
lazy from mahalpipe.sources.sql.text import UnreadableError, as_times, looks_like_a_date

Records = NDArray[Any]  # with the fields `time`, `keys`, `tag` and `value`
_BATCH_ROWS = 1 << 17


@dataclass(frozen=True)
class Recipe:
    """All that decides what long rows become."""

    pivot: Pivot
    index: tuple[tuple[str, pa.DataType], ...]  # but for partition keys, which the folder holds
    null_values: tuple[NullValues, ...]
    date_format: str | None

    @classmethod
    def of(cls, pivot: Pivot, catalog: Catalog, null_values: Sequence[NullValues]) -> Recipe:
        named = [pivot.names, pivot.values, *pivot.index]
        if repeated := [name for name in named if named.count(name) > 1]:
            raise JobError(f"`pivot` names `{repeated[0]}` twice. Give each column one part.")
        for name, key in zip(named, ["names", "values", *["index"] * len(named)], strict=False):
            catalog.require_plain(name, f"pivot.{key}")
        index = tuple(
            (name, _plain(catalog.carried_type(name)))
            for name in pivot.index
            if name not in catalog.partition_columns
        )
        return cls(pivot, index, tuple(null_values), catalog.date_format)

    def codes(self, name: str) -> list[str]:
        """Those for one tag or column. A plain list is for the column of readings."""
        own = ({self.pivot.values: e} if isinstance(e, list) else e or {} for e in self.null_values)
        return [code for each in own for code in each.get(name, [])]


def _plain(kind: pa.DataType) -> pa.DataType:
    return pa.string() if is_text(kind) or pa.types.is_null(kind) else value_type(kind)


class Vocabulary:
    """The distinct values of a column so far, each known by its place."""

    def __init__(self, kind: pa.DataType) -> None:
        self.values = pa.nulls(0, kind)

    def places(self, column: pa.Array) -> Ints:
        column = column.cast(self.values.type)
        self.values = pa.concat_arrays([self.values, column.unique()]).unique()
        return numbers(pc.index_in(column, self.values))

    def ranks(self) -> Ints:
        return np.argsort(numbers(pc.sort_indices(self.values)))


def time_column(columns: dict[str, pa.Array], date_format: str | None) -> str | None:
    """The first that holds timestamps, or else times as text, or else dates."""

    def spells_times(column: pa.Array) -> bool:
        if not is_text(column.type):
            return False
        first = pl.Series(column.cast(pa.string()).drop_null()[:1])
        try:
            return bool(as_times(first, date_format, True).count())
        except UnreadableError:
            return looks_like_a_date(first[0])

    tests: list[Callable[[pa.Array], bool]] = [
        lambda column: pa.types.is_timestamp(column.type),
        spells_times,
        lambda column: pa.types.is_date(column.type),
    ]
    return next((name for test in tests for name, each in columns.items() if test(each)), None)


class Readings:
    """Reads the long rows of one folder or table, and remembers what its codes stand for."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.tags = Vocabulary(pa.string())
        self.keys = {name: Vocabulary(kind) for name, kind in recipe.index}
        self.time: str | None = None  # the column that orders the rows, if any can
        self.time_type = pa.int64()
        self._started = False

    def of(self, unit: Unit) -> Iterator[Records]:
        pivot = self.recipe.pivot
        folder = partition_values(unit.partition)
        names = [pivot.names, pivot.values, *dict(self.recipe.index)]
        request = ReadRequest(tuple(name for name in names if name not in folder), _BATCH_ROWS)
        first_row = unit.pieces[0].first_row
        for batch in filter(len, unit.read(request)):
            check_cancelled()
            columns = {
                name: pa.repeat(text_array([folder[name]])[0], len(batch))
                if name in folder
                else batch.column(name)
                for name in names
            }
            yield self._records(columns, unit.pieces[0].name, first_row)
            first_row += len(batch)

    def _records(self, columns: dict[str, pa.Array], file: str, first_row: int) -> Records:
        pivot = self.recipe.pivot
        columns |= {name: columns[name].cast(kind) for name, kind in self.recipe.index}
        if not self._started:
            self._choose_time({name: columns[name] for name in self.keys})
        if self.time:
            columns[self.time] = self._times(columns[self.time], file)
        for name in filter(None, (pivot.names, self.time)):
            if (missing := truths(columns[name].is_null(nan_is_null=True))).any():
                raise DataError(
                    f"{file}, row {first_row + int(missing.argmax()) + 1:,}: `{name}` is missing, "
                    "so `pivot` has no place for the reading. Fill it in, or remove the row."
                )
        time_dtype = "f8" if pa.types.is_floating(self.time_type) else "i8"
        fields = [("time", time_dtype), ("keys", "i4", len(self.keys)), ("tag", "i4")]
        records = np.zeros(len(columns[pivot.names]), [*fields, ("value", "f8")])
        if self.time:
            records["time"] = self._floored(columns[self.time])
        for place, (name, vocabulary) in enumerate(self.keys.items()):
            records["keys"][:, place] = vocabulary.places(columns[name])
        records["tag"] = self.tags.places(columns[pivot.names])
        if len(self.tags.values) > MAX_FEATURES:
            raise DataError(
                f"{file}: `{pivot.names}` has over {MAX_FEATURES:,} values, and each would be a "
                "column. Check `pivot.names`, or export fewer tags."
            )
        records["value"] = self._values(columns[pivot.values], records["tag"], file, first_row)
        return records

    def _choose_time(self, index: dict[str, pa.Array]) -> None:
        self._started = True
        self.time = time_column(index, self.recipe.date_format)
        if self.time:
            kind = index[self.time].type
            unit = "ns" if getattr(kind, "unit", None) == "ns" else "us"
            self.time_type = pa.timestamp(unit, getattr(kind, "tz", None))
        elif self.recipe.pivot.every:
            raise JobError(
                "`pivot.every` needs a timestamp or a date in `pivot.index`, and the rows have "
                f"none in {listed(self.recipe.pivot.index)}. Name one, set `csv.date_format` if it "
                "is text, or remove `every`."
            )
        else:
            kinds = {name: column.type for name, column in index.items()}
            ordered = [n for n, k in kinds.items() if k in (pa.int64(), pa.float64())]
            self.time = next((name for name in ordered if not index[name].null_count), None)
            self.time_type = kinds.get(self.time or "", pa.int64())
        self.keys.pop(self.time or "", None)

    def _times(self, column: pa.Array, file: str) -> pa.Array:
        if is_text(column.type):
            try:
                texts = pl.Series(self.time, column)
                column = as_times(texts, self.recipe.date_format, True).to_arrow()
            except UnreadableError as error:
                raise DataError(f"{file}: under `pivot`, {error}.") from None
        return column.cast(self.time_type)

    def _floored(self, times: pa.Array) -> NDArray[Any]:
        if not pa.types.is_timestamp(times.type):
            return numbers(times)
        ticks = numbers(times.view(pa.int64()))
        if not (every := self.recipe.pivot.every):
            return ticks
        step = max(round(seconds_in(every) * (1e9 if times.type.unit == "ns" else 1e6)), 1)
        return ticks - ticks % step

    def _values(self, column: pa.Array, tags: Ints, file: str, first_row: int) -> Floats:
        recipe = self.recipe
        name = recipe.pivot.values
        own = {
            place: recipe.codes(tag or "") for place, tag in enumerate(texts_of(self.tags.values))
        }
        if is_text(column.type):
            cells = column.cast(pa.string())
            words = [
                *recipe.codes(name),
                *(c for cs in own.values() for c in cs if c[:1].isalpha()),
            ]
            try:
                column = parse_numbers(cells, ".", False, words)
            except NotANumberError as error:
                found = list(dict.fromkeys(cells[row].as_py() for row in error.rows[:1000]))[:20]
                raise UnstatedError(
                    f"{file}, row {first_row + error.rows[0] + 1:,}, column `{name}`: {found[0]!r} "
                    "is not a number. If the words among the numbers all mean a missing value, "
                    f"list them in `null_values`: {json.dumps(found, ensure_ascii=False)}.",
                    "null_values",
                    found,
                    f"{listed(found)} among numbers",
                ) from None
        elif not (is_number(column.type) or pa.types.is_null(column.type)):
            raise DataError(
                f"`{name}` is {column.type} in {file}, but `pivot.values` needs numbers."
            )
        values = numbers(column)
        missing = is_code(values, recipe.codes(name), column.type)
        for place, codes in own.items():
            if codes:
                missing |= (tags == place) & is_code(values, codes, column.type)
        return np.where(missing, np.nan, values)
