"""Seeded synthetic inputs: correlated Gaussian features x0, x1, ..., with an id and a label."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

WORK = Path(__file__).resolve().parent / "work"


@dataclass(frozen=True)
class Shape:
    files: int
    rows_per_file: int
    features: int
    row_group: int = 500_000
    classes: int = 8  # their means differ by about half a deviation per feature
    devices: int = 0
    decimals: int | None = None
    dtype: str = "float64"
    missing: float = 0.0
    text_length: int = 0
    compression: str = "snappy"
    csv: bool = False
    sites: int = 0  # above zero, each file lies in a folder day=D/site=S of its own
    seed: int = 0

    @property
    def rows(self):
        return self.files * self.rows_per_file


TALL = Shape(16, 1_000_000, 16)
# Sized and seeded unlike the shapes that the code was tuned on.
MIXED = Shape(7, 700_000, 12, row_group=1 << 20, seed=71)
SHAPES = {
    "tall": TALL,
    "sensor": replace(TALL, decimals=2),
    "wide": Shape(8, 125_000, 256),
    "crumbs": Shape(4_000, 1_000, 8),
    "folders": Shape(4_000, 1_000, 8, sites=40),
    "groups": Shape(16, 500_000, 8, devices=2_000),
    "binary": Shape(8, 500_000, 16, classes=2),
    "slab": Shape(1, 8_000_000, 16, row_group=8_000_000),
    "mixed": MIXED,
    "float32": replace(MIXED, dtype="float32", seed=72),
    "nulls": replace(MIXED, missing=0.05, seed=74),
    "zstd": replace(MIXED, compression="zstd", seed=75),
    "narrow": Shape(9, 1_500_000, 3, row_group=122_880, seed=76),
    "thousand": Shape(4, 25_000, 1_000, seed=78),
    "strings": Shape(4, 300_000, 12, text_length=500, seed=79),
    "many_classes": Shape(4, 250_000, 16, classes=100, seed=80),
    "wide_classes": Shape(4, 60_000, 200, seed=81),
    "many_groups": Shape(4, 1_500_000, 8, devices=50_000, seed=82),
    "small": Shape(2, 20_000, 5, seed=83),
    "csv": Shape(1, 6_400_000, 16, csv=True, seed=84),
    "tenth": replace(TALL, files=2, rows_per_file=800_000),
}


def parameters(shape):
    """The mixing matrix, and the mean of each class."""
    rng, d = np.random.default_rng([shape.seed, 0]), shape.features
    mixing = np.eye(d) + rng.standard_normal((d, d)) * 0.5 / d**0.5
    return mixing, 10 * rng.standard_normal((d, 1)) + 0.5 * rng.standard_normal((d, shape.classes))


def file_table(shape, number):
    rng, n = np.random.default_rng([shape.seed, 1, number]), shape.rows_per_file
    mixing, means = parameters(shape)
    label = rng.integers(shape.classes, size=n, dtype=np.int32)
    values = mixing @ rng.standard_normal((shape.features, n))
    values += means.take(label, axis=1)
    if shape.decimals is not None:
        values = values.round(shape.decimals)
    values = values.astype(shape.dtype, copy=False)
    columns = {"id": number * n + np.arange(n), "label": label}
    for place, feature in enumerate(values):
        gaps = rng.random(n) < shape.missing if shape.missing else None
        columns[f"x{place}"] = pa.array(feature, mask=gaps)
    if shape.devices:
        names = pa.array(np.char.mod("device-%05d", np.arange(shape.devices)))
        columns["device"] = names.take(rng.integers(shape.devices, size=n))
    if shape.text_length:
        letters = rng.integers(97, 123, (n, shape.text_length), dtype=np.uint8)
        columns["note"] = pa.array(letters.view(f"S{shape.text_length}").ravel()).cast(pa.string())
    return pa.table(columns)


def write_file(shape, number, folder):
    table = file_table(shape, number)
    if shape.sites:
        folder /= f"day={number // shape.sites:03}/site={number % shape.sites:02}"
        folder.mkdir(parents=True)
    if shape.csv:
        pyarrow.csv.write_csv(table, folder / f"{number:05}.csv")
    else:
        path = folder / f"{number:05}.parquet"
        pq.write_table(table, path, shape.row_group, compression=shape.compression)


def files_in(folder):
    return sorted(path for path in folder.rglob("*.*") if path.suffix in (".parquet", ".csv"))


def made(name):
    """The folder of a shape, written unless it is there."""
    folder, draft = WORK / name, WORK / f"{name}.partial"
    if not folder.exists():
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        for number in range(SHAPES[name].files):
            write_file(SHAPES[name], number, draft)
        draft.rename(folder)
    return folder
