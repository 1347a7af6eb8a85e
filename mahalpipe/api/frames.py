"""Scores joined to the caller's table, in the caller's library."""

from typing import Any

import numpy as np
import pyarrow as pa
lazy import pandas as pd
lazy import polars as pl

from mahalpipe.formats.arrow import to_arrow
from mahalpipe.sources.memory import kind_of
from mahalpipe.stats.arrays import Ints


def joined(
    table: Any, keep: list[str] | None, rows: Ints | None, scores: pa.Table, is_part: bool
) -> Any:
    """The columns in `keep` and the `rows` (None for all of either), followed by the scores.
    The types in a part of a larger table must not depend on its values."""
    kind = kind_of(table)
    if kind == "pandas":
        return _pandas(table, keep, rows, scores, is_part)
    if kind == "pyarrow":
        result = pa.table(table) if keep is None else pa.table(table).select(keep)
        result = result if rows is None else result.take(to_arrow(rows))
        fields = pa.schema([*result.schema, *scores.schema], result.schema.metadata)
        return pa.Table.from_arrays(result.columns + scores.columns, schema=fields)
    if kind == "numpy" and rows is not None:
        scores = scores.add_column(0, "row", to_arrow(rows))
    frame = to_polars(scores)
    if kind == "numpy" or keep == []:
        return frame
    kept = table if keep is None else table[keep]
    return (kept if rows is None else kept[rows]).hstack(frame)


def to_polars(table: pa.Table) -> Any:
    return pl.DataFrame([pl.Series(name, table[name]) for name in table.column_names])


def _pandas(
    frame: Any, keep: list[str] | None, rows: Ints | None, scores: pa.Table, is_part: bool
) -> Any:
    if keep is not None:
        labels = {str(label): label for label in frame.columns}
        frame = frame[[labels[name] for name in keep]]
    if rows is not None:
        frame = frame.iloc[rows]

    text = pd.StringDtype("pyarrow", np.nan)

    def values(column: pa.ChunkedArray) -> Any:
        # NumPy's booleans and integers have no null.
        if column.type == pa.bool_():
            return pd.BooleanDtype().__from_arrow__(column)
        needs_null = pa.types.is_integer(column.type) and (is_part or column.null_count)
        if needs_null or (is_part and pa.types.is_nested(column.type)):
            return pd.array(column.to_pandas(types_mapper=pd.ArrowDtype))
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            return text.__from_arrow__(column)
        return column.to_numpy()

    added = {name: values(scores[name]) for name in scores.column_names}
    return pd.concat([frame, pd.DataFrame(added, frame.index, copy=False)], axis=1)
