"""A bounded sample of the training rows, drawn in pass 1."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mahalpipe.sources.batches import Batch
from mahalpipe.sources.clock import series_hash
from mahalpipe.sources.selection import Candidates, Selection
from mahalpipe.stats import sampling
from mahalpipe.stats.arrays import Floats, Ints, Mask, select, stacked
from mahalpipe.stats.series import Order

_SAMPLE_VALUES = 1 << 21
_FEWEST_ROWS = 1 << 13
_MOST_ROWS = 1 << 17
_RUN_ROWS = 256
HEADROOM = 1.25  # so that a cached sample still serves when the input has shrunk a little


def sample_size(n_features: int) -> int:
    return min(max(_SAMPLE_VALUES // n_features, _FEWEST_ROWS), _MOST_ROWS)


@dataclass(frozen=True, eq=False)
class Sample:
    """Every eligible row whose priority is below `rate`, in the input's order, gaps and all."""

    rate: float
    values: Floats  # (n_features, n_rows)
    codes: Ints
    weights: Floats
    priorities: Floats
    places: Ints  # (2, n_rows): a hash of the file's name, and the row's number in it
    context: Floats | None = None  # (n_context, n_rows)
    previous: Floats | None = None  # the features and the context of the row before
    # (4, n_rows) under `time`: the time, the series, the run of neighbours, and the run's priority.
    # Once in time order, (2, n_rows): the place in that order, and the run if it was drawn.
    when: Floats | None = None

    @classmethod
    def empty(cls, n_features: int) -> Sample:
        none = np.zeros(0)
        return cls(
            1.0, np.zeros((n_features, 0)), np.zeros(0, int), none, none, np.zeros((2, 0), int)
        )

    @classmethod
    def draw(cls, candidates: Candidates, seed: int, rate: float) -> Sample:
        batch = candidates.batch
        runs = _Runs.of(batch, seed, rate) if batch.reader.clock else None
        rows, priorities, places = runs.drawn if runs else batch.least_priorities(seed, rate)
        if candidates.eligible is not None:
            kept = candidates.eligible[rows]
            rows = rows[kept]
            priorities = priorities[kept]
            places = places[:, kept]
        values = stacked(select(candidates.columns, rows))
        weights = np.ones(len(rows)) if candidates.weights is None else candidates.weights[rows]
        sample = cls(rate, values, candidates.codes[rows], weights, priorities, places)
        context = batch.context
        if len(context):
            sample = replace(sample, context=context[:, rows])
        if runs:
            sample = replace(sample, when=runs.when(rows))
        if runs and candidates.looks_back:
            earlier = runs.order.previous(np.arange(len(batch)), -1)[rows]
            previous = stacked(select([*candidates.columns, *context], earlier))
            sample = replace(sample, previous=np.where(earlier < 0, np.nan, previous))
        return sample

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def is_whole(self) -> bool:
        return self.rate >= 1

    def take(self, rows: Ints | Mask) -> Sample:
        if rows.dtype == bool:
            if rows.all():
                return self
            rows = np.flatnonzero(rows)
        arrays = {name: each.take(rows, axis=-1) for name, each in self._arrays.items()}
        return Sample(self.rate, **arrays)

    @property
    def _arrays(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}

    def in_time_order(self) -> Sample:
        """Series by series, so that nothing depends on how the rows lay in their files."""
        if self.when is None:
            return self
        times, series, runs, run_priorities = self.when
        order = Order.of(np.unique(series, return_inverse=True)[1], times)
        runs = series if self.is_whole else np.where(run_priorities < self.rate, runs, np.nan)
        sample = self
        if self.is_whole and self.previous is not None:
            context = self.values[:0] if self.context is None else self.context
            previous = order.previous(np.vstack([self.values, context]), np.nan)
            sample = replace(self, previous=previous)
        when = np.array([np.arange(len(self)), runs[order.rows]])
        return replace(sample.take(order.rows), when=when)

    def thinned(self, rate: float) -> Sample:
        return self if rate >= self.rate else replace(self.take(self.priorities < rate), rate=rate)

    def recoded(self, codes: Ints) -> Sample:
        """With each code replaced by its entry of `codes`, less the rows that get -1."""
        found = codes[self.codes]
        return replace(self, codes=found).take(found >= 0)

    def merge(self, later: Sample) -> Sample:
        rate = min(self.rate, later.rate)
        parts = [each.thinned(rate)._arrays for each in (self, later) if len(each)] or [
            self._arrays
        ]
        arrays = {name: np.concatenate([p[name] for p in parts], axis=-1) for name in parts[0]}
        return Sample(rate, **arrays)

    def selection(self, weighted: bool) -> Selection:
        def draws(purpose: str, seed: int) -> Floats:
            return sampling.uniform(sampling.stream(purpose, seed), self.places.sum(axis=0))

        return Selection(self.values, self.codes, self.weights if weighted else None, draws)

    def by_stratum(self, n_strata: int) -> list[Ints]:
        """The rows of each, in order."""
        order = np.argsort(
            self.codes.astype(np.min_scalar_type(n_strata)), kind="stable"
        )  # by radix
        return np.split(order, np.cumsum(np.bincount(self.codes, minlength=n_strata))[:-1])


@dataclass(frozen=True, eq=False)
class _Runs:
    """A batch cut into runs of neighbours in time. A moving average is calibrated on those, so a
    row is drawn by its own priority or by its run's."""

    order: Order
    times: Floats
    series: Floats  # a hash for each row
    run: Ints
    ids: Floats  # of each run: a hash, which is also its priority
    drawn: tuple[Ints, Floats, Ints]  # as `Batch.least_priorities` gives

    @classmethod
    def of(cls, batch: Batch, seed: int, rate: float) -> _Runs:
        names, codes = batch.series
        order = Order.of(codes, batch.times)
        run = np.empty(len(batch), np.intp)
        run[order.rows] = np.cumsum(order.depths % _RUN_ROWS == 0) - 1
        start = sampling.stream("runs", seed, batch.locate(0))
        ids = sampling.uniform(start, np.arange(run.max() + 1))
        least = np.minimum(batch.draws("sample", seed), ids[run])
        rows = np.flatnonzero(_uniform(least) < rate)
        hashes = np.array(list(map(series_hash, names)), np.float64)
        drawn = (rows, _uniform(least[rows]), batch.places(rows))
        return cls(order, batch.times, hashes[codes], run, ids, drawn)

    def when(self, rows: Ints) -> Floats:
        ids = self.ids[self.run[rows]]
        return np.array([self.times[rows], self.series[rows], ids, _uniform(ids)])


def _uniform(least: Floats) -> Floats:
    """From the lesser of two uniform numbers."""
    return least * (2 - least)
