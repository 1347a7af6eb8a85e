"""What the first rows say of a table's shape: its time, its machines, and whether it is long."""

import numpy as np
import pyarrow as pa

from mahalpipe.formats.arrow import is_number, is_text, numbers, text_array, truths, value_type
from mahalpipe.formats.files.parquet import ReadRequest
from mahalpipe.formats.files.partitions import partition_values
from mahalpipe.job.schema import Pivot, seconds_in
from mahalpipe.sources import roles
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.pivot.readings import time_column
from mahalpipe.sources.units import Unit

Columns = dict[str, pa.Array]
_TAG = r"tags?|tagname|sensor|signal|metric|variable|channel|parameter|point|measurement|name"
_VALUE = r"values?|val|reading|measurement"
_ABOUT_A_READING = r"quality|status|flags?|units?|uom|good|questionable|substituted|annotated"
_MACHINE = (
    r"machine|pump|engine|device|asset|equipment|turbine|motor|compressor|host|server|vehicle"
    r"|line|station|meter|site|plant|unit"
)
_STEPS = "1ms 10ms 100ms 1s 2s 5s 10s 15s 30s 1min 2min 5min 10min 15min 30min 1h 2h 6h 12h 1d 1w"
_ROWS = 1 << 14


def first_rows(dataset: Dataset[Unit]) -> Columns:
    """The plain columns, with the partition keys."""
    catalog = dataset.catalog
    unit = max(dataset.units, key=lambda unit: min(unit.n_rows, _ROWS), default=None)
    names = [
        name
        for name in catalog.names
        if name not in catalog.partition_columns
        and not any(map(pa.types.is_nested, catalog.stored_types(name)))
    ]
    batch = next(iter(unit.read(ReadRequest(tuple(names), _ROWS))), None) if unit else None
    if unit is None or batch is None:
        return {}
    stored = zip(batch.schema.names, batch.columns, strict=True)
    return {name: each.cast(value_type(each.type)) for name, each in stored} | {
        key: text_array([value] * len(batch))
        for key, value in partition_values(unit.partition).items()
    }


def _repeats(column: pa.Array) -> bool:
    """Whether it holds names or whole numbers, each for many rows."""
    if is_number(column.type):
        return not (numbers(column, 0) % 1).any() and 5 * len(np.unique(numbers(column))) <= len(
            column
        )
    return is_text(column.type) and 5 * len(column.cast(pa.string()).unique()) <= len(column)


def long_layout(first: Columns, date_format: str | None) -> Pivot | None:
    """For a time, a tag and a value, beside which no other column is a measurement."""
    values = next((name for name in first if roles.has_word(name, _VALUE)), None)
    tags = (
        name
        for word in _TAG.split("|")
        for name in first
        if name != values and roles.has_word(name, word) and _repeats(first[name])
    )
    if not values or not (names := next(tags, None)):
        return None
    rest = {name: column for name, column in first.items() if name not in (names, values)}
    if not (time := time_column(rest, date_format)):
        return None
    rest = {n: c for n, c in rest.items() if n != time and not roles.has_word(n, _ABOUT_A_READING)}
    machines = [name for name in rest if roles.has_word(name, _MACHINE) and _repeats(rest[name])]
    for name in rest.keys() - machines:
        if is_number(rest[name].type) and not roles.why_no_feature(name, numbers(rest[name])):
            return None
    return Pivot(names=names, values=values, index=[time, *machines])


def common_step(wide: Columns, pivot: Pivot, always: bool = False) -> str | None:
    """A step in which most tags have a reading. None if they share their times as it is."""
    time, *machines = pivot.index
    times = numbers(wide[time].cast(pa.timestamp("us", wide[time].type.tz), False).view(pa.int64()))
    series = np.zeros(len(times), np.int64)
    for name in machines:
        codes = wide[name].dictionary_encode("encode").indices
        series = np.unique(series * len(times) + numbers(codes), return_inverse=True)[1]
    tags = [each for name, each in wide.items() if name not in pivot.index and is_number(each.type)]
    known = [truths(each.is_valid()) for each in tags if each.null_count < len(each)]
    if not always and (not known or np.mean(known) > 0.8):
        return None
    periods = []
    for rows in known:
        order = np.lexsort([times[rows], series[rows]])
        gaps = np.diff(times[rows][order])[np.diff(series[rows][order]) == 0]
        periods += [np.median(gaps) / 1e6] if len(gaps) else []
    period = np.quantile(periods or [1], 0.8, method="higher")
    steps = _STEPS.split()
    return next((step for step in steps if seconds_in(step) >= 0.95 * period), steps[-1])


def time_of(
    first: Columns, reasons: dict[str, str], date_format: str | None
) -> tuple[str | None, str]:
    """The likely time column, and why a job might name it."""
    gain = "catches slow faults, and joins flagged rows into events"
    varied = {
        name: column
        for name, column in first.items()
        if len(column) > 1 and not column.null_count and not column[1:].equals(column[:-1])
    }
    if name := time_column(varied, date_format):
        return name, f"it holds times; this {gain}"
    counter = next((name for name, why in reasons.items() if why == roles.TIME), None)
    return counter, f"it rises like a time; this {gain}"


def machine_of(first: Columns, time: str | None) -> str | None:
    named = (name for name in first if name != time and roles.has_word(name, _MACHINE))
    return next((name for name in named if _repeats(first[name])), None)
