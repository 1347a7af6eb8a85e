"""A classifier's evaluation, as summary.json gives it."""

from functools import partial
from typing import Any

import numpy as np

from mahalpipe.encoding import plain
from mahalpipe.engine import Engine
from mahalpipe.engine.passes import run_pass
from mahalpipe.fitting.rows import Selector
from mahalpipe.fitting.training import TrainingPlan
from mahalpipe.model.distances import score_rows
from mahalpipe.model.fitted import FittedModel
from mahalpipe.sources.batches import Batch
from mahalpipe.stats.arrays import Ints
from mahalpipe.stats.counts import Counts
from mahalpipe.stats.evaluation import agreement


def evaluate_on(plan: TrainingPlan, engine: Engine, model: FittedModel) -> dict[str, Any] | None:
    """A pass over the plan's holdout, or over its training rows if it has none."""
    held_out = bool(plan.selector.holdout)
    step = partial(_confusion, plan.selector, model, held_out)
    counts = run_pass(engine, "Evaluating", plan.dataset, plan.reader, step)
    if counts is None:
        return None
    return evaluation(model, counts, "holdout" if held_out else "training", not held_out)


def _confusion(
    selector: Selector, model: FittedModel, held_out: bool, batch: Batch
) -> Counts | None:
    rows = selector.select(batch, held_out)
    if not len(rows):
        return None
    predicted = score_rows(model, rows.columns).codes
    return confusion_counts(model.codes_of(rows.keys)[rows.codes], predicted, len(model.keys))


def confusion_counts(true: Ints, predicted: Ints, n_classes: int) -> Counts:
    """A true code of -1 is a label that the model does not know."""
    return Counts.of(np.where(true < 0, n_classes, true) * n_classes + predicted)


def evaluation(model: FittedModel, counts: Counts, on: str, optimistic: bool) -> dict[str, Any]:
    names = [model.key_name(code) for code in range(len(model.keys))]
    confusion = counts.dense((len(names) + 1) * len(names)).reshape(-1, len(names))
    found = agreement(confusion.astype(np.float64))
    per_class = zip(names, found.precision, found.recall, confusion.sum(axis=1), strict=False)
    return plain(
        {
            "on": on,
            "optimistic": optimistic,
            "rows": confusion.sum(),
            "correct": np.trace(confusion),
            "accuracy": found.accuracy,
            "kappa": found.kappa,
            "classes": {
                name: {"precision": p, "recall": r, "rows": n} for name, p, r, n in per_class
            },
            "labels": names,
            "confusion_matrix": confusion[:-1],
            "unknown_labels": confusion[-1].sum(),
        }
    )
