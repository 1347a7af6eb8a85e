"""Real servers on loopback, started and stopped by the tests."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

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
    """`python -m ARGUMENTS`, until the block ends."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
    command = [sys.executable, "-m", *map(str, arguments)]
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


def s3_server(port):
    return started("moto.server", "-H", "127.0.0.1", "-p", port, port=port)
