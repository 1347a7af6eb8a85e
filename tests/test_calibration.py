"""An alpha of 1% flags 1% of ordinary rows, and what is not ordinary is found."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.signal import lfilter

import mahalpipe

from support import cli, column, gaussian, oracle, squared, table

LAWS = {
    "gaussian": lambda rng, n: rng.normal(size=(n, 5)),
    "t3": lambda rng, n: rng.normal(size=(n, 5)) / np.sqrt(rng.chisquare(3, (n, 1)) / 3),
    "lognormal": lambda rng, n: rng.lognormal(size=(n, 5)),
    "uniform": lambda rng, n: rng.random((n, 5)),
}


def flags(train, rows=None, **keys):
    scores = mahalpipe.fit(train, **keys).score(train if rows is None else rows)
    return np.array(pa.table(scores)["is_outlier"].to_pylist(), float)


def mean_percent(draw, n_fits, **keys):
    """Of new rows flagged. `draw(seed, new)` gives a table."""
    pairs = ((draw(seed, False), draw(seed + 10_000, True)) for seed in range(n_fits))
    return 100 * np.mean([flags(*pair, **keys).mean() for pair in pairs])


@pytest.mark.parametrize("law", LAWS)
def test_alpha_holds_on_any_shape_and_p_values_fall_strictly(site, law):
    rng = np.random.default_rng(0)
    rows = np.vstack([LAWS[law](rng, 50_000), np.geomspace(10, 1e100, 50)[:, None] * np.ones(5)])
    scores = site.against(LAWS[law](rng, 20_000), rows, output={"extra": "log10_p_value"})
    assert 0.75 < 100 * column(scores, "is_outlier")[:50_000].mean() < 1.25
    assert stats.kstest(column(scores, "p_value")[:50_000], "uniform").statistic < 0.02
    by_distance = column(scores, "log10_p_value")[np.argsort(squared(scores))]
    assert (np.diff(by_distance) < 0).mean() > 0.9999 and (np.diff(by_distance) <= 0).all()
    assert site.summary["p_values"] == ("chi2" if law == "gaussian" else "empirical")
    assert ("Gaussian law would flag" in site.summary["p_values_reason"]) == (law != "gaussian")


def test_ordinary_data_gets_the_textbook_to_the_bit():
    rows = gaussian(2000, 6)
    default, textbook = (
        mahalpipe.fit(rows, **keys).score(rows)
        for keys in ({}, {"model": {"estimator": "sample"}, "outliers": {"p_values": "exact"}})
    )
    assert default.equals(textbook)


def test_neighbouring_rows_that_are_alike_do_not_flatter_the_fit():
    rng = np.random.default_rng(1)
    series = [lfilter([1], [1, -0.99], rng.normal(size=(13_000, 8)), axis=0) for _ in range(20)]
    assert np.mean([flags(each[1000:3000], each[3000:]).mean() for each in series]) < 0.04


def test_the_same_holds_for_a_fleet_too_large_for_the_sample():
    rng = np.random.default_rng(1)
    rows = lfilter([1], [1, -0.99], rng.normal(size=(4000, 200, 4)), axis=0)[1000:].reshape(-1, 4)
    data = table(rows, g=np.arange(len(rows)) % 200)
    assert flags(data[:300_000], data[300_000:], group_by="g").mean() < 0.03


@pytest.mark.parametrize("law", ["t3", "lognormal"])
def test_a_tiny_alpha_holds_within_three_times(law):
    rng = np.random.default_rng(2)
    found = flags(LAWS[law](rng, 100_000), LAWS[law](rng, 1_000_000), outliers={"alpha": 1e-4})
    assert 1e-4 / 3 < found.mean() < 3e-4


@pytest.mark.parametrize("size", [20, 50, 100])
def test_new_rows_of_small_classes(size):
    def draw(seed, new):
        labels = np.arange(3000 if new else 3 * size) % 3
        return table(gaussian(len(labels), 10, seed) + 20 * labels[:, None], label=labels)

    assert 0.6 < mean_percent(draw, 30, classify={"label": "label"}) < 1.4


def test_weights_of_one_change_nothing():
    rows, new = gaussian(50, 10), gaussian(5000, 10, seed=1)
    weighted = flags(table(rows, w=np.ones(50)), table(new), model={"weights": "w"})
    assert (weighted == flags(rows, new)).all()


@pytest.mark.parametrize("apart", [3, 30])
def test_each_class_has_its_alpha_under_a_pooled_covariance(apart):
    def draw(seed, n_rows):
        labels = np.arange(n_rows) % 2
        noise = (gaussian(n_rows, 5, seed) - 10) * (1 + labels[:, None])
        return table(noise + apart * labels[:, None], label=labels)

    found = flags(
        draw(0, 6000), draw(1, 60_000), classify={"label": "label", "method": "mahalanobis"}
    )
    assert all(0.003 < found[label::2].mean() < 0.015 for label in (0, 1))


@pytest.mark.parametrize(("shape", "n_fits"), [((50, 10), 40), ((100, 10), 30), ((2000, 200), 1)])
def test_mcd_on_few_clean_rows(shape, n_fits):
    def draw(seed, new):
        return gaussian(4000 if new else shape[0], shape[1], seed)

    keys = {"model": {"estimator": "mcd"}}
    assert 0.5 < mean_percent(draw, n_fits, **keys) < 1.6
    assert np.mean([flags(draw(seed, False), **keys).mean() for seed in range(n_fits)]) < 0.018


def correlated(seed, n_rows, n_features):
    rng = np.random.default_rng(seed)
    return 0.8**0.5 * rng.normal(size=(n_rows, 1)) + 0.2**0.5 * rng.normal(
        size=(n_rows, n_features)
    )


@pytest.mark.parametrize(
    ("estimator", "n_rows", "n_features"),
    [("oas", 50, 100), ("auto", 50, 100), ("diagonal", 1000, 10), ("identity", 1000, 10)],
)
def test_estimators_with_no_exact_law(estimator, n_rows, n_features):
    def draw(seed, new):
        return correlated(seed, 2000 if new else n_rows, n_features)

    assert 0.4 < mean_percent(draw, 25 if n_rows > 50 else 80, model={"estimator": estimator}) < 1.6


@pytest.mark.parametrize("estimator", ["auto", "oas"])
def test_a_far_value_among_more_features_than_rows_is_found(estimator):
    for seed in range(5):
        rows = correlated(seed, 50, 100)
        rows[7, 3] += 1000
        assert flags(rows, model={"estimator": estimator})[7]


def test_a_far_row_leads_however_the_p_values_round():
    rows = gaussian(20, 40)
    rows[6] += 1000
    assert flags(rows)[6] and flags(rows).sum() < 3
    small = np.random.default_rng(0).normal(size=(60, 20)) / 100
    small[41] *= 5
    for law in ("auto", "chi2"):
        keys = {"model": {"estimator": "identity"}, "outliers": {"top": 1, "p_values": law}}
        assert np.flatnonzero(flags(small, **keys)).tolist() == [41]


@pytest.mark.parametrize("kind", ["duplicate", "sparse"])
def test_wide_tables_give_finite_distances_and_alpha(kind):
    def draw(seed, new):
        rows = gaussian(1000 if new else 100, 200, seed) - 10
        rows[1] = rows[0]
        return np.maximum(rows - 2, 0) if kind == "sparse" else rows

    assert np.isfinite(
        mahalpipe.fit(draw(0, False)).score(draw(1, True))["mahalanobis"].to_numpy()
    ).all()
    # A hundred rows cannot show all of a tail that thickens, as that of sparse features does.
    assert 0.3 < mean_percent(draw, 20) < (3 if kind == "sparse" else 1.8)


@pytest.mark.parametrize("law", ["gaussian", "lognormal"])
@pytest.mark.parametrize("one_way", [False, True])
def test_gross_rows_in_training_hide_neither_themselves_nor_new_faults(law, one_way):
    rng = np.random.default_rng(0)
    rows = LAWS[law](rng, 10_000)
    new = LAWS[law](rng, 200) + np.array([15 if law == "gaussian" else 60, 0, 0, 0, 0])
    way = np.eye(5)[[0] * 200] if one_way else rng.normal(size=(200, 5))
    rows[:200] += (100 if law == "gaussian" else 3000) * way
    model = mahalpipe.fit(rows, outliers={"p_values": "empirical"})
    assert model.score(rows)["is_outlier"][:200].all()
    assert model.score(new)["is_outlier"].all()


def test_few_rows_and_fdr_reach_beyond_the_ranks():
    rows = gaussian(90)
    rows[5, 0] = 1e4
    for estimator in ("auto", "sample"):
        assert flags(rows, model={"estimator": estimator}, outliers={"p_values": "empirical"})[5]
    new = np.vstack([gaussian(20_000, seed=1), np.full((100, 3), 1e6)])
    found = flags(gaussian(1000), new, outliers={"p_values": "empirical", "fdr": 0.01})
    assert found[-100:].all() and found[:-100].sum() < 10


def test_planted_outliers_stand_clear_and_everything_says_so(site):
    rng = np.random.default_rng(0)
    rows, push = rng.normal(size=(20_000, 5)), rng.normal(size=(1000, 5))
    rows[::20] += 9 * push / np.linalg.norm(push, axis=1, keepdims=True)
    rows[1, 2] = -9999
    site.write(rows)
    printed = cli("run", site.job_file(output={"report": True})).stdout
    site.result(output={"report": True})
    assert column(site.scores(), "is_outlier")[::20].all()
    clear = site.summary["clear_outliers"]
    assert 990 < clear < 1030
    for text in (printed, (site.output / "report.html").read_text()):
        assert f"{clear:,} stand clear" in text and "From the training rows, because" in text
        assert "1 wild row in x2 (a.parquet, row 2)" in text


@pytest.mark.parametrize("n_rows", [5000, 300_000])
def test_gaps_that_depend_on_other_values_bias_nothing(n_rows):
    def draw(seed):
        rows = correlated(seed, n_rows, 3)
        rows[rows[:, 0] > 0.52, 1] = np.nan
        return rows

    model = mahalpipe.fit(draw(0))
    assert_allclose(model.mean, 0, atol=3.5 / min(n_rows, 100_000) ** 0.5)
    assert_allclose(model.covariance, 0.8 + 0.2 * np.eye(3), atol=5 / min(n_rows, 100_000) ** 0.5)
    assert 0.007 < model.score(draw(1))["is_outlier"].mean() < 0.014


def test_a_table_with_hardly_a_complete_row_is_fitted_and_scored():
    whole = gaussian(10_000, 100)
    rows = np.where(np.random.default_rng(0).random(whole.shape) < 0.05, np.nan, whole)
    model = mahalpipe.fit(rows)
    scores = model.score(rows)
    assert_allclose(model.covariance, np.cov(whole.T), atol=0.025)
    assert scores["is_outlier"].null_count() == 0 and 0.007 < scores["is_outlier"].mean() < 0.013


def test_a_relation_survives_gaps_and_a_feature_that_no_row_has_is_passed_over():
    rows = gaussian(3000, 5)
    rows[:, 2] = rows[:, 0] + rows[:, 1]
    train = np.where(np.random.default_rng(0).random(rows.shape) < 0.1, np.nan, rows)
    train[:, 4] = np.nan
    model = mahalpipe.fit(train)
    assert model.rank == 3 and "Too few training rows have `x4`" in model.warnings[0]
    scores = model.score(rows)
    assert scores["score_note"].null_count() == 3000
    assert_allclose(scores["mahalanobis"] ** 2, oracle(rows[:, [0, 1, 3]]), rtol=0.1, atol=0.2)


def test_a_broken_constant_is_an_outlier_that_ranks_below_a_far_row():
    train = np.column_stack([gaussian(2000, 2), np.full(2000, 32.0)])
    rows = train[:1000] + np.array([0.01, 0, 0])
    rows[:50, 2] = 32.001
    rows[77, 0] += 500
    scores = mahalpipe.fit(train).score(rows)
    assert scores["is_outlier"][:50].all() and set(scores["score_note"][:50]) == {
        "breaks_constraint"
    }
    assert_allclose(scores["mahalanobis"] ** 2, oracle(train[:, :2], rows[:, :2]))
    assert scores["p_value"].arg_min() == 77 and flags(train, rows, outliers={"top": 10})[77]


@pytest.mark.parametrize("spelling", ["%.4f", "%.2f", "%.6g"])
def test_printing_to_a_few_digits_breaks_no_relation(spelling):
    train, exact = (100 * np.random.default_rng(seed).dirichlet([4, 4, 4], 300) for seed in (0, 1))
    rows = np.char.mod(spelling, exact).astype(float)
    rows[0, 0] += 0.5
    scores = mahalpipe.fit(train).score(rows)
    assert scores["score_note"].to_list() == ["breaks_constraint"] + [None] * 299
    assert_allclose(scores["mahalanobis"][1:] ** 2, oracle(train[:, :2], exact[1:, :2]), atol=0.01)


def test_reasons_name_the_part_that_is_off_and_how_much_it_adds():
    rng = np.random.default_rng(0)
    parts = rng.normal(size=(2100, 5)) * 3
    rows = np.column_stack([parts, parts.sum(axis=1) + rng.normal(size=2100)])
    rows[2000:, 2] += 20
    model = mahalpipe.fit(rows[:2000])
    reasons = model.score(rows[2000:], output={"extra": "reasons"})["reasons"].list.first()
    assert reasons.struct["feature"].to_list().count("x2") > 95
    mended = rows[2000].copy()
    mended[int(reasons[0]["feature"][1])] = reasons[0]["expected"]
    fall = -np.diff(oracle(rows[:2000], np.array([rows[2000], mended])))
    assert_allclose(reasons[0]["share"], fall)


def test_compare_holds_alpha_under_unequal_spreads_and_sees_a_stuck_sensor():
    def compared(first, second):
        return mahalpipe.compare(mahalpipe.fit(first), mahalpipe.fit(second))

    pairs = [(gaussian(400, seed=n) - 10, gaussian(40, seed=n + 999) - 10) for n in range(300)]
    wider = [compared(first, 2 * second) for first, second in pairs]
    assert np.mean([each["hotelling"]["p_value"] < 0.01 for each in wider]) < 0.025
    assert np.mean([each["spread"]["p_value"] < 0.01 for each in wider]) > 0.99
    assert np.mean([compared(*pair)["spread"]["p_value"] < 0.05 for pair in pairs]) < 0.09
    first, second = pairs[0]
    stuck = compared(first, second * [1, 0, 1] + [0, first[:, 1].mean(), 0])
    assert stuck["p_value"] == 0 and stuck["spread"]["feature"] == "x1"


def test_sorting_the_training_rows_does_not_blind_the_model():
    rows, new = (np.random.default_rng(seed).lognormal(size=(20_000, 3)) for seed in (0, 1))
    model = mahalpipe.fit(rows[np.argsort(rows[:, 0])])
    assert 0.007 < model.score(new)["is_outlier"].mean() < 0.013


@pytest.mark.parametrize("shift", [8, 30, 60])
def test_a_cluster_of_faults_is_found_at_any_distance(shift):
    rows = np.random.default_rng(0).normal(size=(10_000, 5))
    rows[::50, 0] += shift
    assert flags(rows)[::50].all()
