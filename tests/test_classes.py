import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from sklearn import datasets, metrics
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import StandardScaler

import mahalpipe

from support import (
    B_SQUARED,
    ROOT,
    B,
    column,
    gaussian,
    oracle,
    read_scores,
    reference,
    squared,
    table,
)

METHODS = ["minimum_distance", "mahalanobis", "maximum_likelihood", "svm"]
TWO = table(np.vstack([B, B + 10]), label=["A"] * 5 + ["C"] * 5)


def classify(method="maximum_likelihood", **keys):
    return {"label": "label", "method": method, **keys}


@pytest.mark.parametrize(
    ("method", "right"),
    [("minimum_distance", {507}), ("maximum_likelihood", {532}), ("svm", {527, 528})],
)
def test_breast_cancer_on_two_components(tmp_path, method, right):
    summary = mahalpipe.run(
        ROOT / f"configs/cancer_{method}.yaml", overrides=[f"output={tmp_path}"]
    )
    scores, evaluation = read_scores(tmp_path), summary["evaluation"]
    assert (
        evaluation["correct"]
        == (column(scores, "predicted_class") == column(scores, "diagnosis")).sum()
    )
    assert evaluation["correct"] in right
    assert (evaluation["on"], evaluation["optimistic"]) == ("training", True)
    assert method != "svm" or summary["svm"]["objective"][0] <= 94.43


@pytest.mark.parametrize(("method", "errors"), [("mahalanobis", 343), ("maximum_likelihood", 304)])
def test_landsat_test_errors(site, method, errors):
    folder = reference("statlog-landsat")
    settings = {"label": "classes", "method": method, "priors": "proportional"}
    found = site.run(input=folder / "test.csv", train=str(folder / "train.csv"), classify=settings)[
        "evaluation"
    ]
    assert (found["on"], found["optimistic"], found["rows"] - found["correct"]) == (
        "input",
        False,
        errors,
    )


def test_shuttle_names_its_singular_classes(site, textbook):
    site.result(
        input=reference("statlog-shuttle/train.csv"), features=["V*"], classify={"label": "Class"}
    )
    assert site.warned("singular", ": Bpv.Close, Bpv.Open, Fpv.Close.")


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer"])
@pytest.mark.parametrize(
    ("method", "peer"),
    [
        ("minimum_distance", NearestCentroid()),
        ("mahalanobis", LinearDiscriminantAnalysis()),
        ("maximum_likelihood", QuadraticDiscriminantAnalysis(tol=1e-15)),
    ],
)
def test_labels_agree_with_scikit_learn(site, textbook, name, method, peer):
    rows, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    site.split(table(rows, label=labels), 3)
    priors = "equal" if method == "minimum_distance" else "proportional"
    predicted = column(site.result(classify=classify(method, priors=priors)), "predicted_class")
    peer.fit(rows, labels)
    if method == "maximum_likelihood":  # its divisor is n and ours n - 1, which moves one row
        sizes = np.bincount(labels)
        peer.scalings_ = [each * n / (n - 1) for each, n in zip(peer.scalings_, sizes, strict=True)]
    assert_array_equal(predicted, peer.predict(rows))
    found = site.summary["evaluation"]
    assert found["confusion_matrix"] == metrics.confusion_matrix(labels, predicted).tolist()
    assert_allclose(found["kappa"], metrics.cohen_kappa_score(labels, predicted))
    for key, score in {
        "precision": metrics.precision_score,
        "recall": metrics.recall_score,
    }.items():
        assert_allclose(
            [c[key] for c in found["classes"].values()], score(labels, predicted, average=None)
        )


