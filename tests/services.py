"""Real servers on loopback, started and stopped by the tests."""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import psutil


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=60, every=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(every)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


@contextmanager
def started(*arguments, port=None, **options):
    """`python -m ARGUMENTS`, or the program whose path comes first, until the block ends."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
    python = [] if isinstance(arguments[0], Path) else [sys.executable, "-m"]
    command = [*python, *map(str, arguments)]
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            if port:
                wait_for(lambda: is_listening(port), 120)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def dask_scheduler(port):
    return started(
        "dask",
        "scheduler",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        port=port,
    )


def dask_worker(address, **options):
    loopback = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    return started("dask", "worker", address, "--nthreads", 1, "--no-nanny", *loopback, **options)


@contextmanager
def s3_server(port, secret="testing-secret"):
    """MinIO where it is installed, and otherwise moto. The key is `testing`."""
    if not (minio := shutil.which("minio")):
        with started("moto.server", "-H", "127.0.0.1", "-p", port, port=port):
            yield
        return
    settings = {"MINIO_ROOT_USER": "testing", "MINIO_ROOT_PASSWORD": secret, "MINIO_UPDATE": "off"}
    settings |= {"MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off"}
    with tempfile.TemporaryDirectory() as folder:
        arguments = ("server", folder, "--address", f"127.0.0.1:{port}")
        with started(Path(minio), *arguments, port=port, env=os.environ | settings):
            yield


class S3:
    """The tests' own way to a server of `s3_server`. A path is a bucket and a key."""

    def __init__(self, port, secret):
        self.client = boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{port}",
            region_name="us-east-1",
            aws_access_key_id="testing",
            aws_secret_access_key=secret,
        )

    def make_bucket(self, name):
        self.client.create_bucket(Bucket=name)

    def write(self, path, data):
        self.client.put_object(Body=data, **_address(path))

    def upload(self, file, path):
        self.write(path, file.read_bytes())

    def delete(self, path):
        self.client.delete_object(**_address(path))

    def download(self, bucket, prefix, folder):
        for found in self.client.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]:
            file = folder / found["Key"].removeprefix(prefix)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self.client.get_object(Bucket=bucket, Key=found["Key"])["Body"].read())


def _address(path):
    bucket, key = path.removeprefix("s3://").split("/", 1)
    return {"Bucket": bucket, "Key": key}


def azure_server(port, account, key):
    loopback = ("--blobHost", "127.0.0.1", "--blobPort", port, "--disableTelemetry")
    options = ("--inMemoryPersistence", "--skipApiVersionCheck", "--silent")
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{account}:{key}"}
    return started(
        Path(shutil.which("azurite-blob")), *loopback, *options, port=port, env=environment
    )


@contextmanager
def proxy(upstream_port, fault):
    """Gives the port of an HTTP proxy. `fault(method, path, headers)` may change the headers, and
    gives None to forward the request, a status to answer instead, or a negative status to forward
    it and lose the answer."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def tunnel(self):
            with socket.create_connection(("127.0.0.1", upstream_port)) as upstream:
                upstream.sendall(self.raw_requestline + bytes(self.headers).replace(b"\n", b"\r\n"))
                other = {upstream: self.connection, self.connection: upstream}
                while data := (end := select.select([*other], [], [])[0][0]).recv(1 << 16):
                    other[end].sendall(data)
            self.close_connection = True

        def log_message(self, *_):
            pass

        def forward(self):
            if self.headers["Upgrade"]:
                return self.tunnel()
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            sent = {name: value for name, value in self.headers.items() if name != "Expect"}
            status = fault(self.command, self.path, sent)
            headers = [("Content-Length", "0")]
            reply = b""
            if (status or 0) <= 0:
                with closing(HTTPConnection("127.0.0.1", upstream_port)) as upstream:
                    upstream.request(self.command, self.path, body, sent)
                    answer = upstream.getresponse()
                    if status is None:
                        status = answer.status
                        reply = answer.read()
                        headers = [
                            h for h in answer.getheaders() if h[0].lower() != "transfer-encoding"
                        ]
                        headers += [("Content-Length", len(reply))] * (
                            answer.getheader("Content-Length") is None
                        )
            self.send_response_only(abs(status))
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_PUT = do_HEAD = do_POST = do_PATCH = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
