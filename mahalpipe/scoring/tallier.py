"""From a judged batch to its tally."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mahalpipe.job.schema import Output
from mahalpipe.model.evaluation import confusion_counts
from mahalpipe.model.verdicts import Verdict
from mahalpipe.scoring.plane import Plane
from mahalpipe.scoring.scorer import NO_LABEL, Scorer
from mahalpipe.scoring.tally import DISTANCE_BITS, LEADERS, SAMPLE_ROWS, Tally
from mahalpipe.scoring.timeline import Timeline
from mahalpipe.scoring.traces import traces_of
from mahalpipe.sources.batches import Batch
from mahalpipe.sources.roles import looks_like_id
from mahalpipe.stats import sampling
from mahalpipe.stats.arrays import Floats, Ints, select, stacked
from mahalpipe.stats.counts import Counts, log_bins
from mahalpipe.stats.reference import CLEAR_RATE
from mahalpipe.stats.selection import PValueCounts, leading

_CLEAR_BITS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Tallier:
    """Tallies the batches that one scorer judges."""

    scorer: Scorer
    plane: Plane
    id_columns: list[str]
    sample_rate: float

    @classmethod
    def make(cls, scorer: Scorer, carried: pa.Schema, output: Output, total_rows: int) -> Tallier:
        model = scorer.model
        known = {*model.feature_names, *model.strata.group_by, model.strata.label}
        others = [f for f in carried if f.name not in known and not pa.types.is_nested(f.type)]
        ids = [f.name for f in others if looks_like_id(f.name) or pa.types.is_temporal(f.type)]
        # Reports get passed around, so other columns name rows only if the job chose them.
        chosen = [] if output.keep == "all" else [field.name for field in others]
        return cls(
            scorer, Plane.of(model), (ids or chosen)[:3], 1.5 * SAMPLE_ROWS / max(total_rows, 1)
        )

    def add(self, tally: Tally, batch: Batch, verdict: Verdict) -> Tally:
        model = self.scorer.model
        scores = verdict.scores
        scored = slice(None) if verdict.scored is None else np.flatnonzero(verdict.scored)
        codes = scores.codes[scored]
        distance = verdict.distance[scored]
        outliers = np.flatnonzero(verdict.is_outlier)
        if len(distance) and np.isinf(distance.max()):
            distance = distance[np.isfinite(distance)]
        confusion = Counts.empty()
        if verdict.labels is not None:
            true = verdict.labels[scored]
            known = true != NO_LABEL
            confusion = confusion_counts(true[known], codes[known], len(model.strata))

        # Only a row that beats the leaders so far is worth describing.
        floor = tally.leaders[-1]["mahalanobis"] if len(tally.leaders) == LEADERS else -1
        contenders = outliers[verdict.distance[outliers] > floor]
        is_timed = verdict.event is not None and len(batch) > 0
        return tally.merge(
            Tally(
                Counts.of(scores.notes),
                Counts.of(log_bins(np.clip(distance, 2.0**-10, 2.0**40), DISTANCE_BITS)),
                Counts.of(codes) if len(model.strata) > 1 else Counts.repeated(0, len(codes)),
                Counts.of(scores.codes[outliers]),
                confusion,
                PValueCounts.from_p_values(CLEAR_RATE, verdict.p_value[scored], _CLEAR_BITS),
                self._sample(batch, verdict),
                self.describe(
                    batch, verdict, contenders[leading(verdict.distance[contenders], LEADERS)]
                ),
                Timeline.of(batch, verdict, outliers) if is_timed else None,
                traces_of(batch, verdict, outliers, tally.traces or []) if is_timed else None,
            )
        )

    def _points(self, verdict: Verdict, rows: Ints) -> Floats:
        values = stacked(select(verdict.columns, rows))
        return self.plane.points(values, verdict.scores.codes[rows], verdict.distance[rows])

    def _sample(self, batch: Batch, verdict: Verdict) -> Floats:
        """One row at random from each of equal runs, which spares a hash per row."""
        size = min(len(batch), max(int(len(batch) * self.sample_rate), 8))
        draws = sampling.uniform(sampling.stream(batch.locate(0)), np.arange(2 * size))
        edges = np.arange(size + 1) * len(batch) // size
        rows = edges[:-1] + (draws[:size] * np.diff(edges)).astype(int)
        labels = np.full(size, NO_LABEL) if verdict.labels is None else verdict.labels[rows]
        priority = draws[size:] * size / len(batch)
        points = self._points(verdict, rows)
        sample = np.vstack(
            [priority, points, verdict.is_outlier[rows], labels, verdict.scores.codes[rows]]
        )
        return sample[:, np.isfinite(points).all(axis=0) & ~np.isnan(verdict.distance[rows])]

    def describe(self, batch: Batch, verdict: Verdict, rows: Ints) -> list[dict[str, Any]]:
        if not len(rows):
            return []
        model = self.scorer.model
        codes = verdict.scores.codes[rows]
        names = model.feature_names
        points = self._points(verdict, rows)
        reasons = np.stack(verdict.reasons(rows), axis=2).tolist()
        ids = {name: batch.stored(name) for name in self.id_columns}
        leaders = []
        for place, row in enumerate(rows.tolist()):
            file, number = batch.locate(row)
            leader = {
                "file": file,
                "row": number + 1,
                "ids": {name: _text(column[row : row + 1]) for name, column in ids.items()},
                "mahalanobis": float(verdict.distance[row]),
                "p_value": float(verdict.p_value[row]),
                "reasons": [
                    {
                        "feature": names[int(feature)],
                        "value": value,
                        "expected": expected,
                        "share": share,
                    }
                    for feature, value, expected, share in reasons[place]
                    if value == value
                ],
                "point": points[:, place].tolist(),
            }
            if model.strata.label or model.strata.group_by:
                leader["class" if model.strata.label else "group"] = model.strata.name(codes[place])
            leaders.append(leader)
        return leaders


def _text(cell: pa.Array) -> str | int | None:
    if pa.types.is_integer(cell.type):
        return cell[0].as_py()
    try:
        text = cell.cast(pa.string())[0].as_py()
    except pa.ArrowException:
        text = str(cell[0])
    return text and text[:80]