@pytest.mark.parametrize("method", ["mahalanobis", "maximum_likelihood"])
@pytest.mark.parametrize("gap", [False, True])
def test_posteriors_and_class_distances_match_scipy(site, method, gap):
    rows, labels = datasets.load_iris(return_X_y=True)
    priors, members = [0.2, 0.3, 0.5], [rows[labels == k] for k in range(3)]
    covariances = [np.cov(each.T) for each in members]
    if method == "mahalanobis":
        covariances = [np.mean(covariances, axis=0)] * 3
    has = [0, 1, 3] if gap else [0, 1, 2, 3]
    laws = [
        multivariate_normal(m.mean(0)[has], c[np.ix_(has, has)])
        for m, c in zip(members, covariances, strict=True)
    ]
    joint = np.array(
        [prior * law.pdf(rows[:, has]) for prior, law in zip(priors, laws, strict=True)]
    ).T
    distances = (
        np.array([2 * (law.logpdf(law.mean) - law.logpdf(rows[:, has])) for law in laws]).T ** 0.5
    )

    scores = site.against(
        table(rows, label=labels),
        rows * [1, 1, np.nan if gap else 1, 1],
        classify=classify(method, priors=dict(enumerate(priors))),
        outliers={"missing": "partial"},
        output={"extra": ["class_probabilities", "class_distances"]},
    )
    posterior = joint / joint.sum(axis=1, keepdims=True)
    for name, expected in {"class_probabilities": posterior, "class_distances": distances}.items():
        assert_allclose(
            [list(row.values()) for row in scores[name].to_pylist()], expected, atol=1e-10
        )
    assert_allclose(column(scores, "class_probability"), posterior.max(axis=1))
    assert_allclose(
        column(scores, "mahalanobis"), distances[np.arange(150), posterior.argmax(axis=1)]
    )
    assert site.summary["evaluation"]["on"] == "training"


