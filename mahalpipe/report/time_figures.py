"""The figures of a job with `time`: control charts, and the sensors of the leading events."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.strata import Stratum
from mahalpipe.report import text
from mahalpipe.report.charts import BLUE, INK, RED, Chart, padded
from mahalpipe.report.text import Facts
from mahalpipe.report.time_axis import duration_text, time_chart
from mahalpipe.scoring import traces
from mahalpipe.scoring.tally import Tally
from mahalpipe.scoring.timeline import CEILING, FLAGGED, HEIGHTS, ROWS, Timeline, limit_height
from mahalpipe.scoring.traces import Trace
from mahalpipe.sources.clock import Clock
from mahalpipe.stats.arrays import Floats

_EVENTS = 4
_BRIEF_ROWS = 20  # an event so brief is left to the table if it is dwarfed by another
_STRIPS = 4
_SENSORS = 3
_PAGE_WIDTH = 980
_AMBER = "#e0a100"
_LIGHT_BLUE = "#4f9bdc"


class Shown(NamedTuple):
    """An event that the page numbers."""

    facts: Facts  # as in `leading_events`
    trace: Trace


def over_time(model: FittedModel, summary: Facts, tally: Tally) -> dict[str, Any] | None:
    timeline = tally.timeline
    if timeline is None or not timeline.totals[ROWS].any():
        return None
    clock = timeline.clock
    # The summary has the whole of an event, where a trace has the part that this model scored.
    whole = {event["event"]: event for event in summary.get("leading_events", ())}
    events = [
        Shown(whole.get(trace.event) or _described(model, clock, trace), trace)
        for trace in tally.traces or ()
    ]
    events = sorted(events, key=lambda event: -event.facts["rows"])[:_EVENTS]
    fewest = min(events[0].facts["rows"] / 10, _BRIEF_ROWS) if events else 0
    events = [event for event in events if event.facts["rows"] >= fewest]
    n_rows, n_flagged = timeline.sums.sum(axis=2).T[[ROWS, FLAGGED]]
    ranked = [timeline.names[at] for at in np.argsort(-n_flagged, kind="stable") if n_rows[at]]
    eventful = [event.trace.series for event in events if event.trace.series in ranked]
    strips = [
        (_series_facts(clock, name), _strip(model, timeline, name, events))
        for name in list(dict.fromkeys(eventful + ranked))[:_STRIPS]
    ]
    is_alone = n_rows.max() == timeline.totals[ROWS].sum()
    return {
        "step": duration_text(clock, timeline.bins, timeline.bins.width),
        "strips": strips,
        "has_holes": n_rows.sum() < timeline.totals[ROWS].sum(),
        "fleet": None if is_alone else _fleet(timeline, summary["expected_outlier_rate"]),
        "events": [(event.facts, list(_sensors(model, clock, event))) for event in events],
        "numbers": {event.trace.event: number for number, event in enumerate(events, 1)},
    }


def _series_facts(clock: Clock, name: Stratum) -> Facts:
    return {"series": dict(zip(clock.series, name, strict=False))}


def _described(model: FittedModel, clock: Clock, trace: Trace) -> Facts:
    at_peak = zip(trace.features, trace.readings[..., trace.peak].tolist(), strict=True)
    reasons = [
        {"feature": model.feature_names[at], "value": value, "expected": expected, "share": share}
        for at, (value, expected, share) in at_peak
        if value == value
    ]
    return {
        **_series_facts(clock, trace.series),
        "start": clock.text(trace.span.start),
        "end": clock.text(trace.span.end),
        "span": trace.span,
        "rows": trace.rows,
        "reasons": sorted(reasons, key=lambda reason: -reason["share"])[:_SENSORS],
    }


def _shade(chart: Chart, event: Facts) -> float:
    """Wide enough to see, however brief the event. Gives its middle, in pixels."""
    start, end = event["span"]
    margin = 2 * (chart.x_span[1] - chart.x_span[0]) / chart.width
    corners = [start - margin, chart.y_span[0], end + margin, chart.y_span[1]]
    chart.boxes(np.array(corners)[:, None], _AMBER, 0.22)
    return float(chart.x(start) + chart.x(end)) / 2


def _curve(chart: Chart, points: Floats, colour: str) -> None:
    """A line that breaks where rows are lacking."""
    points = points[:, ~np.isnan(points[1])]
    steps = np.diff(points[0])
    breaks = np.flatnonzero(steps > 4 * np.median(steps)) + 1 if len(steps) else np.zeros(0, int)
    for part in np.split(points, breaks, axis=1):
        (chart.line if part.shape[1] > 1 else chart.dots)(part, colour)


def _bars(timeline: Timeline, heights: Floats) -> Floats:
    lefts = timeline.bins.lefts
    return np.array([lefts, 0 * lefts, lefts + timeline.bins.width, heights])


def _strip(model: FittedModel, timeline: Timeline, name: Stratum, events: list[Shown]) -> Chart:
    limit = limit_height(model.decision)
    is_alpha = model.decision.rule == "alpha"
    y_label = "p-value" if is_alpha else "distance"
    y_span = (0, 1.05 * CEILING * limit)
    chart = time_chart(timeline.clock, timeline.bins, y_label, y_span, (_PAGE_WIDTH, 150))
    chart.y_ticks = [
        (float(chart.y(at)), f"{10**-at:.2g}" if is_alpha else text.number(at))
        for at in limit * np.arange(CEILING + 1)
    ]
    marks: dict[float, list[str]] = {}
    for number, event in enumerate(events, 1):
        if event.trace.series == name:
            middle = _shade(chart, event.facts)
            near = next((x for x in marks if abs(x - middle) < 60), middle)
            marks.setdefault(near, []).append(str(number))
    chart.marks = [
        (min(x, chart.width - 45), f"event {', '.join(numbers)}") for x, numbers in marks.items()
    ]
    at = timeline.names.index(name)
    sums = timeline.sums[at]
    filled = sums[ROWS] > 0
    chart.boxes(_bars(timeline, timeline.peaks[at])[:, filled], BLUE, 0.18)
    chart.line(np.array([chart.x_span, [limit, limit]]), RED, "dashes")
    typical = np.array([timeline.bins.lefts + timeline.bins.width / 2, sums[HEIGHTS] / sums[ROWS]])
    _curve(chart, typical, BLUE)
    chart.dots(typical[:, typical[1] > limit], RED)
    return chart


def _fleet(timeline: Timeline, expected: float | None) -> Chart:
    filled = timeline.totals[ROWS] > 0
    rates = 100 * timeline.totals[FLAGGED] / timeline.totals[ROWS]
    y_span = (0, 1.1 * max(rates[filled].max(), 100 * (expected or 0)) or 1.0)
    chart = time_chart(timeline.clock, timeline.bins, "% flagged", y_span, (_PAGE_WIDTH, 150))
    chart.boxes(_bars(timeline, rates)[:, filled], BLUE, 0.6)
    if expected:
        chart.line(np.array([chart.x_span, [100 * expected] * 2]), INK, "dashes")
    return chart


def _sensors(model: FittedModel, clock: Clock, event: Shown) -> Iterator[tuple[str, Chart]]:
    """Those that the event's reasons name, or else any that its trace has."""
    trace = event.trace
    names = [model.feature_names[at] for at in trace.features]
    named = [reason["feature"] for reason in text.telling_reasons(event.facts["reasons"])]
    shown = [name for name in named if name in names] or names[:_SENSORS]
    times = trace.points[traces.TIME]
    for name in shown:
        readings = np.clip(trace.readings[names.index(name)], -1e300, 1e300)
        values, expected = readings[[traces.VALUE, traces.EXPECTED]]
        if np.isnan(values).all():
            continue
        y_span = padded(np.nanmin([values, expected]), np.nanmax([values, expected]))
        chart = time_chart(clock, trace.bins, "", y_span, (_PAGE_WIDTH / len(shown), 180))
        _shade(chart, event.facts)
        _curve(chart, np.array([times, values]), _LIGHT_BLUE)
        is_flagged = (trace.points[traces.IS_FLAGGED] > 0) & ~np.isnan(values)
        chart.dots(np.array([times, values])[:, is_flagged], RED)
        _curve(chart, np.array([times, expected]), INK)
        yield name, chart
