"""`time` and `context`: moving averages, events, and the same answers however rows are split."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import mahalpipe

from support import Site, column, gaussian, read_scores, snapshot, table

START = np.datetime64("2026-03-01T00:00", "us")
MINUTE = np.timedelta64(1, "m")


def fleet(n_steps, n_pumps=2, seed=0, first=0):
    """A row a minute from each pump."""
    steps, pumps = np.divmod(np.arange(n_steps * n_pumps), n_pumps)
    rows = gaussian(len(steps), 3, seed) + pumps[:, None]
    others = {
        "ts": START + (first + steps) * MINUTE,
        "pump": pumps,
        "id": first * n_pumps + np.arange(len(steps)),
    }
    return table(rows, **others).to_pandas()


def faulty():
    rows = fleet(600, seed=1)
    rows.loc[(rows["pump"] == 1) & rows["id"].between(380, 460), "y"] += 6
    rows.loc[[100, 1199], "x"] += 9
    rows.loc[[50, 401], ["x", "y", "z"]] = np.nan
    return rows


def arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


def events(site):
    return pq.read_table(site.output / "events.parquet").to_pandas()


def test_the_moving_average_and_the_events_are_pandas(site):
    rows = faulty()
    scores = site.against(arrow(fleet(3000)), arrow(rows), group_by="pump", time="ts").to_pandas()
    found = events(site).set_index("event")
    for _, own in scores.groupby("pump"):
        own = own.reset_index()
        logs = pd.concat([pd.Series([np.log(3)]), 2 * np.log(own["mahalanobis"].dropna())])
        expected = np.exp(logs.ewm(alpha=0.15, adjust=False).mean()[1:] / 2)
        assert_allclose(own["smoothed_mahalanobis"].dropna(), expected)
        flagged = own[own["is_outlier"].fillna(False).astype(bool)]
        for _, event in flagged.groupby((flagged.index.diff() > 30).cumsum()):
            [number] = event["event"].unique()
            assert found.loc[number, ["start", "end", "rows", "mahalanobis", "open"]].tolist() == [
                event["ts"].min(),
                event["ts"].max(),
                len(event),
                event["mahalanobis"].max(),
                event.index[-1] > len(own) - 31,
            ]
    assert len(found) == scores["event"].nunique() == site.summary["events"]
    largest = site.summary["leading_events"][0]
    assert (largest["series"], largest["reasons"][0]["feature"]) == ({"pump": "1"}, "y")


@pytest.mark.parametrize("n_steps", [4000, 150_000])
@pytest.mark.parametrize("persistence", [0, 0.9])
def test_one_alpha_covers_the_row_and_its_average(n_steps, persistence):
    def series(n_steps, seed):
        rows = fleet(n_steps, seed=seed)
        noise = np.random.default_rng(seed).normal(size=(n_steps, 2, 3))
        rows[["x", "y", "z"]] = lfilter([1], [1, -persistence], noise, axis=0).reshape(-1, 3)
        return rows

    model = mahalpipe.fit(series(n_steps, 0), features="[xyz]", group_by="pump", time="ts")
    assert 0.005 < model.score(series(50_000, 1))["is_outlier"].mean() < 0.016


def test_the_average_finds_a_shift_that_single_rows_hide():
    shifted = fleet(2000, 1, 1)
    shifted["x"] += 2
    found = [
        mahalpipe.fit(fleet(5000, 1), features="[xyz]", time=time).score(shifted)["is_outlier"]
        for time in ({"column": "ts", "smoothing": 1}, "ts")
    ]
    assert found[0].mean() < 0.3 < 0.7 < found[1].mean()


def test_a_wandering_feature_is_named_and_judged_by_its_change(site):
    rows = fleet(4000, 1)
    rows["x"] = np.cumsum(rows["x"] - 9.8)
    rows.loc[3500:, "x"] += 12
    time = {"column": "ts", "wandering": "auto"}
    flags = site.against(arrow(rows[:2000]), arrow(rows[2000:]), time=time)["is_outlier"].to_numpy()
    assert site.summary["wandering"] == ["x"]
    assert flags[1500] and flags.mean() < 0.04  # judged by its level, nearly every row would be
    site.refuses("`time.wandering` names `w`", time={"column": "ts", "wandering": ["w"]})


@pytest.mark.parametrize("estimator", ["auto", "mcd", "mixture", "oas"])
def test_context_gives_the_value_expected_on_a_curve(site, estimator):
    def turbines(n_rows, seed):
        rng = np.random.default_rng(seed)
        wind = rng.uniform(3, 15, n_rows)
        size = np.arange(n_rows) % 2 + 1
        power = 100 * size / (1 + np.exp(9 - wind)) + rng.normal(size=n_rows)
        return pd.DataFrame({"x": power, "y": rng.normal(size=n_rows), "wind": wind, "size": size})

    rows = turbines(4000, 1)
    rows.loc[:2, ["x", "y", "wind", "size"]] = [[80, 0, 9, 2], [100, 0, 25, 1], [1, 0, np.nan, 1]]
    keys = {"context": "wind", "group_by": "size", "model": {"estimator": estimator}}
    scores = site.against(
        arrow(turbines(6000, 0)), arrow(rows), output={"extra": "reasons"}, **keys
    )
    reason = scores["reasons"][0][0].as_py()
    assert (reason["feature"], reason["value"]) == ("x", 80)
    assert_allclose(reason["expected"], 100, atol=2.5)
    assert scores["score_note"][:3].to_pylist() == [None, "outside_context", "missing"]
    assert 0.004 < column(scores[3:], "is_outlier").mean() < 0.017


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A model, and what one run gives."""
    site = Site(tmp_path_factory.mktemp("whole"))
    time = {"column": "ts", "wandering": ["z"], "event_gap": "20min"}
    site.against(arrow(fleet(3000)), arrow(faulty()), group_by="pump", time=time)
    return site


