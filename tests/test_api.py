import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_info, threadpool_limits

import mahalpipe
from mahalpipe.pipeline.stages import execute

from support import B, column, gaussian, oracle, table

PRECISION = np.array([[1, 0.5, 0.5], [0.5, 1, 0.5], [0.5, 0.5, 1]])
FRAME = pd.DataFrame(gaussian(300), columns=[*"abc"])
KINDS = {"pandas": pa.Table.to_pandas, "polars": pl.DataFrame, "arrow": lambda data: data}
FITS = [
    *(
        {"model": {"estimator": name}}
        for name in ("sample", "mcd", "ledoit_wolf", "oas", "diagonal", "identity")
    ),
    *(
        {"classify": {"label": "g", "method": name}}
        for name in ("minimum_distance", "mahalanobis", "svm")
    ),
    {
        "classify": {"label": "g", "reject": True},
        "model": {"pca": 2},
        "output": {"extra": ["components"]},
    },
    {"group_by": "g", "outliers": {"top": 5}},
    {"outliers": {"p_values": "empirical", "missing": "partial"}},
]


@pytest.mark.parametrize("keys", FITS, ids=str)
def test_tables_in_memory_score_as_files_do(site, keys):
    labels = np.arange(600) % 2
    rows = gaussian(600) + labels[:, None]
    rows[3, 1] = np.nan
    data = table(rows, g=np.array(["a", "b"])[labels])
    expected = pl.DataFrame(site.result(data, **keys))
    for convert in KINDS.values():
        frame = convert(data)
        scores = mahalpipe.fit(frame, **keys).score(frame)
        assert type(scores) is type(frame)
        found = pl.DataFrame(pa.table(scores)).fill_nan(None)
        assert found.equals(expected.fill_nan(None))


@pytest.mark.parametrize("keys", FITS, ids=str)
def test_a_saved_model_scores_to_the_same_bits(tmp_path, keys):
    data = table(gaussian(300), g=np.arange(300) % 2)
    model = mahalpipe.fit(data, features=["x", "y", "z"], **keys)
    model.save(tmp_path / "m.json")
    loaded = mahalpipe.load(tmp_path / "m.json")
    assert loaded.score(data, **keys) == model.score(data)


def test_a_damaged_or_later_model_is_refused(tmp_path):
    mahalpipe.fit(B).save(path := tmp_path / "m.json")
    document = json.loads(path.read_text())
    for change, message in [
        ({"format_version": 99}, "Upgrade"),
        ({"features": ["a", "b"]}, "damaged"),
    ]:
        path.write_text(json.dumps(document | change))
        with pytest.raises(mahalpipe.DataError, match=message):
            mahalpipe.load(path)


def test_pandas_keeps_its_index_and_its_own_columns():
    frame = pd.DataFrame(gaussian(50), index=list("ab") * 25).assign(junk=[{}, 1] * 25)
    model = mahalpipe.fit(frame)
    scores = model.score(frame)
    pd.testing.assert_frame_equal(scores[frame.columns], frame)
    assert_allclose(scores["mahalanobis"] ** 2, oracle(frame[[0, 1, 2]].to_numpy()))
    top = model.score(frame, outliers={"top": 3}, output={"rows": "outliers", "keep": [0]})
    pd.testing.assert_series_equal(
        top[0], scores[0][scores["mahalanobis"].rank(ascending=False) <= 3]
    )


