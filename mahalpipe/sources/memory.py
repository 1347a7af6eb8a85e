"""In-memory tables as datasets, so that they take the same path as files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
lazy import polars as pl

from mahalpipe.errors import DataError, JobError
from mahalpipe.formats.arrow import MatrixBatch, to_arrow
from mahalpipe.formats.files.parquet import ReadRequest, coalesced
from mahalpipe.job import Source
from mahalpipe.sources.catalog import Catalog
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.units import Unit
from mahalpipe.stats.arrays import spans

UNIT_ROWS = 1 << 18
TITLE = "the table"


@dataclass(frozen=True, repr=False)
class TableUnit:
    """A run of a table's rows. It is its own single piece."""

    rows: pa.Table | np.ndarray
    schema: pa.Schema
    first_row: int
    partition = ""
    name = identity = TITLE

    @property
    def n_rows(self) -> int:
        return len(self.rows)

    @property
    def pieces(self) -> tuple[TableUnit]:
        return (self,)

    def read(self, request: ReadRequest) -> Iterator[pa.RecordBatch]:
        if isinstance(self.rows, np.ndarray):
            names = tuple(self.schema.names)
            for rows in spans(self.n_rows, request.batch_rows):
                yield MatrixBatch(self.rows[rows], self.schema, names)
        else:
            batches = self.rows.select(request.columns).to_batches(request.batch_rows)
            yield from coalesced(batches, request.batch_rows) if len(batches) > 1 else batches


def kind_of(table: Any) -> str:
    """pandas, polars, pyarrow or numpy for a table in memory. Otherwise dask, lazy (Polars) or
    stream, which become a spill once read. Found without importing any of them."""
    kind = type(table)
    libraries = {each.__module__.partition(".")[0] for each in kind.__mro__}
    if isinstance(table, Dataset):
        return "spill"
    if "dask" in libraries:
        return "dask"
    if "pandas" in libraries:
        return "pandas"
    if "polars" in libraries:
        return "lazy" if hasattr(kind, "collect_batches") else "polars"
    if isinstance(table, pa.Table | pa.RecordBatch):
        return "pyarrow"
    if hasattr(kind, "__arrow_c_stream__"):
        return "stream"
    if "pyarrow" in libraries:
        return "stream" if hasattr(kind, "scanner") or hasattr(kind, "to_reader") else "pyarrow"
    if hasattr(table, "columns"):  # as an array it would lose its names
        raise DataError(
            f"A {kind.__module__}.{kind.__name__} is no table that mahalpipe takes. "
            "Pass the path of its files, or convert it to pandas, Polars or Arrow."
        )
    return "numpy"


def is_lazy(table: Any) -> bool:
    return kind_of(table) in ("dask", "lazy", "stream")


def is_array(table: Any) -> bool:
    """Whether its columns have places but no names."""
    kind = kind_of(table)
    return kind == "numpy" or (kind == "dask" and hasattr(type(table), "rechunk"))


def array_columns(shape: tuple[int, ...], names: Sequence[str] | None) -> list[str]:
    """`names`, or else x0, x1, ..."""
    if len(shape) != 2:
        raise DataError(f"The array has shape {shape}. Reshape it to (rows, features).")
    if names and len(names) != shape[1]:
        raise DataError(
            f"The array has {shape[1]} columns, but there are {len(names)} features. "
            "Pass one column per feature, with shape (rows, features)."
        )
    return list(names or (f"x{place}" for place in range(shape[1])))


def arrow_table(table: Any, array_names: Sequence[str] | None = None) -> pa.Table:
    """From any table in memory."""
    if kind_of(table) == "numpy":
        matrix = _matrix(table)
        names = array_columns(matrix.shape, array_names)
        return pa.Table.from_arrays(list(map(to_arrow, matrix.T)), names=names)
    return _from_pandas(table) if kind_of(table) == "pandas" else _from_arrow(table)


def table_dataset(
    table: Any,
    source: Source,
    section: str,
    array_names: Sequence[str] | None = None,
    as_matrix: bool = True,
) -> Dataset[Unit]:
    """An array's columns take `array_names`, or else x0, x1, ... `as_matrix` lets a frame of
    floats be read as an array."""
    for_text = source.csv and source.csv.model_fields_set - {"date_format"}
    if source.path or source.window or source.on_bad_file or for_text or source.storage_options:
        raise JobError(
            f"For a table in memory, `{section}` takes only `where`, `null_values`, `pivot` and "
            "`csv.date_format`."
        )
    if isinstance(table, Dataset):  # the spill of a lazy table
        return table.under(source, section)
    if kind_of(table) == "numpy":
        rows = _matrix(table)
        names = array_columns(rows.shape, array_names)
        catalog = _matrix_catalog(tuple(names), rows.dtype)
    elif as_matrix and kind_of(table) == "pandas" and _is_one_matrix(table):
        rows = table.to_numpy()
        catalog = _matrix_catalog(tuple(map(str, table.columns.tolist())), rows.dtype)
    else:
        rows = arrow_table(table)
        catalog = Catalog([(TITLE, rows.schema)], [], source.date_format)
    schema = catalog.schemas[0][1]
    units = [TableUnit(rows[run], schema, run.start) for run in spans(len(rows), UNIT_ROWS)]
    return Dataset(TITLE, catalog, units).under(source, section)


@lru_cache(maxsize=16)
def _matrix_catalog(names: tuple[str, ...], dtype: np.dtype) -> Catalog:
    return Catalog([(TITLE, pa.schema([(name, pa.from_numpy_dtype(dtype)) for name in names]))])


def _is_one_matrix(frame: Any) -> bool:
    """Whether it is all floats, and `to_numpy` is free or at least cheap."""
    kinds = set(frame.dtypes.tolist()) if frame.ndim == 2 else set()
    if kinds not in ({np.dtype(np.float64)}, {np.dtype(np.float32)}):
        return False
    return len(frame) < 10_000 or np.shares_memory(
        frame[:1].to_numpy(), frame.iloc[:1, 0].to_numpy()
    )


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
    return matrix


def _from_arrow(table: Any) -> pa.Table:
    if kind_of(table) != "polars":
        return pa.table(table)
    if isinstance(table, pl.Series):
        raise DataError("Expected a DataFrame, not a Series. Pass `series.to_frame()`.")
    # Arrow has no 128-bit integers.
    return table.cast({pl.Int128: pl.Decimal(38, 0), pl.UInt128: pl.Decimal(38, 0)}).to_arrow()


def _from_pandas(frame: Any) -> pa.Table:
    """Column by column: `Table.from_pandas` takes longer than a small fit does."""
    if frame.ndim != 2:
        raise DataError("Expected a DataFrame, not a Series. Pass `series.to_frame()`.")
    columns = []
    for _, series in frame.items():
        try:
            if isinstance(kind := series.dtype, np.dtype) and kind.kind in "iuf":
                columns.append(to_arrow(series.to_numpy().astype(kind.type, copy=False)))
            else:
                columns.append(pa.array(series))
        except pa.ArrowException:  # mixed Python objects: fine to carry, and no use as a feature
            columns.append(pa.array(series.astype(str).where(series.notna())))
    return pa.Table.from_arrays(columns, names=[str(name) for name in frame.columns])
