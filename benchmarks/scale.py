"""How time and memory grow: python benchmarks/scale.py [growth] [files] [huge]

`huge` writes 32 GB under benchmarks/work, and removes it afterwards.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq

import mahalpipe

from datasets import TALL, WORK, Shape, file_table, made, parameters, write_file
from timing import COMMAND, OUTPUT, header, job_file, machine, row, timed

METHODS = {
    "Defaults": {},
    "`time`": {"time": "id"},
    "`mcd`": {"model": {"estimator": "mcd"}},
    "`mixture`": {"model": {"estimator": "mixture"}},
    "8 classes": {"classify": {"label": "label"}},
}


def projected(job):
    return (
        json.loads(subprocess.check_output([*COMMAND, "check", job, "--json"]))[
            "projected_memory_bytes"
        ]
        / 1e6
    )


def growth():
    header("Method", "1.6M rows", "16M rows", "Time ratio", "Memory ratio", "`check` projects")
    for name, keys in METHODS.items():
        small, large = (
            timed([*COMMAND, "run", job_file(made(shape), **keys)]) for shape in ("tenth", "tall")
        )
        shown = (f"{each.seconds:.1f} s, {each.megabytes:.0f} MB" for each in (small, large))
        ratios = (
            f"{large.seconds / small.seconds:.1f}",
            f"{large.megabytes / small.megabytes:.2f}",
        )
        row(name, *shown, *ratios, f"{projected(job_file(made('tall'), **keys)):.0f} MB")


def files():
    """The worst case for the driver: a folder, and so a unit, per file."""
    from mahalpipe.engine.graph import build_graph
    from mahalpipe.pipeline import stages

    root = WORK / "many-files"
    for day in range(0 if root.exists() else 1000):
        pq.write_table(file_table(Shape(1, 50, 4), day), seed := WORK / f"seed-{day}.parquet")
        for site in range(100):
            (folder := root / f"day={day}/site={site}").mkdir(parents=True)
            os.link(seed, folder / "0.parquet")
        seed.unlink()
    job = job_file(root)
    planning = timed([*COMMAND, "check", job])
    loaded = mahalpipe.load_job(job)
    with stages.workspace_for(loaded) as workspace:
        units = stages.plan(loaded, "run", True, workspace).input.units
    start = time.perf_counter()
    graph = build_graph(units, [unit.n_rows for unit in units], len, max)
    from dask.order import order

    order(graph.tasks)
    seconds = time.perf_counter() - start
    header("100,000 files in as many folders", "Measured")
    row("List, read footers and plan", f"{planning.seconds:.1f} s, {planning.megabytes:.0f} MB")
    row(
        "One pass's graph",
        f"{len(graph.tasks):,} tasks, {len(pickle.dumps(graph.tasks)) / 1e6:.0f} MB pickled",
    )
    row("Build and order that graph", f"{seconds:.1f} s")


def huge():
    shape, folder = replace(TALL, files=230, classes=1, seed=90), WORK / "huge"
    folder.mkdir(parents=True)
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda number: write_file(shape, number, folder), range(shape.files)))
        size = sum(file.stat().st_size for file in folder.iterdir())
        in_order = timed([*COMMAND, "run", job_file(folder, time="id")])
        found = timed([*COMMAND, "run", job_file(folder)])
        model, summary = mahalpipe.load(OUTPUT), json.loads((OUTPUT / "summary.json").read_text())
        written = sum(pq.read_metadata(file).num_rows for file in OUTPUT.glob("scores/*.parquet"))
    finally:
        shutil.rmtree(folder)
        shutil.rmtree(OUTPUT, ignore_errors=True)

    mixing, means = parameters(shape)
    truth, n = mixing @ mixing.T, shape.rows
    variance = np.diag(truth)
    errors = {
        "mean": (model.mean - means[:, 0]) / np.sqrt(variance / n),
        "covariance": (model.covariance - truth)
        / np.sqrt((np.outer(variance, variance) + truth**2) / n),
        "outlier rate": (summary["outlier_rate"] - 0.01) / np.sqrt(0.01 * 0.99 / n),
    }
    assert written == n and all(np.abs(each).max() < 4.5 for each in errors.values()), errors
    header(f"{size / 1e9:.0f} GB, {n / 1e6:.0f}M x {shape.features}", "Measured")
    for name, each in {"Defaults": found, "With `time`": in_order}.items():
        row(name, f"{each.seconds:.0f} s, {each.megabytes:.0f} MB")
    row("Outliers at alpha 0.01", f"{summary['outlier_rate']:.4%}")
    row(
        "Largest error, in standard errors",
        ", ".join(f"{k} {np.abs(v).max():.1f}" for k, v in errors.items()),
    )


if __name__ == "__main__":
    print(machine())
    for part in sys.argv[1:] or ["growth", "files"]:
        {"growth": growth, "files": files, "huge": huge}[part]()