@pytest.mark.parametrize("order", "CF")
def test_arrays_give_a_polars_frame(order):
    rows = np.array(gaussian(300_000), order=order)
    model = mahalpipe.fit(rows, features=["a", "b", "c"])
    scores = model.score(rows)
    assert isinstance(scores, pl.DataFrame)
    assert_allclose(scores["mahalanobis"] ** 2, oracle(rows), rtol=1e-9)
    assert_allclose(model.covariance, np.cov(rows.T))
    assert_array_equal(
        column(model.score(table(rows[:9, ::-1], "cba")), "is_outlier"), scores["is_outlier"][:9]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_table_scores_as_empty(kind):
    scores = mahalpipe.fit(table(B)).score(KINDS[kind](table(B[:0])))
    assert scores.shape == (0, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mahalpipe.fit(B, alpha=0.1), "belongs under `outliers`"),
        (lambda: mahalpipe.fit(B, output="out"), "mahalpipe.run"),
        (lambda: mahalpipe.fit(B[:, 0]), "Reshape"),
        (lambda: mahalpipe.fit(B).score(np.ones((2, 3))), "3 columns, but there are 2"),
        (lambda: mahalpipe.fit(table(B)).score(table(B[:, :1])), "no column `y`"),
        (lambda: mahalpipe.fit(B).score(B, model={"estimator": "mcd"}), "fitted with auto"),
        (lambda: mahalpipe.fit(B).score(B, input={"null_values": {"x9": 1}}), "no column `x9`"),
        (lambda: mahalpipe.fit(B, input={"where": "x0 > 0"}, train={}), "would ignore"),
        (lambda: mahalpipe.fit(SimpleNamespace(columns=["x"])), "convert it to pandas"),
        (lambda: mahalpipe.fit(pl.Series([1, 2])), "not a Series"),
        (
            lambda: mahalpipe.distance(FRAME.iloc[0][::-1], FRAME.mean(), covariance=FRAME.cov()),
            "`v` has a, b, c where `u` has c, b, a",
        ),
        (
            lambda: mahalpipe.fit(
                FRAME, features=[*"cba"], model={"mean": FRAME.mean(), "covariance": FRAME.cov()}
            ),
            "`model.mean` has a, b, c where `features` has c, b, a",
        ),
        (lambda: mahalpipe.run({"model": {"mean": FRAME.mean()}}), "lose its labels"),
        (lambda: mahalpipe.distance([1], [2]), "exactly one"),
        (
            lambda: mahalpipe.distance([1, 2], [2, 1], covariance=[[1, 1], [1, 1]]),
            "positive definite",
        ),
    ],
)
def test_a_faulty_call_says_what_to_change(call, message):
    with pytest.raises(mahalpipe.UserError, match=message):
        call()


def test_distance_gives_the_known_values():
    points = [[1, 0, 0], [0, 2, 0], [2, 0, 0]]
    assert_allclose(
        mahalpipe.distance(points, [0, 1, 0], precision=PRECISION), [1, 1, 1.7320508075688772]
    )
    assert mahalpipe.distance(
        points[0], [0, 1, 0], covariance=np.linalg.inv(PRECISION)
    ) == pytest.approx(1)


def test_all_pairs_stay_accurate_for_near_identical_points():
    first = gaussian(200, 8) + 1e4
    second = np.vstack([first + 1e-9 * gaussian(200, 8, seed=1), first])
    covariance = np.cov(first.T)
    expected = cdist(first, second, "mahalanobis", VI=np.linalg.inv(covariance))
    assert_allclose(mahalpipe.distance(first, second, covariance=covariance), expected, rtol=1e-9)


def test_a_saved_model_remembers_the_layout_of_its_array(tmp_path):
    rows = FRAME.to_numpy()
    mahalpipe.fit(rows, columns=FRAME.columns, features=[*"cab"]).save(tmp_path / "model.json")
    scores = mahalpipe.load(tmp_path / "model.json").score(rows)
    assert_allclose(scores["mahalanobis"] ** 2, oracle(rows))


def test_a_filtered_array_says_which_rows_are_left():
    rows = FRAME.to_numpy()
    top = mahalpipe.fit(rows).score(rows, outliers={"top": 3}, output={"rows": "outliers"})
    assert top["row"].to_list() == sorted(np.argsort(oracle(rows))[-3:])


