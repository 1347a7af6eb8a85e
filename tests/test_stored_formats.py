"""What a released version stored must open, whole, for ever. Never regenerate `stored/`."""

import json
import shutil

import pytest
from numpy.testing import assert_allclose

import mahalpipe

from support import ROOT, column, gaussian, read_scores, table

OUTPUTS = sorted((ROOT / "tests/stored").glob("*/*"))
each_output = pytest.mark.parametrize(
    "stored", OUTPUTS, ids=lambda path: f"{path.parent.name}-{path.name}"
)


def inputs_of(scores):
    return scores.select(scores.column_names[: scores.column_names.index("mahalanobis")])


def assert_scores_as_stored(model, stored):
    before = read_scores(stored)
    law = json.loads((stored / "summary.json").read_text())["p_values"]
    keys = {"outliers": {"p_values": law}} if law == "empirical" else {}
    again = model.score(inputs_of(before), **keys)
    assert again.schema == before.schema
    for name in before.column_names:
        if stored.name == "rbf" and name == "p_value":
            continue  # written before the release settled how classes share `empirical`
        if before[name].type == "double":
            assert_allclose(column(again, name), column(before, name), rtol=1e-9)
        else:
            assert again[name] == before[name], name


@each_output
def test_a_stored_model_keeps_its_id_and_its_scores_also_when_saved_again(stored, tmp_path):
    model = mahalpipe.load(stored)
    model.save(tmp_path / "again.json")
    for each in (model, mahalpipe.load(tmp_path / "again.json")):
        assert each.model_id == json.loads((stored / "summary.json").read_text())["model_id"]
        assert_scores_as_stored(each, stored)


@each_output
def test_a_stored_output_keeps_its_history(site, stored):
    before = read_scores(stored)
    shutil.copytree(stored, site.output)
    folder = "day=2/" if (stored / "scores/day=1").exists() else ""
    later = table(gaussian(10), g=[0, 1] * 5, t=range(1000, 1010))
    site.write(later.select(inputs_of(before).column_names), f"{folder}b.parquet")
    summary = site.run(features=None, model={"path": str(stored)}, output={"rescore": "new"})
    assert summary["rows"]["scored"] + summary["rows"]["skipped"] == len(before) + 10
    # NaN is not equal to itself in a table.
    assert str(site.scores()[: len(before)].to_pylist()) == str(before.to_pylist())


@each_output
def test_a_stored_model_with_one_digit_changed_is_refused(stored, tmp_path):
    shutil.copytree(stored, tmp_path / "copy")
    path = tmp_path / "copy/model.json"
    document = json.loads(path.read_text())
    document["gaussians"]["mean"][0][0] += 1e-9
    path.write_text(json.dumps(document))
    with pytest.raises(mahalpipe.DataError, match="damaged"):
        mahalpipe.load(path)
