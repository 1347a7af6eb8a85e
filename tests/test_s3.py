"""Input and output on object stores."""

import base64
import itertools
import json
import re
import shutil
import socket
import time
import uuid
from contextlib import contextmanager

import pytest
from azure.storage.blob import BlobServiceClient

import mahalpipe
from mahalpipe.errors import InputChangedError
from mahalpipe.output import lock
from mahalpipe.output.folder import OutputFolder
from mahalpipe.storage import ObjectStore, ranges

from services import S3, azure_server, free_port, proxy, s3_server
from support import cli, gaussian, read_scores, snapshot, table

SECRET = "s3cr3t-never-shown"


@pytest.fixture(scope="module")
def port():
    with s3_server(port := free_port(), SECRET):
        yield port


@pytest.fixture
def bucket(site, port):
    """The site's input, uploaded. Gives a client, the job's keys and a way to download."""
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "testing", "secret": SECRET}
    s3 = S3(port, SECRET)
    name = uuid.uuid4().hex
    s3.make_bucket(name)
    for day, n_rows in enumerate([100, 80_000, 100]):
        path = site.write(
            table(gaussian(n_rows, seed=day)), f"day={day}/a [1].parquet", row_group_size=30_000
        )
        s3.upload(path, f"{name}/in/day={day}/a [1].parquet")

    def download():
        folder = site.root / uuid.uuid4().hex
        s3.download(name, "out/", folder)
        return folder

    keys = {
        "input": {"path": f"s3://{name}/in", "storage_options": options},
        "output": {"path": f"s3://{name}/out"},
    }
    return s3, keys, download


def test_s3_gives_the_local_result_reruns_and_keeps_secrets(site, bucket, monkeypatch):
    s3, keys, download = bucket
    monkeypatch.setenv("THE_SECRET", SECRET)
    options = keys["input"]["storage_options"] | {"secret": "${THE_SECRET}"}
    job = site.job_file(
        input=keys["input"] | {"storage_options": options}, output=keys["output"] | {"report": True}
    )
    result = cli("run", job, "--json", "--verbose")
    assert result.returncode == 0, result.stderr
    copy = download()
    assert read_scores(copy) == site.result()
    assert (copy / "scores/_SUCCESS").exists()
    assert SECRET not in result.stdout + result.stderr + repr(mahalpipe.load_job(job)) + str(
        snapshot(copy)
    )

    assert site.run(**keys)["files"]["scored"] == 0
    s3.delete(keys["input"]["path"] + "/day=1/a [1].parquet")
    site.refuses("input is gone", **keys)
    assert site.run(force=True, **keys)["rows"]["scored"] == len(read_scores(download())) == 200


def test_csv_and_globs_on_s3(site, bucket):
    s3, keys, download = bucket
    s3.write(keys["input"]["path"] + "/t.csv", b"x;y\n1,5;2\n2;1\n4;4\n0;3\n")
    site.run(
        input=keys["input"] | {"path": keys["input"]["path"] + "/*.csv"}, output=keys["output"]
    )
    assert read_scores(download())["x"].to_pylist() == [1.5, 2, 4, 0]


def test_a_line_end_after_a_key_is_harmless_or_named(site, bucket, monkeypatch):
    source = bucket[1]["input"]
    options = source["storage_options"] | {"key": "testing\r\n"}
    assert site.run(input=source | {"storage_options": options})["rows"]["scored"] == 80_200
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token\n")
    site.refuses("AWS_SESSION_TOKEN.*line break", input=source)


@pytest.mark.skipif(not shutil.which("minio"), reason="moto takes any credentials")
def test_a_wrong_secret_is_the_users_error_in_one_line(site, bucket):
    source = bucket[1]["input"]
    wrong = source | {"storage_options": source["storage_options"] | {"secret": "mistaken"}}
    site.refuses("^[^<]*SignatureDoesNotMatch[^<]*`storage_options`", input=wrong)


def test_an_object_that_is_replaced_after_the_listing_is_not_read(site, bucket):
    s3, keys, _ = bucket
    store = ObjectStore(keys["input"]["storage_options"])
    url = keys["input"]["path"] + "/day=0/a [1].parquet"
    listed = store.stat(url)
    s3.upload(site.write(gaussian(200, seed=9), folder="other"), url.removeprefix("s3://"))
    with pytest.raises(InputChangedError):
        store.open_version(url, listed).read()


