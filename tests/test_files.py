"""Parquet as other writers leave it, folders, filters and expressions."""

import datetime as dt
import os
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import mahalpipe
from mahalpipe.formats.arrow import is_number

from support import (
    B_SQUARED,
    REFERENCE_DATA,
    TEXTBOOK,
    B,
    Site,
    column,
    gaussian,
    oracle,
    reference,
    squared,
    table,
)


def test_types_and_order_may_differ_between_files(site):
    site.write(table(B[:2].astype(np.int32), note=pa.nulls(2), n=pa.array([1, 2], pa.int8())))
    site.write(
        table(B[2:, ::-1], names="yx", note=list("abc"), n=[3, 4, 2**40], late=[1, 2, 3]),
        "b.parquet",
    )
    scores = site.result()
    assert_allclose(squared(scores), B_SQUARED, atol=1e-12)
    assert scores.select(["note", "n", "late"]).to_pydict() == {
        "note": [None, None, *"abc"],
        "n": [1, 2, 3, 4, 2**40],
        "late": [None, None, 1, 2, 3],
    }


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [([2**60 + 1] * 5, [0.5] * 5, "without loss"), (list("abcde"), [1] * 5, "no type holds both")],
)
def test_types_are_never_unified_at_a_loss(site, first, second, message):
    site.write(table(B, n=first)), site.write(table(B, n=second), "b.parquet")
    site.refuses(message)
    assert len(site.result(output={"keep": ["x"]})) == 10


@pytest.mark.parametrize(
    "kind", [pa.int8(), pa.uint64(), pa.float16(), pa.decimal128(9, 2), pa.bool_()], ids=str
)
def test_any_numeric_type_is_a_feature(site, textbook, kind):
    rows = (
        np.random.default_rng(0)
        .integers(0, 2 if kind == pa.bool_() else 100, (50, 2))
        .astype(float)
    )
    data = pa.table({"x": pa.array([*rows[:, 0], None]).cast(kind), "y": [*rows[:, 1], 0]})
    scores = site.result(data)
    assert_allclose(squared(scores), [*oracle(rows), np.nan], rtol=1e-9)
    assert scores["x"] == data["x"]


def test_carried_columns_of_any_type_come_out_unchanged(site):
    values = {
        "time": pa.array([dt.time(1, 2)] * 5, pa.time32("ms")),
        "zoned": pa.array(range(5), pa.timestamp("ns", "Asia/Shanghai")),
        "day": [dt.date(2024, 2, 29)] * 5,
        "category": pa.array(list("aabba")).dictionary_encode(),
        "money": [Decimal("1.10")] * 5,
        "large": pa.array(list("abcde"), pa.large_string()),
        "view": pa.array(list("abcde"), pa.string_view()),
        "uuid": pa.array([b"0123456789abcdef"] * 5, pa.uuid()),
        "bytes": [b"\xff\x00"] * 5,
        "huge": pa.array([2**64 - 1] * 5, pa.uint64()),
        "list": [[1, None], [], None, [2], [3]],
        "struct": [{"a": 1, "b": ["x"]}] * 5,
        "map": pa.array([[("k", 1)]] * 5, pa.map_(pa.string(), pa.int8())),
        "struct.a": range(5),
    }
    stored = pq.read_table(site.write(table(B, **values)))
    assert site.result().select(stored.column_names).equals(stored)
    some = site.result(input={"where": "x < 5"}, outliers={"top": 2}, output={"rows": "outliers"})
    assert len(some) == 2


def test_int96_dates_far_out_are_kept(site):
    far = pa.array([dt.datetime(9999, 12, 31)] * 5)
    site.write(table(B, at=far), use_deprecated_int96_timestamps=True)
    assert site.result()["at"].combine_chunks() == far.cast(pa.timestamp("us", "UTC"))


def test_names_may_use_any_script_and_punctuation(site):
    names = ["温度 (°C)", "a[1]*", 'say "hi".now']
    rows = gaussian(400)
    site.write(
        table(rows, names, **{"^组$": np.arange(400) % 2, "a1": np.zeros(400)}), "ü [1].parquet"
    )
    keys = {
        "output": {"extra": ["reasons"], "report": True},
        "input": {"where": '"温度 (°C)" < 99'},
    }
    scores = site.result(
        features=[*names[:2], {"派生": '"say ""hi"".now" * 2'}], group_by=["^组$"], **keys
    )
    assert_allclose(squared(scores)[::2], oracle(rows[::2]))
    assert not site.summary["warnings"]


