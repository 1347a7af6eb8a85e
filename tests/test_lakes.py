"""Folders as Spark, Hive, pandas and DuckDB leave them: live rows, types, time keys and faults."""

import datetime as dt
import errno
import fcntl
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest

import mahalpipe
from mahalpipe.formats.files.listing import list_files
from mahalpipe.formats.files.partitions import within_window
from mahalpipe.job import Source
from mahalpipe.job.schema import Window
from mahalpipe.storage import Store

from support import B, column, gaussian, table

NOON = dt.datetime(2026, 1, 5, 12, tzinfo=dt.UTC)


def times(unit, zone):
    return pa.array([NOON] * 5).cast(pa.timestamp(unit, zone))


def write_numbered(site, names):
    for number, name in enumerate(names):
        site.write(table(B, n=[number] * 5), name)


def numbers_read(site, path=""):
    return sorted(set(column(site.result(input=site.input / path), "n")))


def test_instants_in_different_zones_and_units_are_one_column(site):
    for place, kind in enumerate([("us", "UTC"), ("ms", "+00:00"), ("ns", "Asia/Tokyo")]):
        nested = pa.StructArray.from_arrays([times(*kind)], ["t"])
        site.write(table(B, t=times(*kind), s=nested), f"{place}.parquet")
    site.write(table(B, t=times("us", None)), "old.parquet", use_deprecated_int96_timestamps=True)
    scores = site.result(input={"where": "t = '2026-01-05 12:00:00+00:00'"})
    assert scores["t"].to_pylist() == [NOON] * 20
    assert scores["s"].to_pylist()[:15] == [{"t": NOON}] * 15
    site.write(table(B, t=times("us", None)), "local.parquet")
    site.refuses("no type holds both")


@pytest.mark.parametrize("kind", [pa.string(), pa.float64(), pa.timestamp("ms")], ids=str)
def test_a_column_of_nulls_has_no_say_in_the_type(site, textbook, kind):
    empty = pa.nulls(5, kind)
    site.write(table(B, t=empty, s=empty, z=empty), "a.parquet")
    site.write(table(B, t=times("us", "UTC"), s=list("abcde"), z=[1, 5, 2, 9, 3]), "b.parquet")
    scores = site.result(input={"where": "t IS NULL OR s <> 'q'", "null_values": [-99]})
    assert scores["t"].to_pylist() == [None] * 5 + [NOON] * 5
    assert scores["s"].to_pylist() == [None] * 5 + list("abcde")
    assert scores["mahalanobis"].null_count == 5


def test_categories_may_differ_between_many_files(site):
    labels = [f"c{n}" for n in range(200)]
    site.input.mkdir()
    for n in range(40):
        frame = table(B).to_pandas().assign(c=pd.Categorical(labels[5 * n : 5 * n + 5]))
        frame.to_parquet(site.input / f"{n:02}.parquet")
    site.run(input={"where": "c <> 'c0'"})
    assert pd.read_parquet(site.output / "scores")["c"].tolist() == labels[1:]


def test_int96_timestamps_are_written_as_instants(site):
    data = table(B, t=times("us", None), many=[[NOON.replace(tzinfo=None)]] * 5)
    site.write(data, use_deprecated_int96_timestamps=True, store_schema=False)
    scores = site.result(input={"where": "t = '2026-01-05 12:00:00'"})
    assert scores.select(["t", "many"]).to_pylist() == [{"t": NOON, "many": [NOON]}] * 5
    written = pq.ParquetFile(next(site.output.rglob("part-*"))).schema.column(2)
    assert json.loads(written.logical_type.to_json())["isAdjustedToUTC"]


@pytest.mark.parametrize(("n_rows", "n_features"), [(50, 2), (5000, 2), (5000, 40)])
@pytest.mark.parametrize("inner", [0.5, "text"])
def test_a_struct_and_a_dotted_namesake_are_both_carried(site, textbook, n_rows, n_features, inner):
    others = {"a": [{"b": inner, "c": 2}] * n_rows, "a.b": range(n_rows)}
    data = table(gaussian(n_rows, n_features), **others)
    assert site.result(data).select(["a", "a.b"]).to_pydict() == pa.table(others).to_pydict()
    assert site.result(output={"keep": ["a.c"]})["a.c"].to_pylist() == [2] * n_rows


