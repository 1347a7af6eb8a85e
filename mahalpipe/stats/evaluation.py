"""Agreement between true and predicted classes."""

from typing import NamedTuple

import numpy as np

from mahalpipe.stats.arrays import Floats


class Agreement(NamedTuple):
    accuracy: float
    kappa: float  # Cohen's
    precision: Floats  # NaN for a class that was never predicted
    recall: Floats  # NaN for a class that never occurred


def agreement(confusion: Floats) -> Agreement:
    """From counts by (true, predicted). A last row and column hold labels that the model does not
    know and rejected rows; both count as errors."""
    right, total = np.diag(confusion)[:-1], confusion.sum()
    true, predicted = confusion.sum(axis=1)[:-1], confusion.sum(axis=0)[:-1]
    with np.errstate(invalid="ignore", divide="ignore"):
        accuracy, chance = right.sum() / total, (true / total) @ (predicted / total)
        kappa = (accuracy - chance) / (1 - chance)
        return Agreement(float(accuracy), float(kappa), right / predicted, right / true)
