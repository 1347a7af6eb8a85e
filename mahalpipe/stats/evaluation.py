"""Agreement between true and predicted classes."""

from typing import NamedTuple

import numpy as np

from mahalpipe.stats.arrays import Floats


class Agreement(NamedTuple):
    """The usual figures of a confusion matrix."""

    accuracy: float
    kappa: float  # Cohen's
    precision: Floats  # NaN for a class that was never predicted
    recall: Floats  # NaN for a class that never occurred


def agreement(confusion: Floats) -> Agreement:
    """From counts by (true, predicted). A last row holds labels that the model does not know,
    which count as errors."""
    right = np.diag(confusion)
    total = confusion.sum()
    true = confusion.sum(axis=1)[:-1]
    predicted = confusion.sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        accuracy = right.sum() / total
        chance = (true / total) @ (predicted / total)
        kappa = (accuracy - chance) / (1 - chance)
        return Agreement(float(accuracy), float(kappa), right / predicted, right / true)
