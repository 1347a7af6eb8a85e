"""SQL expressions over one row at a time, evaluated by Polars. Imported only when a job has one."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import islice, product
from operator import and_

import polars as pl
import pyarrow as pa

from mahalpipe.errors import DataError, JobError
from mahalpipe.sources.arrow import is_text, value_type
from mahalpipe.sources.catalog import Catalog

_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"|`[^`]*`|--.*|/\*.*?\*/")
_BEYOND_THE_ROW = re.compile(
    r"\b(select|from\s+read_\w+|current_(date|time|timestamp)|localtime(stamp)?)\b"
    r"|\b(now|today|random|rand|uuid)\s*\(",
    re.IGNORECASE,
)
_USES_DATES = re.compile(
    r"\b(date|timestamp|datetime|interval)\s*['(]|(::|\bas\s)\s*(date|timestamp|datetime)\b"
    r"|\b(extract|date_part|date_trunc|strftime)\s*\(",
    re.IGNORECASE,
)
MAX_CHARACTERS = 100_000


def parse(text: str, key: str) -> pl.Expr:
    if len(text) > MAX_CHARACTERS:
        raise JobError(f"`{key}` is over {MAX_CHARACTERS:,} characters long. Shorten it.")
    # Checked before parsing, because Polars opens the files that a subquery names as it parses.
    if _BEYOND_THE_ROW.search(_QUOTED.sub("", text)):
        raise _not_row_wise(text, key)
    masked = _QUOTED.sub(lambda found: "'" * found[0].startswith("'"), text)
    for items in re.findall(r"(?i)\bin\s*\(([^()]*)\)", masked):
        if "'" in items and re.search(r"(^|,)\s*[-+.]?\d", items):  # Polars would make all text
            raise JobError(f"`{key}` ({text}) has a list of numbers and text. Quote all or none.")
    try:
        return pl.sql_expr(text)
    except pl.exceptions.PolarsError as error:
        raise JobError(f"`{key}` ({text}) is not a SQL expression: {_reason(error)}.") from None


def column_names(text: str, key: str) -> list[str]:
    return list(dict.fromkeys(parse(text, key).meta.root_names()))


@dataclass(frozen=True)
class Expression:
    text: str
    key: str  # the job key that holds it
    stored: dict[str, pa.DataType]  # each column's type in the input ...
    read_as: dict[str, pl.DataType]  # ... and in the expression

    @classmethod
    def bind(cls, text: str, key: str, catalog: Catalog, condition: bool) -> "Expression":
        """Check it against the input's columns. A condition gives true or false; anything else
        must give a number."""
        names = column_names(text, key)
        if not names and not condition:
            raise _not_row_wise(text, key)
        for name in names:
            catalog.require(name, key)
        stored = {name: value_type(catalog.type_of(name)) for name in names}
        failures = []
        for choice in islice(product(*(_readings(k, condition) for k in stored.values())), 1024):
            bound = cls(text, key, stored, dict(zip(names, choice, strict=True)))
            if _compares_text_with_number(parse(text, key), bound.read_as):
                failures.append("it compares text with a number; quote the one or CAST the other")
                continue
            try:
                kind = bound._select(pl.DataFrame(schema=bound.read_as).clear(1)).dtype
            except pl.exceptions.PolarsError as error:
                failures.append(_reason(error))
                continue
            bound._check_row_wise()
            if kind == pl.Boolean or (kind.is_numeric() and not condition):
                return bound
            failures.append(f"it gives {kind}, not {'true or false' if condition else 'a number'}")
        if "GROUP BY" in failures[0]:
            raise _not_row_wise(text, key)
        raise JobError(f"`{key}` ({text}) does not fit the input's columns: {failures[0]}.")

    def _check_row_wise(self) -> None:
        # Untyped columns let a date be compared with text, as it can be in a query.
        for schema in (self.read_as, dict.fromkeys(self.read_as, pl.Null())):
            try:
                if parse(self.text, self.key).meta.is_row_separable(schema=schema):
                    return
                break
            except pl.exceptions.PolarsError:
                continue
        raise _not_row_wise(self.text, self.key)

    def evaluate(self, columns: Mapping[str, pa.Array], n_rows: int, place: str) -> pa.Array:
        try:
            frame = self._frame(columns) if columns else pl.DataFrame({"": range(n_rows)})
            result = self._select(frame)
        except (pl.exceptions.PolarsError, pa.ArrowInvalid) as error:
            raise DataError(
                f"`{self.key}` ({self.text}) fails in {place}: {_reason(error)}."
            ) from None
        return (result if result.dtype == pl.Boolean else result.cast(pl.Float64)).to_arrow()

    def _frame(self, columns: Mapping[str, pa.Array]) -> pl.DataFrame:
        series = (pl.Series(name, each.cast(self.stored[name])) for name, each in columns.items())
        return pl.DataFrame([_read(each, self.read_as[each.name], self.text) for each in series])

    def _select(self, frame: pl.DataFrame) -> pl.Series:
        # `parse` has shown the text to be one expression, so it cannot leave the brackets.
        return frame.sql(f"SELECT (\n{self.text}\n) FROM self").to_series()


def prunable_partitions(
    text: str, key: str, partitions: list[dict[str, str | None]], null_values: object
) -> list[bool]:
    """True for each partition in which the condition fails whatever the row."""
    coded = null_values if isinstance(null_values, dict) else {}
    values = pl.DataFrame(partitions, dict.fromkeys(partitions[0], pl.String))
    failing = pl.repeat(False, len(partitions), eager=True)
    for part in _conjuncts(parse(text, key)):
        names = list(dict.fromkeys(part.meta.root_names()))
        if not names or any(name not in values or name in coded for name in names):
            continue
        # The rest of the condition may decide between text and numbers, so both must fail.
        verdicts = []
        for choice in product(*[(pl.String(), pl.Float64())] * len(names)):
            schema = dict(zip(names, choice, strict=True))
            if _compares_text_with_number(part, schema):
                continue
            # Where no reading works, nothing is pruned, and binding reports the fault.
            with suppress(pl.exceptions.PolarsError):
                frame = pl.DataFrame([_read(values[n], kind, text) for n, kind in schema.items()])
                if part.meta.is_row_separable(schema=frame.schema):
                    verdicts.append(frame.select(part.not_().fill_null(True)).to_series())
        if verdicts:
            failing |= reduce(and_, verdicts)
    return failing.to_list()


def _read(values: pl.Series, kind: pl.DataType, text: str) -> pl.Series:
    """Text that the expression cannot use as text is read as numbers or, failing that, as dates."""
    if values.dtype == pl.String and kind.is_temporal():
        return values.str.to_datetime()
    if values.dtype == pl.String and kind.is_float():
        texts, values = values, values.cast(kind, strict=False)
        # From 2**53 on, neighbouring ids would be the same float.
        unfit = (values.is_null() & texts.is_not_null()) | values.abs().is_between(2**53, 1e20)
        if unfit.any():
            if _USES_DATES.search(text):
                return texts.str.to_datetime()
            raise pl.exceptions.InvalidOperationError(
                f"it uses `{texts.name}` as a number, which {texts.filter(unfit)[0]!r} cannot be. "
                "To compare text, dates or long ids, put the value in single quotes"
            )
    values = values.cast(kind)
    if kind.is_float() and not (finite := values.is_finite()).all():
        return values.set(finite.not_().fill_null(False), None)
    return values


def _compares_text_with_number(expression: pl.Expr, schema: Mapping[str, pl.DataType]) -> bool:
    """For `month = 6` and `month IN (6)`, Polars would compare with the text "6", and miss "06"."""
    frame, pending = pl.DataFrame(schema=schema), [expression] * (pl.String() in schema.values())
    while pending:
        node = pending.pop()
        pending += (operands := node.meta.pop())
        if len(operands) != 2 or not any(each.meta.is_literal() for each in operands):
            continue
        with suppress(pl.exceptions.PolarsError):
            types = (frame.select(each).dtypes[0] for each in operands)
            kinds = [each.inner if isinstance(each, pl.List) else each for each in types]
            if pl.String in kinds and any(k.is_numeric() or k == pl.Boolean for k in kinds):
                [(kind, body)] = json.loads(node.meta.serialize(format="json")).items()
                if kind == "BinaryExpr" or re.search("IsIn|Binary", str(body.get("function"))):
                    return True
    return False


def _readings(kind: pa.DataType, condition: bool) -> list[pl.DataType]:
    """The types to try a column as. Partition values and CSV dates arrive as text."""
    if is_text(kind):
        return [pl.String(), pl.Float64(), pl.Datetime()]
    own = pl.Series(pa.nulls(0, kind)).dtype
    # Arithmetic in a narrow type would overflow or round.
    if own.is_integer() and condition:
        return [own if own == pl.UInt64 else pl.Int64()]
    return [pl.Float64(), own] if own == pl.Null or (own.is_numeric() and not condition) else [own]


def _conjuncts(expression: pl.Expr) -> Iterator[pl.Expr]:
    node = json.loads(expression.meta.serialize(format="json"))
    if node.get("BinaryExpr", {}).get("op") == "And":
        for part in expression.meta.pop():
            yield from _conjuncts(part)
    else:
        yield expression


def _not_row_wise(text: str, key: str) -> JobError:
    return JobError(
        f"`{key}` ({text}) must depend on its own row alone. Aggregates, windows, subqueries, "
        "clocks and random numbers would differ from batch to batch. Write the value in instead."
    )


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
