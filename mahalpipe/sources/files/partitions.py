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
_NULL = "__HIVE_DEFAULT_PARTITION__"
_NULLS, _NUMBERS, _DATES, _TEXT = range(4)


def is_partition(folder_name: str) -> bool:
    return "=" in folder_name[1:]


@lru_cache(maxsize=1024)
def partition_values(partition: str) -> dict[str, str | None]:
    """Values stay text, so that `site=01` and `site=1` differ. The result is shared: read only."""
    pairs = (part.partition("=") for part in partition.split("/") if part)
    return {unquote(key): None if value == _NULL else unquote(value) for key, _, value in pairs}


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
        hint = nearest(name, columns) if columns else "It has no `key=value` folders."
        raise JobError(f"`{section}.window`: {title} has no partition `{name}`. {hint}")
    orders = [partition_order(each)[columns.index(name)] for each in partitions]
    periods = sorted(
        (each for each in {order[3]: order for order in orders}.values() if each[0] != _NULLS),
        reverse=True,
    )
    if {kind for kind, *_ in periods} not in ({_NUMBERS}, {_DATES}):
        values = sorted(period[3] for period in periods)
        raise DataError(
            f"A window cannot order the values of `{name}` ({listed(values, 4)}). "
            "They must all be numbers, or all dates with the year first."
        )
    if len(periods) <= window.skip:
        raise DataError(
            f"The window skips {window.skip} values of `{name}`, and there are "
            f"only {len(periods)}. Lower `window.skip`."
        )
    chosen = periods[window.skip : window.skip + window.last]
    return [each for each, order in zip(partitions, orders, strict=True) if order in chosen]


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