def test_a_model_may_be_stated_in_pandas():
    model = mahalpipe.fit(FRAME, model={"mean": FRAME.mean(), "covariance": FRAME.cov()})
    assert_allclose(model.score(FRAME)["mahalanobis"] ** 2, oracle(FRAME.to_numpy()))


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.astype(">i4"),
        lambda frame: frame.astype(">f8"),
        lambda frame: pl.from_pandas(frame).cast(pl.Int128),
    ],
)
def test_unusual_number_types_keep_their_values(convert):
    whole = (100 * FRAME).round()
    assert_allclose(mahalpipe.fit(convert(whole)).mean, whole.mean())


def test_periods_can_be_groups():
    frame = FRAME.assign(month=pd.period_range("2026-01", periods=3, freq="M").repeat(100))
    assert_allclose(mahalpipe.fit(frame, group_by="month").mean, frame.groupby("month").mean())


def test_scoring_keywords_are_laid_over_those_of_the_fit():
    model = mahalpipe.fit(FRAME, outliers={"missing": "partial", "top": 1})
    scores = model.score(FRAME.assign(a=np.nan), outliers={"alpha": 0.5})
    assert set(scores["score_note"]) == {"partial"}
    assert scores["is_outlier"].equals((scores["p_value"] < 0.5).astype("boolean"))


def test_concurrent_calls_leave_the_callers_blas_threads_as_they_were():
    model = mahalpipe.fit(FRAME)
    with threadpool_limits(2), ThreadPoolExecutor(4) as pool:
        before = threadpool_info()
        list(pool.map(model.score, [FRAME] * 100))
        assert threadpool_info() == before


@pytest.mark.parametrize(
    "keys",
    [
        {"outliers": {"p_values": "empirical"}},
        {"outliers": {"top": 7}},
        {"outliers": {"distance": 2, "missing": "partial"}},
        {"outliers": {"alpha": 0.2}, "classify": {"label": "g", "reject": True}},
        {"outliers": {"fdr": 0.5}, "group_by": "g"},
    ],
    ids=str,
)
def test_a_saved_model_keeps_its_decision(site, keys):
    rows = np.exp(gaussian(400) - 10)
    rows[5, 0] = np.nan
    data = table(rows, g=np.arange(400) % 2)
    expected = site.result(data, **keys).drop_columns("x")
    assert 0 < expected["is_outlier"].to_pylist().count(True) < 200
    model = mahalpipe.fit(data, features="[xyz]", **keys)
    model.save(site.root / "m.json")
    for each in (model, mahalpipe.load(site.root / "m.json"), site.model()):
        assert each.score(data).drop_columns("x") == expected
    shutil.move(site.output, site.root / "first")
    assert site.result(model={"path": str(site.root / "first")}).drop_columns("x") == expected


def test_a_changed_rule_reaches_the_saved_model_without_a_refit(site):
    site.write(data := table(gaussian(400)))
    first = site.run()
    again = execute(mahalpipe.load_job(site.job(outliers={"top": 9})), "fit")
    assert (again["model_id"], again["files"]["read_for_fit"]) == (first["model_id"], 0)
    assert column(site.model().score(data), "is_outlier").sum() == 9
    assert column(site.model().score(data, outliers={"top": 2}), "is_outlier").sum() == 2


def test_a_long_csv_cell_leaves_the_csv_module_as_it_was(site):
    before = csv.field_size_limit()
    site.write("x,y\n1,2\n3,4\n5,six\n7,8\n", "a.csv")
    site.refuses("line 4")
    assert csv.field_size_limit() == before


def test_warnings_are_raised_at_the_callers_line(site):
    rows = gaussian(500)
    rows[:, 2] = 1
    rows[3, 0] = 1e6
    with pytest.warns(mahalpipe.DataWarning) as raised:
        model = mahalpipe.fit(rows)
    assert [str(each.message) for each in raised[:-1]] == model.warnings
    assert "1 wild row in x0" in str(raised[-1].message)
    assert {each.filename for each in raised} == {__file__}
    site.write(rows)
    with pytest.warns(mahalpipe.DataWarning, match="constant"):
        site.run()
