import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits, make_circles, make_moons
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import mahalpipe
from mahalpipe.fitting import linear_svm, rbf_svm
from mahalpipe.stats import duels, hinge, svm
from mahalpipe.stats.hinge import HingeProblem

from support import column, gaussian, reference, table


def problem(kind, n_rows):
    rng = np.random.default_rng(1)
    labels = rng.random(n_rows) < (0.03 if kind == "imbalanced" else 0.5)
    rows = gaussian(n_rows, 4) + labels[:, None] * (6.0 if kind == "separable" else 1.2)
    order = np.argsort(labels) if kind == "sorted" else slice(None)
    return rows[order] * ([0.01, 1, 20, 3] if kind == "unscaled" else 1), labels[order]


def objective(weights, decisions, labels, cost):
    return weights @ weights / 2 + np.sum(
        cost * np.maximum(1 - np.where(labels, 1, -1) * decisions, 0)
    )


def fitted(rows, labels, c, **classify):
    """The model's weights and decisions, recovered from its output alone."""
    settings = {
        "label": "label",
        "method": "svm",
        "svm": {"c": c, "standardize": False},
        **classify,
    }
    model = mahalpipe.fit(table(rows, label=labels), classify=settings)
    scores = model.score(table(np.vstack([np.zeros(4), np.eye(4), rows])))
    decisions = column(scores, "margin") * np.where(column(scores, "predicted_class"), 1, -1)
    return decisions[1:5] - decisions[0], decisions[5:], model


KINDS = ["separable", "noisy", "imbalanced", "unscaled", "sorted"]


@pytest.mark.parametrize("c", [0.01, 1, 100])
@pytest.mark.parametrize("kind", KINDS)
def test_the_objective_is_no_worse_than_svc(kind, c):
    rows, labels = problem(kind, 400)
    weights, decisions, model = fitted(rows, labels, c)
    peer = SVC(kernel="linear", C=c).fit(rows, labels)
    ours = objective(weights, decisions, labels, c)
    assert ours <= 1.0001 * objective(peer.coef_[0], peer.decision_function(rows), labels, c)
    assert model.summary["svm"] == {
        "objective": [pytest.approx(ours)],
        "converged": True,
        "passes": 0,
    }


@pytest.mark.parametrize("c", [0.01, 100])
@pytest.mark.parametrize("kind", KINDS)
def test_passes_reach_the_optimum_of_all_the_rows(kind, c):
    """SVC would take hours here. The in-memory solver stands in, being checked against it above."""
    rows, labels = problem(kind, 120_000)
    weights, decisions, model = fitted(rows, labels, c)
    signed = np.vstack([(rows - rows.mean(axis=0)).T, np.ones(len(rows))]) * np.where(labels, 1, -1)
    whole = HingeProblem(signed, np.full(len(rows), float(c)), np.zeros(5))
    assert objective(weights, decisions, labels, c) <= 1.0001 * whole.objective(
        hinge.solve([whole])[0][0]
    )
    assert model.summary["svm"]["converged"]
    assert model.summary["svm"]["passes"] > 0


def test_a_sample_that_is_tiny_beside_the_whole_is_a_good_enough_start():
    rows, labels = problem("noisy", 400_000)
    examples = svm.Examples(
        np.vstack([rows.T - 10, np.ones(len(rows))]), labels * 1, np.ones(len(rows))
    )
    sample = svm.Examples(examples.rows[:, :100], examples.codes[:100], np.full(100, 4000.0))
    draws = np.random.default_rng(0).random(len(rows))
    found = svm.solve_in_passes(
        sample,
        sample.cost,
        duels.pairs(2),
        hinge.solve,
        lambda probes: svm.read_probes(probes, examples, draws),
    )
    whole = examples.problem(duels.pairs(2)[0])
    assert found.converged.all() and found.passes <= 5
    assert found.objective[0] <= 1.0001 * whole.objective(hinge.solve([whole])[0][0])


def test_stated_priors_act_as_class_weights():
    rows, labels = problem("imbalanced", 600)
    peer = SVC(kernel="linear", class_weight="balanced", tol=1e-6).fit(rows, labels)
    assert_allclose(fitted(rows, labels, 1, priors="equal")[0], peer.coef_[0], atol=2e-3)


