"""Delta and Iceberg tables give the rows that deltalake and pyiceberg read."""

import datetime as dt
import json
import shutil
import struct
import sys
import uuid
import zlib
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, QueryBuilder, WriterProperties, write_deltalake
from pyiceberg import manifest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import StaticTable
from pyiceberg.typedef import Record
from pyiceberg.types import DoubleType, LongType, StringType
from pyroaring import BitMap

import mahalpipe
from mahalpipe.formats.files.partitions import partition_values
from mahalpipe.formats.tables import reading
from mahalpipe.sources import units

from services import S3, free_port, s3_server
from support import TEXTBOOK, gaussian, oracle, table, work

SITES = ["a b/%41", None, "NULL", "007"]


def rows(batch, n_rows=40):
    ids = np.arange(n_rows) + 1000 * batch
    sites = pa.array([SITES[n % 4] for n in ids], pa.string())
    return table(gaussian(n_rows, seed=batch), id=ids, site=sites)


def published(site):
    """With the values of the partition folders."""
    found = []
    for path in (site.output / "scores").rglob("*.parquet"):
        folders = partition_values("/".join(path.relative_to(site.output / "scores").parts[:-1]))
        found += [row | folders for row in pq.ParquetFile(path).read().to_pylist()]
    return sorted(found, key=lambda row: row["id"])


def agrees(site, expected, features="xyz", **keys):
    site.summary = site.run(features=list(features), **TEXTBOOK, **keys)
    expected = expected.sort_by("id")
    found = published(site)
    assert [{n: row[n] for n in expected.schema.names} for row in found] == expected.to_pylist()
    values = np.column_stack([expected[name].to_numpy() for name in features]).astype(float)
    squares = [row["mahalanobis"] ** 2 for row in found]
    np.testing.assert_allclose(squares, oracle(values), rtol=1e-6)


def delta_rows(path, **options):
    query = QueryBuilder().register("t", DeltaTable(path, **options))
    return pa.Table.from_pylist(pa.table(query.execute("select * from t").read_all()).to_pylist())


def logged(path, kind):
    files = sorted(Path(path, "_delta_log").glob("*.json"))
    actions = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [action[kind] for action in actions if kind in action]


def commit(path, *actions):
    log = Path(path, "_delta_log")
    (log / f"{len(list(log.glob('*.json'))):020}.json").write_text(
        "\n".join(map(json.dumps, actions))
    )


def framed(positions):
    """A deletion vector, as both formats store it."""
    body = struct.pack("<IQI", 1681511377, 1, 0) + BitMap(positions).serialize()
    return struct.pack(">I", len(body)) + body + struct.pack(">I", zlib.crc32(body))


def delete_by_vector(path, positions):
    """From the file that was added last."""
    add = logged(path, "add")[-1]
    file = Path(path, f"deletion_vector_{uuid.uuid4()}.bin")
    file.write_bytes(b"\x01" + framed(positions))
    vector = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1}
    vector |= {"sizeInBytes": len(framed(positions)) - 8, "cardinality": len(positions)}
    removal = {"path": add["path"], "dataChange": True, "deletionVector": add.get("deletionVector")}
    commit(path, {"remove": removal}, {"add": add | {"deletionVector": vector}})


@pytest.mark.parametrize("partition_by", [None, ["site"]])
def test_delta_through_its_life(site, partition_by):
    for batch in range(3):
        write_deltalake(site.input, rows(batch), partition_by=partition_by, mode="append")
    agrees(site, delta_rows(site.input))
    DeltaTable(site.input).delete("id % 7 = 0 and id < 1000")
    DeltaTable(site.input).update({"x": "x + 1"}, predicate="id > 2020")
    agrees(site, delta_rows(site.input))
    DeltaTable(site.input).optimize.compact()
    DeltaTable(site.input).create_checkpoint()
    agrees(site, delta_rows(site.input))
    facts = {"format": "delta", "path": str(site.input), "version": 5}
    assert json.loads((site.output / "summary.json").read_text())["snapshots"] == {"input": facts}
    assert len(list((site.output / "scores").glob("site=*"))) == (4 if partition_by else 0)
    agrees(site, delta_rows(site.input, version=1), input={"version": 1}, train={"where": "id>=0"})
    site.refuses("version 99", input={"version": 99})