def test_mistakes_in_s3_settings_are_named(site, bucket):
    _, keys, _ = bucket
    source = keys["input"]
    site.refuses("s3://absent does not exist", input=source, output="s3://absent/out")
    for name in ("endpoint", "regoin"):
        options = source["storage_options"] | {name: "x"}
        site.refuses(f"`storage_options`.*{name}", input=source | {"storage_options": options})
    doubled = source | {"path": source["path"].replace("/in", "//in//")}
    assert site.run(input=doubled)["rows"]["scored"] == 80_200


@pytest.mark.parametrize("typed", ["storage_options: {key: a, secret:%s}", "secret:%s"])
def test_a_secret_typed_without_its_space_is_not_quoted(site, typed):
    job = site.root / "job.yaml"
    job.write_text(f"input: {{path: s3://b/in, {typed % SECRET}}}\nfeatures: x\noutput: out")
    with pytest.raises(mahalpipe.JobError, match=r"line 1.*space after") as failure:
        mahalpipe.load_job(job)
    assert SECRET not in str(failure.value)


def test_an_interrupted_commit_on_s3_is_finished(site, bucket, monkeypatch):
    _, keys, download = bucket
    move, calls = ObjectStore.move, itertools.count()
    with monkeypatch.context() as patch, pytest.raises(mahalpipe.RunError) as failure:
        patch.setattr(ObjectStore, "move", lambda *a: move(*a) if next(calls) < 2 else int(SECRET))
        site.run(**keys)
    assert SECRET not in str(failure.value) and "***" in str(failure.value)
    assert not (download() / "scores/_SUCCESS").exists()
    assert site.run(**keys)["files"]["scored"] == 0
    assert read_scores(download()) == site.result()


def test_the_lease_excludes_a_live_run_but_not_a_dead_one(site, bucket):
    s3, keys, _ = bucket
    folder = OutputFolder(keys["output"]["path"], keys["input"]["storage_options"])
    with folder.claimed(), pytest.raises(mahalpipe.RunError, match="holds the lock"):
        site.run(**keys)

    def hold(number, space, expires):
        lease = {"pid": 2**22 + 1, "host": socket.gethostname(), "since": "", "expires": expires}
        data = json.dumps(lease | {"processes": space}).encode()
        s3.write(folder.at(f"_state/lock-{number}"), data)

    holders = [("elsewhere", time.time() - 1), (lock._process_space(), time.time() + 999)]
    for number, (space, expires) in zip((10, 20), holders, strict=True):
        hold(number, space, expires)
        assert site.run(**keys)["rows"]["scored"] == 80_200
    hold(30, "another container of this name", time.time() + 999)
    with pytest.raises(mahalpipe.RunError, match=f"process {2**22 + 1} on {socket.gethostname()}"):
        site.run(**keys)


@contextmanager
def through(port, keys, fault):
    """The job's keys, with a proxy before the store."""
    with proxy(port, fault) as proxied:
        options = keys["input"]["storage_options"] | {"endpoint_url": f"http://127.0.0.1:{proxied}"}
        yield keys | {"input": keys["input"] | {"storage_options": options}}


def test_transient_errors_are_retried(site, bucket, port):
    _, keys, download = bucket
    requests = itertools.count(1)
    with through(port, keys, lambda *_: None if next(requests) % 15 else 503) as keys:
        site.run(**keys)
    assert next(requests) > 45
    assert read_scores(download()) == site.result()


@pytest.mark.parametrize("status", [-503, 409], ids=["a lost answer", "a conflict"])
def test_the_lock_is_won_through_a_failed_write(site, bucket, port, status):
    faults = [status]

    def fault(method, path, _):
        return faults.pop() if faults and method == "PUT" and "lock-" in path else None

    with through(port, bucket[1], fault) as keys:
        assert site.run(**keys)["rows"]["scored"] == 80_200
    assert not faults