def assert_as_one_run(site, whole):
    found = read_scores(site.output).to_pandas().sort_values("id", ignore_index=True)
    pd.testing.assert_frame_equal(found, whole.scores().to_pandas(), rtol=1e-9)
    pd.testing.assert_frame_equal(
        *(events(s).drop(columns="reasons") for s in (site, whole)), rtol=1e-9
    )
    assert [r[0]["feature"] for r in events(site)["reasons"]] == [
        r[0]["feature"] for r in events(whole)["reasons"]
    ]


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(
    cuts=st.lists(st.integers(1, 1199), max_size=5, unique=True).map(sorted),
    partitioned=st.booleans(),
    shuffled=st.booleans(),
    rescore=st.sampled_from(["new", "all"]),
    data=st.data(),
)
def test_any_split_into_files_and_nights_gives_one_runs_result(
    site, whole, cuts, partitioned, shuffled, rescore, data
):
    for folder in (site.input, site.output):
        shutil.rmtree(folder, ignore_errors=True)
    rows = faulty()
    files = []
    for day, places in enumerate(np.split(np.arange(len(rows)), cuts)):
        places = np.random.default_rng(day).permutation(places) if shuffled else places
        for number, part in enumerate(np.array_split(places, min(2, len(places)))):
            files.append(
                (f"day={day}/{number}.parquet" if partitioned else f"{day}-{number}.parquet", part)
            )
    keys = {"features": None, "model": {"path": str(whole.output)}, "output": {"rescore": rescore}}
    for name, part in data.draw(st.permutations(files) | st.just(files)):
        site.write(arrow(rows.iloc[part]), name)
        if data.draw(st.booleans()):
            site.run(**keys)
    site.run(**keys)
    assert_as_one_run(site, whole)
    assert site.run(**keys)["files"]["scored"] == 0


def nights(site, whole, days, **keys):
    for day in days:
        site.write(arrow(faulty()[400 * day : 400 * day + 400]), f"day={day}/a.parquet")
    model = {"path": str(whole.output)}
    return site.run(features=None, model=model, output={"rescore": "new"}, **keys)


def test_an_event_goes_on_after_its_first_days_input_has_expired(site, whole):
    nights(site, whole, [0])
    assert events(site)["open"].any()
    shutil.rmtree(site.input / "day=0")
    assert nights(site, whole, [1])["files"]["scored"] == 1
    nights(site, whole, [2], engine={"scheduler": "processes"})
    assert_as_one_run(site, whole)


def test_a_late_file_rescores_only_what_it_affects(site):
    site.write(arrow(fleet(3000)), folder="train")
    keys = {"train": str(site.root / "train"), "group_by": "pump", "time": "ts"}
    for day in range(6):
        site.write(arrow(fleet(400, seed=day, first=1000 * day)), f"day={day}/a.parquet")
    site.run(**keys)
    site.write(arrow(fleet(10, seed=9, first=1400)), "day=1/late.parquet")
    assert [each["partition"] for each in site.run(**keys)["partitions"]] == ["day=1", "day=2"]


def test_rows_that_go_back_across_folders_are_refused_and_nothing_is_lost(site, whole):
    nights(site, whole, [0, 1])
    before = snapshot(site.output / "scores")
    site.write(arrow(faulty()[:10]), "day=2/a.parquet")
    with pytest.raises(
        mahalpipe.DataError, match=r"day=2/a.parquet, row 1: `ts` goes back to 2026"
    ):
        nights(site, whole, [])
    assert snapshot(site.output / "scores") == before


def test_times_in_text_are_read_as_times(site, whole):
    rows = faulty().assign(ts=lambda rows: rows["ts"].dt.strftime("%d/%m/%Y %H:%M"))
    site.write(rows.to_csv(index=False), "a.csv")
    keys = {"features": None, "model": {"path": str(whole.output)}}
    site.refuses("csv.date_format", **keys)
    site.run(input={"csv": {"date_format": "%d/%m/%Y"}}, **keys)
    assert events(site)["start"].tolist() == events(whole)["start"].tolist()


@pytest.mark.parametrize("change", ["first expires", "middle expires", "compacted", "overwritten"])
def test_files_may_leave_a_flat_folder_and_no_event_is_lost(site, whole, change):
    keys = {"features": None, "model": {"path": str(whole.output)}, "output": {"rescore": "new"}}
    rows = faulty()
    paths = [site.write(arrow(rows[300 * n : 300 * n + 300]), f"{n}.parquet") for n in range(3)]
    site.run(**keys)
    if change == "overwritten":
        site.write(arrow(rows[900:]), "1.parquet")
        site.run(**keys)
        [kept] = site.output.glob("superseded/_events-*.parquet")
        assert events(whole)["rows"].max() in pq.read_table(kept)["rows"].to_pylist()
        return
    for number in {"first expires": [0], "middle expires": [1], "compacted": [0, 1]}[change]:
        paths[number].unlink()
    if change == "compacted":
        site.write(arrow(rows[:600]), "1b.parquet")
    site.write(arrow(rows[900:]), "3.parquet")
    site.run(**keys)
    assert_as_one_run(site, whole)


def test_the_summary_leads_with_the_longest_of_many_events(site):
    site.write(arrow(fleet(20_000)))
    summary = site.run(time="ts", group_by=["pump"])
    lengths = sorted(events(site)["rows"], reverse=True)
    assert len(lengths) > 40
    assert [each["rows"] for each in summary["leading_events"]] == lengths[:20]
