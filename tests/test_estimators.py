import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.covariance import OAS, LedoitWolf, MinCovDet
from sklearn.metrics import roc_auc_score

import mahalpipe
from mahalpipe.stats import mcd

from support import B, column, gaussian, oracle, reference, squared, table

MCD = {"estimator": "mcd"}


def classic(name, n_columns):
    data = pyarrow.csv.read_csv(reference(f"robust-classics/{name}.csv"))
    return np.column_stack(data.columns[:n_columns]).astype(float)


@pytest.mark.parametrize(
    ("name", "n_columns", "published"),
    [
        ("hbk", 3, -1.047858),
        ("starsCYG", 2, -8.031215),
        ("wood", 5, -36.270094),
        ("bushfire", 5, 18.135810),
    ],
)
def test_the_raw_mcd_subset_is_as_good_as_the_published_one(name, n_columns, published):
    rows = classic(name, n_columns)
    [subset] = mcd.best_subset(mcd.robust_scores(rows.T[None])[0], 0, np.zeros((1, n_columns)))
    assert len(subset) == (len(rows) + n_columns + 1) // 2
    assert np.linalg.slogdet(np.cov(rows[subset].T)).logabsdet <= published + 1e-6


def test_mcd_flags_the_known_outliers(site):
    def flagged(rows):
        scores = site.result(rows, model=MCD, outliers={"alpha": 0.025})
        return set(np.flatnonzero(column(scores, "is_outlier")) + 1)

    assert flagged(classic("hbk", 3)) == set(range(1, 15))
    assert flagged(classic("starsCYG", 2)) >= {11, 20, 30, 34}


def test_mcd_ranks_the_outliers_of_satimage(site):
    scores = site.result(pq.read_table(reference("odds/satimage-2.parquet")), model=MCD)
    assert roc_auc_score(column(scores, "outlier"), column(scores, "mahalanobis")) >= 0.99


@pytest.mark.parametrize("n_features", [4, 16])
@pytest.mark.parametrize("tightness", [1, 0.1, 0.001])
def test_mcd_finds_a_cluster_that_fills_whole_files(site, n_features, tightness):
    rows = gaussian(100_000, n_features)
    rows[:30_000] = (rows[:30_000] - 10) * tightness + 30
    site.split(table(rows), 10)
    flagged = column(site.result(model=MCD), "is_outlier")
    assert flagged[:30_000].mean() > 0.99
    assert flagged[30_000:].mean() < 0.02


@pytest.mark.parametrize("estimator", ["sample", "mcd"])
def test_clean_data_is_flagged_at_alpha(site, estimator):
    site.write(gaussian(100_000, 4))
    found = site.run(model={"estimator": estimator}, outliers={"alpha": 0.001})
    assert 70 <= found["outliers"] <= 130  # three standard errors
    assert not found["warnings"]


def test_mcd_keeps_a_relation_that_all_rows_share(site):
    pair = gaussian(2000, 2)
    plain = squared(site.result(pair, model=MCD))
    scores = site.result(np.column_stack([pair, pair.sum(axis=1), np.ones(2000)]), model=MCD)
    assert site.summary["rank"] == 2
    assert_allclose(squared(scores), plain, rtol=0.05, atol=0.01)


def test_mcd_keeps_rows_off_an_exact_fit_at_a_finite_distance(site):
    rows = gaussian(1000)
    rows[:700, 2] = rows[:700, 0] * 2
    scores = site.result(rows, model=MCD)
    assert np.isfinite(squared(scores)).all() and site.summary["rank"] == 3
    assert np.median(squared(scores)[700:]) > 100 * np.median(squared(scores)[:700])


def test_mcd_fits_cardio(site):
    scores = site.result(input=reference("odds/cardio.parquet"), model=MCD)
    assert roc_auc_score(column(scores, "outlier"), column(scores, "mahalanobis")) > 0.75


@pytest.mark.parametrize(("estimator", "peer"), [("ledoit_wolf", LedoitWolf()), ("oas", OAS())])
@pytest.mark.parametrize("shape", [(200, 6), (20, 50)])
def test_shrinkage_matches_scikit_learn_on_standardised_data(site, estimator, peer, shape):
    rows = gaussian(*shape) * np.logspace(-4, 4, shape[1])
    site.split(table(rows), 3)
    assert site.run(model={"estimator": estimator})["rank"] == shape[1]
    sd = rows.std(axis=0, ddof=1)
    assert_allclose(
        site.model().covariance / np.outer(sd, sd),
        peer.fit(stats.zscore(rows)).covariance_,
        atol=1e-10,
    )