@pytest.mark.parametrize("standardize", [False, True])
def test_components_match_scikit_learn_and_leave_distances_alone(site, standardize):
    rows = datasets.load_wine().data
    pca = {"components": 0.8 if standardize else 3, "standardize": standardize}
    scores = site.result(rows, model={"pca": pca}, output={"extra": ["components"]})
    inputs = StandardScaler().fit_transform(rows) * (177 / 178) ** 0.5 if standardize else rows
    peer = PCA(pca["components"], svd_solver="full").fit(inputs)
    ours = np.array([column(scores, name) for name in scores.column_names if name.startswith("pc")])
    assert_allclose(ours.T, peer.transform(inputs), atol=1e-8)
    assert_allclose(site.summary["pca"]["explained_variance_ratio"], peer.explained_variance_ratio_)
    assert_allclose(squared(scores), oracle(rows), rtol=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_a_class_of_one_row_is_kept(site, method):
    train = table(np.vstack([B, [10, 10]]), label=["A"] * 5 + ["C"])
    scores = site.against(train, np.array([[9.0, 9]]), classify=classify(method))
    assert scores["predicted_class"].to_pylist() == ["C"]


@pytest.mark.parametrize("method", METHODS)
def test_the_order_of_the_files_does_not_change_the_model(site, method):
    results = []
    for first, second in ((TWO[:5], TWO[5:]), (TWO[5:], TWO[:5])):
        site.write(first, "a.parquet"), site.write(second, "b.parquet")
        site.run(classify=classify(method))
        results.append(site.model().score(table([[4.99, 5], [5.01, 5], [-20, 29.9], [-20, 30.1]])))
    assert (
        results[0]["predicted_class"].to_pylist()
        == results[1]["predicted_class"].to_pylist()
        == [*"ACAC"]
    )
    assert_allclose(squared(results[0]), squared(results[1]))


@pytest.mark.parametrize("method", METHODS)
def test_small_units_change_nothing(site, textbook, method):
    scores = site.result(
        table(np.vstack([B, B + 10]) * 1e-5, label=TWO["label"]), classify=classify(method)
    )
    assert scores["predicted_class"] == TWO["label"]
    assert_allclose(squared(scores), B_SQUARED * 2, atol=1e-9)


@pytest.mark.parametrize("method", METHODS[1:3])
def test_a_far_row_gets_the_likeliest_class_or_is_rejected(site, method):
    rows = np.array([[1000.0, 1000], [0, 0]])
    scores = site.against(TWO, rows, classify=classify(method))
    assert scores.select(["predicted_class", "class_probability"]).to_pylist()[0] == {
        "predicted_class": "C",
        "class_probability": 1,
    }
    scores = site.against(TWO, rows, classify=classify(method, reject=True))
    assert scores["predicted_class"].to_pylist() == [None, "A"]
    assert scores["score_note"].to_pylist() == ["rejected", None]


@pytest.mark.parametrize("method", METHODS[1:3])
def test_a_feature_constant_within_each_class_decides(site, textbook, method):
    train = table(np.vstack([B, B]), z=[0] * 5 + [1] * 5, label=TWO["label"])
    scores = site.against(
        train, np.array([[0, 0, 1.0], [0, 0, 0], [0, 0, 7]]), classify=classify(method)
    )
    assert scores["predicted_class"].to_pylist()[:2] == ["C", "A"]
    assert scores["score_note"].to_pylist() == [None, None, "breaks_constraint"]


@pytest.mark.parametrize(
    "labels",
    [
        pa.array(["甲", "b"]),
        pa.array([10, 9], pa.int8()),
        pa.array([True, False]),
        pa.array([2**60 + 1, 2**60]),
        pa.array([1.0, 2.5]),
        pa.array(["b", "a"], pa.large_string()),
    ],
    ids=lambda labels: str(labels.type),
)
def test_the_prediction_has_the_labels_type_and_null_labels_are_scored(site, labels):
    rows = np.vstack([B, B + 10, [10, 10]])
    scores = site.result(
        table(rows, label=labels.take([0] * 5 + [1] * 5 + [None])), classify=classify()
    )
    assert scores["predicted_class"].combine_chunks() == labels.take([0] * 5 + [1] * 6)
    assert site.summary["rows"] == {"fitted": 10, "scored": 11, "skipped": 0}


def test_a_class_with_no_complete_row_is_named(site, textbook):
    site.result(pa.concat_tables([TWO, table([[np.nan, 1]], label=["lost"])]), classify=classify())
    assert site.warned("not in the model", "lost")


def test_the_holdout_is_kept_out_of_the_fit_and_survives_new_files(site):
    rows = gaussian(4000, 2)
    data = table(rows, label=rows[:, 0] > 10)
    path = site.write(data[:3000])
    found = site.run(classify=classify(holdout=0.25))
    assert found["evaluation"]["on"] == "holdout"
    assert found["evaluation"]["rows"] + found["rows"]["fitted"] == 3000
    assert 650 < found["evaluation"]["rows"] < 850
    site.write(data[3000:], "b.parquet")
    site.run(classify=classify(holdout=0.25))
    assert site.model().holdout_evaluation(path)["rows"] == found["evaluation"]["rows"]


def test_a_partition_key_can_be_the_label(site):
    site.write(B, "label=A/a.parquet"), site.write(B + 10, "label=C/a.parquet")
    assert site.result(classify=classify())["predicted_class"] == TWO["label"]
    assert "label" not in pq.read_schema(next(site.output.rglob("part-*"))).names


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (TWO[:5], classify(), r"only one class \(A\)"),
        (TWO, {"label": "lable"}, "no column `lable`.*Did you mean `label`"),
        (TWO, classify(priors={"A": 0.5, "B": 0.5}), "names `B`, which is not a class"),
        (TWO, classify(priors={"A": 1}), "leaves out C"),
        (table(gaussian(1500), label=np.arange(1500)), classify(), "limit is 1,000"),
    ],
)
def test_faulty_labels_are_refused(site, data, settings, message):
    site.write(data)
    site.refuses(message, classify=settings)
    assert not site.output.exists()
