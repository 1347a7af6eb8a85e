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
PATIENCE = 40  # seconds, after which a case is not repeated
os.environ.pop("PREFECT_API_URL", None)
os.environ |= {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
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
    else:
        with server("prefect", "server", "start", "--no-ui") as address:
            environment = {"PREFECT_API_URL": f"{address}/api"}
            yield lambda: timed([*COMMAND, "run", job], environment=environment), peer


def check_agreement(case):
    """Only the same statistics can agree. The peers' p-values are chi-square, where ours may be
    empirical, and they fit on complete rows, on other samples or with another loss."""
    classes = "classify" in case.keys
    names = ["id"] + ["predicted_class" if classes else "mahalanobis"] * (case.peer != "forest")
    ours, theirs = (
        pl.read_parquet(files_in(folder), columns=names).sort("id")
        for folder in (OUTPUT / "scores", PEER_OUTPUT)
    )
    assert ours["id"].equals(theirs["id"]), case.name
    if classes:
        same = (ours["predicted_class"] == theirs["predicted_class"]).mean()
        assert same > (0.99 if case.peer == "svm" else 0.99999), (case.name, same)
    elif case.peer != "forest":
        distances = (ours["mahalanobis"].to_numpy(), theirs["mahalanobis"].to_numpy())
        np.testing.assert_allclose(*distances, rtol=0.05)
        if case.peer != "robust" and "nulls" not in case.options:
            # We shrink the rare group with under ten rows a feature, and the peer does not.
            shrunk = 1e-4 if case.shape == "many_groups" else 0
            assert 1 - np.isclose(*distances, rtol=1e-8, atol=0).mean() <= shrunk, case.name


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
    header("Job", "Rows x features", "Ours", "Peer", "Faster by", "Our peak", "Peer's peak")
    for case in cases:
        shape = SHAPES[case.shape]
        ours = []
        theirs = []
        for file in files_in(made(case.shape)):  # into the page cache
            file.read_bytes()
        with contenders(case) as (time_ours, time_peer):
            for _ in range(arguments.repeats):
                ours.append(time_ours())
                theirs.append(time_peer())
                if sum(each.seconds for each in ours + theirs) > PATIENCE:
                    break
        check_agreement(case)
        seconds, peer_seconds = (median(t.seconds for t in each) for each in (ours, theirs))
        row(
            case.name,
            f"{shape.rows / 1e6:.3g}M x {shape.features:,}",
            f"{seconds:.2f} s",
            f"{peer_seconds:.2f} s",
            f"{peer_seconds / seconds:.1f}x",
            *(f"{max(t.megabytes for t in each):,.0f} MB" for each in (ours, theirs)),
        )


if __name__ == "__main__":
    main()
