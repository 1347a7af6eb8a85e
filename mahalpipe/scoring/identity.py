"""What makes a row the same row in another file: its features, and the columns carried with it."""

import numpy as np
import pyarrow as pa
lazy import polars as pl

from mahalpipe.formats.arrow import is_text, numbers, text_array, truths, value_type
from mahalpipe.model.verdicts import Verdict
from mahalpipe.sources.batches import Batch
from mahalpipe.stats import sampling
from mahalpipe.stats.hashing import marked
from mahalpipe.stats.sampling import Bits


def marked_hashes(batch: Batch, verdict: Verdict, carried: pa.Schema) -> Bits:
    """A column that is null adds nothing, so rows keep their hashes when the input gains one."""
    model = verdict.model
    salts = [sampling.stream("feature", name) for name in model.feature_names]
    hashes = sampling.row_hashes(batch.features, salts)
    features = {feature.name for feature in model.features if feature.expression is None}
    features |= batch.reader.request.vectors.keys()
    for name in {*carried.names, *model.strata.group_by} - features:
        column = batch.stored(name)
        if column.null_count < len(column):
            own = sampling.salted(_bits(column), sampling.stream("column", name))
            hashes += own * truths(column.is_valid()) if column.null_count else own
    return marked(hashes, verdict.is_outlier, verdict.p_value)


def _bits(column: pa.Array) -> Bits:
    """Alike for equal values in the types that a compaction may turn into each other."""
    kind = value_type(column.type)
    column = column.cast(kind) if kind != column.type else column
    if pa.types.is_integer(kind):
        return numbers(column.fill_null(0) if column.null_count else column).astype(np.uint64)
    if pa.types.is_floating(kind):
        return sampling.row_hashes([numbers(column)], [0])
    if pa.types.is_timestamp(kind):
        per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[kind.unit]
        return _bits(column.view(pa.int64())) * np.uint64(10**9 // per_second)
    if not (is_text(kind) or pa.types.is_binary(kind)):
        try:
            column = column.cast(pa.large_string())
        except pa.ArrowException:  # lists, structs and the like
            column = text_array(list(map(repr, column.to_pylist())))
    return pl.Series(column).hash(0).to_numpy()
