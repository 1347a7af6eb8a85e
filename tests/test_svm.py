import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits, make_circles, make_moons
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import mahalpipe
from mahalpipe.stats import svm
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
    assert objective(weights, decisions, labels, c) <= 1.0001 * whole.objective(whole.solve()[0])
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
        2,
        lambda each: [p.solve() for p in each],
        lambda probes: svm.read_probes(probes, examples, draws),
    )
    whole = examples.problem(1)
    assert found.converged.all() and found.passes <= 5
    assert found.objective[0] <= 1.0001 * whole.objective(whole.solve()[0])


def test_stated_priors_act_as_class_weights():
    rows, labels = problem("imbalanced", 600)
    peer = SVC(kernel="linear", class_weight="balanced", tol=1e-6).fit(rows, labels)
    assert_allclose(fitted(rows, labels, 1, priors="equal")[0], peer.coef_[0], atol=2e-3)


def test_several_classes_are_one_versus_rest():
    labels = np.arange(900) % 3
    rows = gaussian(900) + 2 * np.eye(3)[labels]
    scores = mahalpipe.fit(
        table(rows, label=labels), classify={"label": "label", "method": "svm"}
    ).score(table(rows))
    scaled = StandardScaler().fit_transform(rows)
    peers = [SVC(kernel="linear", tol=1e-6).fit(scaled, labels == k) for k in range(3)]
    decisions = np.array([peer.decision_function(scaled) for peer in peers])
    assert_allclose(column(scores, "margin"), decisions.max(axis=0), atol=5e-3)
    assert (column(scores, "predicted_class") == decisions.argmax(axis=0)).mean() > 0.995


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
