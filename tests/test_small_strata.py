"""Small groups and classes borrow from the others, smoothly."""

import numpy as np
import pytest

import mahalpipe

from support import column, gaussian, table


def fleet(seed, size, scales, spike=0.0):
    groups = np.repeat(np.arange(len(scales)), size)
    rows = np.random.default_rng(seed).normal(size=(len(groups), 5))
    rows[:, 0] += spike
    return table(rows * scales[groups, None], g=groups), groups


def test_loud_groups_keep_alpha_and_quiet_ones_their_power():
    scales = np.exp(np.sort(np.random.default_rng(0).normal(size=1000)))
    model = mahalpipe.fit(fleet(1, 6, scales)[0], group_by="g")
    clean, groups = fleet(2, 200, scales)
    flagged = column(model.score(clean), "is_outlier")
    assert 0.007 < flagged.mean() < 0.013 and flagged[groups >= 900].mean() < 0.016
    spiked, groups = fleet(3, 20, scales, spike=10)
    assert column(model.score(spiked), "is_outlier")[groups < 100].mean() > 0.97


def test_power_does_not_fall_as_groups_grow():
    scales = np.ones(1000)
    for size in (3, 5, 6, 7, 8, 12, 30, 50, 60):
        model = mahalpipe.fit(fleet(size, size, scales)[0], group_by="g")
        assert column(model.score(fleet(0, 5, scales, 10)[0]), "is_outlier").mean() > 0.999
        assert 0.006 < column(model.score(fleet(1, 50, scales)[0]), "is_outlier").mean() < 0.014


def test_a_groups_only_row_is_not_scored_but_a_later_one_is(site):
    scores = site.result(table(gaussian(201), g=[0] * 100 + [1] * 100 + [2]), group_by="g")
    last = scores.to_pylist()[-1]
    assert (last["is_outlier"], last["p_value"], last["score_note"]) == (None, None, "single_row")
    later = site.model().score(table([[99.0, 0, 0]], g=[2])).to_pylist()[0]
    assert (later["is_outlier"], later["score_note"]) == (True, "small_group")


@pytest.mark.parametrize("size", [10, 60])
def test_a_coarse_feature_that_is_constant_in_some_groups_breaks_nothing(size):
    def draw(seed, size):
        groups = np.repeat(np.arange(500), size)
        rows = np.random.default_rng(seed).normal(size=(len(groups), 3))
        rows[:, 2] = 3 * np.round(rows[:, 2] / 3)
        return table(rows, g=groups)

    scores = mahalpipe.fit(draw(0, size), group_by="g").score(draw(1, 100))
    assert "breaks_constraint" not in scores["score_note"].to_pylist()
    assert column(scores, "is_outlier").mean() < 0.012


def two_classes(seed, sizes, n_features=10, apart=4):
    labels = np.repeat([0, 1], sizes)
    rows = np.random.default_rng(seed).normal(size=(len(labels), n_features))
    rows[:, 0] += apart * labels
    return table(rows, label=labels)


def test_a_rare_class_is_recalled_at_any_size():
    def recall(size, seed):
        settings = {"label": "label", "priors": "equal"}
        model = mahalpipe.fit(two_classes(seed, [2000, size]), classify=settings)
        return column(model.score(two_classes(99, [0, 1000])), "predicted_class").mean()

    recalls = [np.mean([recall(size, seed) for seed in range(20)]) for size in (10, 11, 20)]
    assert min(recalls) > 0.9 and np.diff(recalls).min() > -0.01


def test_probabilities_mean_what_they_say_for_uneven_classes():
    model = mahalpipe.fit(two_classes(0, [19_800, 200], 2, 3), classify={"label": "label"})
    scores = model.score(two_classes(1, [495_000, 5000], 2, 3))
    stated = np.abs(column(scores, "class_probability") - 0.95) < 0.03
    right = column(scores, "predicted_class") == column(scores, "label")
    for label in (0, 1):
        assert (
            abs(right[stated & (column(scores, "predicted_class") == label)].mean() - 0.95) < 0.04
        )


def test_a_holdout_does_not_leak_repeated_rows_nor_follow_file_names(site):
    data = two_classes(0, [60, 60], 30, apart=1.5)
    site.split(data.take(np.tile(np.arange(120), 10)), 3)
    keys = {"classify": {"label": "label", "holdout": 0.3}, "output": {"rescore": "all"}}
    evaluation = site.run(**keys)["evaluation"]
    assert evaluation["rows"] % 10 == 0 and evaluation["accuracy"] < 0.8
    for path in list(site.input.iterdir()):
        path.rename(path.with_name(f"renamed-{path.name}"))
    assert site.run(**keys)["evaluation"] == evaluation


def test_a_holdout_keeps_every_class():
    for seed in range(12):
        model = mahalpipe.fit(
            two_classes(0, [200, 4], 2),
            classify={"label": "label", "holdout": 0.7},
            model={"seed": seed},
        )
        assert model.keys == [0, 1] and model.summary["classes"]["1"] >= 2
