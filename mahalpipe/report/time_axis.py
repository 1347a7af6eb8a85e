"""Charts whose horizontal axis is the job's time column."""

from datetime import UTC, datetime, timedelta

import numpy as np

from mahalpipe.report.charts import Chart, Span
from mahalpipe.sources.clock import MICROSECONDS, Clock

_MINUTE = 60
_HOUR = 3600
_DAY = 86_400
_YEAR = 365.25 * _DAY
_STEPS = (  # in seconds
    *(n * unit for unit in (0.001, 0.01, 0.1) for n in (1, 2, 5)),
    *(n * unit for unit in (1, _MINUTE) for n in (1, 2, 5, 10, 15, 30)),
    *(n * _HOUR for n in (1, 2, 3, 6, 12)),
    *(n * _DAY for n in (1, 2, 4, 7, 14)),
    *(n * _YEAR for n in (1 / 12, 1 / 6, 1 / 4, 1 / 2, 1, 2, 5, 10, 20, 50, 100, 1000)),
)
_TICK_PIXELS = 75


def time_chart(clock: Clock, span: Span, y_label: str, y_span: Span, size: Span) -> Chart:
    """Its ticks are round times in the column's own zone."""
    is_dated = _is_dated(clock, span)
    if span[0] == span[1]:
        margin = _MINUTE * MICROSECONDS if is_dated else max(1.0, 1e-9 * abs(span[0]))
        span = (span[0] - margin, span[1] + margin)
    chart = Chart(clock.column, y_label, span, y_span, int(size[0]), int(size[1]))
    if is_dated:
        ticks = _ticks(clock, span, (chart.width - chart.left) // _TICK_PIXELS)
        last = chart.width - 34  # further right, a label would be cut off
        chart.x_ticks = [(float(chart.x(at)), text) for at, text in ticks if chart.x(at) < last]
        days = dict.fromkeys(clock.text(at)[:10] for at in span)
        chart.x_label = " to ".join(days) + (f" ({clock.zone})" if clock.zone else "")
    return chart


def duration_text(clock: Clock, span: Span, length: float) -> str:
    """Such as "18 minutes"."""
    if not _is_dated(clock, span):
        return f"{length:.3g} of {clock.column}"
    seconds = length / MICROSECONDS
    for name, unit in {"days": _DAY, "hours": _HOUR, "minutes": _MINUTE}.items():
        if seconds >= 1.5 * unit:
            return f"{seconds / unit:,.0f} {name}"
    return f"{seconds:.2g} seconds"


def _is_dated(clock: Clock, span: Span) -> bool:
    """Python's calendar ends at the years 1 and 9999."""
    is_number = str(clock.as_column(np.array(span)).type) in ("double", "int64")
    return not is_number and span[0] > -6e16 and span[1] < 2.5e17


def _ticks(clock: Clock, span: Span, most: int) -> list[tuple[float, str]]:
    def offset(time: float) -> float:
        local = datetime.fromisoformat(clock.text(time)) if clock.zone else None
        return ((local and local.utcoffset()) or timedelta()).total_seconds()

    start, end = (time / MICROSECONDS + offset(time) for time in span)
    least = max((end - start) / most, _DAY * (clock.kind == "date"))
    step = next((each for each in _STEPS if each >= least), _STEPS[-1])
    if step > 14 * _DAY:
        ends = np.array([start, end], np.int64).view("M8[s]").astype("M8[M]")
        months = np.arange(*ends + np.timedelta64(1, "M"))
        months = months[months.astype(int) % round(12 * step / _YEAR) == 0]
        seconds = months.astype("M8[s]").astype(float)
    else:
        seconds = step * np.arange(np.ceil(start / step), end // step + 1)
    ticks = []
    for second in seconds.tolist():
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=second)
        if step > 14 * _DAY:
            text = f"{moment:%b %Y}"
        elif second % _DAY == 0:
            text = f"{moment.day} {moment:%b}"
        else:
            text = f"{moment:%H:%M:%S.%f}"[: 5 if step >= _MINUTE else 8 if step >= 1 else 12]
        ticks.append(((second - offset(second * MICROSECONDS)) * MICROSECONDS, text))
    return ticks
