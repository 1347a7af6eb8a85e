"""Partition folders (`key=value/`): their values, their order, and windows over them."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from urllib.parse import unquote

from mahalpipe.errors import DataError, JobError, listed, nearest
from mahalpipe.job.schema import Window

_LOOSE_DATE = r"(\d{4})[-/.](\d\d?)(?:[-/.](\d\d?)(?:[-_ T](\d\d?)(:.*)?)?)?"
_NULL_SPELLINGS = ("__HIVE_DEFAULT_PARTITION__", "NULL")
_NULLS, _NUMBERS, _DATES, _TEXT = range(4)
# The names of keys that count time, from the longest unit to the shortest.
_TIME_UNITS = (
    "year yr yyyy yy y",
    "quarter qtr q",
    "month mon mo mm m yearmonth yyyymm ym",
    "week wk ww w",
    "day dd d date dt ds doy yyyymmdd ymd",
    "hour hr hh h",
    "minute min mi",
    "second sec ss",
)
_UNIT_RANKS = {word: rank for rank, words in enumerate(_TIME_UNITS) for word in words.split()}
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(\d\d){0,4}")


def is_partition(folder_name: str) -> bool:
    return "=" in folder_name[1:]


@lru_cache(maxsize=1024)
def partition_values(partition: str) -> dict[str, str | None]:
    """Values stay text, so that `site=01` and `site=1` differ. The result is shared: read only."""
    pairs = (part.partition("=") for part in partition.split("/") if part)
    return {
        _unescaped(key): None if value in _NULL_SPELLINGS else _unescaped(value)
        for key, _, value in pairs
    }


def _unescaped(text: str) -> str:
    """Escapes that are not UTF-8 stay, or different values would become one."""
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        return text


def partition_order(partition: str) -> list[tuple[int, float, list[tuple[str, int]], str]]:
    """The one order of partitions, column by column from the top: nulls, then numbers and dates
    by value, then text, in which `site9` comes before `site10`."""
    return list(map(_value_order, partition_values(partition).values()))


@lru_cache(maxsize=4096)
def _value_order(value: str | None) -> tuple[int, float, list[tuple[str, int]], str]:
    if value is None:
        return (_NULLS, 0.0, [], "")
    with suppress(ValueError):
        if math.isfinite(number := float(value)):
            return (_NUMBERS, number, [], value)
    if moment := year_first(value):
        return (_DATES, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), [], value)
    runs = re.findall(r"(\D*)(\d*)", value)
    return (_TEXT, 0.0, [(text, int(digits or -1)) for text, digits in runs], value)


def within_window(partitions: list[str], window: Window, section: str, title: str) -> list[str]:
    """Those of the partitions, which are in order, that the window takes."""
    name = window.partition
    columns = list(partition_values(partitions[0]))
    if name not in columns:
        no_folders = "It has no `key=value` folders, and a table's hidden partitions do not count."
        hint = nearest(name, columns) if columns else no_folders
        raise JobError(f"`{section}.window`: {title} has no partition `{name}`. {hint}")
    rows = list(map(partition_values, partitions))
    values = {key: {text for row in rows if (text := row[key]) is not None} for key in columns}
    keys = [key for key in columns[: columns.index(name)] if _counts_time(key, name, values)]
    keys.append(name)
    for key in keys:
        if _kinds(values[key]) not in ({_NUMBERS}, {_DATES}):
            raise DataError(
                f"A window cannot order the values of `{key}` ({listed(sorted(values[key]), 4)}). "
                "They must all be numbers, or all dates with the year first."
            )
    period_of = {
        partition: tuple(_value_order(row[key])[1] for key in keys)
        for partition, row in zip(partitions, rows, strict=True)
        if all(row[key] is not None for key in keys)
    }
    periods = sorted(set(period_of.values()), reverse=True)
    if len(periods) <= window.skip:
        raise DataError(
            f"The window skips {window.skip} values of `{name}`, and there are "
            f"only {len(periods)}. Lower `window.skip`."
        )
    chosen = set(periods[window.skip : window.skip + window.last])
    return [partition for partition, period in period_of.items() if period in chosen]


def _kinds(values: set[str]) -> set[int]:
    return {_value_order(value)[0] for value in values}


def _are_dates(values: set[str]) -> bool:
    return bool(values) and (
        _kinds(values) == {_DATES} or all(map(_COMPACT_DATE.fullmatch, values))
    )


def _counts_time(key: str, inner: str, values: dict[str, set[str]]) -> bool:
    """Whether `inner` starts again in each folder of the `key` above it, as days do in months.
    Numbers alone cannot tell a month from a site's id, so the names decide."""
    if _are_dates(values[inner]):
        return False
    rank, qualifier = _time_unit(key)
    inner_rank, inner_qualifier = _time_unit(inner)
    if rank is None:
        return _kinds(values[key]) == {_DATES}
    if inner_rank is None:
        return len(key) > 1 and (not qualifier or _are_dates(values[key]))
    # `event_year` goes with `event_day`, but `model_year` does not go with `day`.
    return rank < inner_rank and (qualifier <= inner_qualifier or _are_dates(values[key]))


def _time_unit(key: str) -> tuple[int | None, set[str]]:
    """The rank of the first unit of time in a key's name, and the name's other words."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key)]
    units = [word for word in words if word in _UNIT_RANKS and (len(word) > 1 or len(words) == 1)]
    return _UNIT_RANKS[units[0]] if units else None, set(words) - set(units)


def year_first(text: str) -> datetime | None:
    """The date or time that the text spells with its year first, if it does."""
    with suppress(ValueError):
        if parts := re.fullmatch(_LOOSE_DATE, text.strip()):
            year, month, day, hour, rest = parts.groups()
            date = f"{year}-{month:0>2}-{day or 1:0>2}"
            return datetime.fromisoformat(
                f"{date}T{hour or 0:0>2}{(rest or '').replace(' UTC', 'Z')}"
            )
        return datetime.fromisoformat(text)
    return None


def period_of(partition: str) -> str:
    """Those of its folders that count time, or all of them if none seems to."""
    parts = zip(partition.split("/"), partition_values(partition).items(), strict=False)
    timely = [
        part
        for part, (key, value) in parts
        if _time_unit(key)[0] is not None or _are_dates({value or ""})
    ]
    return "/".join(timely) or partition
