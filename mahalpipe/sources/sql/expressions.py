"""SQL expressions over one row at a time, bound to the columns of an input."""

import re
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache

import polars as pl
import pyarrow as pa
from sqlglot import exp

from mahalpipe.errors import DataError, JobError
from mahalpipe.formats.arrow import is_text, value_type
from mahalpipe.job import Source
from mahalpipe.sources.catalog import Catalog
from mahalpipe.sources.sql import syntax
from mahalpipe.sources.sql.program import Program
from mahalpipe.sources.sql.syntax import RefusalError
from mahalpipe.sources.sql.terms import NUMBER, TEXT, TRUTH, Term
from mahalpipe.sources.sql.text import UnreadableError, finite

_SHOWN_CHARACTERS = 200
_FIXED_OFFSET = re.compile(r"[-+]\d\d:\d\d")


@dataclass(frozen=True, eq=False)
class Expression:
    """A condition, which gives true or false, or a derived feature, which gives a number."""

    text: str
    setting: str  # the one that holds it
    stored: dict[str, pa.DataType]  # the columns that it uses
    condition: bool
    date_format: str | None

    @classmethod
    def bind(cls, text: str, setting: str, catalog: Catalog, condition: bool) -> Expression:
        """Check it against the input's columns."""
        names = column_names(text, setting)
        for name in names:
            catalog.require(name, setting)
        stored = {name: value_type(catalog.type_of(name)) for name in names}
        bound = cls(text, setting, stored, condition, catalog.date_format)
        with _explained(text, setting):
            if not names and not condition:
                raise RefusalError(syntax.NOT_ROW_WISE)
            bound._evaluate({name: pa.nulls(1, kind) for name, kind in stored.items()}, 1)
        return bound

    def refuse_subscripts(self, lists: Container[str]) -> None:
        """Of lists whose elements are features, where `e[1]` could mean either of two."""
        with _explained(self.text, self.setting):
            for node in syntax.parse(self.text).find_all(exp.Bracket):
                column = node.this
                if isinstance(column, exp.Column) and (name := syntax.column_name(column)) in lists:
                    raise RefusalError(
                        f"counts the elements of `{name}` from 1, as SQL does, but its features "
                        f'count from 0. Put the feature\'s name in double quotes, as in "{name}[0]"'
                    )

    def evaluate(self, columns: Mapping[str, pa.Array], n_rows: int, place: str) -> pa.Array:
        try:
            return self._evaluate(columns, n_rows).to_arrow()
        except (pl.exceptions.PolarsError, pa.ArrowInvalid, UnreadableError) as error:
            raise DataError(
                f"{_named(self.text, self.setting)} fails in {place}: {_reason(error)}."
            ) from None

    def _evaluate(self, columns: Mapping[str, pa.Array], n_rows: int) -> pl.Series:
        series = [_series(name, each.cast(self.stored[name])) for name, each in columns.items()]
        return self._run(pl.DataFrame(series or {"": range(n_rows)}))

    def _run(self, frame: pl.DataFrame) -> pl.Series:
        program, result = _compiled(
            self.text, (*self.stored.items(),), self.condition, self.date_format
        )
        return program.run(frame, result)


class VerbatimExpression(Expression):
    """A feature of a format-1 model, which was fitted on Polars' own reading of its text."""

    def _run(self, frame: pl.DataFrame) -> pl.Series:
        numeric = frame.with_columns(pl.selectors.numeric().cast(pl.Float64))
        with suppress(pl.exceptions.PolarsError):
            return numeric.sql(f"SELECT (\n{self.text}\n) FROM self").to_series().cast(pl.Float64)
        return super()._run(frame)  # it reads text as numbers or dates


def column_names(text: str, setting: str) -> list[str]:
    with _explained(text, setting):
        return syntax.column_names(syntax.parse(text))


