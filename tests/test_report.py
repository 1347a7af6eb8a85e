import os
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from mahalpipe.report import page

from support import B, Site, gaussian, table

HOSTILE = '<img src="http://127.0.0.1:9/x" onerror="console.error(1)">{{7*7}}</svg>&'


def classes(n_classes, n_features, n_rows, names=None):
    labels = np.arange(n_rows) % n_classes
    rows = gaussian(n_rows, n_features) + 3 * gaussian(n_classes, n_features, seed=1)[labels]
    return table(rows, label=labels if names is None else np.array(names)[labels])


def chinese(site):
    for day in range(1, 41):
        rows = gaussian(300, seed=day)
        rows[: 60 * (day > 37), 1] += 6
        data = table(
            rows,
            ["温度", "出口压力(千帕)", "振动"],
            设备=[f"水泵{n % 12}号" for n in range(300)],
            编号=range(300),
        )
        site.write(
            data, f"site=上海/date=2026-{1 + (day - 1) // 28:02}-{1 + (day - 1) % 28:02}/a.parquet"
        )
    return {
        "name": "泵站监测",
        "features": ["温度", "出口*", "振动"],
        "group_by": ["设备"],
        "alerts": {"outlier_rate": 0.05},
    }


def infinite(site):
    pair = gaussian(500, 2)
    site.write(np.column_stack([pair, pair.sum(axis=1)]), folder="train")
    site.write(
        np.vstack(
            [
                np.column_stack([pair, pair.sum(axis=1)]),
                [[10, 10, 0], [1e200, 0, 0], [np.nan, 0, 0]],
            ]
        )
    )
    return {"train": str(site.root / "train")}


def hostile(site):
    data = classes(2, 2, 200, [HOSTILE, "b"]).rename_columns([HOSTILE, "y", "label"])
    site.write(data.append_column("id", [[HOSTILE] * 200]), "<b>.parquet")
    return {
        "name": HOSTILE,
        "features": [HOSTILE, "y"],
        "classify": {"label": "label"},
        "outliers": {"top": 3},
    }


def hostile_over_time(site):
    rows = gaussian(2000, 2)
    rows[1500:1550, 0] += 9
    site.write(table(rows, [HOSTILE, "y"], **{f"t{HOSTILE}": range(2000), "g": [HOSTILE] * 2000}))
    return {"features": [HOSTILE, "y"], "group_by": "g", "time": f"t{HOSTILE}"}


def simple(data, **keys):
    return lambda site: site.write(data()) and keys


AWKWARD = {
    "one feature": simple(lambda: gaussian(2000, 1) + 1e9),
    "500 features": simple(lambda: gaussian(3000, 500)),
    "100 classes": simple(lambda: classes(100, 2, 20_000), classify={"label": "label"}),
    "no outliers": simple(lambda: B),
    "no rows": simple(lambda: B, input={"where": "x > 9"}, train={"where": None}),
    "infinite distances": infinite,
    "chinese": chinese,
    "hostile": hostile,
    "hostile over time": hostile_over_time,
}


def report(site, case):
    summary = site.run(**AWKWARD[case](site), output={"report": True})
    assert not [warning for warning in summary["warnings"] if "report" in warning]
    return site.output / "report.html"


@pytest.mark.parametrize("case", AWKWARD)
def test_an_awkward_case_gives_a_small_page_of_well_formed_plots(site, case):
    text = report(site, case).read_text()
    assert len(text.encode()) < 2_000_000
    assert site.model().model_id in text
    plots = [part.partition("</svg>")[0] for part in text.split("<svg")[1:]]
    assert len(plots) >= (1 if case == "no rows" else 3)
    for plot in plots:
        paths = ElementTree.fromstring(f"<svg{plot}</svg>").iter("path")
        assert not [path for path in paths if "nan" in path.get("d") or "inf" in path.get("d")]


def test_the_page_does_not_grow_with_the_rows(site):
    sizes = []
    for n_rows in (20_000, 600_000):
        site.split(table(gaussian(n_rows)), 5)
        site.run(output={"report": True})
        sizes.append((site.output / "report.html").stat().st_size)
    assert sizes[1] < 1.1 * sizes[0]


def test_a_failure_to_draw_does_not_cost_the_scores(site, monkeypatch):
    site.result(B, output={"report": True})
    monkeypatch.setattr(page, "render", lambda *_: 1 / 0)
    assert len(site.result(B * 2, output={"report": True})) == 5
    assert site.warned("report could not be drawn")
    assert not (site.output / "report.html").exists()


def test_a_browser_renders_it_with_no_error_and_no_request(tmp_path):
    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if program is None and not os.environ.get("CI"):
        pytest.skip("no Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        tab, problems, requests = (
            playwright.chromium.launch(executable_path=program, args=flags).new_page(),
            [],
            [],
        )
        tab.on("console", problems.append)
        tab.on("pageerror", problems.append)
        tab.on("request", lambda request: requests.append(request.url))
        cases = {"chinese": "温度", "hostile": HOSTILE[:20], "hostile over time": "event 1"}
        for case, shown in cases.items():
            address = report(Site(tmp_path / case), case).as_uri()
            tab.goto(address)
            assert (problems, requests) == ([], [address])
            assert tab.locator("svg text", has_text=shown).count() > 0
            assert tab.locator("img, script").count() == 0
            requests.clear()