def test_partition_values_keep_their_spelling(site, textbook):
    folders = ["site=01", "site=1", "site=__HIVE_DEFAULT_PARTITION__", "site=a%2Fb"]
    for scale, folder in enumerate(folders, 1):
        site.write(B * scale, f"{folder}/a.parquet")
    assert_allclose(squared(site.result(group_by=["site"])), B_SQUARED * 4, atol=1e-12)
    assert site.model().keys == [("01",), ("1",), ("a/b",), (None,)]
    assert sorted(path.name for path in (site.output / "scores").iterdir()) == [
        "_SUCCESS",
        *folders,
    ]


def test_pandas_polars_and_duckdb_read_the_output(site):
    for day in (1, 2):
        site.write(table(gaussian(50), day=[day] * 50, id=range(50)), f"day={day}/a.parquet")
    site.run(output={"extra": ["reasons"]})
    folder = site.output / "scores"
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    frames = [
        pd.read_parquet(folder),
        pl.read_parquet(folder).to_pandas(),
        connection.read_parquet(f"{folder}/*/*.parquet", hive_partitioning=True).df(),
    ]
    for frame in frames:
        assert frame["day"].astype(int).tolist() == [1] * 50 + [2] * 50
        assert_allclose(frame["mahalanobis"], column(site.scores(), "mahalanobis"))
    assert (
        pq.read_schema(next(folder.rglob("part-*"))).metadata[b"model_id"].decode()
        == site.model().model_id
    )


def test_a_column_that_contradicts_its_partition_folder_is_refused(site):
    site.write(table(B, day=range(5)), "day=1/a.parquet")
    site.refuses("column `day` with several values")


def test_markers_are_skipped_and_other_files_are_named(site):
    site.write(B, "000000_0")
    for name in (
        "_SUCCESS",
        ".a.parquet.crc",
        "_temporary/0/a.parquet",
        "b.parquet.tmp",
        "notes.md",
    ):
        site.write("not data", name)
    assert len(site.result()) == 5
    assert site.summary["warnings"] == [
        f"Skipped, as not in the format of the other files: {site.input}/notes.md."
    ]


def test_globs_and_lists_choose_files_once_each_in_order(site):
    for place, name in enumerate(["b/1.parquet", "b/deep/2.parquet", "a/1.parquet", "c/1.parquet"]):
        site.write(table(gaussian(10, seed=place), n=[place] * 10), name)
    paths = [f"{site.input}/b/**/*.parquet", f"{site.input}/[ab]", f"{site.input}/a/1.parquet"]
    assert column(site.result(input={"path": paths}), "n")[::10].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("marker", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
@pytest.mark.parametrize(
    "path", ["in", "in/t", "in/t/day=1", "in/t/*/*.parquet", "in/t/day=1/a.parquet"]
)
def test_table_formats_are_refused(site, marker, kind, path):
    site.write(B, "t/day=1/a.parquet"), site.write("{}", f"t/{marker}")
    has_bad_log = path == "in/t" and kind != "Hudi"
    site.refuses(f"{kind} format" + ".*deleted" * (not has_bad_log), input=site.root / path)


def test_a_feature_missing_from_one_file_is_named_before_anything_is_written(site):
    site.write(B), site.write(table(B[:, :1]), "b.parquet")
    site.refuses("b.parquet has no column `y`")
    assert not site.output.exists()


def test_a_flipped_bit_is_caught_by_the_page_checksum(site):
    path = site.write(gaussian(1000), write_page_checksum=True, compression="none")
    data = bytearray(path.read_bytes())
    data[4000] ^= 1
    path.write_bytes(data)
    site.refuses("a.parquet is damaged")


def test_a_rewrite_that_keeps_the_size_and_the_time_is_noticed(site):
    path = site.write(B, compression="none")
    first, stat = site.run()["model_id"], path.stat()
    site.write(B * 2, compression="none")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size
    assert site.run()["model_id"] != first


@pytest.mark.parametrize(
    "where",
    [
        "month >= 10",
        "month IN ('10', '11') AND x < 99",
        "day >= DATE '2024-10-01'",
        "day > '2024-10' AND month <> 9",
    ],
)
def test_where_prunes_folders_without_opening_them(site, where):
    site.write("cut short", "month=09/day=2024-09-01/a.parquet")
    for month in (10, 11):
        site.write(B, f"month={month}/day=2024-{month}-01/a.parquet")
    assert len(site.result(input={"where": where})) == 10


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ("site = 'a' OR id >= 8", [0, 1, 2, 3, 4, 8, 9]),
        ("at >= '2024-01-03' AND id IN (2, 3, 7) -- a comment", [2, 3, 7]),
        ("v > 0", [0, 4, 5, 9]),
        ("v IS NULL", [1, 2, 3, 6, 7, 8]),
        ("site = 'nowhere'", []),
    ],
)
def test_where_filters_rows(site, where, ids):
    dates, values = [dt.date(2024, 1, day) for day in range(1, 6)], [1, None, np.nan, 99, 1]
    for start, name in ((0, "a"), (5, "b")):
        site.write(
            table(B, id=range(start, start + 5), at=dates, v=values), f"site={name}/a.parquet"
        )
    source = {"where": where, "null_values": {"v": [99]}}
    assert site.result(input=source, train={"where": None})["id"].to_pylist() == ids
    assert site.summary["rows"]["fitted"] == 10
    assert site.warned("no rows that meet") == (not ids)


