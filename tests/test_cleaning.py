"""Wild rows and no-data codes never shape the default fit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mahalpipe

from support import column, gaussian, table


def spiked(n_rows):
    rows = np.random.default_rng(0).normal(size=(n_rows, 5))
    rows[100:150, 1] += 10
    return rows


@pytest.mark.parametrize("wild", [-9999, 1e12, 1.7e308])
@pytest.mark.parametrize(
    ("n_rows", "n_groups"), [(10_000, 0), (10_000, 4), (400_000, 0), (400_000, 20), (400_000, 8000)]
)
def test_one_wild_value_hides_nothing(site, wild, n_rows, n_groups):
    rows = spiked(n_rows)
    rows[120 + 8000, 1] = wild
    groups = np.arange(n_rows) % max(n_groups, 1)
    site.split(table(rows, g=groups), 4)
    flagged = column(site.result(group_by=["g"] if n_groups else None), "is_outlier")
    assert flagged[100:150].all() and flagged[8120]
    assert flagged[150:].mean() < 0.013
    left_out = site.summary["left_out"]
    assert (left_out["wild_rows"], left_out["wild_features"]) == (1, ["x1"])
    assert site.summary["rows"] == {"fitted": n_rows - 1, "scored": n_rows, "skipped": 0}
    if not n_groups:
        assert_allclose(
            site.model().covariance, np.cov(np.delete(rows, 8120, axis=0).T), atol=1e-12
        )


@pytest.mark.parametrize("n_rows", [5000, 300_000])
def test_a_row_that_only_breaks_a_tight_correlation_is_wild_too(n_rows):
    rows = np.random.default_rng(0).normal(size=(n_rows, 3))
    rows[:, 1] = rows[:, 0] + 1e-3 * rows[:, 1]
    rows[7, :2] = [2, -2]
    model = mahalpipe.fit(rows)
    assert model.summary["left_out"]["examples"] == ["the table, row 8"]
    assert model.score(np.array([[0, 0.01, 0]]))["is_outlier"][0]


@pytest.mark.parametrize("code", [-9999, -200, 65535, 850.5, np.finfo(np.float32).min])
@pytest.mark.parametrize(("n_rows", "share"), [(100, 0.2), (2000, 0.7), (300_000, 0.05)])
def test_a_repeated_code_is_named_and_taken_as_missing(site, code, n_rows, share):
    if code == 850.5:  # it is no usual code, so it must not be most of the column
        share = min(share, 0.3)
    rows = gaussian(n_rows) + 10
    rows[0, 1] += 10
    coded = np.arange(n_rows) % 100 >= 100 * (1 - share) - 1e-9
    rows[coded, 1] = code
    scores = site.result(rows)
    left_out = site.summary["left_out"]
    assert (left_out["no_data"], left_out["no_data_values"]) == ({"y": [code]}, coded.sum())
    assert_allclose(site.model().mean, 20, atol=0.4)
    assert column(scores, "is_outlier")[0] and column(scores, "is_outlier").mean() < 0.035
    assert (column(scores, "score_note") == "partial").tolist() == coded.tolist()


@pytest.mark.parametrize("rest", [0.0, 20.0])
def test_a_machine_at_rest_and_a_heavy_tail_are_left_alone(rest):
    rows = gaussian(5000) + 1000
    rows[:1500, 0] = rest
    rows[:, 2] = np.random.default_rng(0).lognormal(0, 1.5, 5000)
    model = mahalpipe.fit(rows)
    assert model.summary["left_out"] is None
    assert_allclose(model.covariance, np.cov(rows.T))


def test_a_verdict_does_not_depend_on_how_the_table_is_scored(site):
    rows = gaussian(30, 10)
    rows[4, 2] = 1e3
    whole = column(site.result(rows), "p_value")
    site.model().save(site.root / "m.json")
    assert whole[4] < 1e-6
    assert_allclose(column(site.model().score(table(rows[:-1])), "p_value"), whole[:-1])
    site.write(rows[::-1])
    assert_allclose(
        column(site.result(model={"path": str(site.root / "m.json")}), "p_value"), whole[::-1]
    )


@pytest.mark.parametrize("fault", [None, "wild", "code"])
def test_a_refit_of_a_large_table_reads_one_day_and_equals_a_fresh_fit(site, fault):
    def add(day):
        rows = np.exp(gaussian(60_000, seed=day) / 4)
        if fault:
            rows[: 1 if fault == "wild" else 3000, 0] = -9999
        site.write(rows, f"day={day}/a.parquet")

    keys = {"output": {"rescore": "new"}}
    for day in range(5):
        add(day)
    site.run(**keys)
    add(5)
    summary = site.run(**keys)
    assert summary["files"] == {"total": 6, "read_for_fit": 1, "scored": 1}
    assert (summary["left_out"] is None) == (fault is None)
    assert summary["model_id"] == site.run(force=True, **keys)["model_id"]


def test_a_condition_that_keeps_a_few_neighbouring_rows_still_samples_them_all(site):
    rows = np.exp(gaussian(600_000))
    site.split(table(rows, id=np.arange(600_000)), 3)
    chosen = site.result(input={"where": "id < 3000"})
    alone = mahalpipe.fit(rows[:3000]).score(rows[:3000])
    assert_allclose(column(chosen, "p_value"), alone["p_value"], rtol=1e-6)


def test_a_fill_value_matches_as_printed_and_a_code_that_matches_nothing_is_named(site):
    rows = gaussian(100).astype(np.float32)
    rows[3, 0] = np.finfo(np.float32).min
    scores = site.result(rows, input={"null_values": ["-3.40282e+38", -999]})
    assert scores["score_note"][3].as_py() == "partial"
    assert site.summary["warnings"] == [
        "No training row has -999, which `null_values` lists. Check it."
    ]


def no_data_of(rows, **keys):
    return (mahalpipe.fit(rows, **keys).summary["left_out"] or {}).get("no_data", {})


@pytest.mark.parametrize("stray", [-10_000, -1e7])
def test_a_stray_beyond_a_code_does_not_hide_it(stray):
    rows = gaussian(5000)
    rows[::12, 0] = -9999
    rows[1, 0] = stray
    assert no_data_of(rows) == {"x0": [-9999]}
    assert mahalpipe.fit(rows).covariance[0, 0] < 3


def test_a_code_is_found_in_one_group_over_many_columns_and_among_ratings():
    rows = gaussian(20_000)
    rows[:100, 0] = -9999
    assert no_data_of(table(rows, g=np.arange(20_000) // 1000), group_by="g") == {"x": [-9999]}
    rows = gaussian(20_000, 12)
    rows[np.random.default_rng(0).random(rows.shape) < 0.006] = -9999
    assert len(no_data_of(rows)) == 12
    rows = gaussian(2000)
    rows[:, 0] = np.arange(2000) % 5
    rows[::12, 0] = -9999
    assert no_data_of(rows) == {"x0": [-9999]}


def test_a_timeout_a_top_speed_and_the_price_of_one_class_are_no_codes():
    rows = 10 * gaussian(5000)
    for value, step in ((5000, 50), (1500, 3)):
        assert (
            no_data_of(
                np.where((np.arange(5000) % step == 0)[:, None] & [True, False, False], value, rows)
            )
            == {}
        )
    rows[::5, 0] = 999
    assert no_data_of(table(rows, plan=np.arange(5000) % 5 == 0), classify={"label": "plan"}) == {}


def test_where_gaps_are_skipped_so_are_codes():
    rows = gaussian(1000)
    rows[::10, 0] = -9999
    notes = mahalpipe.fit(rows, outliers={"missing": "skip"}).score(rows)["score_note"]
    assert notes[::10].to_list() == ["missing"] * 100


def test_a_feature_with_a_handful_of_readings_is_ignored():
    rows = gaussian(5000, 4)
    rows[4:, 3] = np.nan
    model = mahalpipe.fit(rows)
    assert model.rank == 3 and "`x3`" in model.warnings[0]
    assert 0.007 < model.score(gaussian(20_000, 4, 1))["is_outlier"].mean() < 0.013