def test_a_named_range_index_is_carried_but_no_pattern_takes_it(site, monkeypatch):
    monkeypatch.setattr("mahalpipe.sources.units.UNIT_ROWS", 20)
    frame = table(gaussian(50)).to_pandas().set_axis(pd.RangeIndex(7, 107, 2, name="id"))
    site.write(pa.Table.from_pandas(frame), row_group_size=10)
    scores = site.result(features=["*"], input={"where": "id > 7"})
    assert scores["id"].to_pylist() == frame.index.tolist()[1:]
    assert site.model().features == ["x", "y", "z"]
    site.write(pa.Table.from_pandas(frame)[10:])  # pandas' note no longer fits the rows
    assert "id" not in site.result().column_names


def test_null_folders_are_null_and_latin_1_escapes_stay_apart(site, textbook):
    write_numbered(site, [f"k={value}/a.parquet" for value in ("NULL", "K%F6ln", "K%E4ln")])
    site.run(group_by=["k"])
    assert site.model().keys == [("K%E4ln",), ("K%F6ln",), (None,)]


def test_databricks_markers_leave_only_committed_files(site):
    names = [f"part-{n}-tid-{tid}-a.parquet" for n, tid in enumerate([1, 2, 2, 3, 4])]
    write_numbered(site, [*(f"d=1/{name}" for name in names), f"d=2/{names[3]}"])
    # 1 was replaced, 2 had a failed attempt, 3 never ended, and 4's markers have been cleared.
    site.write(json.dumps({"added": names[:1], "removed": []}), "d=1/_committed_1")
    site.write(json.dumps({"added": names[1:2], "removed": names[:1]}), "d=1/_committed_2")
    site.write("", "d=1/_started_3")
    assert numbers_read(site) == numbers_read(site, "*/*.parquet") == [1, 4, 5]
    assert site.warned("uncommitted or replaced", names[0])
    site.refuses("no live files", input=site.input / "d=1" / names[3])
    site.write('{"added": [', "d=1/_committed_3")
    site.refuses("_committed_3 is part of the log")


def test_markers_count_in_a_folder_above_an_earlier_path(site):
    write_numbered(site, ["late/a.parquet", "b.parquet", "part-0-tid-3-a.parquet"])
    site.write("", "_started_3")
    source = Source(path=[f"{site.input}/late", f"{site.input}/*.parquet"])
    assert [file.name for file in list_files(source).files] == ["late/a.parquet", "b.parquet"]


def test_a_streaming_log_leaves_only_its_files(site):
    def log(name, *entries):
        lines = [json.dumps({"path": f"s3a://old/{p}", "action": action}) for p, action in entries]
        site.write("\n".join(["v1", *lines]), f"_spark_metadata/{name}")

    write_numbered(site, [*(f"k=a b/{n}.parquet" for n in range(5)), "k=c/1.parquet"])
    log("8", ("k=a%20b/0.parquet", "add"))
    log("9.compact", ("k=a%20b/1.parquet", "add"), ("k=a%20b/2.parquet", "add"))
    log("10", ("k=a%20b/3.parquet", "add"), ("k=a%20b/2.parquet", "delete"))
    assert numbers_read(site) == numbers_read(site, "k=a b/*.parquet") == [1, 3]
    log("12", ("k=a%20b/4.parquet", "add"))
    site.refuses("_spark_metadata/11 is part of the log")


@pytest.mark.parametrize(
    "path", ["", "t/*/*/*/*.parquet", "t/data/*/k=1", "t/data/f0/k=1/a.parquet"]
)
@pytest.mark.parametrize(
    ("marker", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/00001-9c12-d4.metadata.json", "Iceberg"),
    ],
)
def test_a_path_into_a_table_is_refused_at_any_depth(site, path, marker, kind):
    site.write(B, "t/data/f0/k=1/a.parquet")
    site.write("{}", f"t/{marker}")
    site.refuses(f"in/t is a table in {kind} format", input=site.input / path)


@pytest.mark.parametrize(
    "folder",
    ["base_0000005_v0000012", "delta_0000006_0000006_0000", "delete_delta_0000007_0000007"],
)
def test_hive_transactions_are_refused(site, folder):
    site.write(B, f"k=1/{folder}/000000_0")
    site.refuses("Hive ACID")
    site.refuses("Hive ACID", input=site.input / "k=1" / folder / "000000_0")


