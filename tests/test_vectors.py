"""Lists and structs as features."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import mahalpipe
from mahalpipe.cli.commands import app

from support import gaussian, oracle, squared, table

ROWS = gaussian(300, 4).astype(np.float32).astype(float)


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float32()), pa.large_list(pa.float64()), pa.list_(pa.float32(), 4)]
)
def test_a_list_is_as_many_features_as_it_has_elements(site, kind):
    data = pa.table({"id": range(300), "e": pa.array(ROWS.tolist(), kind)})
    site.split(data, 2, row_group_size=70)
    scores = site.result(features=["e"])
    assert site.summary["features"] == ["e[0]", "e[1]", "e[2]", "e[3]"]
    assert_allclose(squared(scores), oracle(ROWS), rtol=1e-9)
    assert scores["e"].to_pylist() == ROWS.tolist()
    assert_allclose(squared(site.model().score(data[5:])), oracle(ROWS)[5:], rtol=1e-9)
    one = site.model().score_one({"e": ROWS[0].tolist()})
    assert_allclose(one["mahalanobis"] ** 2, oracle(ROWS)[0], rtol=1e-9)


def test_gaps_and_codes_in_lists_are_those_of_plain_columns(site):
    rows = ROWS.copy()
    rows[3] = np.nan
    rows[5, 1] = np.nan
    rows[7, 2] = -99
    lists = [[None if v != v else v for v in row] for row in rows.tolist()]
    lists[3] = None
    others = {"w": gaussian(300, 1, 5)[:, 0]}
    plain = site.result(table(rows, **others), features=["x*", "w"], input={"null_values": [-99]})
    data = pa.table({"e": lists, **others})
    scores = site.result(data, features=["e", "w"], input={"null_values": {"e": [-99]}})
    assert_allclose(squared(scores), squared(plain), rtol=1e-9)
    assert site.summary["notes"] == {"partial": 3}


def test_a_list_of_another_length_is_located(site):
    site.write(pa.table({"e": [*ROWS.tolist(), [1.0, 2.0]]}))
    site.refuses("a.parquet, row 301: `e` has 2 values", features=["e"])


@pytest.mark.parametrize("entry", ["sensors", "sensors.*"])
def test_a_structs_numeric_fields_are_features(site, entry):
    fields = [dict(zip("abcd", row, strict=True)) | {"unit": "bar"} for row in ROWS.tolist()]
    scores = site.result(pa.table({"sensors": fields}), features=[entry], exclude=["*.d"])
    assert_allclose(squared(scores), oracle(ROWS[:, :3]), rtol=1e-9)


def test_the_default_features_are_the_embedding_and_not_the_id(site):
    ragged = [[0.5] * (n % 3 + 1) for n in range(300)]
    data = pa.table({"id": range(300), "embedding": ROWS.tolist(), "ragged": ragged})
    assert mahalpipe.fit(data).features == [f"embedding[{n}]" for n in range(4)]
    printed = CliRunner().invoke(app, ["init", str(site.write(data))]).stdout
    assert "\n  - embedding\n" in printed and "# - ragged" in printed


def test_an_expression_names_an_element_as_the_features_do(site):
    lists = [None, [], *ROWS.tolist()]
    site.write(pa.table({"e": lists}))
    scores = site.result(features=["e"], input={"where": '"e[1]" > 0'})
    assert scores["e"].to_pylist() == ROWS[ROWS[:, 1] > 0].tolist()
    site.refuses("count from 0", features=["e"], input={"where": "e[1] > 0"})
    site.refuses("counts from 1", features=[{"a": "e[0]"}])
    model = mahalpipe.fit(site.input, features=[{"a": '"e[1]"'}, {"b": "e[1]"}])
    assert_allclose(model.mean, ROWS.mean(axis=0)[[1, 0]])


def test_an_element_can_be_excluded():
    model = mahalpipe.fit(pa.table({"e": ROWS.tolist()}), features=["e"], exclude=["e[1]"])
    assert_allclose(model.mean, ROWS.mean(axis=0)[[0, 2, 3]])


def test_a_list_or_a_struct_with_no_values_is_a_gap():
    structs = [{"a": a, "b": b} for a, b, *_ in ROWS]
    data = pa.table({"e": ROWS[:, 2:].tolist(), "s": structs})
    model = mahalpipe.fit(data, features=["s", "e"])
    for empty in (None, []):
        assert model.score_one({"e": empty, "s": None})["score_note"] == "missing"
    found = model.score_one({"e": None, "s": {"a": None, "b": ROWS[0, 1]}})
    assert_allclose(found["mahalanobis"] ** 2, oracle(ROWS[:, 1:2])[0])


def test_a_null_among_lists_of_a_fixed_size_is_a_gap():
    lists = pa.array([ROWS[0], None, ROWS[2]], pa.list_(pa.float64(), 4))
    model = mahalpipe.fit(pa.table({"e": ROWS.tolist()}), features=["e"])
    scores = model.score(pa.table({"e": lists}))
    assert scores["score_note"].to_pylist() == [None, "missing", None]
    assert_allclose(squared(scores)[[0, 2]], oracle(ROWS)[[0, 2]])
