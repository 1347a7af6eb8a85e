"""From measured rows to their p-values and flags."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from mahalpipe.model.distances import explain_rows, nearest_other_class
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.scores import FIRST_UNSCORED, Note, Scores
from mahalpipe.stats.arrays import Columns, Floats, Ints, Mask, select, stacked
from mahalpipe.stats.reasons import Reasons, ranked

_TRIED_ELSEWHERE_BELOW = 0.05


@dataclass(frozen=True, eq=False)
class Measured:
    """Rows with their distances."""

    model: FittedModel
    columns: Columns
    scores: Scores
    fitted: Mask
    labels: Ints | None = None  # true class codes: -1 for one that the model lacks, or `NO_LABEL`
    readings: Columns | None = None  # the features as read, where `columns` are adjusted
    smoothed: Floats | None = None  # the moving average of the distance
    trend: Floats | None = None  # the log odds against so high an average

    @property
    def as_read(self) -> Columns:
        return self.columns if self.readings is None else self.readings

    @np.errstate(all="ignore")
    def explain(self, rows: Ints) -> tuple[Floats, Floats, Floats]:
        """The values as read (n_features, n_rows), and (n_rows, n_features) the root of each one's
        share and its expected value."""
        values = stacked(select(self.columns, rows))
        root, expected = explain_rows(self.model, values, self.scores, rows)
        if self.readings is None:
            return values, root, expected
        as_read = stacked(select(self.readings, rows))
        return as_read, root, expected + (as_read - values).T

    def reasons(self, rows: Ints) -> Reasons:
        return ranked(*self.explain(rows))

    @np.errstate(all="ignore")
    def p_values(self, log: bool = False) -> Floats:
        """Of the row and its moving average together, by Šidák's rule."""
        own = self._own_p_values(log)
        if self.trend is None:
            return own
        if log:
            least = np.minimum(own, -np.logaddexp(0.0, self.trend))
            return least + np.log(2 - np.exp(least))
        least = np.minimum(own, 1 / (1 + np.exp(self.trend)))
        return least * (2 - least)

    def _own_p_values(self, log: bool) -> Floats:
        """A row that is unusual for its predicted class may be ordinary for another."""
        model = self.model
        law = model.law
        p_values = law.p_values(self.scores, self.fitted, log)
        if model.classifier is None or not law.calibrated:
            return p_values
        limit = np.log(_TRIED_ELSEWHERE_BELOW) if log else _TRIED_ELSEWHERE_BELOW
        if len(rows := np.flatnonzero(p_values < limit)):
            other = nearest_other_class(model, select(self.columns, rows), self.scores.take(rows))
            p_values[rows] = np.fmax(
                p_values[rows], law.p_values(other, law.fitted_rows(other), log)
            )
        return p_values

    def surprise(self) -> Floats:
        """Orders rows as their p-values do, and by distance where those tie at one."""
        surprise = -self.p_values(log=True)
        if self.model.law.reference is not None:  # ranks tie, and the Gaussian law does not
            surprise = -self.model.law.gaussian.tail(self.scores, self.fitted, log=True)
        if len(rows := np.flatnonzero(surprise < 1e-9)):
            levels = self.model.law.gaussian.levels(self.scores.take(rows), self.fitted[rows])
            surprise[rows] = np.clip(levels, -1e3, 1e3) - 1e3
        return surprise


@dataclass(frozen=True, eq=False)
class Verdict(Measured):
    """Rows with their distances, p-values and flags."""

    distance: Floats = field(kw_only=True)
    p_value: Floats = field(kw_only=True)
    is_outlier: Mask = field(kw_only=True)  # False for a row that was not scored
    scored: Mask | None = field(kw_only=True)  # None when every row was
    event: Ints | None = field(default=None, kw_only=True)  # under `time`: a flagged row's id

    @classmethod
    def of(cls, rows: Measured, beyond_cutoff: Callable[[Floats], Mask] | None = None) -> Verdict:
        """`beyond_cutoff` flags p-values for the rules that span the whole input."""
        model = rows.model
        decision = model.decision
        scores = rows.scores
        distance = np.sqrt(scores.reported)
        p_value = rows.p_values()
        if beyond_cutoff:
            is_outlier = beyond_cutoff(p_value)
        else:
            is_outlier = (
                p_value < decision.limit if decision.rule == "alpha" else distance > decision.limit
            )
        if scores.broken is not None and model.law.flags_every_break and decision.rule != "top":
            is_outlier |= scores.broken
        scored = None if scores.notes.max(initial=0) < FIRST_UNSCORED else scores.scored
        if scored is not None:
            is_outlier &= scored
        if decision.reject:
            scores = replace(
                scores, notes=np.maximum(scores.notes, is_outlier * np.uint8(Note.rejected))
            )
        return cls(
            model,
            rows.columns,
            scores,
            rows.fitted,
            rows.labels,
            rows.readings,
            rows.smoothed,
            rows.trend,
            distance=distance,
            p_value=p_value,
            is_outlier=is_outlier,
            scored=scored,
        )

    def written(self, setting: str) -> Mask | slice:
        """The rows that this setting of `output.rows` keeps."""
        return self.is_outlier | ~self.scores.scored if setting == "outliers" else slice(None)