@pytest.mark.parametrize("in_folders", [True, False])
@pytest.mark.parametrize(
    ("where", "months"),
    [
        ("month = 6", [6]),
        ("6.0 = month", [6]),
        ("month IN (6, 10)", [6, 10]),
        ("month NOT IN (6) OR x > 99", [5, 10]),
        ("month IS DISTINCT FROM 6", [5, 10]),
        ("month = '6' OR month = '05'", [5]),
        ("lpad(month, 3, '0') = '006'", [6]),
    ],
)
def test_text_beside_a_number_is_read_as_a_number(site, in_folders, where, months):
    for month in (5, 6, 10):
        stored = {} if in_folders else {"month": [f"{month:02}"] * 5}
        folder = f"month={month:02}" if in_folders else month
        site.write(table(B, n=[month] * 5, **stored), f"{folder}/a.parquet")
    assert sorted(site.result(input={"where": where})["n"].unique().to_pylist()) == months


@pytest.mark.parametrize(
    ("value", "where", "message"),
    [
        ("north", "key = 1", "`key` as a number, which 'north' cannot be.*quotes"),
        ("2026-03-05", "key > 2026-03-01", "2026-03-01, which SQL reads as arithmetic.*quotes"),
        ("1234567890123456789", "key = 1234567890123456790", "long ids"),
        ("06", "key IN (6, '09')", "numbers and text"),
        ("06", "substr(key, 1, 2) = 6", "compares text with a number"),
    ],
)
def test_text_that_is_no_number_is_not_compared_with_one(site, value, where, message):
    site.write(B, f"key={value}/a.parquet")
    site.refuses(message, input={"where": where})


def test_pruning_reads_partition_values_as_the_whole_condition_does(site):
    site.write(B, "a=9/b=10/a.parquet")
    assert len(site.result(input={"where": "a < b AND a > 0 AND b > 0"})) == 5


def test_expression_features_are_saved_with_the_model(site, textbook):
    counts = np.random.default_rng(0).integers(1, 2**31 - 1, (100, 2), dtype=np.int32)
    data = table(np.vstack([counts, [[-1, 1]], [[0, 1]]]).astype(np.int32))
    features = [{"log_x": "ln(x)"}, {"ratio": "x / y"}, {"product": "x * y"}]
    x, y = counts.T.astype(float)
    expected = [*oracle(np.column_stack([np.log(x), x / y, x * y / 1e18])), np.nan, np.nan]
    assert_allclose(squared(site.result(data, features=features)), expected, rtol=1e-8)
    assert_allclose(squared(site.model().score(data)), expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        *(
            (text, "its own row")
            for text in (
                "avg(x)",
                "x - avg(x)",
                "x - lag(x) OVER (ORDER BY y)",
                "x * random()",
                "x + count(*)",
                "(SELECT 1 FROM read_csv('/dev/null')) + x",
                "x + extract(year FROM now())",
            )
        ),
        ("x) FROM self --", "not a SQL expression"),
        ("ln(xx)", "no column `xx`"),
        ("CAST(x AS TEXT)", "not a number"),
    ],
)
def test_an_unsuitable_expression_is_refused(site, expression, message):
    site.write(B)
    site.refuses(message, features=["y", {"f": expression}])


@pytest.mark.parametrize(
    "values", [["8", "9", "10", "11"], ["2024-9-30", "2024-10-1", "2024-10-02", "2025-01-01"]]
)
def test_a_window_orders_values_as_numbers_or_dates(site, values):
    for place, value in enumerate(values):
        site.write(B + place, f"t={value}/a.parquet")
    training = site.run(train={"window": {"partition": "t", "last": 2, "skip": 1}})["training"]
    assert (training["first_partition"], training["last_partition"]) == (
        f"t={values[1]}",
        f"t={values[2]}",
    )
    assert_allclose(site.model().mean, [1.5, 1.5])


