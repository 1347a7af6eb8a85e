"""A classifier's evaluation, as summary.json gives it."""

from typing import Any

import numpy as np

from mahalpipe.encoding import plain
from mahalpipe.model.strata import Strata
from mahalpipe.stats.arrays import Ints
from mahalpipe.stats.counts import Counts
from mahalpipe.stats.evaluation import agreement


def confusion_counts(true: Ints, predicted: Ints, n_classes: int) -> Counts:
    """A true code of -1 is a label that the model does not know."""
    return Counts.of(np.where(true < 0, n_classes, true) * n_classes + predicted)


def evaluation(classes: Strata, counts: Counts, on: str, optimistic: bool) -> dict[str, Any]:
    names = classes.names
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
