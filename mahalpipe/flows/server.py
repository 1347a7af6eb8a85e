"""A Prefect server of our own, on loopback, for as long as `serve` runs."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException

from prefect.settings import get_current_settings

from mahalpipe.errors import RunError

_HOST = "127.0.0.1"
_START_SECONDS = 180
_LEASE_STORAGE = "prefect.server.concurrency.lease_storage.filesystem"
# Runs Prefect's command line until its standard input closes, which even SIGKILL of `serve` does.
_UNTIL_ORPHANED = """
import os, runpy, signal, sys, threading
threading.Thread(
    target=lambda: (os.read(0, 1), os.killpg(0, signal.SIGKILL)), daemon=True
).start()
runpy.run_module("prefect", run_name="__main__", alter_sys=True)
"""


@contextmanager
def local_server() -> Iterator[str]:
    """Gives the server's address. Its data and its log are in Prefect's home folder."""
    settings = get_current_settings()
    port = _free_port(settings.server.api.port)
    address = f"http://{_HOST}:{port}"
    environment = {
        # A lease that lives in memory is lost on a restart, which cancels the run that held it.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": _LEASE_STORAGE,
        **os.environ,
        "PREFECT_API_URL": f"{address}/api",
    }
    settings.home.mkdir(parents=True, exist_ok=True)
    log_path = settings.home / "mahalpipe-server.log"
    with log_path.open("wb") as log:
        server = subprocess.Popen(
            [
                sys.executable,
                "-c",
                _UNTIL_ORPHANED,
                "server",
                "start",
                "--host",
                _HOST,
                "--port",
                str(port),
            ],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C must not stop it before the deployments are paused
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_healthy(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RunError(f"The Prefect server did not start. See {log_path}.")
            time.sleep(0.25)
        yield address
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(4)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.communicate()


def _free_port(preferred: int) -> int:
    with socket.socket() as probe:
        try:
            probe.bind((_HOST, preferred))
        except OSError:
            probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])


def _is_healthy(port: int) -> bool:
    connection = HTTPConnection(_HOST, port, timeout=2)
    try:
        connection.request("GET", "/api/health")
        return connection.getresponse().status == 200
    except OSError, HTTPException:
        return False
    finally:
        connection.close()
