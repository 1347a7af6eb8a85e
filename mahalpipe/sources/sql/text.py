"""Reading a column of text as numbers, truths or times. What is ambiguous is refused."""

import re
from contextlib import suppress
from datetime import datetime

import polars as pl
import pyarrow as pa

_CLOCKS = ("", "%H", "%H:%M", "%H:%M:%S%.f", "%I:%M %p", "%I:%M:%S %p")
_ZONE = r"(\d:\d\d(?::\d\d(?:\.\d+)?)?) ?(Z|UTC|[-+]\d\d(?::?\d\d)?)$"
# These say which part is which: the year leads, or the month is a word.
_PLAIN_DATES = ("%Y-%m-%d", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%Y-%b-%d")
_DAY_OR_MONTH_FIRST = ("%d-%m-%Y", "%m-%d-%Y")
_DATE_PARTS = r"^(\d+|[A-Za-z]+)[-/. ]+(\d\d?|[A-Za-z]+)(?:[-/., ]+(\d+))?(?:[-_T ]+(\d.*))?$"
_VERSION = r"^\d\d?\.\d\d?\.\d{1,3}$"
_LOOKS_LIKE_A_DATE = (
    r"^\s*(\d{1,4}|[A-Za-z]{3,9})[-/. ](\d\d?|[A-Za-z]{3,9})[-/., ]+\d{1,4}($|[-_T ]+\d)"
)


class UnreadableError(ValueError):
    """Why some text cannot be used as the expression needs."""


def looks_like_a_date(text: str) -> bool:
    return bool(re.search(_LOOKS_LIKE_A_DATE, text) and not re.search(_VERSION, text))


def as_numbers(texts: pl.Series) -> pl.Series:
    numbers = texts.str.strip_chars().cast(pl.Float64, strict=False)
    # From 2**53 on, neighbouring ids would be the same float.
    unfit = (numbers.is_null() & texts.is_not_null()) | numbers.abs().is_between(2**53, 1e20)
    if unfit.any():
        raise UnreadableError(
            f"it uses `{texts.name}` as a number, which {texts.filter(unfit)[0]!r} cannot be. "
            "To compare text, dates or long ids, put the value in single quotes"
        )
    return finite(numbers)


def finite(values: pl.Series) -> pl.Series:
    """NaN and infinity are missing values."""
    return pl.select(pl.when(values.is_finite()).then(values)).to_series()


def as_truths(texts: pl.Series) -> pl.Series:
    words = {"true": True, "false": False, "1": True, "0": False}
    truths = (
        texts.str.strip_chars()
        .str.to_lowercase()
        .replace_strict(words, default=None, return_dtype=pl.Boolean)
    )
    if (unfit := truths.is_null() & texts.is_not_null()).any():
        raise UnreadableError(
            f"it uses `{texts.name}` as true or false, which {texts.filter(unfit)[0]!r} is not. "
            "Compare it with a value in single quotes"
        )
    return truths


def as_times(
    texts: pl.Series, date_format: str | None, instants: bool, lenient: bool = False
) -> pl.Series:
    """Times with no zone: in UTC if `instants`, and otherwise on the clock that the text shows.

    If `lenient`, text that looks nothing like a date is null rather than an error.
    """
    distinct = texts.drop_nulls().unique(maintain_order=True)
    stripped = distinct.str.strip_chars()
    clock_time = stripped.str.replace(_ZONE, "$1")
    times = _in_plain_order(clock_time)
    if date_format:
        times = _stated(clock_time, date_format).fill_null(times)
    elif times.null_count():
        times = times.fill_null(_in_proven_order(clock_time))
    unread = times.is_null() & (stripped != "")
    if lenient:
        unread &= stripped.str.contains(_LOOKS_LIKE_A_DATE) & ~stripped.str.contains(_VERSION)
    if unread.any():
        raise _needs_format(
            texts.name, f"{distinct.filter(unread)[0]!r} is no date in a known form"
        )
    if instants and len(times):
        times -= _offsets(stripped)
    return texts.replace_strict(distinct, times, default=None, return_dtype=pl.Datetime("us"))


def _stated(texts: pl.Series, date_format: str) -> pl.Series:
    """A format of the date alone also serves where a time of day follows."""
    date_format = date_format.replace(".%f", "%.f").removesuffix("%z").rstrip()
    has_clock = "%H" in date_format or "%I" in date_format
    return _first_fitting(texts, [date_format] if has_clock else _with_clocks(date_format))


def _normalised(texts: pl.Series) -> tuple[pl.Series, pl.Series]:
    """As `a-b-c time`, and whether the text has a year of four digits: with two, any order fits."""
    compact = texts.str.replace(r"^(\d{4})(\d\d)(\d\d)($|[T ])", "$1-$2-$3$4")
    first, second, third, clock = compact.str.extract_groups(_DATE_PARTS).struct.unnest()
    parts = pl.concat_str(first, second, third.fill_null("1"), separator="-")
    whole = pl.select(pl.concat_str(parts, clock, separator=" ", ignore_nulls=True)).to_series()
    return whole, (first.str.contains(r"^\d{4}$") | third.str.contains(r"^\d{4}$")).fill_null(False)


def _in_plain_order(texts: pl.Series) -> pl.Series:
    usual = texts.str.replace("T", " ", literal=True).str.to_datetime(
        "%Y-%m-%d %H:%M:%S%.f", strict=False, time_unit="us", cache=False
    )
    if not usual.null_count() and texts.str.contains(r"^\d{4}").all():
        return usual
    whole, has_year = _normalised(texts)
    year_leads = whole.str.contains(r"^\d{4}|[A-Za-z]+-")
    formats = [each for date in _PLAIN_DATES for each in _with_clocks(date)]
    return _first_fitting(whole.set((has_year & year_leads).fill_null(False).not_(), None), formats)


def _in_proven_order(texts: pl.Series) -> pl.Series:
    """Day first or month first, if the values themselves rule the other out."""
    whole, has_year = _normalised(texts)
    whole = whole.set((has_year & whole.str.contains(r"^\d\d?-\d")).fill_null(False).not_(), None)
    first, second = (_first_fitting(whole, _with_clocks(date)) for date in _DAY_OR_MONTH_FIRST)
    if first.null_count() == second.null_count() and (differ := first.ne_missing(second)).any():
        raise _needs_format(
            texts.name, f"{texts.filter(differ)[0]!r} could have the day or the month first"
        )
    return min(first, second, key=pl.Series.null_count)


def proven_date_format(cells: pa.Array) -> tuple[str, str] | None:
    """The format of dates with the year last, and a date that rules out the other order."""
    texts = pl.Series(cells.cast(pa.string())).drop_nulls()
    parts = texts.str.extract_groups(r"^(\d\d?)([-/.])(\d\d?)[-/.]\d{4}\b").struct.unnest()
    if not len(parts) or parts.null_count().row(0)[0]:
        return None
    first, marks, second = parts
    day_first = first.cast(pl.Int8) > 12
    month_first = second.cast(pl.Int8) > 12
    if day_first.any() == month_first.any():
        return None
    order = ["%d", "%m", "%Y"] if day_first.any() else ["%m", "%d", "%Y"]
    return marks[0].join(order), texts.filter(day_first | month_first)[0]


def _with_clocks(date: str) -> list[str]:
    return [f"{date} {clock}".rstrip() for clock in _CLOCKS]


def _first_fitting(texts: pl.Series, formats: list[str]) -> pl.Series:
    times = pl.Series(texts.name, [], pl.Datetime("us")).extend_constant(None, len(texts))
    for each in formats:
        if times.null_count() == texts.null_count():
            break
        hourly = each.endswith("%H")  # Polars takes no hour without its minute
        spelled = texts + ":00" if hourly else texts
        with suppress(pl.exceptions.PolarsError):
            found = spelled.str.to_datetime(
                each + ":%M" * hourly, strict=False, time_unit="us", cache=False
            )
            times = times.fill_null(found)
    return times


def _offsets(texts: pl.Series) -> pl.Series:
    zones = texts.str.extract(_ZONE, 2).fill_null("Z").replace("UTC", "Z")
    known = {z: datetime.fromisoformat(f"2000-01-01T00:00{z}").utcoffset() for z in zones.unique()}
    return zones.replace_strict(known, return_dtype=pl.Duration("us"))


def _needs_format(name: str, fault: str) -> UnreadableError:
    return UnreadableError(
        f"it uses `{name}` as a date, and {fault}. Set `csv.date_format` under `input`, such as "
        '"%d/%m/%Y" for the day first or "%m/%d/%Y" for the month first'
    )
