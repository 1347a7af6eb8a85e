"""Bins of time whose width is a power of two, so that each lies within one of a longer span."""

import math
from typing import NamedTuple

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints

N_BINS = 256


class TimeBins(NamedTuple):
    """The narrowest bins of which `N_BINS` cover a span."""

    start: float
    end: float

    @classmethod
    def of(cls, times: Floats) -> TimeBins:
        return cls(float(times.min()), float(times.max()))

    def joined(self, other: TimeBins) -> TimeBins:
        return TimeBins(min(self.start, other.start), max(self.end, other.end))

    @property
    def width(self) -> float:
        least = max((self.end - self.start) / N_BINS, math.ulp(max(map(abs, self))), 2.0**-100)
        width = 2.0 ** (math.frexp(least)[1] - 1)
        while self.end // width - self.start // width >= N_BINS:
            width *= 2
        return width

    @property
    def lefts(self) -> Floats:
        """Where each bin begins. The last few may lie beyond the span."""
        return (self.start // self.width + np.arange(N_BINS)) * self.width

    def places(self, times: Floats) -> Ints:
        shifted = times / self.width
        np.floor(shifted, out=shifted)
        shifted -= self.start // self.width
        return shifted.astype(np.intp)

    def widened(self, cells: Floats, wider: TimeBins, combine: np.ufunc = np.add) -> Floats:
        """`cells` is (..., N_BINS), with nothing negative, and zero in an empty bin."""
        used = int(self.end // self.width - self.start // self.width) + 1
        places = wider.places(np.maximum(self.lefts[:used], self.start))
        firsts = np.flatnonzero(np.diff(places, prepend=-1))
        found = np.zeros(cells.shape)
        found[..., places[firsts]] = combine.reduceat(cells[..., :used], firsts, axis=-1)
        return found
