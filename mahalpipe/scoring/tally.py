"""What the scoring pass gathers. It merges, and its size does not grow with the rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mahalpipe.engine import passes
from mahalpipe.scoring.timeline import Timeline
from mahalpipe.scoring.traces import Trace, largest
from mahalpipe.stats.arrays import Floats
from mahalpipe.stats.counts import Counts
from mahalpipe.stats.reference import CLEAR_RATE
from mahalpipe.stats.selection import PValueCounts

SAMPLE_ROWS = 3_000
LEADERS = 20
DISTANCE_BITS = 7  # the histogram's bins are under 1% wide
# The rows of `Tally.sample`.
PRIORITY, X, Y, IS_OUTLIER, TRUE_CLASS, PREDICTED_CLASS = range(6)


@dataclass(frozen=True, eq=False)
class Tally:
    """The counts, the sample and the leading outliers of some scored rows."""

    notes: Counts  # rows by `Note`
    distances: Counts  # rows with a finite distance, by `log_bins`
    scored: Counts  # rows by group or predicted class
    outliers: Counts  # likewise
    confusion: Counts
    small_p_values: PValueCounts
    sample: Floats  # (6, n_rows): the rows of least priority
    leaders: list[dict[str, Any]]  # the farthest outliers, farthest first
    timeline: Timeline | None = None  # under `time`
    traces: list[Trace] | None = None  # of the largest events, largest first

    @classmethod
    def empty(cls) -> Tally:
        none = Counts.empty()
        return cls(
            none, none, none, none, none, PValueCounts(CLEAR_RATE, 0, none), np.zeros((6, 0)), []
        )

    def merge(self, later: Tally) -> Tally:
        sample = np.hstack([self.sample, later.sample])
        if sample.shape[1] > SAMPLE_ROWS:
            sample = sample[:, np.argsort(sample[PRIORITY], kind="stable")[:SAMPLE_ROWS]]
        return Tally(
            self.notes.merge(later.notes),
            self.distances.merge(later.distances),
            self.scored.merge(later.scored),
            self.outliers.merge(later.outliers),
            self.confusion.merge(later.confusion),
            self.small_p_values.merge(later.small_p_values),
            sample,
            farthest(self.leaders + later.leaders, LEADERS),
            passes.merge(self.timeline, later.timeline),
            largest([*(self.traces or ()), *(later.traces or ())]) or None,
        )


def farthest(leaders: list[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    return sorted(leaders, key=lambda leader: -leader["mahalanobis"])[:limit]
