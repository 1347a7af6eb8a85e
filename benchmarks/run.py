"""Make the data, time mahalpipe and its peers as whole processes, and check that they agree.

    python benchmarks/run.py [--repeats 3] [CASE ...]

The data takes 18 GB under benchmarks/work.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl

from cases import CASES
from datasets import SHAPES, WORK, files_in, made
from timing import COMMAND, OUTPUT, header, job_file, machine, row, timed

PEERS = [sys.executable, Path(__file__).with_name("peers.py")]
PEER_OUTPUT = WORK / "peer-output"
os.environ.pop("PREFECT_API_URL", None)
os.environ |= {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "benchmark",
    "AWS_SECRET_ACCESS_KEY": "benchmark",
    "AWS_DEFAULT_REGION": "us-east-1",
}


@contextmanager
def server(*arguments):
    """`python -m ARGUMENTS` on a free loopback port. Gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryDirectory() as home:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, env=os.environ | {"PREFECT_HOME": home}, **quiet)
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
            process.wait()


@contextmanager
def contenders(case):
    """A function that times us, and one that times the peer."""
    folder = made(case.shape)
    job = job_file(folder, **case.keys)

    def peer():
        return timed(
            [*PEERS, case.peer, folder, PEER_OUTPUT, json.dumps(case.options)], PEER_OUTPUT
        )

    if case.interface == "cli":
        yield lambda: timed([*COMMAND, "run", job]), peer
    elif case.interface == "python":
        yield (
            lambda: timed([sys.executable, "-c", f"import mahalpipe; mahalpipe.run({str(job)!r})"]),
            peer,
        )
    elif case.interface == "flow":
        with server("prefect", "server", "start", "--no-ui") as address:
            environment = {"PREFECT_API_URL": f"{address}/api"}
            yield lambda: timed([*COMMAND, "run", job], environment=environment), peer
    else:
        with server("moto.server") as address:
            yield on_s3(folder, address)


def on_s3(folder, address):
    import s3fs

    fs = s3fs.S3FileSystem(endpoint_url=address, use_listings_cache=False)
    fs.mkdir("bench")
    fs.put(f"{folder}/", "bench/in/", recursive=True)
    options = {"storage_options": {"endpoint_url": address}}
    job = job_file("s3://bench/in", input=options, output={"path": "s3://bench/ours"})
    names = sorted(path.name for path in folder.iterdir())
    settings = {"s3": {"aws_endpoint_url": address, "aws_allow_http": "true"}, "names": names}

    def fetched(command, name, local):
        timing = timed(command, local)
        fs.get(f"bench/{name}", str(local), recursive=True)
        fs.rm(f"bench/{name}", recursive=True)
        return timing

    peer = [*PEERS, "outliers", "s3://bench/in", "s3://bench/peer", json.dumps(settings)]
    return lambda: fetched([*COMMAND, "run", job], "ours", OUTPUT), lambda: fetched(
        peer, "peer", PEER_OUTPUT
    )


def check_agreement(case):
    """MCD's samples differ, and LIBLINEAR's loss is the squared hinge: those get some room."""
    classes = "classify" in case.keys
    names = ["id", "predicted_class"] if classes else ["id", "mahalanobis", "p_value", "is_outlier"]
    ours, theirs = (
        pl.read_parquet(files_in(folder), columns=names)
        for folder in (OUTPUT / "scores", PEER_OUTPUT)
    )
    assert ours["id"].equals(theirs["id"]), case.name
    same = (ours[names[-1]].fill_null(0) == theirs[names[-1]]).mean()
    assert same > (0.99 if case.peer in ("robust", "svm") else 0.99999), (case.name, same)
    if not classes:
        tolerance = 0.05 if case.peer == "robust" else 1e-8
        np.testing.assert_allclose(ours["mahalanobis"], theirs["mahalanobis"], rtol=tolerance)
    if case.peer == "outliers" and case.name != "small":  # where `auto` is the exact law
        np.testing.assert_allclose(ours["p_value"], theirs["p_value"], atol=1e-6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="default: all of them")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    cases = [case for case in CASES if case.name in arguments.cases or not arguments.cases]
    for case in cases:
        made(case.shape)
    os.sync()  # so that no case pays for flushing the data

    print(machine())
    header(
        "Case",
        "Rows x features",
        "Ours",
        "Peer",
        "Faster by",
        "Our peak",
        "Peer's peak",
        "Over floor",
        "Target",
    )
    for case in cases:
        shape, ours, theirs, floors = SHAPES[case.shape], [], [], []
        for file in files_in(made(case.shape)):  # into the page cache
            with file.open("rb") as stream:
                while stream.read(1 << 24):
                    pass
        with contenders(case) as (time_ours, time_peer):
            for _ in range(arguments.repeats):
                if case.target:
                    floors.append(timed([*PEERS, "floor", made(case.shape), OUTPUT]).seconds)
                ours.append(time_ours())
                theirs.append(time_peer())
                if not case.target and sum(each.seconds for each in ours + theirs) > 12:
                    break
        check_agreement(case)
        seconds, peer_seconds = (median(t.seconds for t in each) for each in (ours, theirs))
        peak, peer_peak = (max(t.megabytes for t in each) for each in (ours, theirs))
        target = over_floor = ""
        if case.target:
            met = peer_seconds / seconds >= case.target[0] and peak <= case.target[1]
            target = f"{case.target[0]}x, {case.target[1]:,} MB: {'met' if met else 'missed'}"
            over_floor = f"{seconds / median(floors):.1f}x"
        row(
            case.name,
            f"{shape.rows / 1e6:.3g}M x {shape.features:,}",
            f"{seconds:.2f} s",
            f"{peer_seconds:.2f} s",
            f"{peer_seconds / seconds:.2f}x",
            f"{peak:,.0f} MB",
            f"{peer_peak:,.0f} MB",
            over_floor,
            target,
        )


if __name__ == "__main__":
    main()
