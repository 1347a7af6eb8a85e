"""Known answers for the plain fit, through real files."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mahalpipe

from support import B_SQUARED, ROOT, B, column, gaussian, oracle, reference, squared, table

DIAMONDS = {
    "outliers": {"p_values": "chi2"},
    "input": ROOT / "data/diamonds",
    "features": ["carat", "depth", "price"],
}


def test_diamonds_gives_the_known_figures(site, textbook):
    scores = site.result(**DIAMONDS)
    assert_allclose(squared(scores)[:3], [1.709860, 3.540097, 12.715021], atol=1e-6)
    assert site.summary["outliers"] == column(scores, "is_outlier").sum() == 2677
    assert column(scores, "is_outlier")[:500].sum() == 12
    assert column(scores, "id").tolist() == list(range(1, 53_941))
    assert site.warned("`outliers.p_values: auto`")
    assert site.run(**DIAMONDS | {"outliers": {"distance": 3.03485}})["outliers"] == 3806


@pytest.mark.parametrize(("n_files", "row_group"), [(1, None), (7, 1000), (60, None)])
def test_distances_match_the_oracle_whatever_the_units_and_the_split(site, n_files, row_group):
    rows = gaussian(150_000, 5)
    site.split(table(rows * [1e-9, 1, 1e9, 3, 1e4]), n_files, row_group_size=row_group)
    scores = site.result(output={"extra": ["mahalanobis_sq", "log10_p_value", "euclidean"]})
    expected = oracle(rows)
    assert_allclose(column(scores, "mahalanobis_sq"), expected, rtol=1e-9)
    assert_allclose(column(scores, "p_value"), stats.chi2.sf(expected, 5), rtol=1e-9)
    assert_allclose(
        column(scores, "log10_p_value"), np.log10(stats.chi2.sf(expected, 5)), atol=1e-9
    )
    gaps = (rows - rows.mean(axis=0)) * [1e-9, 1, 1e9, 3, 1e4]
    assert_allclose(column(scores, "euclidean"), np.linalg.norm(gaps, axis=1), rtol=1e-6)


def test_a_large_file_is_split_and_keeps_its_order(site):
    rows = gaussian(2_200_000, 1)
    site.write(table(rows), row_group_size=400_000)
    assert_allclose(squared(site.result()), oracle(rows), atol=1e-9)
    assert len(list(site.output.glob("scores/*.parquet"))) == 3


def test_wide_row_groups_match_the_oracle(site):
    rows = gaussian(3000, 101)
    site.write(table(rows), row_group_size=1000)
    assert_allclose(squared(site.result()), oracle(rows), rtol=1e-9)


def test_units_far_apart_keep_the_rank(site):
    assert_allclose(squared(site.against(B * [1e6, 1e-6], np.array([[3e6, 4e-6]]))), [25])
    assert site.summary["rank"] == 2


@pytest.mark.parametrize("group_by", [None, ["g"]])
def test_a_large_offset_does_not_cancel(site, textbook, group_by):
    site.split(
        table(np.vstack([B, B]) + 1e9, g=list("aaaaabbbbb")).take([0, 5, 1, 6, 2, 7, 3, 8, 4, 9]), 2
    )
    site.run(group_by=group_by)
    expected = [np.eye(2)] * 2 if group_by else np.eye(2) * 8 / 9
    assert_allclose(site.model().covariance, expected, atol=1e-6)


def test_float32_is_summed_as_float64(site):
    site.result(np.tile(B + 1e6, (1000, 1)).astype(np.float32))
    assert_allclose(site.model().covariance, np.eye(2) * 4000 / 4999, atol=1e-12)


def test_empty_and_one_row_files_change_nothing(site):
    for name, rows in {"a": B[:0], "b": B[:1], "c": B[1:]}.items():
        site.write(rows, f"{name}.parquet")
    assert_allclose(squared(site.result()), B_SQUARED, atol=1e-12)


@pytest.mark.parametrize(("z", "named"), [(B.sum(axis=1), "`x`, `y`, `z`"), (np.zeros(5), "`z`")])
def test_a_redundant_feature_lowers_the_rank_and_becomes_a_constraint(site, textbook, z, named):
    train = np.column_stack([B, z])
    keys = {"outliers": {"p_values": "exact"}, "output": {"extra": ["reasons"]}}
    scores = site.against(train, np.vstack([train, [0, 0, 5]]), **keys)
    assert_allclose(squared(scores)[:5], B_SQUARED, atol=1e-12)
    assert np.isfinite(squared(scores)[5])
    last = scores.to_pylist()[-1]
    assert (last["p_value"], last["is_outlier"], last["score_note"]) == (
        0,
        True,
        "breaks_constraint",
    )
    assert {
        "feature": "z",
        "value": 5,
        "expected": pytest.approx(0, abs=1e-9),
        "share": np.inf,
    } in last["reasons"]
    assert site.summary["rank"] == 2
    assert site.warned(named)
    json.loads((site.output / "summary.json").read_text(), parse_constant=pytest.fail)


def test_one_hot_columns_have_rank_two(site):
    scores = site.result(np.eye(3, dtype=np.int8)[[0, 0, 0, 1, 1, 2]])
    assert_allclose(squared(scores), [5 / 6] * 3 + [5 / 3] * 2 + [25 / 6])


@pytest.mark.parametrize("trained_as", [np.float32, np.float64])
def test_rounding_alone_never_breaks_a_constraint(site, trained_as):
    pair = gaussian(100_000, 2) * 100
    rows = np.column_stack([pair, pair.sum(axis=1), np.full(len(pair), 0.1)])
    scores = site.against(rows.astype(trained_as), rows.astype(np.float32))
    assert site.summary["rank"] == 2
    assert_allclose(squared(scores), oracle(pair), atol=1e-3)


def test_tiny_p_values_keep_their_size(site):
    rows = np.array([[10, 0], [2000**0.5, 0]])
    scores = site.against(
        B, rows, outliers={"p_values": "chi2"}, output={"extra": ["log10_p_value"]}
    )
    assert_allclose(column(scores, "p_value")[0], 1.93e-22, rtol=1e-3)
    assert_allclose(column(scores, "log10_p_value")[1], -434.29, atol=0.01)


def test_exact_p_values_tell_fitted_rows_from_new_ones(site):
    site.write(table([[3.0, 4]], part=["new"]), "b.parquet")
    scores = site.result(table(B, part=["old"] * 5), train={"where": "part = 'old'"})
    assert_allclose(column(scores, "p_value"), [0.375] * 4 + [1, 0.0646], atol=1e-4)


def test_a_row_with_a_null_is_kept_and_noted(site, textbook):
    data = pa.table({"x": [*B[:, 0], 3, np.inf], "y": [*B[:, 1], None, 0]})
    scores = site.result(data)
    assert_allclose(squared(scores), [*B_SQUARED, np.nan, np.nan], atol=1e-12)
    assert scores["is_outlier"].to_pylist()[5:] == scores["p_value"].to_pylist()[5:] == [None, None]
    assert scores["score_note"].to_pylist() == [None] * 5 + ["missing"] * 2
    assert site.summary["rows"] == {"fitted": 5, "scored": 5, "skipped": 2}
    site.refuses(r"a.parquet, row 6: `y` is missing", outliers={"missing": "error"})


@pytest.mark.parametrize("codes", [[-9999, 65535], {"x": [-9999], "y": 65535}])
def test_declared_codes_are_missing_and_travel_with_the_model(site, textbook, codes):
    rows = np.vstack([B, [-9999, 0], [0, 65535]])
    scores = site.result(rows, input={"null_values": codes})
    assert_allclose(squared(scores), [*B_SQUARED, np.nan, np.nan], atol=1e-12)
    assert scores["x"][5].as_py() == -9999
    assert site.model().score(table(rows))["score_note"].to_pylist()[5:] == ["missing"] * 2


def test_no_complete_row_is_an_error_with_the_counts(site, textbook):
    site.write(pa.table({"x": [1.0, None, 3], "y": [None, 2.0, None]}))
    site.refuses("`x`: 1, `y`: 2")


@pytest.mark.parametrize(("n_wild", "group_by"), [(1, None), (7, None), (1, ["g"])])
def test_wild_rows_that_collapse_the_rank_stop_the_fit(site, textbook, n_wild, group_by):
    rows = np.vstack([gaussian(40_000), np.full((n_wild, 3), 1e12)])
    site.write(table(rows, g=np.arange(len(rows)) % 50))
    site.refuses(r"1e\+12.*null_values.*auto", group_by=group_by)
    for estimator in ("auto", "mcd"):
        scores = site.result(model={"estimator": estimator}, group_by=group_by)
        assert column(scores, "is_outlier")[-1] and site.summary["rank"] == 3


def test_a_true_duplicate_is_not_taken_for_a_collapse(site):
    rows = np.exp(3 * gaussian(500, 2))
    site.result(np.column_stack([rows, 1.8 * rows[:, 0] + 32]))
    assert site.summary["rank"] == 2


def test_a_value_whose_square_overflows_is_named(site, textbook):
    site.write(np.vstack([gaussian(50), [1.7e308, 0, 0]]))
    site.refuses("`x` reaches 1.*null_values")


@pytest.mark.parametrize("name", ["NumAcc1", "NumAcc2", "NumAcc3", "NumAcc4"])
def test_nist_means_and_deviations(name):
    certified = json.loads(reference("nist-strd/certified.json").read_text())[name]
    model = mahalpipe.fit(reference(f"nist-strd/{name}.csv"))
    assert_allclose(model.mean, certified["mean"], rtol=1e-14)
    # Float64 holds only about eight digits of NumAcc4's spread.
    assert_allclose(np.sqrt(model.covariance), certified["sd_ddof1"], rtol=1e-8)


def test_nist_longley_keeps_its_rank_and_its_slopes():
    certified = json.loads(reference("nist-strd/certified.json").read_text())["Longley"]
    data = pyarrow.csv.read_csv(reference("nist-strd/Longley.csv"))
    model = mahalpipe.fit(data, features=["x*", "y"])
    slopes = np.linalg.solve(model.covariance[:6, :6], model.covariance[:6, 6])
    assert_allclose(slopes, certified["coefficients_B0_to_B6"][1:], rtol=1e-9)
    assert model.rank == 7
    assert_allclose(squared(model.score(data)).sum(), 15 * 7, rtol=1e-9)
