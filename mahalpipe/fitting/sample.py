"""A bounded sample of the training rows, drawn in pass 1."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mahalpipe.sources.selection import Candidates, Selection
from mahalpipe.stats import sampling
from mahalpipe.stats.arrays import Floats, Ints, Mask, select, stacked

_SAMPLE_VALUES = 1 << 21
_FEWEST_ROWS = 1 << 13
_MOST_ROWS = 1 << 17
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

    @classmethod
    def empty(cls, n_features: int) -> "Sample":
        none = np.zeros(0)
        return cls(
            1.0, np.zeros((n_features, 0)), np.zeros(0, int), none, none, np.zeros((2, 0), int)
        )

    @classmethod
    def draw(cls, candidates: Candidates, seed: int, rate: float) -> "Sample":
        rows, priorities, places = candidates.batch.least_priorities(seed, rate)
        if candidates.eligible is not None:
            kept = candidates.eligible[rows]
            rows = rows[kept]
            priorities = priorities[kept]
            places = places[:, kept]
        values = stacked(select(candidates.columns, rows))
        weights = np.ones(len(rows)) if candidates.weights is None else candidates.weights[rows]
        return cls(rate, values, candidates.codes[rows], weights, priorities, places)

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def is_whole(self) -> bool:
        return self.rate >= 1

    def take(self, rows: Ints | Mask) -> "Sample":
        if rows.dtype == bool:
            if rows.all():
                return self
            rows = np.flatnonzero(rows)
        arrays: tuple[Any, ...] = (
            self.values,
            self.codes,
            self.weights,
            self.priorities,
            self.places,
        )
        return Sample(self.rate, *(each.take(rows, axis=-1) for each in arrays))

    def thinned(self, rate: float) -> "Sample":
        return self if rate >= self.rate else replace(self.take(self.priorities < rate), rate=rate)

    def recoded(self, codes: Ints) -> "Sample":
        """With each code replaced by its entry of `codes`, less the rows that get -1."""
        found = codes[self.codes]
        return replace(self, codes=found).take(found >= 0)

    def merge(self, later: "Sample") -> "Sample":
        rate = min(self.rate, later.rate)
        parts = [vars(each.thinned(rate)) for each in (self, later)]
        arrays = {
            name: np.concatenate([p[name] for p in parts], axis=-1)
            for name in parts[0]
            if name != "rate"
        }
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
