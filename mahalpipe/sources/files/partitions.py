"""Partition folders (`key=value/`): their values, their order, and windows over them."""

import re
from collections.abc import Collection
from datetime import UTC, datetime
from functools import lru_cache
from urllib.parse import unquote

from mahalpipe.errors import DataError, listed
from mahalpipe.job.schema import Window

_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_partition(folder_name: str) -> bool:
    return "=" in folder_name[1:]


@lru_cache(maxsize=1024)
def partition_values(partition: str) -> dict[str, str | None]:
    """Values stay text, so that `site=01` and `site=1` differ. The result is shared: read only."""
    pairs = (part.partition("=") for part in partition.split("/") if part)
    return {unquote(key): None if value == _NULL else unquote(value) for key, _, value in pairs}


def natural_order(partition: str) -> list[tuple[str, int]]:
    """A sort key under which `day=9` comes before `day=10`."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", partition)]


def window_values(window: Window, values: Collection[str]) -> set[str]:
    for parse in (float, _moment):
        try:
            ordered = sorted(values, key=lambda value: (parse(value), value), reverse=True)
        except ValueError:
            continue
        if len(ordered) <= window.skip:
            raise DataError(
                f"The window skips {window.skip} values of `{window.partition}`, and there are "
                f"only {len(ordered)}. Lower `window.skip`."
            )
        return set(ordered[window.skip : window.skip + window.last])
    raise DataError(
        f"A window cannot order the values of `{window.partition}` ({listed(sorted(values), 4)}). "
        "They must all be numbers, or all dates with the year first."
    )


def _moment(text: str) -> datetime:
    if parts := re.fullmatch(r"(\d{4})[-/.](\d\d?)(?:[-/.](\d\d?)(?:[-_ T](\d\d?))?)?", text):
        year, month, day, hour = parts.groups()
        return datetime(int(year), int(month), int(day or 1), int(hour or 0), tzinfo=UTC)
    moment = datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