def classes(n_rows, n_classes, spread=1.5):
    rng = np.random.default_rng(2)
    labels = rng.integers(n_classes, size=n_rows)
    centres = spread * rng.normal(size=(n_classes, 3))
    return (centres[labels] + rng.normal(size=(n_rows, 3))) * [1, 5, 0.2], labels


def machine(rows, labels, priors="proportional", model=None, weight=1.0, **settings):
    return mahalpipe.fit(
        table(rows, label=labels, weight=np.broadcast_to(weight, len(rows)).copy()),
        model={"estimator": "sample", "weights": "weight", **(model or {})},
        classify={"label": "label", "method": "svm", "priors": priors, "svm": settings},
    )


def accuracy(model, rows, labels):
    return (column(model.score(table(rows)), "predicted_class") == labels).mean()


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_several_classes_are_one_versus_one_with_weights_and_priors(kernel, tmp_path):
    rows, labels = classes(900, 5)
    weight = 1.0 + np.arange(900) % 3
    settings = {"kernel": kernel, "c": 0.5} | ({"gamma": 0.7} if kernel == "rbf" else {})
    machine(rows, labels, "equal", weight=weight, **settings).save(tmp_path / "m.json")
    scores = mahalpipe.load(tmp_path / "m.json").score(table(rows))

    scaled = StandardScaler().fit(rows, sample_weight=weight).transform(rows)
    cost = weight * weight.sum() / (5 * np.bincount(labels, weight))[labels]
    peer = SVC(kernel=kernel, C=0.5, gamma=0.7, tol=1e-6, decision_function_shape="ovo")
    values = peer.fit(scaled, labels, sample_weight=cost).decision_function(scaled)
    against = np.full((5, 5, 900), np.inf)
    for (first, second), value in zip(combinations(range(5), 2), values.T, strict=True):
        against[first, second] = value
        against[second, first] = -value
    predicted = column(scores, "predicted_class")
    assert (predicted == peer.predict(scaled)).mean() > 0.99
    least = against.min(axis=1)[predicted, np.arange(900)]
    assert_allclose(column(scores, "margin"), least, atol=0.01)


def test_the_most_votes_win_and_then_the_mildest_defeat():
    values = np.random.default_rng(0).normal(size=(15, 500))
    for row, found in zip(values.T, duels.standings(values, 6).T, strict=True):
        against = np.full((6, 6), np.inf)
        for (first, second), value in zip(combinations(range(6), 2), row, strict=True):
            against[second, first] = value
            against[first, second] = -value
        _, margin, winner = max(((own > 0).sum(), own.min(), k) for k, own in enumerate(against))
        assert (found.argmax(), found.max()) == (winner, margin)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_classes_along_a_line_are_all_found(kernel):
    labels = np.arange(1000) % 5
    rows = np.random.default_rng(0).normal(size=(1000, 2)) + 8 * labels[:, None]
    assert accuracy(machine(rows, labels, kernel=kernel), rows, labels) > 0.99


@pytest.mark.parametrize("held_values", [1 << 22, 1000], ids=["together", "in turn"])
def test_passes_reach_the_optimum_of_every_pair(held_values, monkeypatch):
    monkeypatch.setattr(svm, "_HELD_VALUES", held_values)
    monkeypatch.setattr(linear_svm, "_SAMPLE_ROWS", 1000)
    rows, labels = classes(20_000, 4)
    report = machine(rows, labels).summary["svm"]
    inputs = np.vstack([StandardScaler().fit_transform(rows).T, np.ones(len(rows))])
    best = []
    for pair in combinations(range(4), 2):
        own = np.isin(labels, pair)
        signed = inputs[:, own] * np.where(labels[own] == pair[1], 1, -1)
        whole = HingeProblem(signed, np.ones(own.sum()), np.zeros(4))
        best.append(whole.objective(hinge.solve([whole])[0][0]))
    assert report["converged"] and report["passes"] > 0
    assert_allclose(report["objective"], best, rtol=1e-4)


def test_a_class_that_no_plane_sets_apart_is_named():
    rows, labels = classes(600, 2, spread=5)
    labels[np.flatnonzero(labels == 0)[:30]] = 2
    (warning,) = (text for text in machine(rows, labels).warnings if "No plane" in text)
    assert "by: 2." in warning


