"""Hundreds of tiny partitions share their work, and give what they would alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mahalpipe.sources import bundles

from support import gaussian, table, work


def add(site, day):
    n_rows = 40 * (day != 7)
    others = {"id": np.arange(n_rows) + 100 * day} | ({"note": ["a"] * n_rows} if day % 50 else {})
    site.write(table(gaussian(n_rows, seed=day), **others), f"site={day % 2}/day={day}/a.parquet")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"group_by": "site", "input": {"where": "day > 3 AND x > 9"}},
        {"outliers": {"top": 30}, "output": {"rows": "outliers"}},
    ],
)
def test_bundled_units_give_the_files_and_the_summary_of_lone_ones(site, monkeypatch, keys):
    for day in range(140):
        add(site, day)
    results = []
    for name, fewest in (("bundled", 128), ("lone", 999)):
        monkeypatch.setattr(bundles, "_FEWEST_UNITS", fewest)
        site.output = site.root / name
        scores = site.result(**keys)
        folders = sorted(
            str(p.parent.relative_to(site.output)) for p in site.output.rglob("part-*")
        )
        partitions = [
            (
                each["partition"],
                each["rows"],
                each["outliers"],
                [o["row"] for o in each["leading_outliers"]],
            )
            for each in site.summary["partitions"]
        ]
        exact = scores.drop_columns(["mahalanobis", "p_value"])
        results.append((exact, folders, partitions, scores["mahalanobis"]))
    assert results[0][:3] == results[1][:3]
    assert_allclose(results[0][3], results[1][3], rtol=1e-10)
    assert len(list((site.root / "bundled/_state/tallies").iterdir())) < 15


def test_a_new_partition_is_the_only_one_written_and_history_is_proved(site):
    for day in range(300):
        add(site, day)
    keys = {"output": {"rescore": "new"}}
    site.run(**keys)
    add(site, 301)
    read, scored = work(site.run(**keys))
    assert read < 150 and scored == 1
    assert len(site.result(force=True, **keys)) == site.summary["rows"]["scored"] == 300 * 40
    assert not (site.output / "superseded").exists()


def test_a_bundle_counts_the_rows_that_it_could_not_score(site):
    for day in range(140):
        rows = gaussian(40, seed=day)
        rows[: day % 3] = np.nan
        site.write(rows, f"day={day}/a.parquet")
    skipped = sum(day % 3 for day in range(140))
    counts = site.run()["rows"]
    assert (counts["scored"], counts["skipped"]) == (140 * 40 - skipped, skipped)
