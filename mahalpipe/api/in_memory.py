"""Scoring into memory rather than into files."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mahalpipe.api import frames
from mahalpipe.api.inputs import is_path, opened
from mahalpipe.engine import Engine
from mahalpipe.engine.passes import run_pass
from mahalpipe.errors import UserError
from mahalpipe.fitting.training import Training, TrainingPlan
from mahalpipe.job import Settings
from mahalpipe.job.schema import Output
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.law import Law
from mahalpipe.scoring import columns as output_columns
from mahalpipe.scoring.scorer import Scorer
from mahalpipe.sources.batches import Batch
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.units import Unit
from mahalpipe.stats.arrays import Ints


def score_table(data: Any, job: Settings, model: FittedModel, names: Sequence[str] | None) -> Any:
    with opened(data, job, job.input, model, names) as (dataset, engine):
        catalog = dataset.catalog
        keep = output_columns.carried_names(catalog, job)
        # Files must be read for their columns; a table in memory has them already.
        read = keep + catalog.partition_keys if is_path(data) else []
        carried = output_columns.carried_schema(catalog, read)
        job, trained = _training_rows(job, model, dataset, engine)
        scorer = Scorer.make(job, model, dataset, read, trained).with_cutoff(engine, dataset)
        step = partial(_score_batch, scorer, job.output, carried)
        parts = run_pass(engine, "Scoring", dataset, scorer.reader, step) or []
    if parts:
        scores = pa.Table.from_batches([part.scores for part in parts])
    else:
        scores = pa.schema(
            [*carried, *output_columns.added_schema(scorer, job.output)]
        ).empty_table()
    if is_path(data):
        return frames.to_polars(scores)
    rows = None
    if dataset.where or job.output.rows == "outliers":
        rows = np.concatenate([np.zeros(0, int), *(part.rows for part in parts)])
    return frames.joined(data, None if job.output.keep == "all" else keep, rows, scores)


def as_fitted(job: Settings, model: FittedModel, where: str | None) -> Settings:
    """A job that would pick training rows as the model's did."""
    source = job.input.model_copy(
        update={"where": where, "null_values": model.settings["null_values"]}
    )
    return job.model_copy(update={"features": model.feature_entries, "train": source})


def _training_rows(
    job: Settings, model: FittedModel, dataset: Dataset[Unit], engine: Engine
) -> tuple[Settings, dict[str, str]]:
    """The exact law needs to know whether these are the very rows that the model was fitted on.
    Equal counts and means say that they are."""
    facts = model.training
    if (
        dataset.n_rows != facts.get("rows_total")
        or not Law.choose(model, job.outliers.p_values).exact.any()
    ):
        return job, {}
    fitting = as_fitted(job, model, facts["where"])
    try:
        plan = TrainingPlan.make(fitting, dataset.filtered_by(facts["where"], "train"))
        found, gaussians = Training.survey(plan, engine, None).moments, model.gaussians
    except UserError:  # such as a missing label column: then they are other rows
        return job, {}
    same = np.array_equal(found.count, gaussians.count) and np.allclose(
        found.mean, gaussians.mean, rtol=1e-14, atol=1e-9 * gaussians.factor.sd
    )
    pieces = (piece for unit in dataset.units for piece in unit.pieces)
    return fitting, {piece.identity: piece.name for piece in pieces if same}


class _Part(NamedTuple):
    scores: pa.RecordBatch
    rows: Ints  # their numbers in the table


def _score_batch(scorer: Scorer, output: Output, carried: pa.Schema, batch: Batch) -> list[_Part]:
    verdict = scorer.judge(batch)
    scores = output_columns.result_batch(scorer, batch, verdict, carried, output)
    rows = batch.unit.pieces[0].first_row + batch.positions()
    return [_Part(scores, rows[verdict.noteworthy] if output.rows == "outliers" else rows)]
