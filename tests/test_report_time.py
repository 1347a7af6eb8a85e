"""The report under `time`: what its charts hold, and which events it leads with."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from mahalpipe.report import page
from mahalpipe.report.time_axis import time_chart
from mahalpipe.scoring import timeline, traces
from mahalpipe.sources.clock import Clock

from support import gaussian, table

MARKUP = "<img src=x>{{7*7}}</svg>&"
REPORT = {"report": True}


def fleet(n_steps, n_pumps=3, seed=0, first=0, fault=range(0), faulty=1):
    steps, pumps = np.divmod(np.arange(n_steps * n_pumps), n_pumps)
    rows = gaussian(len(steps), seed=seed)
    rows[np.isin(steps, fault) & (pumps == faulty), 1] += 12
    return table(rows, t=first + steps, pump=pumps)


@pytest.fixture
def tallies(monkeypatch):
    """Those that pages were drawn from."""
    found = []
    render = page.render
    monkeypatch.setattr(page, "render", lambda *given: found.append(given[3]) or render(*given))
    return found


def drawn(site):
    assert not site.warned("report")
    text = (site.output / "report.html").read_text()
    for part in text.split("<svg")[1:]:
        for path in ElementTree.fromstring(f"<svg{part.partition('</svg>')[0]}</svg>").iter("path"):
            assert "nan" not in path.get("d") and "inf" not in path.get("d")
    return text


def test_the_chart_and_the_trace_hold_what_the_scores_do_across_files(site, tallies):
    site.write(fleet(2000), folder="train")
    site.split(fleet(900, seed=1, fault=range(280, 340)), 3)
    keys = {"train": str(site.root / "train"), "time": {"column": "t", "series": "pump"}}
    scores = site.result(output=REPORT, **keys).to_pandas()
    [tally] = tallies
    scores["height"] = -np.log10(scores["p_value"].clip(1e-8))
    own = scores[scores["pump"] == 1].set_index("t")
    bins = own.groupby(own.index // 4)
    at = tally.timeline.names.index(("1",))
    sums = [bins.size(), bins["is_outlier"].sum(), bins["height"].sum()]
    assert_allclose(tally.timeline.sums[at, :, :225], np.array(sums, float), atol=1e-6)
    assert_allclose(tally.timeline.peaks[at, :225], bins["height"].max(), atol=1e-6)

    trace = tally.traces[0]
    event = site.summary["leading_events"][0]
    assert (trace.event, trace.rows, [*trace.span]) == tuple(
        map(event.get, ("event", "rows", "span"))
    )
    times = trace.points[traces.TIME]
    assert times[0] <= event["span"][0] - 20 and times[-1] >= event["span"][1] + 20
    training = fleet(2000).to_pandas().assign(one=1.0)
    weights = np.linalg.lstsq(training[["x", "z", "one"]], training["y"])[0]
    shown = own.loc[times].assign(one=1.0)
    assert_allclose(trace.readings[1, traces.VALUE], shown["y"])
    assert_allclose(trace.readings[1, traces.EXPECTED], shown[["x", "z", "one"]] @ weights)
    text = drawn(site)
    assert text.index("<h3>pump 1<") < text.index("<h4>y<") < text.index("Where they lie")
    assert "Leading outliers" not in text


def test_the_faulty_one_of_many_series_leads_and_the_tally_stays_bounded(site, tallies):
    site.write(fleet(2000), folder="train")
    site.split(fleet(120, 300, 1, fault=range(50, 90), faulty=277), 4)
    time = {"column": "t", "series": "pump"}
    site.result(train=str(site.root / "train"), time=time, output=REPORT)
    assert len(tallies[0].timeline.names) == timeline.KEPT_SERIES
    assert len(tallies[0].traces) == traces.TRACES
    assert tallies[0].timeline.totals[timeline.ROWS].sum() == 36_000
    text = drawn(site)
    assert text.partition("<h3>")[2].startswith("pump 277<")
    assert "a blank need not mean" in text


def test_under_a_rolling_model_the_events_of_the_charted_rows_lead(site):
    keys = {
        "time": "t",
        "group_by": "pump",
        "train": {"window": {"partition": "day", "last": 1, "skip": 2}},
        "output": {"rescore": "new", **REPORT},
    }
    faults = {3: (range(100, 300), 1), 4: (range(100, 150), 2)}
    for day in range(1, 5):
        site.write(fleet(400, 3, day, 400 * day, *faults.get(day, ())), f"day={day}/a.parquet")
        if day in faults:
            site.result(**keys)
    assert site.summary["leading_events"][0]["series"] == {"pump": "1"}
    text = drawn(site)
    assert text.partition("<h3>Event 1</h3>")[2].strip().startswith("<p>pump 2, from")
    assert "cover only the 1,200 rows" in text


def changed(name, change):
    rows = fleet(100, seed=1, fault=range(40, 60))
    values = change(rows[name].to_numpy().copy())
    return rows.set_column(rows.column_names.index(name), name, pa.array(values))


AWKWARD = {
    "one instant": (changed("t", lambda t: np.full(len(t), np.datetime64("2026-01-01", "s"))), {}),
    "dates": (changed("t", lambda t: (t * 30).astype("M8[D]")), {}),
    "text": (changed("t", lambda t: (t + 10**9).astype("M8[s]").astype(str)), {}),
    "nanoseconds": (changed("t", lambda t: t * 1000 + 17 * 10**17), {}),
    "extremes": (changed("y", lambda y: np.where(y > y.max() - 1, 1e300, y)), {}),
    "gaps": (changed("x", lambda x: x * np.nan), {"outliers": {"missing": "partial"}}),
    "nothing scored": (changed("x", lambda x: x * np.nan), {"outliers": {"missing": "skip"}}),
    "a mixture": (
        fleet(400, fault=range(40, 60)),
        {"model": {"estimator": "mixture", "clusters": 2}},
    ),
    "no event": (fleet(50), {"outliers": {"distance": 50}}),
    "markup": (changed("pump", lambda pump: [f"{MARKUP}{each}" for each in pump]), {}),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_an_awkward_case_gives_well_formed_charts(site, case):
    rows, keys = AWKWARD[case]
    site.write(table(gaussian(len(rows)), t=rows["t"], pump=rows["pump"]), folder="train")
    time = {"column": "t", "series": "pump"}
    site.result(rows, train=str(site.root / "train"), time=time, output=REPORT, **keys)
    text = drawn(site)
    assert ("Over time" in text) == (case != "nothing scored")
    assert "<img" not in text


def test_ticks_fall_on_local_midnights_across_a_change_of_the_clocks():
    days = pd.date_range("2026-03-26", "2026-04-01", tz="Europe/Berlin", unit="us")
    times = days.asi8.astype(float)
    clock = Clock("ts", (), "timestamp", "Europe/Berlin", None)
    chart = time_chart(clock, (times[0], times[-1] + 4e10), "", (0, 1), (980, 150))
    assert [text for _, text in chart.x_ticks] == [f"{day.day} {day:%b}" for day in days]
    assert_allclose([x for x, _ in chart.x_ticks], chart.x(times))
