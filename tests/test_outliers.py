"""Groups, rules, partial rows and reasons."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

import mahalpipe

from support import B_SQUARED, B, column, gaussian, oracle, squared, table


def assert_share(flags, alpha):
    assert abs(flags.mean() - alpha) < 3.5 * np.sqrt(alpha / len(flags))


def test_interleaved_groups_are_scored_in_input_order(site, textbook):
    order = np.arange(10).reshape(2, 5).T.ravel()
    site.split(table(np.vstack([B, 10 * B + 100]), g=list("aaaaabbbbb")).take(order), 3)
    assert_allclose(squared(site.result(group_by=["g"])), np.repeat(B_SQUARED, 2), atol=1e-12)
    unseen = site.model().score(table([[0.0, 0]], g=["c"])).to_pylist()[0]
    assert (unseen["score_note"], unseen["is_outlier"]) == ("unknown_group", None)


def test_groups_of_uneven_size_on_several_keys_match_the_oracle(site):
    rng, rows = np.random.default_rng(0), gaussian(60_000)
    a, b = np.minimum(rng.geometric(0.2, 60_000), 20), rng.choice(["p", "q", None], 60_000)
    site.split(table(rows * a[:, None], a=a, b=b), 4)
    found = squared(site.result(group_by=["a", "b"], output={"keep": []}))
    for members in (
        pd.DataFrame({"a": a, "b": b}).groupby(["a", "b"], dropna=False).indices.values()
    ):
        assert_allclose(found[members], oracle(rows[members]), rtol=1e-9)


def test_a_small_group_keeps_its_mean_and_borrows_the_pooled_covariance(site, textbook):
    rows = np.vstack([B, [[50, 50], [52, 50]], [[9, 9]]])
    scores = site.result(
        table(rows, g=list("aaaaabbc")), group_by=["g"], outliers={"p_values": "chi2"}
    )
    assert_allclose(squared(scores)[5:], [5 / 6, 5 / 6, 0])  # pooled variance of x: (4 + 2) / 5
    assert scores["score_note"].to_pylist() == [None] * 5 + ["small_group"] * 3
    assert scores["p_value"][7].as_py() == 1
    assert site.warned("pooled", "b, c")


def test_a_stuck_group_and_a_silent_one_are_named(site, textbook):
    train = table(np.vstack([B, np.ones((5, 2)), B]), g=list("aaaaabbbbbccccc"))
    scores = site.against(train, table([[1.0, 1], [1, 2], [1, 1]], g=list("bba")), group_by=["g"])
    assert_allclose(squared(scores), [0, 0, 2])
    assert scores["score_note"].to_pylist() == [None, "breaks_constraint", None]
    assert site.warned("constant in b") and site.warned("no scored rows: c")


def test_many_groups_keep_their_arrays_beside_a_small_model_file(site, textbook):
    site.write(table(gaussian(400_000), g=np.arange(400_000) % 20_000))
    scores = site.result(group_by=["g"])
    assert_share(column(scores, "is_outlier"), 0.01)  # the exact law, on groups of 20 rows
    assert (site.output / "model.json").stat().st_size < 500_000
    new = site.model().score(table(gaussian(100_000, seed=1), g=np.arange(100_000) % 20_000))
    assert_share(column(new, "is_outlier"), 0.01)


def test_too_many_groups_for_the_memory_are_refused(site):
    site.write(table(gaussian(30_000, 20), g=np.arange(30_000)))
    site.refuses("`group_by`.*memory.* holds", group_by=["g"], engine={"memory": "400MB"})


def test_partial_uses_the_features_present(site):
    data = pa.table({"x": [*B[:, 0], 3, None], "y": [*B[:, 1], None, None]})
    scores = site.against(B, data, outliers={"p_values": "chi2"})
    assert_allclose(squared(scores)[5], 9)
    assert_allclose(scores["p_value"][5].as_py(), stats.chi2.sf(9, 1))
    assert scores["score_note"].to_pylist()[5:] == ["partial", "missing"]


@pytest.mark.parametrize("redundant", [None, "constant", "sum"])
@pytest.mark.parametrize("group_by", [None, ["g"]])
def test_partial_matches_the_marginal_gaussian(site, redundant, group_by):
    train, groups = gaussian(400, 5), np.arange(400) % 2
    if redundant:
        train[:, 4] = 7 if redundant == "constant" else train[:, 0] + train[:, 1]
    rows = np.where(np.random.default_rng(0).random((400, 5)) < 0.25, np.nan, train)
    rules = {"missing": "partial", "p_values": "chi2"}
    scores = site.against(
        table(train, g=groups), table(rows, g=groups), outliers=rules, group_by=group_by
    )
    for place, row in enumerate(rows[:100]):
        has = np.isfinite(row)
        own = train[groups == groups[place] if group_by else slice(None)][:, has]
        covariance, gap = np.atleast_2d(np.cov(own.T)), row[has] - own.mean(axis=0)
        precision, rank = linalg.pinvh(covariance, atol=1e-9, return_rank=True)
        assert_allclose(squared(scores)[place], gap @ precision @ gap, atol=1e-9)
        assert_allclose(
            scores["p_value"][place].as_py(),
            stats.chi2.sf(gap @ precision @ gap, rank) if rank else 1,
            atol=1e-8,
        )


def test_partial_rows_are_flagged_at_alpha(site):
    rows = gaussian(100_000, 8)
    rows[np.random.default_rng(1).random(rows.shape) < 0.05] = np.nan
    assert_share(column(site.result(rows, outliers={"missing": "partial"}), "is_outlier"), 0.01)


def test_empirical_p_values_hold_on_skewed_data(site):
    train, rows = np.exp(gaussian(400_000)), np.exp(gaussian(50_000, seed=1))
    scores = site.against(train, rows, outliers={"p_values": "empirical"})
    assert_share(column(scores, "is_outlier"), 0.01)
    assert stats.kstest(column(scores, "p_value"), "uniform").statistic < 0.01


def test_empirical_p_values_hold_for_new_and_fitted_rows_of_small_groups(site):
    train, rows = (table(gaussian(40_000, seed=s), g=np.arange(40_000) % 2000) for s in (0, 1))
    keys = {"group_by": "g", "outliers": {"p_values": "empirical"}}
    assert abs(column(site.against(train, rows, **keys), "is_outlier").mean() - 0.01) < 0.003
    assert_share(column(site.result(**keys), "is_outlier"), 0.01)
    assert_share(column(mahalpipe.fit(rows, **keys).score(rows), "is_outlier"), 0.01)


def test_a_fitted_row_that_holds_all_the_scatter_has_a_finite_log_p_value(site):
    scores = site.result(
        np.vstack([gaussian(50), [1e12, 10, 10]]), output={"extra": "log10_p_value"}
    )
    assert -1000 < column(scores, "log10_p_value")[-1] < -100


def test_broken_constraints_are_not_taken_for_skew(site):
    train, rows = gaussian(2000) * [1, 1, 0], gaussian(2000, seed=1) * [1, 1, 0]
    rows[:500, 2] = 1
    site.against(train, rows)
    assert site.summary["outliers"] > 500 and not site.warned("skewed")


def test_weights_that_sum_to_one_are_explained(site):
    site.write(table(gaussian(100), w=np.full(100, 0.01)))
    site.refuses("scale the weights up", model={"weights": "w"})


def test_top_flags_exactly_that_many_and_breaks_ties_by_order(site):
    rows = np.tile(gaussian(100), (6, 1))
    site.split(table(rows), 3)
    flagged = column(site.result(outliers={"top": 15, "p_values": "chi2"}), "is_outlier")
    assert_array_equal(
        np.flatnonzero(flagged), np.sort(np.argsort(-oracle(rows).round(9), kind="stable")[:15])
    )


def test_fdr_matches_benjamini_hochberg(site):
    rows = gaussian(20_000)
    rows[:200] += 3
    site.split(table(rows), 3)
    scores = site.result(outliers={"fdr": 0.05})
    expected = stats.false_discovery_control(column(scores, "p_value")) <= 0.05
    assert expected.sum() > 20
    assert_array_equal(column(scores, "is_outlier"), expected)


def test_reasons_are_given_for_outliers_only(site):
    keys = {"outliers": {"p_values": "chi2"}, "output": {"extra": ["reasons"]}}
    far, near = site.against(B, np.array([[3.0, 4], [0, 1]]), **keys)["reasons"].to_pylist()
    assert [(r["feature"], r["value"], round(r["share"], 9)) for r in far] == [
        ("y", 4, 16),
        ("x", 3, 9),
    ]
    assert near is None


def test_reasons_allow_for_correlation(site):
    model = {"mean": [0, 0], "covariance": [[1, 0.9], [0.9, 1]]}
    scores = site.result(np.array([[1.0, 3]]), model=model, output={"extra": ["reasons"]})
    found = [(r["share"], r["expected"]) for r in scores["reasons"][0].as_py()]
    assert_allclose(found, [(2.1**2 / 0.19, 0.9), (1.7**2 / 0.19, 2.7)], atol=1e-4)
    assert site.summary["leading_outliers"][0]["reasons"] == scores["reasons"][0].as_py()


@pytest.mark.parametrize("fill", [9.97e36, 1e300])
def test_reasons_name_a_fill_value_and_what_was_expected_in_its_place(site, fill):
    model = {"mean": [0, 0], "covariance": [[1, 0.9], [0.9, 1]]}
    scores = site.result(np.array([[1.0, fill]]), model=model, output={"extra": ["reasons"]})
    leading = scores["reasons"][0].as_py()[0]
    assert (leading["feature"], leading["expected"]) == ("y", pytest.approx(0.9))


def test_rows_outliers_keeps_unscored_rows_and_an_empty_result_is_one_file(site):
    rows = np.vstack([gaussian(1000), [99, 0, 0], [np.nan, 0, 0]])
    site.split(table(rows, id=np.arange(1002)), 3)
    scores = site.result(outliers={"distance": 10}, output={"rows": "outliers"})
    assert scores["id"].to_pylist() == [1000, 1001]
    empty = site.result(
        input={"where": "id < 900"}, outliers={"distance": 10}, output={"rows": "outliers"}
    )
    assert (len(empty), empty.schema) == (0, scores.schema)
    assert len(list(site.output.glob("scores/*.parquet"))) == 1


def test_compare_matches_the_textbook():
    first, second = gaussian(200), gaussian(300, seed=1) * [1, 1.2, 1] - [0, 1.5, 0]
    found = mahalpipe.compare(
        mahalpipe.fit(table(first)), mahalpipe.fit(table(second), features=["z", "x", "y"])
    )
    one, two, gap = np.cov(first.T), np.cov(second.T), second.mean(0) - first.mean(0)
    distance = gap @ np.linalg.solve((199 * one + 299 * two) / 498, gap)
    halfway, errors = (one + two) / 2, [one / 200, two / 300]
    t_squared = gap @ np.linalg.solve(sum(errors), gap)
    parts = [each @ np.linalg.inv(sum(errors)) for each in errors]
    dof = 12 / sum(
        (np.trace(p @ p) + np.trace(p) ** 2) / n for p, n in zip(parts, (199, 299), strict=True)
    )
    volumes = np.linalg.det(halfway) / np.sqrt(np.linalg.det(one) * np.linalg.det(two))
    assert_allclose(found["mahalanobis"] ** 2, distance)
    assert_allclose(found["hotelling"]["t_squared"], t_squared)
    assert_allclose(
        found["hotelling"]["p_value"], stats.f.sf(t_squared * (dof - 2) / (dof * 3), 3, dof - 2)
    )
    assert_allclose(
        found["bhattacharyya"], gap @ np.linalg.solve(halfway, gap) / 8 + np.log(volumes) / 2
    )
    assert found["features"][0]["feature"] == "y"
    with pytest.raises(mahalpipe.DataError, match="differ in their features: z"):
        mahalpipe.compare(mahalpipe.fit(table(first)), mahalpipe.fit(table(first[:, :2])))


def test_compare_finds_the_group_that_moved():
    groups = np.arange(300) % 3
    first = gaussian(300) + 100 * groups[:, None]
    second = gaussian(300, seed=1) + 100 * groups[:, None] + np.outer(groups == 1, [0, 0, 2])
    found = mahalpipe.compare(
        mahalpipe.fit(table(first, g=groups), group_by="g"),
        mahalpipe.fit(table(second, g=groups + 5 * (groups == 0)), group_by="g", features=[*"zxy"]),
    )
    moved, still = found["groups"]
    distance = oracle(first[groups == 1], second[groups == 1].mean(axis=0, keepdims=True))[0]
    assert (moved["group"], moved["features"][0], moved["rows"]) == ("1", "z", [100, 100])
    assert_allclose(moved["mahalanobis"] ** 2, distance)
    assert moved["p_value"] < 1e-20
    assert still["group"] == "2" and still["p_value"] > 0.01
