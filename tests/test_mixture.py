import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import mahalpipe
from mahalpipe.cli.commands import app

from support import column, gaussian, squared, table

MIXTURE = {"estimator": "mixture"}


def ring(n_rows, seed=0):
    """A circle, and a third feature that follows the first."""
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, 2 * np.pi, n_rows)
    return np.c_[np.cos(angle), np.sin(angle), np.cos(angle)] + rng.normal(0, 0.05, (n_rows, 3))


def rate(scores):
    return column(scores, "is_outlier").mean()


def cluster_of(model, number):
    """In the features' units."""
    mixture = model.fitted.mixture
    means, covariances = mixture.shadows(0, np.eye(len(model.features)))
    return means[number], covariances[number]


def test_the_middle_of_a_ring_is_an_outlier_and_the_report_shows_the_clusters(site):
    output = {"report": True, "extra": ["cluster", "reasons"]}
    rows = np.vstack([[0, 0, 0], [1, 0, 0.3], ring(3000, 1)])
    scores = site.against(ring(3000), rows, model=MIXTURE, output=output)
    assert column(scores, "p_value")[:2].max() < 1e-4
    assert 0.005 < rate(scores) < 0.016
    assert "The clusters" in (site.output / "report.html").read_text()
    assert site.model().score(table(rows))["p_value"].equals(scores["p_value"])


@pytest.mark.parametrize("n_features", [4, 70])
def test_distances_and_reasons_are_the_textbooks_for_the_rows_cluster(n_features):
    model = mahalpipe.fit(gaussian(2000, n_features) ** 2, model=MIXTURE)
    rows = gaussian(6, n_features, 1) ** 2
    rows[:, 1] += 300
    rows[3:, 2] = np.nan
    scores = model.score(rows, output={"extra": ["cluster", "reasons"]})
    assert scores["score_note"].to_list() == [None] * 3 + ["partial"] * 3
    for row, found in zip(rows, scores.iter_rows(named=True), strict=True):
        mean, covariance = cluster_of(model, found["cluster"])
        known = np.isfinite(row)
        precision = np.linalg.inv(covariance[np.ix_(known, known)])
        pull = precision @ (row - mean)[known]
        assert_allclose(found["mahalanobis"] ** 2, pull @ (row - mean)[known], rtol=1e-6)
        reason = found["reasons"][0]
        assert reason["feature"] == "x1"
        assert_allclose(reason["expected"], row[1] - pull[1] / precision[1, 1], rtol=1e-6)


@pytest.mark.parametrize("n_rows", [300, 5000, 200_000])
def test_alpha_holds_on_fitted_new_and_partial_rows(n_rows):
    fitted = []
    new = []
    partial = []
    for seed in range(1 + 3000 // n_rows):
        model = mahalpipe.fit(rows := ring(n_rows, seed), model=MIXTURE)
        fitted.append(rate(model.score(rows)))
        new.append(rate(model.score(rows := ring(10_000, 99 + seed))))
        rows[:, 2] = np.nan
        partial.append(rate(model.score(rows)))
    assert 0.006 < np.mean(fitted) < 0.014
    assert 0.005 < np.mean(new) < 0.015
    assert 0.002 < np.mean(partial) < 0.02


def test_a_cluster_of_faults_in_the_training_rows_ranks_first():
    rows = gaussian(3000, 5)
    rows[:150] = 10 + (rows[:150] - 10) * 0.3 + 6
    scores = mahalpipe.fit(rows, model=MIXTURE).score(rows)
    assert roc_auc_score(np.arange(3000) < 150, -column(scores, "p_value")) > 0.98


@pytest.mark.parametrize("n_groups", [3, 400])
def test_each_group_has_a_mixture_of_its_own(n_groups):
    def fleet(seed, n_rows):
        groups = np.arange(n_rows) % n_groups
        return table(ring(n_rows, seed) * (1 + groups[:, None]) + groups[:, None], g=groups)

    model = mahalpipe.fit(fleet(0, 500 * n_groups), group_by="g", model=MIXTURE)
    assert 0.004 < rate(model.score(fleet(1, 20_000))) < 0.016
    centres = table(np.repeat(np.arange(n_groups)[:, None] * 1.0, 3, axis=1), g=range(n_groups))
    assert rate(model.score(centres)) > 0.99


def test_classes_are_told_apart_by_their_mixtures_densities():
    def rings(seed):
        labels = np.arange(3000) % 3
        return table(ring(3000, seed) * (1 + labels[:, None]), label=labels)

    model = mahalpipe.fit(rings(0), classify={"label": "label"}, model=MIXTURE)
    scores = model.score(rows := rings(1), output={"extra": ["class_probabilities"]})
    assert np.mean(column(scores, "predicted_class") == column(rows, "label")) > 0.99
    assert 0.003 < rate(scores) < 0.02

    point = [1.4, 0.0, np.nan]
    densities = []
    for code in range(3):
        mixture = model.fitted.mixture
        parts = zip(mixture.weight[code], *mixture.shadows(code, np.eye(2, 3)), strict=False)
        densities.append(sum(w * stats.multivariate_normal(*g).pdf(point[:2]) for w, *g in parts))
    found = model.score(np.array([point]), output={"extra": ["class_probabilities"]})
    expected = np.array(densities) / sum(densities)
    assert_allclose(list(found["class_probabilities"][0].values()), expected, atol=1e-9)


def test_clusters_is_a_ceiling_and_a_constant_is_still_guarded(site):
    rows = np.c_[ring(500)[:, :2], np.ones(500)]
    probes = np.array([[1, 0, 1], [1, 0, 2], [1e200, 0, 1]])
    scores = site.against(rows, probes, model=MIXTURE | {"clusters": 5})
    assert site.summary["clusters"] == 5
    assert scores["is_outlier"].to_pylist() == [False, True, True]
    assert not np.isnan(squared(scores)).any()
    site.refuses("need `model.estimator: mixture`", output={"extra": ["cluster"]})
    site.refuses("no Gaussian law", model=MIXTURE, outliers={"p_values": "chi2"})


@pytest.mark.parametrize(
    ("rows", "advice"),
    [
        (gaussian(2000), "one Gaussian fits"),
        (ring(2000), "try mixture"),
        (gaussian(2000) + 15 * (np.arange(2000) % 10 == 0)[:, None], "try mcd: 10%"),
    ],
)
def test_init_suggests_an_estimator(site, rows, advice):
    assert advice in CliRunner().invoke(app, ["init", str(site.write(rows))]).stdout


def test_priors_decide_between_mixtures_that_are_alike():
    data = table(gaussian(4000), kind=["a", "b"] * 2000)
    classify = {"label": "kind", "priors": {"a": 0.1, "b": 0.9}}
    model = mahalpipe.fit(data, features=list("xyz"), model=MIXTURE, classify=classify)
    assert_allclose(np.median(column(model.score(data), "class_probability")), 0.9, atol=0.02)
