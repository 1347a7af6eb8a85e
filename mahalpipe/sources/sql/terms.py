"""The typed values that an expression is made of."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal

import polars as pl
from sqlglot import exp

from mahalpipe.formats.files.partitions import year_first
from mahalpipe.sources.sql.syntax import RefusalError

Kind = Literal["a number", "text", "true or false", "a date", "null", "another type"]
NUMBER: Kind = "a number"
TEXT: Kind = "text"
TRUTH: Kind = "true or false"
TIME: Kind = "a date"

INTEGER_BITS = 126  # what 128-bit arithmetic holds with room to spare


@dataclass(frozen=True)
class Term:
    """A part of an expression, with its type."""

    value: pl.Expr
    dtype: pl.DataType
    column: str | None = None  # if it is a column as stored, whose text may be read as need be
    literal: str | None = None  # if it is quoted text
    decimals: int | None = None  # if it is an exact number
    bits: int = 64  # if it is an integer: a bound on its size
    offset: timedelta | None = None  # if it is an instant whose zone is a fixed offset

    @property
    def kind(self) -> Kind:
        if self.dtype.is_numeric():
            return NUMBER
        if self.dtype in (pl.Date, pl.Datetime):
            return TIME
        kinds: dict[Any, Kind] = {pl.String: TEXT, pl.Boolean: TRUTH, pl.Null: "null"}
        return kinds.get(self.dtype.base_type(), "another type")

    @property
    def is_instant(self) -> bool:
        return getattr(self.dtype, "time_zone", None) is not None

    def on_its_clock(self) -> Term:
        """An instant as its own zone shows it."""
        if not self.is_instant:
            return self
        value = self.value.dt.replace_time_zone(None) + (self.offset or timedelta(0))
        return Term(value, pl.Datetime("us"))


def literal_term(node: exp.Literal) -> Term:
    if node.is_string:
        return Term(pl.lit(node.name), pl.String(), literal=node.name)
    if node.is_int and (bits := int(node.name).bit_length()) <= INTEGER_BITS:
        return Term(pl.lit(int(node.name)), pl.Int64(), decimals=0, bits=bits)
    decimals = None if "e" in node.name.lower() else -int(Decimal(node.name).as_tuple().exponent)
    return Term(pl.lit(float(node.name)), pl.Float64(), decimals=decimals)


def quoted_as(kind: Kind, literal: str) -> Term:
    if kind == TIME and (moment := quoted_time(literal)):
        if moment.tzinfo is None:
            return Term(pl.lit(moment), pl.Datetime("us"))
        instant = in_utc(pl.lit(moment.astimezone(UTC).replace(tzinfo=None)))
        return replace(instant, offset=moment.utcoffset())
    if kind == TRUTH and literal.lower() in ("true", "false"):
        return Term(pl.lit(literal.lower() == "true"), pl.Boolean())
    if kind == NUMBER and (
        number := re.fullmatch(r"(-?)((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)", literal)
    ):
        term = literal_term(exp.Literal(this=number[2], is_string=False))
        return replace(term, value=0 - term.value) if number[1] else term
    advice = " Write it with the year first, as in '2026-01-31 08:00'" * (kind == TIME)
    raise RefusalError(f"uses '{literal}' as {kind}, which it is not.{advice}".rstrip("."))


def quoted_time(literal: str) -> datetime | None:
    """Digits alone are a number or a code, whatever date they might spell."""
    return None if literal.isdigit() else year_first(literal)


def is_month(literal: str) -> bool:
    return len(literal) < len("2026-1-1")


def in_utc(times: pl.Expr) -> Term:
    return Term(times.dt.replace_time_zone("UTC"), pl.Datetime("us", "UTC"))


def days(number: Term) -> Term:
    return Term(pl.duration(days=number.value), pl.Duration("us"))


def as_other(term: Term, terms: Sequence[Term]) -> Term:
    if term.kind == TEXT and any(each.dtype == pl.Time for each in terms):
        with_seconds = term.value.str.replace(r"^(\d+:\d+)$", "$1:00")
        return Term(with_seconds.str.to_time("%H:%M:%S%.f"), pl.Time())
    if term.kind in (NUMBER, TRUTH, TIME):
        raise RefusalError(
            f"compares {term.kind} with another type. For a duration, write INTERVAL '2 hours'"
        )
    return term
