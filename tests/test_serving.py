"""One row at a time, the threshold, and what a notebook shows."""

import html
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import mahalpipe

from support import gaussian, oracle, table

ROWS = gaussian(600)
FRAME = table(ROWS, pump=["a", "b"] * 300, ts=np.arange(600)).to_pandas()


@pytest.mark.parametrize("n_rows", [40, 600, 70_000])
@pytest.mark.parametrize("law", ["auto", "chi2", "exact", "empirical"])
def test_one_row_gets_what_it_gets_in_a_table_without_becoming_one(n_rows, law, monkeypatch):
    train = gaussian(n_rows)
    train = np.exp(train - 10) if law == "auto" else train
    model = mahalpipe.fit(train, outliers={"p_values": law, "alpha": 0.2})
    rows = np.vstack([train[:30], train[:30] * 1.01, train[:1] * 3, train[:1] * 1e9])
    expected = model.score(rows).to_dicts()
    monkeypatch.delattr("mahalpipe.api.rows.score_table")
    for row, scores in zip(rows, expected, strict=True):
        for form in (row, row.tolist(), dict(zip(["x2", "x1", "x0"], row[::-1], strict=True))):
            p_value = pytest.approx(scores["p_value"], rel=1e-8, abs=1e-300)
            distance = pytest.approx(scores["mahalanobis"], rel=1e-12)
            assert model.score_one(form) == scores | {"p_value": p_value, "mahalanobis": distance}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"group_by": "pump"},
        {"classify": {"label": "pump"}},
        {"context": "ts"},
        {"model": {"estimator": "mixture"}},
        {"features": ["x", {"y": "y * 2"}]},
        {"features": ["x", "y", {"sum": "x + y"}]},
        {"input": {"null_values": 11}},
        {"outliers": {"distance": 1.5}, "output": {"prefix": "m_", "rows": "outliers"}},
    ],
    ids=str,
)
def test_any_model_scores_one_row_with_or_without_gaps(keys):
    model = mahalpipe.fit(FRAME, **{"features": "[xyz]", **keys})
    rows = [{"x": x, "y": 9.5, "z": 10, "pump": "b", "ts": 5} for x in (9.0, 11.0, None, np.inf)]
    expected = model.score(pl.DataFrame(rows), output={"keep": [], "rows": "all"}).to_dicts()
    for row, scores in zip(rows, expected, strict=True):
        assert model.score_one(row) == pytest.approx(scores)
        assert model.score_one(pd.Series(row)[::-1]) == pytest.approx(scores)
    assert pickle.loads(pickle.dumps(model)).score_one(rows[0]) == model.score_one(rows[0])


def test_a_no_data_code_is_a_gap_in_one_row_too():
    train = ROWS.copy()
    train[::10, 1] = -9999
    assert mahalpipe.fit(train).score_one(train[0])["score_note"] == "partial"


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"x": 1, "y": 2}, {}, "no column `z`"),
        ({"x": 1, "y": 2, "z": "3"}, {}, "`z`"),
        ([1, 2], {}, "2 columns"),
        (ROWS, {}, "Use `score`"),
        ([1, 2, 3], {"outliers": {"top": 3}}, "outliers.top"),
        ([1, 2, 3], {"time": "ts"}, "`time`"),
    ],
)
def test_a_row_that_cannot_be_scored_alone_is_refused(row, keys, message):
    with pytest.raises(mahalpipe.UserError, match=message):
        mahalpipe.fit(FRAME, features="[xyz]", **keys).score_one(row)


def test_the_threshold_is_where_flags_begin():
    def fitted(**keys):
        return mahalpipe.fit(FRAME, features="[xyz]", **keys)

    assert fitted(outliers={"p_values": "chi2"}).threshold == pytest.approx(stats.chi.isf(0.01, 3))
    assert fitted(outliers={"distance": 4}).threshold == 4
    assert fitted(outliers={"top": 4}).threshold is None
    model = fitted(group_by="pump", outliers={"p_values": "empirical", "alpha": 0.1})
    scores = model.score(FRAME.assign(x=FRAME.x + 0.5))
    limits = scores.pump.map(
        {key: at for (key,), at in zip(model.keys, model.threshold, strict=True)}
    )
    assert (scores.is_outlier == (scores.mahalanobis > limits)).all()


@pytest.mark.parametrize(
    "keys",
    [{}, {"time": "ts"}, {"classify": {"label": "pump"}}, {"outliers": {"top": 7}}],
    ids=str,
)
def test_the_report_finds_what_a_run_finds(site, keys):
    frame = FRAME.assign(x=FRAME.x + 9 * FRAME.ts.between(300, 304))
    site.write(pl.from_pandas(frame).to_arrow())
    run = site.run(features=list("xyz"), **keys)
    model = mahalpipe.fit(frame, features="[xyz]", **keys)
    for data in (frame, pl.from_pandas(frame).lazy(), site.root / "in"):
        report = model.report(data, site.root / "pages/report.html")
        for key in ("rows", "outliers", "clear_outliers", "events", "evaluation"):
            assert report.summary.get(key) == run.get(key), key
        assert (site.root / "pages/report.html").read_text() == report.html
        assert html.escape(report.html) in report._repr_html_()


def test_the_report_names_the_farthest_row_of_an_array():
    report = mahalpipe.fit(ROWS).report(ROWS)
    assert report.summary["leading_outliers"][0]["row"] == oracle(ROWS).argmax() + 1


def test_names_stay_text_in_a_notebook():
    name = '"><script>alert(1)</script>'
    frame = FRAME.rename(columns={"x": name}).assign(pump=[name, "b"] * 300)
    model = mahalpipe.fit(frame, features=[name, "y"], classify={"label": "pump"})
    for shown in (model._repr_html_(), model.report(frame).html):
        assert "<script" not in shown
        assert "&lt;script" in shown
