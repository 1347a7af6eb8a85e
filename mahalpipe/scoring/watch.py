"""What alerts are judged by: each group's rows, outliers and sensors, and the largest events."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mahalpipe.model.scores import Note
from mahalpipe.model.verdicts import Verdict
from mahalpipe.sources.batches import Batch
from mahalpipe.stats.arrays import Floats, Ints
from mahalpipe.stats.series import Order

_EXPLAINED_ROWS = 5  # of each group's outliers in a batch


@dataclass(frozen=True, eq=False)
class Watch:
    """Of the groups that have rows. Each array leads with those groups."""

    codes: Ints
    counts: Floats  # (n, 3): rows, scored rows and outliers
    present: Floats  # (n, n_features + n_context): rows with a reading
    pull: Floats  # (n, n_features): how often it leads an outlier's reasons; negative if too low
    low: Floats  # (n, n_features + 1): the least reading, and the time of the first outlier
    high: Floats
    events: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, batch: Batch, verdict: Verdict) -> Watch:
        scores = verdict.scores
        known = scores.notes != Note.unknown_group
        n_groups = len(verdict.model.strata) if verdict.model.strata.group_by else 1
        codes = np.where(known, scores.codes if n_groups > 1 else 0, n_groups)

        def counted(marks: Any) -> Floats:
            return np.bincount(codes, marks, n_groups + 1).astype(np.float64)

        timed = verdict.model.spec.time is not None
        times = np.where(verdict.is_outlier, batch.times if timed else np.nan, np.nan)
        low, high = np.full((2, len(verdict.columns) + 1, n_groups + 1), np.nan)
        for place, column in enumerate([*verdict.as_read, times]):
            np.fmin.at(low[place], codes, column.astype(np.float64, copy=False))
            np.fmax.at(high[place], codes, column.astype(np.float64, copy=False))
        counts = np.column_stack(
            [counted(None), counted(scores.scored), counted(verdict.is_outlier)]
        )
        readings = [*verdict.as_read, *batch.context]
        present = np.column_stack([counted(np.isfinite(each)) for each in readings])

        flagged = np.flatnonzero(verdict.is_outlier)
        order = Order.of(codes[flagged], -verdict.distance[flagged])
        rows = flagged[order.rows[order.depths < _EXPLAINED_ROWS]]
        reasons = verdict.reasons(rows)
        pull = np.zeros((len(present), len(verdict.columns)))
        signs = np.nan_to_num(np.sign(reasons.value - reasons.expected)[:, 0])
        np.add.at(pull, (codes[rows], reasons.feature[:, 0]), signs * counts[codes[rows], 2])
        seen = np.flatnonzero(counts[:-1, 0])
        return cls(seen, counts[seen], present[seen], pull[seen], low.T[seen], high.T[seen])

    def merge(self, later: Watch) -> Watch:
        codes = np.union1d(self.codes, later.codes)

        def both(name: str, absent: float) -> Floats:
            stack = np.full((2, len(codes), getattr(self, name).shape[1]), absent)
            for layer, part in zip(stack, (self, later), strict=True):
                layer[codes.searchsorted(part.codes)] = getattr(part, name)
            return stack

        return replace(
            self,
            codes=codes,
            **{name: both(name, 0.0).sum(axis=0) for name in ("counts", "present", "pull")},
            low=np.fmin.reduce(both("low", np.nan)),
            high=np.fmax.reduce(both("high", np.nan)),
            events=self.events + later.events,
        )