def prunable_partitions(
    source: Source, setting: str, partitions: list[dict[str, str | None]]
) -> list[bool]:
    """True for each partition in which the source's `where` fails whatever the row."""
    text = source.where or ""
    coded = source.null_values if isinstance(source.null_values, dict) else {}
    usable = [name for name in partitions[0] if name not in coded]
    frame = pl.DataFrame(partitions, dict.fromkeys(partitions[0], pl.String))
    columns = {name: _stored_term(name, pa.string()) for name in usable}
    failing = pl.repeat(False, len(partitions), eager=True)
    with _explained(text, setting):
        tree = syntax.parse(text)
        for part in syntax.conjuncts(tree):
            if (names := syntax.column_names(part)) and set(names) <= set(usable):
                program = Program(columns, tree, source.date_format)
                result = program.read_as(TRUTH, program.term(part))
                with suppress(UnreadableError):  # reported with its file, unless that is pruned
                    failing |= program.run(frame, result).not_().fill_null(True)
    return failing.to_list()


@lru_cache(maxsize=8192)
def _compiled(
    text: str, stored: tuple[tuple[str, pa.DataType], ...], condition: bool, date_format: str | None
) -> tuple[Program, Term]:
    tree: exp.Expr = syntax.parse(text)
    columns = {name: _stored_term(name, kind) for name, kind in stored}
    for name, term in columns.items():
        if term.dtype == pl.Float32 and not condition:
            columns[name] = replace(term, value=term.value.cast(pl.Float64), dtype=pl.Float64())
    program = Program(columns, tree, date_format)
    result = program.term(tree)
    wanted = TRUTH if condition else NUMBER
    if result.kind not in (wanted, TRUTH, "null") and not (result.kind == TEXT and result.column):
        raise RefusalError(f"gives {result.kind}, not {wanted}")
    result = program.read_as(wanted, result)
    return program, result if condition else replace(result, value=result.value.cast(pl.Float64))


def _stored_term(name: str, kind: pa.DataType) -> Term:
    dtype = _series(name, pa.nulls(0, kind)).dtype
    value = pl.col(name)
    term = Term(value, dtype, column=name)
    if pa.types.is_timestamp(kind) and _FIXED_OFFSET.fullmatch(kind.tz or ""):
        return replace(
            term, offset=datetime.fromisoformat(f"2000-01-01T00:00{kind.tz}").utcoffset()
        )
    if pa.types.is_decimal(kind):
        return replace(term, decimals=kind.scale, bits=4 * kind.precision)
    return replace(term, decimals=0, bits=kind.bit_width) if pa.types.is_integer(kind) else term


def _series(name: str, array: pa.Array) -> pl.Series:
    """In a type that Polars has, and with no NaN or infinity."""
    kind = array.type
    if pa.types.is_timestamp(kind) and _FIXED_OFFSET.fullmatch(kind.tz or ""):
        array = array.cast(pa.timestamp(kind.unit, "UTC"))
    elif pa.types.is_decimal(kind):  # by way of text, which rounds as a literal does
        whole = kind.scale == 0 and kind.precision <= 38
        return pl.Series(name, array.cast(pa.string())).cast(pl.Int128 if whole else pl.Float64)
    elif pa.types.is_float16(kind):
        array = array.cast(pa.float32())
    values = pl.Series(name, array if not is_text(kind) else array.cast(pa.large_string()))
    return finite(values) if values.dtype.is_float() and not values.is_finite().all() else values


@contextmanager
def _explained(text: str, setting: str) -> Iterator[None]:
    try:
        yield
    except RefusalError as error:
        raise JobError(f"{_named(text, setting)} {error}.") from None
    except RecursionError:
        raise JobError(f"{_named(text, setting)} is nested too deeply. Simplify it.") from None
    except (
        pl.exceptions.PolarsError,
        pa.ArrowException,
        ArithmeticError,
        TypeError,
        ValueError,
    ) as error:
        if "GROUP BY" in str(error):
            raise JobError(f"{_named(text, setting)} {syntax.NOT_ROW_WISE}.") from None
        raise JobError(
            f"{_named(text, setting)} does not fit the input's columns: {_reason(error)}."
        ) from None


def _named(text: str, setting: str) -> str:
    return f"`{setting}` ({text[:_SHOWN_CHARACTERS]}{'...' * (len(text) > _SHOWN_CHARACTERS)})"


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".").replace("\0", "")
