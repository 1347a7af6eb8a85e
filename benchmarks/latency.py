"""Start-up, reruns, the report, and tables in memory: python benchmarks/latency.py"""

import time
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn.covariance import EmpiricalCovariance

import mahalpipe

from datasets import made
from timing import COMMAND, OUTPUT, header, job_file, machine, row, timed

DIAMONDS = Path(__file__).resolve().parents[1] / "configs/diamonds.yaml"


def command_seconds(*arguments, **options):
    return median(timed([*COMMAND, *arguments], **options).seconds for _ in range(5))


def commands():
    header("Command", "Time")
    row("`--help`", f"{command_seconds('--help'):.2f} s")
    for report in ("false", "true"):
        seconds = command_seconds(
            "run", DIAMONDS, "--set", f"output={OUTPUT}", "--set", f"output.report={report}"
        )
        row(f"diamonds, `report: {report}`", f"{seconds:.2f} s")

    for shape, layout in {"crumbs": "files", "folders": "partition folders"}.items():
        timed([*COMMAND, "run", job := job_file(made(shape))])
        row(f"Unchanged rerun, 4,000 {layout}", f"{command_seconds('run', job, fresh=None):.2f} s")


def side_by_side(name, ours, theirs, repeats):
    times = {ours: [], theirs: []}
    np.testing.assert_allclose(ours(), theirs(), rtol=1e-9)
    for _ in range(repeats):
        for call, spent in times.items():
            time.sleep(0.2 * (repeats < 100))  # lets the other's BLAS threads stop spinning
            start = time.perf_counter()
            call()
            spent.append(time.perf_counter() - start)
    first, second = map(median, times.values())
    row(name, f"{1000 * first:.3g} ms", f"{1000 * second:,.4g} ms", f"{second / first:.1f}x")


def in_memory():
    header("In memory", "Ours", "Peer", "Faster by")
    rng = np.random.default_rng(5)
    for n_rows, repeats in ((1_000_000, 7), (1_000, 300)):
        array = rng.normal(size=(n_rows, 16)) @ rng.normal(size=(16, 16))
        for kind, data in {"NumPy": array, "pandas": pd.DataFrame(array).add_prefix("x")}.items():
            side_by_side(
                f"`fit` and `score`, {n_rows:,} x 16, {kind}",
                lambda data=data: mahalpipe.fit(data).score(data)["mahalanobis"].to_numpy(),
                lambda data=data, n=n_rows: np.sqrt(
                    EmpiricalCovariance().fit(data).mahalanobis(data) * ((n - 1) / n)
                ),
                repeats,
            )
    first, second = rng.normal(size=(2, 2_000, 64))
    second[:100] = first[:100] + 1e-9 * second[:100]
    precision = np.linalg.inv(np.cov(first.T))
    side_by_side(
        "`distance`, 2,000 x 2,000 x 64",
        lambda: mahalpipe.distance(first, second, precision=precision),
        lambda: cdist(first, second, "mahalanobis", VI=precision),
        1,
    )


if __name__ == "__main__":
    print(machine())
    in_memory()
    commands()