def test_a_solver_that_ran_out_of_passes_says_so(monkeypatch):
    monkeypatch.setattr(svm, "MAX_PASSES", 1)
    model = fitted(*problem("noisy", 120_000), 1)[2]
    assert not model.summary["svm"]["converged"]
    assert "did not converge" in model.warnings[0]


def test_rbf_separates_rings_and_survives_saving(tmp_path):
    rows, labels = make_circles(1000, noise=0.05, factor=0.5, random_state=0)
    settings = {"label": "label", "method": "svm", "svm": {"kernel": "rbf"}}
    mahalpipe.fit(table(rows, label=labels), classify=settings).save(tmp_path / "m.json")
    assert (
        column(mahalpipe.load(tmp_path / "m.json").score(table(rows)), "predicted_class") == labels
    ).all()


def test_rbf_is_within_a_point_of_svc_on_landsat(site):
    folder = reference("statlog-landsat")
    settings = {"label": "classes", "method": "svm", "svm": {"kernel": "rbf"}}
    summary = site.run(
        input=folder / "test.csv", train=str(folder / "train.csv"), classify=settings
    )
    assert summary["evaluation"]["accuracy"] >= 0.896 - 0.01


def test_rbf_has_the_decision_values_of_svc():
    rows, labels = make_moons(600, noise=0.25, random_state=0)
    settings = {"label": "label", "method": "svm", "svm": {"kernel": "rbf"}}
    scores = mahalpipe.fit(table(rows, label=labels), classify=settings).score(table(rows))
    decisions = column(scores, "margin") * np.where(column(scores, "predicted_class"), 1, -1)
    scaled = StandardScaler().fit_transform(rows)
    assert_allclose(
        decisions, SVC(tol=1e-6).fit(scaled, labels).decision_function(scaled), atol=0.01
    )


def test_rbf_is_within_a_point_of_svc_on_digits():
    rows, labels = load_digits(return_X_y=True)
    settings = {"label": "label", "method": "svm", "svm": {"kernel": "rbf", "standardize": False}}
    model = mahalpipe.fit(table(rows[::2], label=labels[::2]), classify=settings)
    ours = (column(model.score(table(rows[1::2])), "predicted_class") == labels[1::2]).mean()
    assert ours >= SVC().fit(rows[::2], labels[::2]).score(rows[1::2], labels[1::2]) - 0.01


def test_landmarks_caps_the_support_vectors():
    rows, labels = classes(1500, 3)
    full = machine(rows, labels, kernel="rbf")
    capped = machine(rows, labels, kernel="rbf", landmarks=30)
    assert full.summary["svm"]["landmarks"] > capped.summary["svm"]["landmarks"] == 30
    assert accuracy(capped, rows, column(full.score(table(rows)), "predicted_class")) > 0.98


@pytest.mark.parametrize(("n_landmarks", "enough"), [(2, False), (40, True)])
def test_many_noisy_rows_get_fewer_landmarks_only_if_those_do_as_well(
    n_landmarks, enough, monkeypatch
):
    monkeypatch.setattr(rbf_svm, "SAMPLE_ROWS", 4000)
    monkeypatch.setattr(rbf_svm, "LANDMARK_COUNTS", (n_landmarks,))
    rows, labels = make_moons(20_000, noise=0.3, random_state=0)
    model = machine(rows, labels, kernel="rbf")
    assert model.summary["svm"]["rows"] < 4000
    assert (model.summary["svm"]["landmarks"] == n_landmarks) == enough
    peer = SVC().fit(rows[:3000], labels[:3000]).score(rows[-4000:], labels[-4000:])
    assert accuracy(model, rows[-4000:], labels[-4000:]) > peer - 0.01


def test_rbf_that_ran_out_of_steps_says_so(monkeypatch):
    monkeypatch.setattr(rbf_svm, "MAX_STEPS", 3)
    assert "did not converge" in machine(*classes(300, 3), kernel="rbf").warnings[-1]


def test_rbf_on_components_is_loaded_and_scored_without_scikit_learn(tmp_path):
    rows, labels = classes(300, 3, spread=5)
    model = machine(rows, labels, model={"pca": 2}, kernel="rbf")
    assert accuracy(model, rows, labels) > 0.9
    model.save(tmp_path / "m.json")
    script = (
        "import sys, numpy, mahalpipe; mahalpipe.load(sys.argv[1]).score(numpy.ones((2, 3)));"
        "assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.json"], check=True)
