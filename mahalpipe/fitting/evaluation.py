"""The pass that judges a classifier on its holdout, or on its training rows."""

from functools import partial
from typing import Any

from mahalpipe.engine import Engine
from mahalpipe.engine.passes import run_pass
from mahalpipe.fitting.rows import TrainingRows
from mahalpipe.model.distances import score_rows, without_no_data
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
    candidates = selector.candidates(batch, held_out)
    rows = candidates.selection(None)
    if not len(rows):
        return None
    true = model.strata.codes_of(candidates.strata)[rows.codes]
    scores = score_rows(model, without_no_data(model, rows.columns))
    if not scores.scored.any():
        return None
    return confusion_counts(true[scores.scored], scores.codes[scores.scored], len(model.strata))
