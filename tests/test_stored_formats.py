"""What a released version stored must open, whole, for ever. Never regenerate `stored/`."""

import shutil

import pytest
from numpy.testing import assert_allclose

import mahalpipe

from support import ROOT, column, gaussian, read_scores, table

OUTPUTS = sorted(path for path in (ROOT / "tests/stored").glob("*/*"))


@pytest.mark.parametrize("stored", OUTPUTS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_output_keeps_its_history_and_its_model_gives_the_same_scores(site, stored):
    before = read_scores(stored)
    rows = before.select(["x", "y", "z", "g"])
    again = mahalpipe.load(stored).score(rows, outliers={"p_values": "chi2"})
    for name in set(before.column_names) & {
        "mahalanobis",
        "predicted_class",
        "margin",
        "class_probability",
    }:
        assert_allclose(column(again, name), column(before, name), rtol=1e-9)

    shutil.copytree(stored, site.output)
    site.write(table(gaussian(10), g=[0, 1] * 5), "day=2/a.parquet")
    summary = site.run(model={"path": str(stored)}, output={"rescore": "new"})
    assert summary["rows"]["scored"] == len(before) + 10
    assert site.scores()[: len(before)] == before
