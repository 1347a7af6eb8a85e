"""The readings around the largest events, with the values that were expected of them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mahalpipe.model.strata import Stratum
from mahalpipe.model.verdicts import Verdict
from mahalpipe.sources.batches import Batch
from mahalpipe.stats.arrays import Floats, Ints
from mahalpipe.stats.time_bins import TimeBins

TRACES = 8
_FEATURES = 6
_LEAST_MARGIN = 20  # rows either side of an event
TIME, DISTANCE, IS_FLAGGED = range(3)  # the rows of `Trace.points`
VALUE, EXPECTED, SHARE = range(3)  # the rows of each feature in `Trace.readings`


@dataclass(frozen=True, eq=False)
class Trace:
    """The farthest row in each bin of time, through one event and a little either side."""

    event: int
    series: Stratum
    span: TimeBins  # of its flagged rows
    rows: int  # flagged
    bins: TimeBins
    points: Floats  # (3, n_points)
    features: Ints
    readings: Floats  # (n_features, 3, n_points), NaN where unknown

    @property
    def peak(self) -> int:
        return int(np.argmax(self.points[DISTANCE] * self.points[IS_FLAGGED]))

    def merge(self, later: Trace) -> Trace:
        bins = self.bins.joined(later.bins)
        points = np.hstack([self.points, later.points])
        features = np.union1d(self.features, later.features)
        readings = np.full((len(features), 3, points.shape[1]), np.nan)
        split = self.points.shape[1]
        readings[features.searchsorted(self.features), :, :split] = self.readings
        readings[features.searchsorted(later.features), :, split:] = later.readings
        shown = _thinned(bins, points)
        telling = _telling(readings[..., shown], points[:, shown])
        return Trace(
            self.event,
            self.series,
            self.span.joined(later.span),
            self.rows + later.rows,
            bins,
            points[:, shown],
            features[telling],
            readings[telling][..., shown],
        )


def largest(traces: Iterable[Trace]) -> list[Trace]:
    """Each event once, by its number of rows and then by its peak."""
    whole: dict[int, Trace] = {}
    for trace in traces:
        whole[trace.event] = whole[trace.event].merge(trace) if trace.event in whole else trace
    return sorted(whole.values(), key=lambda t: (-t.rows, -t.points[DISTANCE, t.peak]))[:TRACES]


def traces_of(batch: Batch, verdict: Verdict, flagged: Ints, known: list[Trace]) -> list[Trace]:
    """Of the batch's events that are among the largest, counting the rows that `known` has."""
    assert verdict.event is not None
    owners = verdict.event[flagged]
    events, owner, sizes = np.unique(owners, return_inverse=True, return_counts=True)
    peaks = np.zeros(len(events))
    np.maximum.at(peaks, owner, verdict.distance[flagged])
    for trace in known:
        sizes[events == trace.event] += trace.rows
    chosen = np.lexsort((-peaks, -sizes))[:TRACES]
    chosen = chosen[sizes[chosen] >= (known[-1].rows if len(known) == TRACES else 0)]
    if not len(chosen):
        return []

    names, codes = batch.series
    members = [flagged[owner == at] for at in chosen]
    is_wanted = np.zeros(len(names), bool)
    is_wanted[[codes[own[0]] for own in members]] = True
    nearby = np.flatnonzero(is_wanted.take(codes))
    nearby = nearby if verdict.scored is None else nearby[verdict.scored[nearby]]
    nearby = nearby[np.argsort(batch.times[nearby], kind="stable")]
    times = batch.times[nearby]
    series = codes[nearby]
    outlines = []
    picked = []
    for own in members:
        span = TimeBins.of(batch.times[own])
        places = np.flatnonzero(series == codes[own[0]])
        first = places.searchsorted(times.searchsorted(span.start))
        stop = places.searchsorted(times.searchsorted(span.end, "right"))
        margin = max(_LEAST_MARGIN, int(stop - first) // 3)
        rows = nearby[places[max(first - margin, 0) : stop + margin]]
        event = int(verdict.event[own[0]])
        is_own = verdict.is_outlier[rows] & (verdict.event[rows] == event)
        points = np.array([batch.times[rows], verdict.distance[rows], is_own])
        bins = TimeBins.of(points[TIME])
        shown = _thinned(bins, points)
        outlines.append((event, names[codes[own[0]]], span, len(own), bins, points[:, shown]))
        picked.append(rows[shown])

    bounds = np.cumsum(list(map(len, picked)))[:-1]
    parts = np.split(_readings(verdict, np.concatenate(picked)), bounds, axis=2)
    traces = []
    for outline, readings in zip(outlines, parts, strict=True):
        telling = _telling(readings, outline[-1])
        traces.append(Trace(*outline, telling, readings[telling]))
    return traces


def _thinned(bins: TimeBins, points: Floats) -> Ints:
    """In each bin the farthest flagged point, or else the farthest."""
    places = bins.places(points[TIME])
    order = np.lexsort((-points[DISTANCE], -points[IS_FLAGGED], places))
    return order[np.diff(places[order], prepend=-1) > 0]


def _telling(readings: Floats, points: Floats) -> Ints:
    """The features with most of the flagged points' distance, in their own order."""
    shares = np.nansum(readings[:, SHARE, points[IS_FLAGGED] > 0], axis=1)
    return np.sort(np.argsort(-shares, kind="stable")[:_FEATURES])


def _readings(verdict: Verdict, rows: Ints) -> Floats:
    """Each feature's value, expected value and share."""
    values, root, expected = verdict.explain(rows)
    readings = np.stack([values, expected.T, np.minimum(root.T, 1e150) ** 2], axis=1)
    return np.where(np.isfinite(values)[:, None], readings, np.nan)
