"""Every pair of settings either works or is refused by the table, as the docs say."""

from itertools import combinations

import numpy as np
import pytest

import mahalpipe
from mahalpipe.job.combinations import REFUSED

from support import Site, column, gaussian, table

LABEL = {"classify.label": "label"}
OPTIONS = {
    "estimator": {
        name: {"model.estimator": name}
        for name in ("mcd", "ledoit_wolf", "oas", "diagonal", "identity")
    },
    "weights": {"weights": {"model.weights": "w"}},
    "stated": {
        "stated": {"model.mean": [11, 11, 11], "model.covariance": (3 * np.eye(3)).tolist()}
    },
    "pca": {"pca": {"model.pca": 2}},
    "groups": {"groups": {"group_by": ["g", "day"]}},
    "rule": {
        "fdr": {"outliers.fdr": 0.1},
        "top": {"outliers.top": 9},
        "distance": {"outliers.distance": 3},
    },
    "law": {name: {"outliers.p_values": name} for name in ("exact", "empirical")},
    "missing": {name: {"outliers.missing": name} for name in ("partial", "skip")},
    "method": {
        **{
            name: LABEL | {"classify.method": name}
            for name in ("minimum_distance", "mahalanobis", "svm")
        },
        "rbf": LABEL
        | {"classify.method": "svm", "classify.svm": {"kernel": "rbf", "landmarks": 20}},
    },
    "likelihood": {"likelihood": LABEL | {"classify.reject": True, "classify.holdout": 0.2}},
    "priors": {"priors": LABEL | {"classify.priors": "proportional"}},
    "extra": {
        "extras": {"output.extra": ["mahalanobis_sq", "log10_p_value", "euclidean", "reasons"]},
        "distances": LABEL | {"output.extra": ["class_distances"]},
        "posteriors": LABEL | {"output.extra": ["class_probabilities"]},
    },
    "rows": {"outliers": {"output.rows": "outliers"}},
    "rescore": {"new": {"output.rescore": "new"}},
    "train": {"train": {"train.where": "w < 3"}},
}
CLASSIFYING = {
    name for axis in OPTIONS.values() for name, keys in axis.items() if "classify.label" in keys
}
EXPECTED_REFUSALS = {
    frozenset((first, second))
    for first, others in {
        "groups": CLASSIFYING,
        "partial": {"pca", "svm", "rbf"},
        "new": {"top", "fdr"},
        "stated": {"weights", "groups", "train", *OPTIONS["estimator"], *CLASSIFYING},
        "priors": {"minimum_distance"},
        "posteriors": {"minimum_distance", "svm", "rbf"},
    }.items()
    for second in others
}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    site, rng = Site(tmp_path_factory.mktemp("lake")), np.random.default_rng(0)
    for day in range(2):
        label = rng.integers(0, 3, 300)
        rows = gaussian(300, seed=day) + 3 * np.eye(3)[label]
        rows[0], rows[1, 0] = [18, 3, 17], np.nan
        groups, weights = np.minimum(np.arange(300) // 149, 2), rng.integers(1, 4, 300)
        site.write(table(rows, label=label, g=groups, w=weights), f"day={day}/a.parquet")
    return site


@pytest.mark.parametrize(("first_axis", "second_axis"), list(combinations(OPTIONS, 2)))
def test_each_pair_works_or_is_refused_with_a_reason(lake, first_axis, second_axis):
    for first, one in OPTIONS[first_axis].items():
        for second, two in OPTIONS[second_axis].items():
            lake.output = lake.root / f"{first}-{second}"
            overrides = [f"{key}={value}" for key, value in (one | two).items()]
            if {first, second} in EXPECTED_REFUSALS:
                with pytest.raises(mahalpipe.JobError) as refusal:
                    mahalpipe.run(lake.job(), overrides=overrides)
                assert any(reason in str(refusal.value) for _, _, reason in REFUSED)
                continue
            summary = mahalpipe.run(lake.job(), overrides=overrides)
            scores, pair = lake.scores(), {first, second}
            skipped = 2 * bool(pair & {"skip", "pca", "svm", "rbf"})
            skipped += summary["notes"].get("single_row", 0)
            assert summary["rows"]["scored"] == 600 - skipped, pair
            assert len(scores) == (summary["outliers"] + skipped if "outliers" in pair else 600), (
                pair
            )
            p_values = column(scores.filter(scores["is_outlier"].is_valid()), "p_value")
            assert ((p_values >= 0) & (p_values <= 1)).all(), pair
            assert summary["outliers"] == scores["is_outlier"].to_pylist().count(True) < 300, pair
            assert "top" not in pair or summary["outliers"] == 9, pair
            assert not pair & CLASSIFYING or summary["evaluation"]["accuracy"] > 0.7, pair
            assert lake.model().model_id == summary["model_id"], pair