def test_a_store_that_ignores_the_condition_is_refused(site, bucket, monkeypatch):
    monkeypatch.setattr(ObjectStore, "create", lambda *given: not ObjectStore.write(*given))
    site.refuses("ignores conditional writes", **bucket[1])


@pytest.mark.parametrize("spooled", [True, False])
def test_each_byte_is_fetched_once_where_there_is_room(site, bucket, port, monkeypatch, spooled):
    s3, keys, download = bucket
    path = site.write(table(gaussian(500_000)), "day=1/a [1].parquet", row_group_size=100_000)
    s3.upload(path, keys["input"]["path"] + "/day=1/a [1].parquet")
    if not spooled:
        monkeypatch.setattr(ranges._Spool, "reserve", lambda *_: None)
    fetched = []

    def count(method, target, headers):
        if method == "GET" and "/in/" in target:
            first, last = map(
                int, re.findall(r"\d+", {k.lower(): v for k, v in headers.items()}["range"])
            )
            fetched.append(last - first)

    with through(port, keys, count) as keys:
        site.run(**keys)
    assert (sum(fetched) < 1.05 * path.stat().st_size) == spooled
    assert read_scores(download()) == site.result()


def test_rights_to_the_jobs_prefixes_are_enough(site, bucket, port):
    if not shutil.which("minio"):
        pytest.skip("only MinIO enforces policies")
    s3, keys, _ = bucket
    name = keys["input"]["path"].split("/")[2]
    rights = [
        {"Action": ["s3:GetObject"], "Resource": [f"arn:aws:s3:::{name}/in/*"]},
        {
            "Action": ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"],
            "Resource": [f"arn:aws:s3:::{name}/out/*"],
        },
        {
            "Action": ["s3:ListBucket"],
            "Resource": [f"arn:aws:s3:::{name}"],
            "Condition": {"StringLike": {"s3:prefix": ["in/*", "out/*"]}},
        },
    ]
    statements = [each | {"Effect": "Allow", "Principal": {"AWS": ["*"]}} for each in rights]
    policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
    s3.client.put_bucket_policy(Bucket=name, Policy=policy)
    options = {"anon": True, "client_kwargs": {"endpoint_url": f"http://127.0.0.1:{port}"}}
    keys["input"]["storage_options"] = options
    assert site.run(**keys)["rows"]["scored"] == 80_200
    assert site.run(**keys)["files"]["scored"] == 0


def test_a_profile_gives_the_credentials(site, bucket, monkeypatch):
    _, keys, _ = bucket
    text = f"[plant]\naws_access_key_id = testing\naws_secret_access_key = {SECRET}\n"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(site.write(text, "credentials", "aws")))
    endpoint = keys["input"]["storage_options"]["endpoint_url"]
    keys["input"]["storage_options"] = {"endpoint_url": endpoint, "profile": "plant"}
    assert site.run(**keys)["rows"]["scored"] == 80_200


def test_azure_gives_the_local_result(site):
    if not shutil.which("azurite-blob"):
        pytest.skip("Azurite is not installed")
    account = {"account_name": "plant", "account_key": base64.b64encode(SECRET.encode()).decode()}
    with azure_server(port := free_port(), *account.values()):
        endpoint = f"http://127.0.0.1:{port}/plant"
        container = BlobServiceClient(endpoint, account).create_container("lake")
        for day in range(2):
            path = site.write(gaussian(100_000 + 100_000 * day, seed=day), f"day={day}/a.parquet")
            container.upload_blob(f"in/day={day}/a.parquet", path.read_bytes())
        source = {"path": "az://lake/in", "storage_options": account | {"endpoint": endpoint}}
        keys = {"input": source, "output": "az://lake/out"}
        site.run(**keys)
        assert site.run(**keys)["files"]["scored"] == 0
        folder = OutputFolder("az://lake/out", source["storage_options"])
        with folder.claimed(), pytest.raises(mahalpipe.RunError, match="holds the lock"):
            site.run(**keys)
        site.run(force=True, **keys)
        for name in container.list_blob_names(name_starts_with="out/scores"):
            site.write(container.download_blob(name).readall(), name, "copy")
    assert read_scores(site.root / "copy/out") == site.result()
