"""In-memory tables as datasets, so that they take the same path as files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mahalpipe.errors import DataError, JobError
from mahalpipe.job import Source
from mahalpipe.sources.arrow import to_arrow
from mahalpipe.sources.catalog import Catalog
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.parquet import ReadRequest, coalesced
from mahalpipe.stats.arrays import spans

_UNIT_ROWS = 1 << 18
_LABEL = "the table"


@dataclass(frozen=True, repr=False)
class TableUnit:
    """A run of a table's rows. It is its own single piece."""

    rows: pa.Table | np.ndarray
    names: Sequence[str]
    first_row: int
    partition = ""
    name = identity = _LABEL

    @property
    def n_rows(self) -> int:
        return len(self.rows)

    @property
    def pieces(self) -> tuple["TableUnit"]:
        return (self,)

    def read(self, request: ReadRequest) -> Iterator[pa.RecordBatch]:
        if isinstance(self.rows, np.ndarray):
            for rows in spans(self.n_rows, min(request.batch_rows, 1 << 15)):
                columns = list(map(to_arrow, _transposed(self.rows[rows])))
                yield pa.RecordBatch.from_arrays(columns, names=self.names)
        else:
            batches = self.rows.select(request.columns).to_batches(request.batch_rows)
            yield from coalesced(batches, request.batch_rows) if len(batches) > 1 else batches


def _transposed(matrix: np.ndarray) -> np.ndarray:
    if matrix.strides[0] == matrix.itemsize:
        return matrix.T
    columns = np.empty(matrix.shape[::-1], matrix.dtype)
    for rows in spans(len(matrix), 1024):  # a strip at a time stays in the processor's cache
        columns[:, rows] = matrix[rows].T
    return columns


def kind_of(table: Any) -> str:
    """pandas, polars, pyarrow or numpy, found without importing any of them."""
    libraries = {each.__module__.partition(".")[0] for each in type(table).__mro__}
    return next((name for name in ("pandas", "polars", "pyarrow") if name in libraries), "numpy")


def table_dataset(
    table: Any, source: Source, key: str, array_names: Sequence[str] | None = None
) -> Dataset[TableUnit]:
    """An array's columns take `array_names`, or else x0, x1, ..."""
    if source.path or source.window or source.csv or source.storage_options:
        raise JobError(f"For a table in memory, `{key}` takes only `where` and `null_values`.")
    if kind_of(table) == "numpy":
        rows = _matrix(table)
        names = list(array_names or (f"x{place}" for place in range(rows.shape[1])))
        if len(names) != rows.shape[1]:
            raise DataError(
                f"The array has {rows.shape[1]} columns, but there are {len(names)} features. "
                "Pass one column per feature, with shape (rows, features)."
            )
        schema = pa.schema(dict.fromkeys(names, pa.from_numpy_dtype(rows.dtype)))
    else:
        rows = _from_pandas(table) if kind_of(table) == "pandas" else _from_arrow(table)
        schema = rows.schema
    catalog = Catalog([(_LABEL, schema)])
    units = [TableUnit(rows[run], schema.names, run.start) for run in spans(len(rows), _UNIT_ROWS)]
    return Dataset(_LABEL, catalog, units).filtered_by(source.where, key)


def _matrix(table: Any) -> np.ndarray:
    try:
        matrix = np.asanyarray(table)
        if np.ma.isMaskedArray(matrix):
            matrix = np.ma.filled(matrix.astype(np.float64), np.nan)
        if matrix.dtype.kind == "c":
            raise TypeError("complex numbers")
        usable = matrix.dtype.kind in "biuf" and matrix.dtype.isnative and matrix.itemsize <= 8
        matrix = np.asarray(matrix, None if usable else np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"Expected a path, a pandas, Polars or Arrow table, or an array of numbers ({error})."
        ) from None
    if matrix.ndim != 2:
        raise DataError(f"The array has shape {matrix.shape}. Reshape it to (rows, features).")
    return matrix


def _from_arrow(table: Any) -> pa.Table:
    if hasattr(table, "collect"):
        raise DataError("A LazyFrame has no rows yet. Collect it, or pass the path of its files.")
    return table.to_arrow() if kind_of(table) == "polars" else pa.table(table)


def _from_pandas(frame: Any) -> pa.Table:
    """Column by column: `Table.from_pandas` takes longer than a small fit does."""
    if frame.ndim != 2:
        raise DataError("Expected a DataFrame, not a Series. Pass `series.to_frame()`.")
    columns = []
    for _, series in frame.items():
        try:
            plain = isinstance(series.dtype, np.dtype) and series.dtype.kind in "iuf"
            columns.append(to_arrow(series.to_numpy()) if plain else pa.array(series))
        except pa.ArrowException:  # mixed Python objects: fine to carry, and no use as a feature
            columns.append(pa.array(series.astype(str).where(series.notna())))
    return pa.Table.from_arrays(columns, names=[str(name) for name in frame.columns])
