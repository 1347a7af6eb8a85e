"""A unit's rows as batches: filtered, with codes for missing values applied, features at hand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mahalpipe.errors import DataError
from mahalpipe.formats.arrow import (
    MatrixBatch,
    as_element,
    filtered,
    is_text,
    numbers,
    stored_in,
    text_array,
    truths,
)
from mahalpipe.formats.files.parquet import ReadRequest
from mahalpipe.formats.files.partitions import partition_values
from mahalpipe.model.spec import Feature, FitSpec, NullValues
from mahalpipe.model.strata import Stratum
from mahalpipe.sources.catalog import Catalog
from mahalpipe.sources.clock import Clock
from mahalpipe.sources.null_codes import is_code, without_codes
from mahalpipe.sources.strata import combine, encode
from mahalpipe.sources.units import Piece, Unit
from mahalpipe.sources.vectors import LengthError, as_matrix, element_names
from mahalpipe.stats import sampling
from mahalpipe.stats.arrays import Columns, Floats, Ints, Mask
lazy from mahalpipe.sources.sql import expressions

if TYPE_CHECKING:  # a dataclass would load a lazy import, to read its fields' types
    from mahalpipe.sources.sql.expressions import Expression

BATCH_ROWS = 1 << 18


def bind(
    text: str, setting: str, catalog: Catalog, condition: bool = False, verbatim: bool = False
) -> Expression:
    kind = expressions.VerbatimExpression if verbatim else expressions.Expression
    return kind.bind(text, setting, catalog, condition)


@dataclass(frozen=True, eq=False, repr=False)
class Reader:
    """How one pass turns any unit of an input into batches."""

    features: tuple[str | Expression, ...]
    resolution: Floats  # (n_features,): the rounding of each one's coarsest stored type
    null_values: dict[str, list[str]]
    where: Expression | None
    request: ReadRequest
    used: frozenset[str]  # the columns that are not merely carried
    context: tuple[str | Expression, ...] = ()
    clock: Clock | None = None

    @classmethod
    def for_catalog(
        cls,
        catalog: Catalog,
        features: Sequence[Feature],
        null_values: Sequence[NullValues] = (),
        where: Expression | None = None,
        dividing: Sequence[str] = (),
        others: Sequence[str] = (),
        carried: Sequence[str] = (),
        spec: FitSpec | None = None,
    ) -> Reader:
        """`dividing` are read to group rows by, `others` for the pass's own use. A `spec` adds
        its context and its time."""
        n_features = len(features)
        features = [*features, *(spec.context_features if spec else ())]
        clock = Clock.of(spec.time, spec.group_by, catalog) if spec and spec.time else None
        if clock:
            dividing = [*dividing, *clock.series]
            others = [*others, clock.column]
        bound: list[str | Expression] = []
        inputs = []
        resolution = np.empty(len(features))
        for place, (name, text, verbatim) in enumerate(features):
            setting = "features" if place < n_features else "context"
            if text is None:
                bound.append(name)
                inputs.append([name])
                resolution[place] = catalog.require_number(name, setting)
            else:
                bound.append(
                    expression := bind(text, f"{setting}.{name}", catalog, verbatim=verbatim)
                )
                inputs.append(list(expression.stored))
                resolution[place] = max(map(catalog.resolution, expression.stored))
        sources = [name for names in inputs for name in names]
        codes: dict[str, list[str]] = {}
        for stated in filter(None, null_values):
            by_column = dict.fromkeys(sources, stated) if isinstance(stated, list) else stated
            codes |= {name: sorted({*codes.get(name, ()), *new}) for name, new in by_column.items()}

        lengths: dict[str, int] = {}
        as_stored = [each for each in bound if isinstance(each, str)]
        for column, place in filter(None, map(catalog.element, as_stored)):
            lengths[column] = max(lengths.get(column, 0), place + 1)
        for each in (*bound, where) if lengths else ():
            if each and not isinstance(each, str):
                each.refuse_subscripts(lengths)
        for column in lengths.keys() & codes.keys():
            codes |= dict.fromkeys(element_names(column, lengths[column]), codes[column])
        used = [*sources, *(where.stored if where else ()), *others]
        used = list(map(catalog.column_of, used))
        dividing = list(map(catalog.column_of, dividing))
        plain = dict.fromkeys([*map(catalog.column_of, carried), *used])
        in_files = [
            name
            for name in plain | dict.fromkeys(dividing)
            if name not in catalog.partition_columns
        ]
        coded = [
            name
            for name in dividing
            if name in in_files and name not in plain and _text_everywhere(catalog, name)
        ]
        unsized = dict.fromkeys(
            catalog.column_of(name)
            for name in carried
            if name not in lengths
            and (
                catalog.column_of(name) != name or not pa.types.is_primitive(catalog.type_of(name))
            )
        )
        batch_rows = min(max((1 << 23) // max(len(sources), len(carried)), 8192), BATCH_ROWS)
        request = ReadRequest(
            tuple(in_files), batch_rows, tuple(coded), tuple(unsized), vectors=lengths
        )
        return cls(
            tuple(bound[:n_features]),
            resolution[:n_features],
            codes,
            where,
            request,
            frozenset([*used, *dividing]),
            tuple(bound[n_features:]),
            clock,
        )

    @property
    def fingerprint(self) -> object:
        """Everything here that can change what a batch holds."""

        def spelled(each: str | Expression | None) -> object:
            return (
                each
                if isinstance(each, str | None)
                else (each.text, str(each.stored), each.date_format)
            )

        values = [*map(spelled, self.features)], self.null_values, spelled(self.where)
        others = [*map(spelled, self.context)], self.clock
        return (*values, *others) if any(others) else values

    @property
    def sources(self) -> list[str]:
        """The columns that the features come from."""
        return [n for f in self.features for n in ([f] if isinstance(f, str) else f.stored)]

    @cached_property
    def sole_vector(self) -> str | None:
        """The list column whose elements are the features, just as they are."""
        for column, length in self.request.vectors.items() if not self.null_values else ():
            if list(self.features) == element_names(column, length):
                return column
        return None

    def with_request(self, **changes: Any) -> Reader:
        return replace(self, request=replace(self.request, **changes))

    def without_carried(self) -> Reader:
        return self.with_request(columns=tuple(n for n in self.request.columns if n in self.used))

    def batches(self, unit: Unit) -> Iterator[Batch]:
        """No batch is held while the next is decoded, here or by the callers, so that the two
        share memory and cache. That is why they use `map` where a loop would be plainer."""
        end = 0

        def prepare(table: pa.RecordBatch) -> Batch:
            nonlocal end
            batch = Batch(self, unit, table, end)
            end = end + len(table)
            if self.where is None or (kept := batch.meets(self.where)).all():
                return batch
            return Batch(self, unit, filtered(table, kept), batch.start, np.flatnonzero(kept))

        return filter(len, map(prepare, unit.read(self.request)))


def name_hash(name: str) -> int:
    return sampling.stream(name) >> 1


def _text_everywhere(catalog: Catalog, name: str) -> bool:
    return all(name in each.names and is_text(each.field(name).type) for _, each in catalog.schemas)


@dataclass(eq=False, repr=False)
class Batch:
    """The rows of a unit that are in memory at one time."""

    reader: Reader
    unit: Unit
    table: pa.RecordBatch  # as stored
    start: int  # where in the unit it begins
    kept: Ints | None = None  # the rows from there that `where` left, if it took any
    codes_seen: set[str] = field(default_factory=set)  # of `null_values`, in the columns used
    _matrices: dict[str, NDArray[Any]] = field(default_factory=dict)
    _strata: dict[tuple[str, ...], tuple[list[Stratum], Ints]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def features(self) -> Columns:
        """One array per feature, with NaN for nulls."""
        table = self.table
        reader = self.reader
        if (
            isinstance(table, MatrixBatch)
            and reader.features == table.names
            and not reader.null_values
        ):
            return table.matrix.T
        if reader.sole_vector:
            return self._matrix(reader.sole_vector).T
        return list(map(self._values, reader.features))

    def _matrix(self, column: str) -> NDArray[Any]:
        length = self.reader.request.vectors[column]
        if column not in self._matrices:
            try:
                self._matrices[column] = as_matrix(self.stored(column), length)
            except LengthError as error:
                raise DataError(
                    f"{self.place(error.row)}: `{column}` has {error.length:,} values, where the "
                    f"features are {length:,} of it. Give every list that length, or make it null. "
                    f"To use only its first values, derive each, as in {{a: '\"{column}[0]\"'}}."
                ) from None
        return self._matrices[column]

    def _values(self, source: str | Expression) -> NDArray[Any]:
        return self.numbers(source) if isinstance(source, str) else numbers(self._evaluate(source))

    @property
    def context(self) -> Floats:
        """(n_context, n_rows)"""
        columns = list(map(self._values, self.reader.context))
        return np.array(columns, np.float64).reshape(len(columns), len(self))

    @cached_property
    def times(self) -> Floats:
        clock = self.reader.clock
        assert clock is not None
        times = clock.times(self.stored(clock.column), self.locate(0)[0])
        if not (known := np.isfinite(times)).all():
            raise DataError(
                f"{self.place(int(known.argmin()))}: the time `{clock.column}` is missing. "
                f'Fill it in, or set `input.where` to: "{clock.column}" IS NOT NULL.'
            )
        return times

    @property
    def series(self) -> tuple[list[Stratum], Ints]:
        """The distinct series, and each row's place among them."""
        clock = self.reader.clock
        return (
            self.strata(clock.series)
            if clock and clock.series
            else ([()], np.zeros(len(self), int))
        )

    @property
    def has_nulls(self) -> bool:
        return not isinstance(self.table, MatrixBatch) and any(
            c.null_count for c in self.table.columns
        )

    def numbers(self, name: str) -> NDArray[Any]:
        element = as_element(name)
        if element and element[0] in self.reader.request.vectors:
            values = self._matrix(element[0])[:, element[1]]
            kind = pa.from_numpy_dtype(values.dtype)
        else:
            values = numbers(array := self.stored(name))
            kind = array.type
        for code in self.reader.null_values.get(name, ()):
            if (found := is_code(values, [code], kind)).any():
                self.codes_seen.add(code)
                values = np.where(found, np.nan, values)
        return values

    def stored(self, name: str) -> pa.Array:
        """Nulls of no type where this file lacks the column, or has no value in it."""
        folder = partition_values(self.unit.partition)
        if name in folder:
            return pa.repeat(text_array([folder[name]])[0], len(self))
        return stored_in(self.table, name)

    def meets(self, condition: Expression) -> Mask:
        return truths(self._evaluate(condition))

    def _evaluate(self, expression: Expression) -> pa.Array:
        codes = self.reader.null_values
        columns = {n: without_codes(self.stored(n), codes.get(n, [])) for n in expression.stored}
        for name, column in columns.items():
            if column.null_count > self.stored(name).null_count:
                self.codes_seen.update(codes[name])
        return expression.evaluate(columns, len(self), self.locate(0)[0])

    def strata(self, names: Sequence[str]) -> tuple[list[Stratum], Ints]:
        """The distinct values of these columns, and each row's place among them."""
        if known := self._strata.get(tuple(names)):
            return known
        folder = partition_values(self.unit.partition)
        columns = []
        for name in names:
            array = text_array([folder[name]]) if name in folder else self.stored(name)
            texts, codes = encode(array, self.reader.null_values.get(name, []))
            columns.append((texts, np.zeros(len(self), np.intp) if name in folder else codes))
        return self._strata.setdefault(tuple(names), combine(columns))

    def positions(self, rows: Ints | None = None) -> Ints:
        """Where in the unit these rows (all, by default) lie."""
        if rows is None:
            rows = np.arange(len(self))
        return self.start + (rows if self.kept is None else self.kept[rows])

    def by_piece(self) -> Iterator[tuple[Piece, slice, Ints]]:
        """Each file with rows here: which rows, and their numbers in that file."""
        positions = self.positions()
        start = 0
        for piece in self.unit.pieces:
            first, last = positions.searchsorted([start, start + piece.n_rows])
            if last > first:
                yield piece, slice(first, last), positions[first:last] + (piece.first_row - start)
            start += piece.n_rows

    def draws(self, purpose: str, seed: int) -> Floats:
        """A fixed number in [0, 1) per row, from the seed, the file's name and the row number."""
        draws = np.empty(len(self))
        for piece, rows, numbers_in_file in self.by_piece():
            start = sampling.stream(purpose, seed, piece.name)
            draws[rows] = sampling.uniform(start, numbers_in_file)
        return draws

    def least_priorities(self, seed: int, rate: float) -> tuple[Ints, Floats, Ints]:
        """The rows whose fixed priority is below `rate`, those priorities, and (2, n_rows) where
        the rows are: a hash of the file's name, and the number in that file."""
        found = []
        end = self.start + self.n_before_where
        start = 0
        for piece in self.unit.pieces:
            shift = piece.first_row - start
            first = max(self.start, start)
            start += piece.n_rows
            if first < min(end, start):
                stream = sampling.stream("sample", seed, piece.name)
                numbers, priorities = sampling.least_priorities(
                    stream, first + shift, min(end, start) + shift, rate
                )
                name = np.full(len(numbers), name_hash(piece.name))
                found.append((numbers - shift - self.start, priorities, np.array([name, numbers])))
        rows, priorities, places = (
            np.concatenate(each, axis=-1) for each in zip(*found, strict=True)
        )
        if self.kept is None:
            return rows, priorities, places
        kept_rows = self.kept.searchsorted(rows)
        is_kept = self.kept[kept_rows] == rows
        return kept_rows[is_kept], priorities[is_kept], places[:, is_kept]

    def places(self, rows: Ints) -> Ints:
        """(2, n_rows): a hash of each one's file's name, and its number in that file."""
        pieces = self.unit.pieces
        starts = np.cumsum([0, *(piece.n_rows for piece in pieces)])
        positions = self.positions(rows)
        at = starts.searchsorted(positions, "right") - 1
        names, firsts = np.array([(name_hash(piece.name), piece.first_row) for piece in pieces]).T
        return np.array([names[at], positions - starts[at] + firsts[at]])

    @property
    def n_before_where(self) -> int:
        """Its rows as stored, up to the last that was kept."""
        return len(self) if self.kept is None else int(self.kept[-1]) + 1

    def locate(self, row: int) -> tuple[str, int]:
        """The file, and the row's number in it from 0."""
        position = self.start + int(row if self.kept is None else self.kept[row])
        for piece in self.unit.pieces:
            if position < piece.n_rows:
                break
            position -= piece.n_rows
        return piece.name, piece.first_row + position

    def place(self, row: int) -> str:
        name, number = self.locate(row)
        return f"{name}, row {number + 1:,}"