def test_plain_folders_are_not_taken_for_tables_and_cost_no_requests(site, monkeypatch):
    write_numbered(site, ["base_20260105/a.parquet", "delta_1_2/a.parquet"])
    site.write("{}", "survey.metadata.json", "metadata")
    asked = []
    for name in ("names", "is_folder", "read"):
        plain = getattr(Store, name)
        monkeypatch.setattr(Store, name, lambda s, p, plain=plain: asked.append(p) or plain(s, p))
    assert len(list_files(Source(path=[str(site.input)])).files) == 2
    assert not [path for path in asked if path.startswith(f"{site.input}/")]


@pytest.mark.parametrize(
    ("layout", "key"),
    [
        ("year={d.year}/month={d.month}/day={d.day}", "day"),
        ("site={s}/y={d:%Y}/m={d:%m}/d={d:%d}", "d"),
        ("eventYear={d.year}/site={s}/eventMonth={d.month}/eventDay={d.day}", "eventDay"),
        ("period={d:%Y-%m}/day={d.day}", "day"),
        ("year={d.year}/doy={d:%j}", "doy"),
        ("site={s}/day={d}", "day"),
        ("plant=200{s}/day={n}", "day"),
        ("model_year=201{s}/day={n}", "day"),
        ("load_date=2026-04-0{s}/day={d:%Y%m%d}", "day"),
    ],
)
def test_a_window_takes_the_latest_days_in_any_layout(layout, key):
    days = [dt.date(2025, 12, 1) + dt.timedelta(n) for n in range(92)]  # to 2 March
    folders = [[layout.format(d=d, n=n, s=s) for s in (1, 2)] for n, d in enumerate(days)]
    window = Window(partition=key, last=3, skip=1)
    chosen = within_window(list(dict.fromkeys(np.ravel(folders).tolist())), window, "input", "in")
    assert set(chosen) == set(np.ravel(folders[-4:-1]))


def test_days_have_one_order_in_the_fit_the_summary_and_python(site):
    write_numbered(site, [f"day={day}/a.parquet" for day in (9, 10, 11)])
    summary = site.run()
    assert summary["training"]["first_partition"] == "day=9"
    assert [each["partition"] for each in summary["partitions"]] == ["day=9", "day=10", "day=11"]
    assert site.model().score(str(site.input))["n"].to_list()[::5] == [0, 1, 2]


def test_a_latin_1_folder_name_is_named(site):
    site.write(site.write(B, folder="other").read_bytes(), os.fsdecode(b"k=K\xf6ln/a.parquet"))
    site.refuses(r"`k=K\\xf6ln` is not UTF-8")


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("x,y\n1,2\n", "not Parquet but text"),
        ("\n<!DOCTYPE html><p>Sign in", "HTML"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PAR1", "truncated"),
        (b"", "truncated"),
    ],
)
def test_a_file_that_is_not_parquet_is_named_for_what_it_is(site, contents, cause):
    site.write(contents)
    site.refuses(cause)


class PlainKeys(encryption.KmsClient):
    def wrap_key(self, key_bytes, master_key_identifier):
        return key_bytes.hex()


@pytest.mark.parametrize("plain_footer", [False, True])
def test_an_encrypted_file_is_named(site, plain_footer):
    settings = encryption.EncryptionConfiguration(
        footer_key="f", column_keys={"c": ["x", "note"]}, plaintext_footer=plain_footer
    )
    properties = encryption.CryptoFactory(lambda _: PlainKeys()).file_encryption_properties(
        encryption.KmsConnectionConfig(), settings
    )
    site.write(table(B, note=list("abcde")), encryption_properties=properties)
    site.refuses("is encrypted")
    site.write(table(B, note=range(5)), "b.parquet")  # which has the statistics looked at
    site.refuses("is encrypted|no type holds both")


def test_a_mount_without_locks_is_named(site, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    site.write(B)
    monkeypatch.setattr(fcntl, "flock", refuse)
    site.refuses("mount without file locks")


class ExpiredStore(BaseHTTPRequestHandler):
    def do_GET(self):
        body = b"<Error><Code>ExpiredToken</Code><Message>The provided token has expired."
        body += b"</Message></Error>"
        self.send_response(400)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def test_an_expired_token_is_named(site):
    with HTTPServer(("127.0.0.1", 0), ExpiredStore) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {"endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        try:
            with pytest.raises(mahalpipe.MahalpipeError, match=r"token has expired.*Renew"):
                site.run(input={"path": "s3://lake/in", "storage_options": options})
        finally:
            server.shutdown()