@pytest.mark.parametrize("n_rows", [50, 9000])
def test_deletion_vectors_across_row_groups_and_units(site, monkeypatch, n_rows):
    monkeypatch.setattr(units, "UNIT_ROWS", n_rows * 2 // 3)
    site.input = site.root / "a table"
    write_deltalake(
        site.input,
        rows(0, n_rows).set_column(4, "site", pa.array([SITES[0]] * n_rows)),
        partition_by=["site"],
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=WriterProperties(max_row_group_size=n_rows // 7),
    )
    whole_group = list(range(n_rows // 7, 2 * (n_rows // 7)))
    for last in (n_rows - 3, n_rows - 2):  # the same number of rows, so only their identity differs
        delete_by_vector(site.input, [0, *whole_group, last])
        expected = delta_rows(site.input)
        assert len(expected) == n_rows - len(whole_group) - 2
        agrees(site, expected)
    site.run(**TEXTBOOK, features=list("xyz"))
    assert work(site.run(**TEXTBOOK, features=list("xyz"))) == (0, 0)


@pytest.mark.parametrize("mode", ["name", "id"])
def test_delta_columns_renamed_added_and_dropped(site, mode):
    nested = [[{"a": n, "b": "t"}] if n % 3 else None for n in range(40)]
    data = rows(0).append_column("parts", pa.array(nested)).append_column("old", [["o"] * 40])
    mapped = {"delta.columnMapping.mode": mode}
    write_deltalake(site.input, data, partition_by=["site"], configuration=mapped)
    agrees(site, delta_rows(site.input))
    [metadata] = logged(site.input, "metaData")
    x, y, z, ids, key, parts, old = json.loads(metadata["schemaString"])["fields"]
    x["name"], y["name"], key["name"] = "y", "x", "plant"
    parts["type"]["elementType"]["fields"][0]["name"] = "c"
    old["metadata"] = {"delta.columnMapping.id": 50, "delta.columnMapping.physicalName": "col-50"}
    schema = json.dumps({"type": "struct", "fields": [x, y, z, ids, key, parts, old]})
    metadata["configuration"]["delta.columnMapping.maxColumnId"] = "50"
    changes = {"schemaString": schema, "partitionColumns": ["plant"]}
    commit(site.input, {"metaData": metadata | changes})
    expected = delta_rows(site.input)
    assert expected["old"].null_count == 40
    assert expected.sort_by("id")["y"].to_pylist() == data["x"].to_pylist()
    agrees(site, expected, output={"rescore": "all"})  # as its partition folders are renamed


def test_a_widened_delta_column(site):
    write_deltalake(site.input, rows(0).append_column("n", pa.array(range(40), pa.int16())))
    [metadata] = logged(site.input, "metaData")
    schema = json.loads(metadata["schemaString"])
    change = {"delta.typeChanges": [{"fromType": "short", "toType": "long"}]}
    schema["fields"][-1] |= {"type": "long", "metadata": change}
    features = {"readerFeatures": ["typeWidening"], "writerFeatures": ["typeWidening"]}
    commit(
        site.input,
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"metaData": metadata | {"schemaString": json.dumps(schema)}},
    )
    agrees(site, rows(0).append_column("n", [range(40)]))
    assert site.scores()["n"].type == pa.int64()


def test_an_unknown_delta_feature_is_named(site):
    write_deltalake(site.input, rows(0))
    features = {"readerFeatures": ["timeTwisting"], "writerFeatures": ["timeTwisting"]}
    commit(site.input, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    site.refuses("timeTwisting")


@pytest.mark.parametrize("first", ["all", "new"])
@pytest.mark.parametrize("partition_by", [None, ["site"]])
def test_appends_cost_their_files_and_rewrites_double_nothing(site, partition_by, first):
    def run(rescore="new"):
        summary = site.run(train={"version": 0}, output={"rescore": rescore})
        ids = sorted(delta_rows(site.input)["id"].to_pylist())
        assert [row["id"] for row in published(site)] == ids
        return summary

    write_deltalake(site.input, rows(0), partition_by=partition_by)
    run(first)
    write_deltalake(site.input, rows(1).take([0, 4, 8]), mode="append")
    summary = run()
    assert work(summary) == (0, 1) or first == "all"  # which keeps no hashes of its rows
    assert {name: each["version"] for name, each in summary["snapshots"].items()} == {
        "input": 1,
        "train": 0,
    }
    DeltaTable(site.input).optimize.compact()
    run()
    assert not (site.output / "superseded").exists()
    DeltaTable(site.input).update({"x": "x + 1"})
    run()


def test_rows_that_change_partition_are_not_doubled_and_expired_ones_stay(site):
    def run():
        site.run(output={"rescore": "new"})
        return [row["id"] for row in published(site)]

    write_deltalake(site.input, rows(0), partition_by=["site"])
    ids = run()
    DeltaTable(site.input).update({"site": "'moved'"}, predicate="site = '007'")
    assert run() == ids
    assert len(list((site.output / "superseded").rglob("*.parquet"))) == 1
    DeltaTable(site.input).delete("site = 'moved'")
    write_deltalake(site.input, rows(1), mode="append")
    assert run() == ids + rows(1)["id"].to_pylist()


@pytest.mark.parametrize("write", ["delta", "iceberg"])
@pytest.mark.parametrize("value", [dt.datetime(2026, 1, 2), Decimal("1.50"), dt.date(2026, 1, 2)])
def test_a_partition_value_is_the_group_that_it_is_in_a_column(site, write, value):
    data = table(gaussian(40), k=[value] * 40)
    if write == "delta":
        write_deltalake(site.input, data, partition_by=["k"])
    else:
        created = iceberg(site, data.schema)
        with created.update_spec() as spec:
            spec.add_identity("k")
        created.append(data)
    model = mahalpipe.fit(site.input, features=list("xyz"), group_by=["k"])
    assert model.score(data)["mahalanobis"].null_count == 0


def test_a_commit_during_the_plan_is_not_seen(site, monkeypatch):
    write_deltalake(site.input, rows(0))
    original = reading.delta_snapshot

    def then_append(*arguments):
        snapshot = original(*arguments)
        write_deltalake(site.input, rows(1), mode="append")
        return snapshot

    monkeypatch.setattr(reading, "delta_snapshot", then_append)
    (site.root / "link").symlink_to(site.input)
    summary = site.run(train=site.root / "link", **TEXTBOOK)
    assert summary["rows"] == {"fitted": 40, "scored": 40, "skipped": 0}


def test_lost_partitions_missing_files_and_needless_versions(site):
    write_deltalake(site.input, rows(0), partition_by=["site"])
    site.run()
    DeltaTable(site.input).delete("site = '007'")
    site.refuses("input is gone: site=007")
    shutil.rmtree(site.input / "site=007")
    site.refuses("snapshot, but missing", input={"version": 0})
    plain = site.write(rows(0), folder="plain")
    site.refuses("not a Delta or Iceberg", input={"path": str(plain), "version": 0})


def catalog_for(site, warehouse=None, **options):
    warehouse = warehouse or (site.root / "lake").as_uri()
    catalog = SqlCatalog("c", uri=f"sqlite:///{site.root}/c.db", warehouse=warehouse, **options)
    catalog.create_namespace("db")
    return catalog


def iceberg(site, schema, **options):
    created = catalog_for(site).create_table("db.t", schema, **options)
    site.input = Path(created.location().removeprefix("file://"))
    return created


def test_iceberg_through_its_life(site):
    def batch(number):
        pairs = [[("k", {"a": n})] for n in range(40)]
        kind = pa.map_(pa.string(), pa.struct([("a", pa.int32())]))
        data = rows(number).append_column("tags", pa.array(pairs, kind))
        data = data.append_column("at", pa.array([{"u": 1.5, "v": "t"}, None] * 20))
        return data.set_column(2, "z", data["z"].cast(pa.float32()))

    t = iceberg(site, batch(0).schema)
    with t.update_spec() as spec:
        spec.add_identity("site")
    t.append(batch(0)), t.append(batch(1))
    first = t.current_snapshot().snapshot_id
    t.delete("id < 7")
    t.overwrite(batch(2)[:20], "id > 1030")
    agrees(site, t.scan().to_arrow())
    assert len(list((site.output / "scores").glob("site=*"))) == 4
    with t.update_schema() as schema:
        schema.rename_column("x", "w").rename_column("at.u", "q").delete_column("at.v")
        schema.update_column("z", DoubleType()).add_column(("at", "v"), LongType())
        schema.rename_column("tags.value.a", "b")
    with t.update_schema() as schema:
        schema.add_column("x", StringType())
    agrees(site, t.scan().to_arrow(), "wyz")
    t.overwrite(t.scan().to_arrow())
    agrees(site, t.scan().to_arrow(), "wyz")
    assert site.summary["snapshots"]["input"]["version"] == t.current_snapshot().snapshot_id
    agrees(site, t.scan(snapshot_id=first).to_arrow(), input={"version": first})
    site.refuses(f"no snapshot 5.*{first}", input={"version": 5})


def test_iceberg_partitions_that_evolve_and_a_table_that_moves(site):
    def batch(number):
        return rows(number).append_column("day", [[dt.date(2026, 3, 1 + number)] * 40])

    t = iceberg(site, batch(0).schema)
    with t.update_spec() as spec:
        spec.add_identity("day").add_identity("site")
    t.append(batch(0))
    with t.update_spec() as spec:
        spec.remove_field("site")
    t.append(batch(1))
    expected = t.scan().to_arrow()
    site.input = site.input.rename(site.root / "moved")
    agrees(site, expected.set_column(5, "day", expected["day"].cast(pa.string())))
    assert sorted(path.name for path in (site.output / "scores").glob("day=*")) == [
        "day=2026-03-01",
        "day=2026-03-02",
    ]
    window = {"partition": "day", "last": 1}
    summary = site.run(train={"window": window}, group_by=["site"], **TEXTBOOK)
    assert summary["training"]["rows_read"] == 40


def test_iceberg_files_added_without_field_ids(site):
    t = iceberg(site, rows(0).schema)
    t.add_files([site.write(rows(0), folder="elsewhere").as_uri()])
    with t.update_schema() as schema:
        schema.rename_column("x", "w")
    agrees(site, t.scan().to_arrow(), "wyz")


def test_an_iceberg_default_fills_older_files(site):
    t = iceberg(site, rows(0).schema)
    t.append(rows(0))
    with t.update_schema() as schema:
        schema.add_column("shift", LongType(), default_value=7)
    t.append(rows(1).append_column("shift", [[8] * 40]))
    assert set(t.scan().to_arrow()["shift"].to_pylist()) == {7, 8}
    agrees(site, t.scan().to_arrow())


def add_deletes(t, path, content, file_format=manifest.FileFormat.PARQUET):
    """pyiceberg writes no delete files, so a manifest of them joins the current snapshot."""

    class Deletes(manifest.ManifestWriterV2):
        def content(self):
            return manifest.ManifestContent.DELETES

    current = t.current_snapshot()
    file = manifest.DataFile.from_args(
        content=content,
        file_path=path.as_uri(),
        file_format=file_format,
        partition=Record(),
        record_count=1,
        file_size_in_bytes=path.stat().st_size,
    )
    output = t.io.new_output(f"{t.location()}/metadata/{uuid.uuid4()}.avro")
    with Deletes(t.spec(), t.schema(), output, current.snapshot_id, "deflate") as writer:
        status = manifest.ManifestEntryStatus.ADDED
        writer.add_entry(
            manifest.ManifestEntry.from_args(
                status=status, snapshot_id=current.snapshot_id, data_file=file
            )
        )
    manifests = [*current.manifests(t.io), writer.to_manifest_file()]
    Path(current.manifest_list.removeprefix("file://")).unlink()
    target = t.io.new_output(current.manifest_list)
    with manifest.write_manifest_list(
        2, target, current.snapshot_id, None, current.sequence_number, "deflate"
    ) as writer:
        writer.add_manifests(manifests)


def test_iceberg_position_deletes_vectors_and_equality_deletes(site):
    t = iceberg(site, rows(0).schema)
    t.append(rows(0)), t.append(rows(1))
    a, b = (task.file.file_path for task in t.scan().plan_files())
    site.run()
    for name, targets, positions in [("1", [a, a, b], [0, 39, 5]), ("2", [a, a], [0, 8])]:
        path = site.write(pa.table({"file_path": targets, "pos": positions}), name, "deletes")
        add_deletes(t, path, manifest.DataFileContent.POSITION_DELETES)
    blob = framed([5, 6, 30])
    about = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": 1, "sequence-number": 1}
    about |= {"offset": 4, "length": len(blob), "properties": {"referenced-data-file": b}}
    footer = json.dumps({"blobs": [about]}).encode()
    puffin = b"PFA1" + blob + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1"
    vector = site.write(puffin, "3", "deletes")
    add_deletes(t, vector, manifest.DataFileContent.POSITION_DELETES, manifest.FileFormat.PUFFIN)
    expected = StaticTable.from_metadata(t.metadata_location).scan().to_arrow()
    assert len(expected) == 74
    agrees(site, expected)
    add_deletes(t, path, manifest.DataFileContent.EQUALITY_DELETES)
    site.refuses("equality deletes")


def test_rival_iceberg_metadata_is_refused_until_one_is_named(site):
    t = iceberg(site, rows(0).schema)
    site.refuses("has no rows")
    t.append(rows(0))
    current = Path(t.metadata_location.removeprefix("file://"))
    shutil.copy(current, current.with_name(f"00001-{uuid.uuid4()}.metadata.json"))
    site.refuses("failed commit")
    agrees(site, t.scan().to_arrow(), input=current)
    t.append(rows(1))  # which settles it
    agrees(site, t.scan().to_arrow())
    t.catalog.drop_table("db.t")
    t.catalog.create_table("db.t", rows(0).schema).append(rows(2))
    site.refuses("dropped table")


@pytest.mark.parametrize(("module", "extra"), [("deltalake", "delta"), ("pyiceberg", "iceberg")])
def test_a_missing_extra_is_named(site, monkeypatch, module, extra):
    site.write("{}", "_delta_log/0.json" if extra == "delta" else "metadata/v1.metadata.json")
    monkeypatch.setitem(sys.modules, module, None)
    site.refuses(rf"pip install 'mahalpipe\[{extra}\]'")


def test_tables_on_s3(site):
    secret = "testing-secret"
    with s3_server(port := free_port(), secret):
        endpoint = f"http://127.0.0.1:{port}"
        options = {"client_kwargs": {"endpoint_url": endpoint}, "key": "testing", "secret": secret}
        s3 = S3(port, secret)
        s3.make_bucket("lake")
        write_deltalake(site.input, rows(0), partition_by=["site"])
        DeltaTable(site.input).delete("id < 5")
        for path in filter(Path.is_file, site.input.rglob("*")):
            s3.upload(path, f"lake/d/{path.relative_to(site.input)}")
        source = {"path": "s3://lake/d", "storage_options": options}
        agrees(site, delta_rows(site.input), input=source)

        access = {"s3.endpoint": endpoint, "s3.region": "us-east-1"}
        access |= {"s3.access-key-id": "testing", "s3.secret-access-key": secret}
        t = catalog_for(site, "s3://lake/w", **access).create_table("db.t", rows(0).schema)
        t.append(rows(1)), t.delete("id < 1005")
        for path in (t.location(), t.metadata_location):
            agrees(site, t.scan().to_arrow(), input=source | {"path": path}, force=True)
