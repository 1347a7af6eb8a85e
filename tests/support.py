"""Builds inputs, runs jobs and reads results, as a user would."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import mahalpipe

ROOT = Path(__file__).parents[1]
REFERENCE_DATA = Path(os.environ.get("MAHALPIPE_REFERENCE_DATA", ROOT.parent / "shared" / "data"))
TEXTBOOK = {"model": {"estimator": "sample"}, "outliers": {"missing": "skip"}}
COMMAND = [sys.executable, "-m", "mahalpipe"]

# Mean zero and identity covariance; squared distances 2, 2, 2, 2, 0.
B = np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1], [0, 0]])
B_SQUARED = [2, 2, 2, 2, 0]


def reference(name):
    """A published data set that is not ours to ship."""
    if not (REFERENCE_DATA / name).exists():
        pytest.skip(f"the reference data set {name} is absent; set MAHALPIPE_REFERENCE_DATA")
    return REFERENCE_DATA / name


def table(rows, names=None, **others):
    rows = np.asarray(rows)
    names = names or ("xyz" if rows.shape[1] <= 3 else [f"x{j}" for j in range(rows.shape[1])])
    return pa.table({**dict(zip(names, rows.T, strict=False)), **others})


def gaussian(n_rows, n_features=3, seed=0):
    """Correlated, and with the same distribution for every seed."""
    mixing = (
        np.eye(n_features)
        + np.random.default_rng(99).normal(size=(n_features,) * 2) / 2 / n_features**0.5
    )
    return np.random.default_rng(seed).normal(size=(n_rows, n_features)) @ mixing + 10


def oracle(train, rows=None):
    """Squared distances, by the textbook."""
    centred = (train if rows is None else rows) - train.mean(axis=0)
    return np.einsum(
        "ij,ji->i", centred, np.linalg.solve(np.atleast_2d(np.cov(train.T)), centred.T)
    )


def column(result, name):
    return result[name].to_numpy()


def squared(result):
    return column(result, "mahalanobis") ** 2


def read_scores(output):
    files = sorted((Path(output) / "scores").rglob("*.parquet"), key=str)
    return pa.concat_tables(pq.ParquetFile(file).read().replace_schema_metadata() for file in files)


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path): (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def cli(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


class Site:
    """A folder with an input `in`, an output `out`, and a job between them."""

    def __init__(self, root):
        self.root, self.input, self.output = root, root / "in", root / "out"
        self.defaults = {}

    def write(self, data, name="a.parquet", folder="in", **options):
        path = self.root / folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(data, str | bytes):
            path.write_bytes(data.encode() if isinstance(data, str) else data)
        else:
            pq.write_table(data if isinstance(data, pa.Table) else table(data), path, **options)
        return path

    def split(self, data, n_files, **options):
        for place, rows in enumerate(np.array_split(np.arange(len(data)), n_files)):
            self.write(data.take(rows), f"part-{place:03}.parquet", **options)

    def job(self, **keys):
        job = {"features": ["[xyz]*"], **keys}
        for key, defaults in {
            **self.defaults,
            "input": {"path": str(self.input)},
            "output": {"path": str(self.output), "report": False},
        }.items():
            given = job.get(key, {})
            job[key] = defaults | (given if isinstance(given, dict) else {"path": str(given)})
        return {key: value for key, value in job.items() if value is not None}

    def job_file(self, name="job.yaml", **keys):
        (self.root / name).write_text(yaml.safe_dump(self.job(**keys), allow_unicode=True))
        return self.root / name

    def run(self, force=False, **keys):
        return mahalpipe.run(self.job(**keys), force=force)

    def scores(self):
        return read_scores(self.output)

    def result(self, data=None, **keys):
        if data is not None:
            self.write(data)
        self.summary = self.run(**keys)
        return self.scores()

    def against(self, train, rows, **keys):
        """Fit on one table and score another."""
        self.write(train, folder="train")
        return self.result(rows, train=str(self.root / "train"), **keys)

    def model(self):
        return mahalpipe.load(self.output)

    def warned(self, *parts):
        return any(all(part in warning for part in parts) for warning in self.summary["warnings"])

    def refuses(self, pattern, **keys):
        with pytest.raises(mahalpipe.UserError, match=pattern):
            self.run(**keys)


def add_day(site, day, name="a.parquet", rows=range(100)):
    data = table(gaussian(100, seed=day), id=np.arange(100) + 100 * day)
    site.write(data.take(list(rows)), f"day={day}/{name}")


def work(summary):
    return summary["files"]["read_for_fit"], summary["files"]["scored"]
