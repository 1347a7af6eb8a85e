"""Scoring into memory rather than into files."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mahalpipe.api import frames
from mahalpipe.api.inputs import wide_input, with_dataset
from mahalpipe.engine import Engine
from mahalpipe.engine.passes import Mergeable, Parts, merge, run_pass
from mahalpipe.errors import UserError, warn_of
from mahalpipe.fitting.rows import Passes, TrainingRows
from mahalpipe.fitting.training import Training
from mahalpipe.job import Settings
from mahalpipe.job.schema import Output
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.verdicts import Verdict
from mahalpipe.scoring import columns as output_columns
from mahalpipe.scoring.events import Events
from mahalpipe.scoring.scorer import Scorer
from mahalpipe.scoring.tracker import Prepared, Tracker, no_states
from mahalpipe.sources.batches import Batch
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.open import is_path
from mahalpipe.sources.units import Unit
from mahalpipe.stats.arrays import Ints


def score_table(
    data: Any, job: Settings, model: FittedModel, names: Sequence[str] | None, is_part: bool = False
) -> Any:
    data, job = wide_input(data, job, model)
    work = partial(_scored, data, job, model, is_part)
    return with_dataset(work, data, job, job.input, model, names)


def _scored(
    data: Any,
    job: Settings,
    model: FittedModel,
    is_part: bool,
    dataset: Dataset[Unit],
    engine: Engine,
) -> Any:
    catalog = dataset.catalog
    keep = output_columns.carried_names(catalog, job.output, model.spec)
    # Files must be read for their columns; a table in memory has them already.
    read = keep + catalog.partition_columns if is_path(data) else []
    carried = output_columns.carried_schema(catalog, read)
    model = recognising(model, dataset, engine)
    scorer = Scorer.make(job, model, dataset, read).with_cutoff(engine, dataset)
    found, _ = over_verdicts(scorer, dataset, engine, partial(_part, scorer, job.output, carried))
    parts = found.items if found else ()
    warn_of(dataset.warnings)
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
    return frames.joined(data, None if job.output.keep == "all" else keep, rows, scores, is_part)


def over_verdicts[S: Mergeable](
    scorer: Scorer, dataset: Dataset[Unit], engine: Engine, summarise: Callable[[Batch, Verdict], S]
) -> tuple[S | None, Events | None]:
    """The merged summaries of the judged batches, and under `time` the events."""
    if not scorer.model.spec.time:
        step = partial(_judged, scorer, summarise)
        return run_pass(engine, "Scoring", dataset, scorer.reader, step, scorer.shared_bytes), None
    batches = [batch for unit in dataset.units for batch in scorer.reader.batches(unit)]
    tracker = Tracker(scorer, no_states(scorer.model))
    verdicts = tracker.judge(engine.map_here(partial(Prepared.of, scorer), batches))
    total = None
    for summary in map(summarise, batches, verdicts, strict=True):
        total = merge(total, summary)
    return total, tracker.events


def _judged[S: Mergeable](
    scorer: Scorer, summarise: Callable[[Batch, Verdict], S], batch: Batch
) -> S:
    return summarise(batch, scorer.judge(batch))


def recognising(model: FittedModel, dataset: Dataset[Unit], engine: Engine) -> FittedModel:
    """The model, told if these are the very rows that it was fitted on. The law of a large fit
    may need to know, and cannot tell by itself."""
    if not (model.law.must_be_told and are_fitted_rows(model, dataset, engine)):
        return model
    identities = tuple(piece.identity for unit in dataset.units for piece in unit.pieces)
    return replace(model, provenance=replace(model.provenance, identities=identities))


def are_fitted_rows(model: FittedModel, dataset: Dataset[Unit], engine: Engine) -> bool:
    """Whether they have the number and the mean of those."""
    provenance = model.provenance
    if dataset.n_rows != provenance.rows_total or provenance.survey_mean is None:
        return False
    try:
        filtered = dataset.filtered_by(provenance.where, "train")
        rows = TrainingRows.make(filtered, model.features, model.spec, refuse_missing=False)
        found = Training.start(rows, Passes(engine), uses_gaps=True).survey_mean
    except UserError:  # such as a missing label column: then they are other rows
        return False
    tolerance = 1e-9 * model.overall.factor.sd[0]
    return np.allclose(found, provenance.survey_mean, rtol=1e-13, atol=tolerance)


class _Part(NamedTuple):
    """The scores of one batch."""

    scores: pa.RecordBatch
    rows: Ints  # their numbers in the table


def _part(
    scorer: Scorer, output: Output, carried: pa.Schema, batch: Batch, verdict: Verdict
) -> Parts[_Part]:
    scores = output_columns.result_batch(scorer, batch, verdict, carried, output)
    rows = batch.unit.pieces[0].first_row + batch.positions()
    return Parts((_Part(scores, rows[verdict.written(output.rows)]),))
