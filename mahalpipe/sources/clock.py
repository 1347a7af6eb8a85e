"""When each row was measured, and which series it belongs to."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
lazy import polars as pl

from mahalpipe.errors import DataError, JobError
from mahalpipe.formats.arrow import is_number, is_text, numbers, to_arrow, value_type
from mahalpipe.job.schema import Time
from mahalpipe.sources.catalog import Catalog
from mahalpipe.stats import sampling
from mahalpipe.stats.arrays import Floats
lazy from mahalpipe.sources.sql.text import UnreadableError, as_times

MICROSECONDS = 1e6  # in a second


@dataclass(frozen=True)
class Clock:
    """Reads a time column as numbers: microseconds since 1970, unless it holds numbers already."""

    column: str
    series: tuple[str, ...]  # the columns that tell series apart, groups first
    kind: str  # date, timestamp, integer, float, or text, which may be either of dates and numbers
    zone: str | None
    date_format: str | None

    @classmethod
    def of(cls, time: Time, group_by: tuple[str, ...], catalog: Catalog) -> Clock:
        catalog.require_plain(time.column, "time.column")
        for name in time.series:
            catalog.require_plain(name, "time.series")
        stored = value_type(catalog.type_of(time.column))
        tests = {
            "timestamp": pa.types.is_timestamp,
            "date": pa.types.is_date,
            "integer": pa.types.is_integer,
            "float": is_number,
            "text": lambda kind: is_text(kind) or pa.types.is_null(kind),
        }
        if (kind := next((name for name, test in tests.items() if test(stored)), None)) is None:
            raise DataError(f"`time.column` is {stored}. Name a timestamp, a date or a number.")
        if isinstance(time.event_gap, str) and kind in ("integer", "float"):
            raise JobError(
                f"`time.event_gap` is a duration, but `{time.column}` holds numbers with no unit. "
                "State the gap in rows."
            )
        series = tuple(dict.fromkeys([*group_by, *time.series]))
        return cls(time.column, series, kind, getattr(stored, "tz", None), catalog.date_format)

    def times(self, column: pa.Array, file: str) -> Floats:
        column = column.cast(value_type(column.type))
        if is_text(column.type):
            column = self._parsed(column, file)
        if pa.types.is_temporal(column.type):
            kind = pa.timestamp("us", getattr(column.type, "tz", None))
            column = column.cast(kind, safe=False).view(pa.int64())
        return numbers(column).astype(np.float64)

    def _parsed(self, texts: pa.Array, file: str) -> pa.Array:
        if not self.date_format:
            with suppress(pa.ArrowInvalid):
                return texts.cast(pa.float64())
        try:
            return as_times(pl.Series(self.column, texts), self.date_format, True).to_arrow()
        except UnreadableError as error:
            raise DataError(f"{file}: under `time`, {error}.") from None

    def as_column(self, times: Floats) -> pa.Array:
        """Back in the column's own terms."""
        is_small = not len(times) or np.abs(times).max() < 1e13
        if self.kind == "float" or (self.kind == "text" and is_small):
            return to_arrow(times)
        whole = to_arrow(times.astype(np.int64))
        if self.kind == "integer":
            return whole
        instants = whole.view(pa.timestamp("us", self.zone))
        return instants.cast(pa.date32()) if self.kind == "date" else instants

    def text(self, time: float) -> str:
        return str(self.as_column(np.array([time])).cast(pa.string())[0]).replace(".000000", "")


@lru_cache(maxsize=1 << 16)
def series_hash(name: tuple[str | None, ...]) -> int:
    """Small enough to be exact as a float."""
    return sampling.stream("series", name) >> 11
