"""Scoring a lazy table lazily, one part at a time."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from mahalpipe.api.in_memory import score_table
from mahalpipe.api.inputs import spilled
from mahalpipe.errors import JobError
from mahalpipe.job import Settings
from mahalpipe.job.schema import EngineSettings
from mahalpipe.model.fitted import FittedModel
from mahalpipe.pipeline.failures import explained
from mahalpipe.sources.memory import array_columns, is_array, kind_of
lazy from mahalpipe.engine.partitions import as_frame, mapped


def score_lazily(data: Any, job: Settings, model: FittedModel, names: Sequence[str] | None) -> Any:
    """A Dask DataFrame for Dask, a LazyFrame for a LazyFrame, and a reader for a stream."""
    remedy = "Collect the rows first, or write them to Parquet and use `mahalpipe.run`."
    require_independent_rows(job, model, "a lazy table is scored a part at a time", remedy)
    # The caller's library runs the parts side by side.
    job = job.model_copy(update={"engine": EngineSettings(scheduler="threads", workers=1)})
    if is_array(data):
        data = as_frame(data, array_columns(data.shape, names))
        job = job.model_copy(update={"output": job.output.model_copy(update={"keep": []})})
    score = partial(score_table, job=job, model=model, names=None, is_part=True)
    if kind_of(data) == "dask":
        return mapped(data, score)
    if kind_of(data) == "lazy":
        return data.map_batches(
            score,
            schema=score(data.clear().collect()).schema,
            streamable=True,
            predicate_pushdown=False,
            projection_pushdown=False,
            slice_pushdown=False,
        )

    # A stream is read now, because the next query on its connection may end it.
    folder = tempfile.TemporaryDirectory(prefix="mahalpipe-")
    with explained(job):
        units = spilled(data, folder.name, None).units

    def batches() -> Iterator[pa.RecordBatch]:
        with folder:
            for unit in units:
                yield from score(unit.table()).to_batches()

    return pa.RecordBatchReader.from_batches(score(units[0].table()[:0]).schema, batches())


def require_independent_rows(job: Settings, model: FittedModel, but: str, remedy: str) -> None:
    """Refuses the settings under which a row's scores depend on other rows."""
    settings = {
        "`time`": model.spec.time,
        "`input.pivot`": job.input.pivot,
        f"`outliers.{model.decision.rule}`": model.decision.spans_input,
    }
    for name, is_set in settings.items():
        if is_set:
            raise JobError(f"{name} needs the other rows too, but {but}. {remedy}")
