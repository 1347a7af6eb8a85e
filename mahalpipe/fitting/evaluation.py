"""The pass that judges a classifier on its holdout, or on its training rows."""

from functools import partial
from typing import Any

from mahalpipe.engine import Engine
from mahalpipe.engine.passes import run_pass
from mahalpipe.fitting.training import TrainingRows
from mahalpipe.model.distances import score_rows
from mahalpipe.model.evaluation import confusion_counts, evaluation
from mahalpipe.model.fitted import FittedModel
from mahalpipe.sources.batches import Batch
from mahalpipe.sources.selection import Selector
from mahalpipe.stats.counts import Counts


def evaluate_on(rows: TrainingRows, engine: Engine, model: FittedModel) -> dict[str, Any] | None:
    """None if the holdout has no rows."""
    held_out = bool(rows.selector.holdout)
    step = partial(_confusion, rows.selector, model, held_out)
    counts = run_pass(engine, "Evaluating", rows.dataset, rows.reader, step)
    if counts is None:
        return None
    return evaluation(model.strata, counts, "holdout" if held_out else "training", not held_out)


def _confusion(
    selector: Selector, model: FittedModel, held_out: bool, batch: Batch
) -> Counts | None:
    rows = selector.select(batch, held_out)
    if not len(rows):
        return None
    true = model.strata.codes_of(rows.strata)[rows.codes]
    return confusion_counts(true, score_rows(model, rows.columns).codes, len(model.strata))
