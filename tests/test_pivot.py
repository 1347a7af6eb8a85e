import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml

import mahalpipe
from mahalpipe.cli.check import check_job
from mahalpipe.cli.init import starter_job
from mahalpipe.job import load_job
from mahalpipe.sources.pivot import readings, widening

from support import oracle, read_scores, squared, work

PIVOT = {"names": "tag", "values": "value", "index": ["ts", "pump"]}
MINUTES = PIVOT | {"every": "1min"}


def long_rows(day=1, tags="xyz", jitter=0):
    """Two pumps, read every 20 seconds for an hour, in no order."""
    rng = np.random.default_rng(day)
    times = pd.date_range(f"2026-03-{day:02}", periods=180, freq="20s")
    levels = pd.MultiIndex.from_product(
        [times, ["b", "a"], list(tags)], names=["ts", "pump", "tag"]
    )
    rows = levels.to_frame(index=False).assign(value=rng.normal(size=len(levels)))
    rows["ts"] += pd.to_timedelta(rng.integers(0, jitter + 1, len(rows)), "s")
    return rows.sample(frac=1, random_state=0).reset_index(drop=True)


def wide_rows(rows, every=None):
    rows = rows.assign(ts=rows.ts.dt.floor(every)) if every else rows
    return rows.pivot_table("value", ["ts", "pump"], "tag").reset_index().rename_axis(columns=None)


def assert_rows(scores, expected):
    found = scores.to_pandas()[list(expected)]
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-12)


def write(site, rows, name="a.parquet"):
    return site.write(pa.Table.from_pandas(rows, preserve_index=False), name)


@pytest.mark.parametrize("held", [100, 1 << 20])
@pytest.mark.parametrize("name", ["{}.parquet", "day=1/{}.parquet", "day=1/tag={}/a.parquet"])
def test_tags_spread_over_files_match_pandas(site, monkeypatch, held, name):
    monkeypatch.setattr(widening, "HELD_READINGS", held)
    monkeypatch.setattr(readings, "_BATCH_ROWS", 70)
    rows = long_rows(jitter=15)
    for tag, own in rows.groupby("tag"):
        write(site, own, name.format(tag))
    scores = site.result(input={"pivot": MINUTES}, model={"estimator": "sample"})
    expected = wide_rows(rows, "1min")
    assert_rows(scores, expected)
    np.testing.assert_allclose(squared(scores), oracle(expected[list("xyz")].to_numpy()))
    site.run(input={"pivot": MINUTES})


@pytest.mark.parametrize("as_csv", [True, False])
def test_text_times_and_codes_are_read_before_averaging(site, as_csv):
    rows = long_rows()
    text = rows.assign(ts=rows.ts.dt.strftime("%d/%m/%Y %H:%M:%S"), value=rows.value.astype(str))
    text.loc[:3, "value"] = ["Bad", "-9999", "I/O Timeout", "-9999"]
    site.write(text.to_csv(index=False), "a.csv") if as_csv else write(site, text)
    source = {"pivot": MINUTES, "csv": {"date_format": "%d/%m/%Y"}, "where": "pump = 'a'"}
    site.refuses("I/O Timeout", input=source)
    codes = {"value": ["Bad", "I/O Timeout", -9999]}
    scores = site.result(
        input=source | {"null_values": ["Bad", "I/O Timeout", -9999] if as_csv else codes}
    )
    assert_rows(scores, wide_rows(rows[4:].query("pump == 'a'"), "1min"))
    assert not site.warned("null_values")


def test_a_night_scores_one_folder_and_a_dead_tag_is_null(site):
    keys = {"input": {"pivot": PIVOT}, "train": {"where": "day = 1"}, "output": {"rescore": "new"}}
    write(site, long_rows(1), "day=1/a.parquet")
    assert check_job(load_job(site.job(**keys)))["features"] == list("xyz")
    site.run(**keys)
    night = long_rows(2)
    write(site, night.query("tag != 'y'"), "day=2/a.parquet")
    assert work(site.run(**keys)) == (0, 1)
    assert site.scores()["y"].null_count == 360
    write(site, night.query("tag == 'y'"), "day=2/late.parquet")
    assert work(site.run(**keys)) == (0, 1)
    assert_rows(site.scores(), wide_rows(pd.concat([long_rows(1), night])))


def test_a_damaged_long_file_is_named_or_skipped(site):
    write(site, long_rows(1), "day=1/a.parquet")
    path = write(site, long_rows(2), "day=1/b.parquet")
    path.write_bytes(b"PAR1" + bytes(500) + path.read_bytes()[504:])
    site.refuses("b.parquet is damaged", input={"pivot": PIVOT})
    assert_rows(site.result(input={"pivot": PIVOT, "on_bad_file": "skip"}), wide_rows(long_rows()))
    assert site.warned("b.parquet")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"index": ["ts"]}, "2 readings of `x` for ts = 2026-03-01"),
        ({"index": ["pump"], "every": "1h"}, "needs a timestamp"),
        ({"names": "tags"}, "`pivot.names`"),
        ({"index": ["tag"]}, "twice"),
    ],
)
def test_a_pivot_that_cannot_work_says_why(site, change, message):
    write(site, long_rows())
    site.refuses(message, input={"pivot": PIVOT | change})


def test_python_fits_long_tables_and_paths(site):
    rows = long_rows().replace({"tag": {"x": 1, "y": 2, "z": 3}}).astype({"tag": int})
    model = mahalpipe.fit(rows, input={"pivot": PIVOT})
    assert model.features == ["1", "2", "3"]
    np.testing.assert_allclose(model.mean, rows.groupby("tag").value.mean())
    assert model.score(rows, input={"pivot": PIVOT}).shape[0] == 360
    with pytest.warns(mahalpipe.DataWarning, match="no tag 2"):
        scores = model.score(write(site, rows.query("tag != 2")), input={"pivot": PIVOT})
    assert scores["2"].null_count() == len(scores) == 360


@pytest.mark.parametrize("as_csv", [True, False])
@pytest.mark.parametrize(("jitter", "every"), [(0, {}), (9, {"every": "30s"})])
def test_init_pivots_a_historian_export(site, monkeypatch, as_csv, jitter, every):
    monkeypatch.chdir(site.root)
    rows = long_rows(jitter=jitter).assign(quality=192).astype({"value": str})
    rows.loc[7, "value"] = "Bad"
    site.write(rows.to_csv(index=False), "a.csv") if as_csv else write(site, rows)
    text = starter_job(str(site.input))
    job = yaml.safe_load(text)
    assert job["input"]["pivot"] == PIVOT | every
    assert job["features"] == list("xyz")
    assert "# time: ts " in text
    assert "# group_by: [pump]" in text
    mahalpipe.run(job)
    assert len(read_scores(job["output"]["path"])) == (240 if every else 360)


def test_init_leaves_a_wide_table_as_it_is(site):
    write(site, long_rows().assign(load=np.random.default_rng(0).normal(size=1080)))
    text = starter_job(str(site.input))
    assert "pivot:" not in text
    assert "# time: ts " in text
