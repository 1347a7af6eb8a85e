"""The estimators keep scikit-learn's conventions, and agree with its own."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator

from mahalpipe.sklearn import MahalanobisClassifier, MahalanobisDetector

from support import gaussian, oracle


@pytest.mark.parametrize("estimator", [MahalanobisDetector(), MahalanobisClassifier()], ids=repr)
def test_scikit_learns_checks_pass(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}


def test_the_detector_flags_by_the_p_value_or_by_a_share():
    train = gaussian(400)
    rows = gaussian(300, seed=1)
    detector = MahalanobisDetector("sample", alpha=0.05, p_values="chi2").fit(train)
    p_values = stats.chi2.sf(oracle(train, rows), 3)
    assert_allclose(detector.mahalanobis(rows), oracle(train, rows))
    assert_allclose(10 ** detector.score_samples(rows), p_values)
    assert_array_equal(detector.predict(rows) == -1, p_values < 0.05)
    flagged = MahalanobisDetector(contamination=0.1).fit_predict(train) == -1
    assert set(np.flatnonzero(flagged)) == set(np.argsort(oracle(train))[-40:])


def test_probabilities_follow_the_order_of_many_classes_and_their_priors():
    names = np.array(list("lkjihgfedcba"))
    labels = np.repeat(names, 40)
    rows = gaussian(480, 2) + np.repeat(np.arange(12), 40)[:, None]
    priors = dict(zip(names.tolist(), np.arange(1, 13) / 78, strict=True))
    frame = pd.DataFrame(rows, columns=["class", "p_value"])
    model = MahalanobisClassifier(estimator="sample", priors=priors).fit(frame, labels)
    joint = np.column_stack(
        [
            priors[name] * stats.multivariate_normal(own.mean(axis=0), np.cov(own.T)).pdf(rows)
            for name in sorted(names)
            for own in [rows[labels == name]]
        ]
    )
    assert_allclose(model.predict_proba(frame), joint / joint.sum(axis=1)[:, None], atol=1e-9)
    assert_array_equal(model.predict(frame), np.sort(names)[joint.argmax(axis=1)])
    assert model.predict(frame[:1] * np.nan).tolist() == ["a"]


def test_both_work_in_a_pipeline_under_a_grid_search():
    rows, labels = load_wine(return_X_y=True)
    methods = ["minimum_distance", "mahalanobis", "maximum_likelihood", "svm"]
    pipeline = make_pipeline(StandardScaler(), MahalanobisClassifier())
    grid = {"mahalanobisclassifier__method": methods}
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(rows, labels)
    assert search.cv_results_["mean_test_score"].min() > 0.9

    rows = gaussian(300)
    rows[::20] += 8
    pipeline = make_pipeline(StandardScaler(), MahalanobisDetector())
    grid = {"mahalanobisdetector__estimator": ["sample", "mcd"]}
    search = GridSearchCV(pipeline, grid, cv=3, scoring="roc_auc", error_score="raise")
    assert search.fit(rows, np.where(np.arange(300) % 20, 1, -1)).best_score_ > 0.99


@pytest.mark.parametrize("wrong", [{"alpha": 2}, {"estimator": "mdc"}, {"contamination": 0.9}])
def test_a_wrong_parameter_is_a_value_error_that_names_it(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        MahalanobisDetector(**wrong).fit(gaussian(50))


def test_a_two_class_svm_ranks_rows_as_svc_does():
    rows = np.random.default_rng(0).normal(size=(400, 3))
    labels = np.where(rows[:, 0] + np.random.default_rng(1).normal(size=400) > 0, "up", "down")
    ours = MahalanobisClassifier("svm").fit(rows, labels).decision_function(rows)
    theirs = SVC(kernel="linear").fit(rows, labels).decision_function(rows)
    assert np.corrcoef(ours, theirs)[0, 1] > 0.99
