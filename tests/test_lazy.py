"""Tables that need not fit in memory give what the same rows in memory give."""

import tempfile

import dask.array as da
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from dask.callbacks import Callback
from distributed import Client
from numpy.testing import assert_allclose

import mahalpipe

from support import gaussian, oracle, squared, table

ROWS = gaussian(900)
TABLE = table(ROWS, pump=["a", "b", "c"] * 300, ts=np.arange(900))
LAZY = {
    "dask": lambda rows: dd.from_pandas(rows.to_pandas(), npartitions=4),
    "polars": lambda rows: pl.from_arrow(rows).lazy(),
    "duckdb": lambda rows: duckdb.connect().from_arrow(rows),
    "dataset": lambda rows: ds.dataset(rows),
    "reader": lambda rows: rows.to_reader(100),
}
LOOPBACK = {"protocol": "tcp://", "host": "127.0.0.1"}
each_kind = pytest.mark.parametrize("lazy", LAZY.values(), ids=LAZY)


def collected(result):
    if isinstance(result, dd.DataFrame):
        return pa.Table.from_pandas(result.compute(), preserve_index=False)
    return result.collect().to_arrow() if isinstance(result, pl.LazyFrame) else result.read_all()


@each_kind
def test_a_lazy_table_is_fitted_and_scored_and_leaves_no_file(lazy, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("mahalpipe.sources.spill.UNIT_ROWS", 200)
    model = mahalpipe.fit(lazy(TABLE), exclude="ts")
    assert_allclose(model.covariance, np.cov(ROWS.T))
    scores = collected(model.score(lazy(TABLE)))
    assert scores["ts"].to_pylist() == list(range(900))
    assert_allclose(squared(scores), oracle(ROWS))
    assert not list(tmp_path.iterdir())


@each_kind
def test_groups_filters_and_extras_hold_in_each_part(lazy):
    model = mahalpipe.fit(lazy(TABLE), features="[xyz]", group_by="pump", outliers={"alpha": 0.1})
    keys = {"input": {"where": "ts > 300"}, "output": {"rows": "outliers", "extra": "reasons"}}
    scores = collected(model.score(lazy(TABLE), **keys))
    expected = model.score(TABLE, **keys)
    assert scores["ts"].to_pylist() == expected["ts"].to_pylist() != []
    assert_allclose(scores["p_value"], expected["p_value"])


@each_kind
def test_what_needs_every_row_is_refused(lazy):
    model = mahalpipe.fit(TABLE, features="[xyz]")
    for rule in ({"top": 3}, {"fdr": 0.1}):
        with pytest.raises(mahalpipe.JobError, match=next(iter(rule))):
            model.score(lazy(TABLE), outliers=rule)
    with pytest.raises(mahalpipe.JobError, match="`time` needs the other rows"):
        mahalpipe.fit(lazy(TABLE), features="[xyz]", time="ts").score(lazy(TABLE))
    with pytest.raises(mahalpipe.DataError, match="no column `z`"):
        model.score(lazy(TABLE.drop_columns("z")))
    with pytest.raises(mahalpipe.DataError, match="no rows"):
        mahalpipe.fit(lazy(TABLE[:0]), features="[xyz]")


def test_dask_computes_each_block_once_to_fit_and_none_to_plan_the_scores():
    computed = []

    def noted(block):
        computed.append(len(block))
        return block

    array = da.from_array(ROWS, chunks=(300, 2)).map_blocks(noted, meta=ROWS[:0])
    model = mahalpipe.fit(array, model={"estimator": "mcd"})
    scores = mahalpipe.fit(ROWS).score(array)
    assert computed == [300] * 6
    assert model.features == ["x0", "x1", "x2"]
    result = scores.compute()
    assert result.index.tolist() == list(range(900))
    assert result.dtypes.equals(scores.dtypes)
    assert_allclose(squared(result), oracle(ROWS))


def test_dask_can_write_columns_that_are_nested_or_null_in_some_parts(tmp_path):
    frame = LAZY["dask"](table(ROWS, kind=np.arange(900) % 2))
    model = mahalpipe.fit(frame, classify={"label": "kind", "reject": True})
    model.score(frame, output={"extra": ["reasons", "class_distances"]}).to_parquet(tmp_path)
    written = ds.dataset(tmp_path).to_table()
    assert 0 < written["predicted_class"].null_count == 900 - written["reasons"].null_count


def test_a_dask_frame_on_a_cluster_is_computed_there():
    frame = dd.from_pandas(pd.DataFrame(ROWS, columns=list("xyz")), npartitions=3)
    with Client(processes=False, n_workers=1, dashboard_address="127.0.0.1:0", **LOOPBACK):
        scores = mahalpipe.fit(frame).score(frame).compute()
    assert_allclose(squared(scores), oracle(ROWS))


def test_a_stream_is_never_held_whole():
    batch = table(gaussian(100_000, 8)).to_batches()[0]
    start = pa.total_allocated_bytes()
    held = []

    def batches():
        for _ in range(16):
            held.append(pa.total_allocated_bytes() - start)
            yield batch.take(np.arange(len(batch)))

    model = mahalpipe.fit(pa.RecordBatchReader.from_batches(batch.schema, batches()), features="*")
    assert model.summary["training"]["rows_read"] == 1_600_000
    assert max(held) < 7 * batch.nbytes


def test_dasks_callbacks_see_the_tasks_of_a_run(site):
    site.split(table(ROWS), 3)
    keys = []
    with Callback(posttask=lambda key, *_: keys.append(key)):
        site.run()
    assert len(keys) >= 6


def test_a_masked_dask_array_is_indexed_by_its_rows():
    values = gaussian(900)
    array = da.from_array(values, chunks=(200, 3))
    scores = mahalpipe.fit(values).score(array[array[:, 0] > 0]).compute()
    assert scores.index.tolist() == list(range((values[:, 0] > 0).sum()))
