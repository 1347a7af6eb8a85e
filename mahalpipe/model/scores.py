"""What measuring some rows gives."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from mahalpipe.stats.arrays import Floats, Ints, Mask


class Note(IntEnum):
    """Why a row is special. Of several that apply, the highest is given."""

    none = 0
    small_group = 1
    partial = 2
    outside_context = 3
    rejected = 4
    breaks_constraint = 5
    single_row = 6
    missing = 7
    unknown_group = 8


FIRST_UNSCORED = Note.single_row


@dataclass(frozen=True, eq=False)
class Scores:
    """The distances and classes of some rows, before any p-value."""

    squared: Floats  # within the kept directions; NaN for a row that was not scored
    rank: Ints | int  # degrees of freedom, per row where they differ
    codes: Ints  # the row's group or predicted class; zero where it has none
    notes: NDArray[np.uint8]
    broken: Mask | None = None  # which rows break a constraint, if the model has any
    confidence: Floats | None = None  # the predicted class's posterior, or the SVM's margin
    posteriors: Floats | None = None  # (n_classes, n_rows), when asked for
    cluster: Ints | None = None  # under a mixture, where `squared` is the row's unusualness
    from_cluster: Floats | None = None

    @property
    def reported(self) -> Floats:
        """The squared distance that the output gives."""
        return self.squared if self.from_cluster is None else self.from_cluster

    @property
    def scored(self) -> Mask:
        return self.notes < FIRST_UNSCORED

    def take(self, rows: Ints | Mask) -> Scores:
        """Those rows' distances."""
        rank = self.rank if isinstance(self.rank, int) else self.rank[rows]
        broken = None if self.broken is None else self.broken[rows]
        return Scores(self.squared[rows], rank, self.codes[rows], self.notes[rows], broken)
