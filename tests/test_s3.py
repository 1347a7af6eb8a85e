"""Input and output on moto's S3 server."""

import http.client
import itertools
import json
import socket
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import s3fs

import mahalpipe
from mahalpipe.output.folder import OutputFolder
from mahalpipe.storage import ObjectStore

from services import free_port, s3_server
from support import cli, gaussian, read_scores, snapshot, table

SECRET = "s3cr3t-never-shown"


@pytest.fixture(scope="module")
def port():
    with s3_server(port := free_port()):
        yield port


@pytest.fixture
def bucket(site, port):
    """The site's input, uploaded. Gives the file system, the job's keys and a way to download."""
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "testing", "secret": SECRET}
    fs, name = s3fs.S3FileSystem(use_listings_cache=False, **options), uuid.uuid4().hex
    fs.mkdir(name)
    for day, n_rows in enumerate([100, 80_000, 100]):
        path = site.write(
            table(gaussian(n_rows, seed=day)), f"day={day}/a [1].parquet", row_group_size=30_000
        )
        fs.put_file(str(path), f"{name}/in/day={day}/a [1].parquet")

    def download():
        folder = site.root / uuid.uuid4().hex
        fs.get(f"{name}/out", str(folder), recursive=True)
        return folder

    keys = {
        "input": {"path": f"s3://{name}/in", "storage_options": options},
        "output": {"path": f"s3://{name}/out"},
    }
    return fs, keys, download


def test_s3_gives_the_local_result_reruns_and_keeps_secrets(site, bucket, monkeypatch):
    fs, keys, download = bucket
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
    fs.rm_file(keys["input"]["path"] + "/day=1/a [1].parquet")
    site.refuses("input is gone", **keys)
    assert site.run(force=True, **keys)["rows"]["scored"] == len(read_scores(download())) == 200


def test_csv_and_globs_on_s3(site, bucket):
    fs, keys, download = bucket
    fs.pipe_file(keys["input"]["path"] + "/t.csv", b"x;y\n1,5;2\n2;1\n4;4\n0;3\n")
    site.run(
        input=keys["input"] | {"path": keys["input"]["path"] + "/*.csv"}, output=keys["output"]
    )
    assert read_scores(download())["x"].to_pylist() == [1.5, 2, 4, 0]


def test_mistakes_in_s3_settings_are_named(site, bucket):
    _, keys, _ = bucket
    source = keys["input"]
    site.refuses("s3://absent does not exist", input=source, output="s3://absent/out")
    options = source["storage_options"] | {"endpoint": "x"}
    site.refuses("`storage_options`.*endpoint", input=source | {"storage_options": options})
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
    fs, keys, _ = bucket
    folder = OutputFolder(keys["output"]["path"], keys["input"]["storage_options"])
    with folder.claimed(), pytest.raises(mahalpipe.RunError, match="holds the lock"):
        site.run(**keys)
    holders = [("elsewhere", time.time() - 1), (socket.gethostname(), time.time() + 999)]
    for number, (host, expires) in zip((10, 20), holders, strict=True):
        lease = {"pid": 2**22 + 1, "host": host, "since": "", "expires": expires}
        fs.pipe_file(folder.at(f"_state/lock-{number}"), json.dumps(lease).encode())
        assert site.run(**keys)["rows"]["scored"] == 80_200


def test_transient_errors_are_retried(site, bucket, port):
    _, keys, download = bucket
    requests = itertools.count(1)

    class Flaky(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, reply = 503, [("Content-Length", "0")], b""
            if next(requests) % 25:
                upstream = http.client.HTTPConnection("127.0.0.1", port)
                sent = {name: value for name, value in self.headers.items() if name != "Expect"}
                upstream.request(self.command, self.path, body, sent)
                answer = upstream.getresponse()
                status, headers, reply = answer.status, answer.getheaders(), answer.read()
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        options = keys["input"]["storage_options"] | {
            "endpoint_url": f"http://127.0.0.1:{proxy.server_port}"
        }
        site.run(input=keys["input"] | {"storage_options": options}, output=keys["output"])
        proxy.shutdown()
    assert next(requests) > 50
    assert read_scores(download()) == site.result()
