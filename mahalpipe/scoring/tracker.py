"""Judging rows in time order: the moving average of each series, and its events."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mahalpipe.encoding import digest
from mahalpipe.errors import DataError
from mahalpipe.job.schema import seconds_in
from mahalpipe.model.distances import without_no_data
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.law import log_odds_of
from mahalpipe.model.strata import Stratum, stratum_name
from mahalpipe.model.verdicts import Measured, Verdict
from mahalpipe.scoring.events import Events
from mahalpipe.scoring.scorer import Scorer
from mahalpipe.scoring.states import EVENT, LAST_ROW, LAST_TIME, LEVEL, LOG_SQUARED, States
from mahalpipe.sources.batches import Batch
from mahalpipe.sources.clock import MICROSECONDS, series_hash
from mahalpipe.stats import events, sampling
from mahalpipe.stats.arrays import Floats, Ints, stacked
from mahalpipe.stats.series import Order, bounded


class OutOfOrderError(DataError):
    """A row is earlier than one that its series has had."""

    def __init__(self, message: str, series: Stratum, time: float) -> None:
        super().__init__(message, series, time)
        self.series = series
        self.time = time

    def __str__(self) -> str:
        return str(self.args[0])

    def precedes(self, states: States) -> bool:
        return bool(self.time < states.of([self.series])[0, LAST_TIME])


class _Measures(NamedTuple):
    """Measured rows, with what enters their two moving averages."""

    rows: Measured
    log_squared: Floats
    levels: Floats | None

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, rows: Measured) -> _Measures:
        calibration = rows.model.calibration
        levels = None
        if calibration and calibration.trend:
            levels = bounded(calibration.levels(rows.scores, rows.fitted))
        return cls(rows, np.log(np.clip(rows.scores.reported, 1e-3, 1e300)), levels)


class Prepared(NamedTuple):
    """A batch, with all that can be found without the rows before it."""

    batch: Batch
    order: Order  # by the batch's own codes for its series
    measures: _Measures | None

    @classmethod
    def of(cls, scorer: Scorer, batch: Batch) -> Prepared:
        order = Order.of(batch.series[1], batch.times)
        _ = order.depths
        looks_back = _looks_back(scorer.model)
        return cls(batch, order, None if looks_back else _Measures.of(scorer.measure(batch)))


def _looks_back(model: FittedModel) -> bool:
    return bool(model.spec.time and model.spec.time.wandering)


def no_states(model: FittedModel) -> States:
    spec = model.spec
    assert spec.time is not None
    n_kept = (len(model.features) + len(spec.context or ())) * _looks_back(model)
    order = (spec.group_by, spec.time.column, spec.time.series)
    layout = digest(model.feature_entries, spec.context, order, n_kept)
    return States(layout, [], np.zeros((0, LAST_ROW.start + n_kept)))


class Tracker:
    """Follows the series through some batches, from the states that earlier rows left."""

    def __init__(self, scorer: Scorer, earlier: States) -> None:
        assert scorer.model.spec.time is not None and scorer.reader.clock is not None
        self._scorer = scorer
        self._time = scorer.model.spec.time
        self._clock = scorer.reader.clock
        self._earlier = earlier
        self._codes: dict[Stratum, int] = {}  # of the series that it has met
        self._table = earlier.of([])
        self._hashes = np.zeros(0, np.uint64)
        self._ended: list[tuple[Ints, Floats]] = []

    @property
    def before(self) -> States:
        """Of the series that it has met, as is `after`."""
        return replace(self.after, table=self._earlier.of(list(self._codes)))

    @property
    def after(self) -> States:
        return States(self._earlier.layout, list(self._codes), self._table)

    @property
    def events(self) -> Events:
        unended = np.flatnonzero(np.isfinite(self._table[:, events.ID]))
        parts = [*self._ended, (unended, self._table[unended, EVENT])]
        series, table = map(np.concatenate, zip(*parts, strict=True))
        is_open = np.arange(len(series)) >= len(series) - len(unended)
        features = self._scorer.model.feature_names
        return Events(self._clock, features, list(self._codes), series, table, is_open)

    def judge(self, parts: Sequence[Prepared]) -> list[Verdict]:
        """Their rows may be in any order, but none before those of an earlier call."""
        if not parts:
            return []
        batches = [part.batch for part in parts]
        bounds = np.cumsum([0, *map(len, batches)])
        times = np.concatenate([batch.times for batch in batches])
        order = self._order(parts, times)
        self._advance(order, times, batches, bounds)
        measured = [part.measures for part in parts if part.measures]
        measured = measured or list(
            map(_Measures.of, self._measured_from_previous(order, batches, bounds))
        )
        verdicts = list(map(Verdict.of, self._smoothed(order, measured, bounds)))
        ids = np.split(self._join_events(order, times, verdicts, bounds), bounds[1:-1])
        return [replace(each, event=own) for each, own in zip(verdicts, ids, strict=True)]

    def _series_codes(self, part: Prepared) -> Ints:
        """For each of the batch's own codes."""
        names = part.batch.series[0]
        present = [names[at] for at in part.order.codes.tolist()]
        if new := [name for name in present if name not in self._codes]:
            self._codes |= {name: code for code, name in enumerate(new, len(self._codes))}
            self._table = np.vstack([self._table, self._earlier.of(new)])
            self._hashes = np.append(self._hashes, np.array(list(map(series_hash, new)), np.uint64))
        return np.array([self._codes.get(name, 0) for name in names])

    def _order(self, parts: Sequence[Prepared], times: Floats) -> Order:
        codes = list(map(self._series_codes, parts))
        if len(parts) == 1:
            return parts[0].order.recoded(codes[0])
        by_row = [own[part.batch.series[1]] for own, part in zip(codes, parts, strict=True)]
        return Order.of(np.concatenate(by_row), times)

    def _advance(self, order: Order, times: Floats, batches: list[Batch], bounds: Ints) -> None:
        firsts = order.rows[order.starts]
        known = self._table[order.codes, LAST_TIME]
        if len(late := np.flatnonzero(times[firsts] < known)):
            row = firsts[late[0]]
            at = int(bounds.searchsorted(row, "right")) - 1
            series = list(self._codes)[order.codes[late[0]]]
            owner = f"the series {stratum_name(series)}" if series else "the input"
            raise OutOfOrderError(
                f"{batches[at].place(row - bounds[at])}: `{self._clock.column}` goes back to "
                f"{self._clock.text(times[row])}, but {owner} has reached "
                f"{self._clock.text(known[late[0]])} in an earlier folder or run. Put each row in "
                "the folder of its own time, or name what tells series apart in `time.series`.",
                series,
                times[row],
            )
        self._table[order.codes, LAST_TIME] = times[order.rows[order.lasts]]

    def _measured_from_previous(
        self, order: Order, batches: list[Batch], bounds: Ints
    ) -> list[Measured]:
        model = self._scorer.model
        values = np.hstack(
            [stacked([*without_no_data(model, each.features), *each.context]) for each in batches]
        )
        previous = order.previous(values, self._table[order.codes, LAST_ROW].T)
        self._table[order.codes, LAST_ROW] = values[:, order.rows[order.lasts]].T
        return list(
            map(self._scorer.measure, batches, np.hsplit(previous, bounds[1:-1]), strict=True)
        )

    @np.errstate(all="ignore")
    def _smoothed(self, order: Order, measures: list[_Measures], bounds: Ints) -> list[Measured]:
        """A row that was not scored leaves its series' average as it was."""
        measured = [each.rows for each in measures]
        scored = np.concatenate([each.scores.scored for each in measured])
        order = order if scored.all() else order.only(scored)

        def averaged(parts: list[Floats], column: int, start: float) -> list[Floats]:
            before = np.nan_to_num(self._table[order.codes, column], nan=start)
            found = order.averaged(np.concatenate(parts), before, self._time.smoothing)
            self._table[order.codes, column] = found[order.rows[order.lasts]]
            return np.split(found, bounds[1:-1])

        model = self._scorer.model
        squared = [each.log_squared for each in measures]
        distances = [
            np.exp(each / 2) for each in averaged(squared, LOG_SQUARED, np.log(model.rank))
        ]
        measured = [replace(m, smoothed=each) for m, each in zip(measured, distances, strict=True)]
        calibration = model.calibration
        if calibration is None or (trend := calibration.trend) is None:
            return measured
        levels = [each.levels for each in measures if each.levels is not None]
        return [
            replace(each, trend=log_odds_of(averages, each.scores.codes, each.fitted, trend))
            for each, averages in zip(measured, averaged(levels, LEVEL, trend.start), strict=True)
        ]

    def _join_events(
        self, order: Order, times: Floats, verdicts: list[Verdict], bounds: Ints
    ) -> Ints:
        """Gives each flagged row's event."""
        series, pieces, rows = self._pieces(order, times, verdicts)
        gap = self._time.event_gap
        by_rows = isinstance(gap, int)
        reach = seconds_in(gap) * MICROSECONDS if isinstance(gap, str) else gap
        places = -pieces[:, events.SINCE] if by_rows else pieces[:, events.END]
        found, owner, peaks = events.joined(pieces, series, places, reach)
        series = series[peaks]
        for verdict, start, stop in zip(verdicts, bounds, bounds[1:], strict=False):
            if len(here := np.flatnonzero((rows[peaks] >= start) & (rows[peaks] < stop))):
                reasons = np.stack(verdict.reasons(rows[peaks[here]] - start), axis=2)
                columns = slice(events.REASONS.start, events.REASONS.start + reasons[0].size)
                found[here, columns] = reasons.reshape(len(here), -1)

        idle = self._table[series, LAST_TIME] - found[:, events.END]
        is_open = found[:, events.SINCE] < reach if by_rows else idle <= reach
        self._table[order.codes, EVENT] = np.nan
        self._table[series[is_open], EVENT] = found[is_open]
        self._ended.append((series[~is_open], found[~is_open]))
        ids = np.zeros(len(times), np.int64)
        ids[rows[rows >= 0]] = found[owner[rows >= 0], events.ID]
        return ids

    def _pieces(
        self, order: Order, times: Floats, verdicts: list[Verdict]
    ) -> tuple[Ints, Floats, Ints]:
        """By series: its open event, and then each flagged row as an event of its own. Also their
        series, and their rows or -1."""
        places = np.flatnonzero(np.concatenate([v.is_outlier for v in verdicts])[order.rows])
        rows = order.rows[places]
        owner = order.starts.searchsorted(places, "right") - 1
        flagged = np.full((len(rows), events.WIDTH), np.nan)
        ids = sampling.row_hashes([times[rows]], [0]) ^ self._hashes[order.codes[owner]]
        flagged[:, events.ID] = ids & np.uint64(2**53 - 1)
        flagged[:, events.START] = times[rows]
        flagged[:, events.END] = times[rows]
        flagged[:, events.ROWS] = 1
        flagged[:, events.PEAK] = np.concatenate([each.distance for each in verdicts])[rows]
        flagged[:, events.LEAST_P] = np.concatenate([each.p_value for each in verdicts])[rows]
        flagged[:, events.SINCE] = order.lasts[owner] - places

        carried = self._table[order.codes, EVENT]
        carried[:, events.SINCE] += order.lengths
        unended = np.flatnonzero(np.isfinite(carried[:, events.ID]))
        series = order.codes[np.append(unended, owner)]
        by_series = np.argsort(series, kind="stable")
        rows = np.append(np.full(len(unended), -1), rows)
        return series[by_series], np.vstack([carried[unended], flagged])[by_series], rows[by_series]