def test_an_input_column_is_never_overwritten(site):
    site.write(table(B, p_value=range(5)))
    site.refuses("`p_value`.*output.prefix")
    assert site.result(output={"prefix": "m_"}).column_names[2:5] == [
        "p_value",
        "m_mahalanobis",
        "m_p_value",
    ]


@pytest.mark.parametrize(
    "name", sorted(p.name for p in REFERENCE_DATA.glob("parquet-testing/*.parquet")) or ["absent"]
)
def test_files_from_other_writers_score_or_are_refused_for_a_true_reason(tmp_path, name):
    path = reference(f"parquet-testing/{name}")
    data = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
    numeric = [field.name for field in data.schema if is_number(field.type)]
    columns = [
        [np.nan if v is None else float(v) for v in data[each].to_pylist()] for each in numeric
    ]
    rows = np.array(columns).reshape(len(numeric), len(data)).T
    complete = np.isfinite(rows).all(axis=1)
    kept = rows[complete]
    varying = kept[:, np.ptp(kept, axis=0) > 0] if len(kept) else kept[:, :0]
    rank, site = 0, Site(tmp_path)
    site.defaults = TEXTBOOK
    if varying.size:
        # Float32 twins of float64 columns differ by rounding, which is no direction of their own.
        left, spread, _ = np.linalg.svd(
            (varying - varying.mean(0)) / varying.std(0), full_matrices=False
        )
        rank = (spread > 1e-6 * spread[0]).sum()
    if rank == 0 or len(kept) <= rank + 1:
        reason = (
            "no numeric column"
            if not numeric
            else "no rows|too few rows|constant|has every feature"
        )
        site.refuses(reason, input=path, features=["*"])
        return
    scores = site.result(input=path, features=["*"])
    expected = (len(kept) - 1) * (left[:, :rank] ** 2).sum(axis=1)
    assert_allclose(squared(scores)[complete], expected, rtol=1e-5, atol=1e-6)
    assert np.isnan(squared(scores)[~complete]).all()
    for place, leaf in enumerate(pq.read_metadata(path).schema):
        if leaf.physical_type == "INT96":  # Spark means instants
            data = data.set_column(
                place, leaf.name, data[leaf.name].cast(pa.timestamp("us", "UTC"))
            )
    assert repr(scores.select(data.column_names).to_pydict()) == repr(data.to_pydict())
    assert scores.schema.types[: data.num_columns] == data.schema.types


def test_fit_and_score_take_paths(site):
    site.write(B, "day=1/a.parquet")
    scores = mahalpipe.fit(site.input).score(site.input)
    assert scores["day"].to_list() == ["1"] * 5
    assert_allclose(scores["p_value"], [0.375] * 4 + [1])


@pytest.mark.parametrize(
    ("value", "kinds"),
    [
        (dt.datetime(2026, 1, 2, 3, 0, 10), [pa.timestamp("ns"), pa.timestamp("ms")]),
        (
            dt.datetime(2026, 1, 2, 3, 0, 0, 500_000, dt.UTC),
            [pa.timestamp("us", "Asia/Shanghai"), pa.timestamp("ms", "UTC")],
        ),
        (0.1, [pa.float32(), pa.float64()]),
        (float(np.float32(0.1)), [pa.float32(), pa.float64()]),
        (2**30, [pa.int64(), pa.float64()]),
        (Decimal(100), [pa.decimal128(9, 2), pa.decimal128(9, 0)]),
    ],
)
def test_a_group_is_the_same_in_a_finer_type(site, value, kinds):
    train, rows = (table(B, g=pa.array([value] * 5, kind)) for kind in kinds)
    assert_allclose(squared(site.against(train, rows, group_by="g")), oracle(B), atol=1e-12)


def test_long_text_among_many_columns_is_streamed(site):
    rows = gaussian(6000, 40)
    notes = [f"{n:08}" * 1000 for n in range(6000)]
    site.write(table(rows, note=notes, tags=[[n] for n in range(6000)]))
    site.write(table(rows + 1), "b.parquet")
    scores = site.result()
    assert scores["note"].to_pylist() == notes + [None] * 6000
    assert scores["tags"][5999].as_py() == [5999]
    assert_allclose(squared(scores), oracle(np.vstack([rows, rows + 1])), rtol=1e-9)
    first = pq.read_metadata(min(site.output.glob("scores/*.parquet")))
    assert first.row_group(0).num_rows < 3000