@pytest.mark.parametrize("estimator", ["ledoit_wolf", "oas", "diagonal"])
def test_each_group_is_estimated_as_if_alone(estimator):
    rows, groups = gaussian(300), np.arange(300) % 3
    model = mahalpipe.fit(table(rows, g=groups), group_by="g", model={"estimator": estimator})
    alone = mahalpipe.fit(rows[groups == 1], model={"estimator": estimator})
    assert_allclose(model.covariance[1], alone.covariance)


def test_diagonal_and_identity_are_the_euclidean_distances(site):
    rows = gaussian(50) * [1, 10, 100]
    scaled = (stats.zscore(rows, ddof=1) ** 2).sum(axis=1)
    assert_allclose(squared(site.result(rows, model={"estimator": "diagonal"})), scaled)
    plain = ((rows - rows.mean(axis=0)) ** 2).sum(axis=1)
    assert_allclose(squared(site.result(model={"estimator": "identity"})), plain)


@pytest.mark.parametrize("estimator", ["sample", "ledoit_wolf", "oas", "mcd"])
def test_weights_are_repeated_rows(estimator):
    rows, weights = gaussian(200), np.arange(200) % 4
    weighted = mahalpipe.fit(table(rows, w=weights), model={"estimator": estimator, "weights": "w"})
    repeated = mahalpipe.fit(np.repeat(rows, weights, axis=0), model={"estimator": estimator})
    assert weighted.features == ["x", "y", "z"]
    assert_allclose(weighted.covariance, repeated.covariance)


@pytest.mark.parametrize(("weight", "found"), [(-1, "-1"), (None, "missing")])
def test_a_bad_weight_is_located(site, weight, found):
    site.write(table(B, w=[1, 1, weight, 1, 1]))
    site.refuses(f"row 3: the weight `w` is {found}", model={"weights": "w"})


@pytest.mark.parametrize("key", ["covariance", "precision"])
def test_a_stated_model_is_used_as_given(site, key):
    rows = gaussian(100)
    matrix = np.cov(rows.T) if key == "covariance" else np.linalg.inv(np.cov(rows.T))
    scores = site.result(rows[:2], model={"mean": rows.mean(axis=0), key: matrix})
    assert_allclose(squared(scores), oracle(rows)[:2])
    assert_allclose(column(scores, "p_value"), stats.chi2.sf(oracle(rows)[:2], 3))
    assert site.summary["files"]["read_for_fit"] == 0


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, 0.5], [0.2, 1]], "not symmetric: row 1, column 2"),
        ([[1, 2], [2, 1]], "not positive definite"),
        ([[1, 1], [1, 1]], "not positive definite"),
        ([[1]], "2 features"),
        ([[1, 0], [0]], "one length"),
    ],
)
def test_a_faulty_stated_matrix_is_refused(site, matrix, message):
    site.write(B)
    site.refuses(message, model={"mean": [0, 0], "covariance": matrix})


@pytest.mark.parametrize("n_rows", [400, 5000])
def test_mcd_agrees_with_scikit_learn_on_contaminated_rows(n_rows):
    rows = gaussian(n_rows, 4)
    rows[: n_rows // 5] += [8, -8, 0, 0]
    model = mahalpipe.fit(rows, model=MCD)
    peer = MinCovDet(random_state=0).fit(rows)
    # The two searches end on different rows at the edge of the core.
    assert_allclose(model.mean, peer.location_, atol=0.05)
    assert_allclose(model.covariance, peer.covariance_, atol=0.1)
    assert np.abs(np.cov(rows.T) - peer.covariance_).max() > 5


@pytest.mark.parametrize("n_rows", [500, 501])
def test_mcd_finds_a_tight_cluster_at_any_size(n_rows):
    rows = np.random.default_rng(0).normal(size=(n_rows, 10))
    rows[:100] = rows[:100] * 0.05 + 10 / 10**0.5
    flagged = column(mahalpipe.fit(rows, model=MCD).score(rows), "is_outlier")
    assert flagged[:100].all() and flagged[100:].mean() < 0.03


@pytest.mark.parametrize("division", [{}, {"group_by": "g"}, {"classify": {"label": "g"}}])
def test_mcd_fits_ties_yes_or_no_and_coarse_readings(division):
    rng = np.random.default_rng(0)
    rows = gaussian(3000, 4)
    rows[:, 0] *= rng.random(3000) > 0.6
    rows[:, 1] = rng.random(3000) < 0.2
    rows[:, 2] = rows[:, 2].round()
    rows[:30, 3] += 30
    data = table(rows, g=np.arange(3000) % 3)
    scores = mahalpipe.fit(data, features="x*", model=MCD, **division).score(data)
    assert np.isfinite(squared(scores)).all()
    assert column(scores, "is_outlier")[:30].all() and column(scores, "is_outlier").mean() < 0.03
