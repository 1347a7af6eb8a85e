"""Mergeable summaries that choose a cutoff from the whole input: the top k, and FDR control."""

from dataclasses import dataclass

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints
from mahalpipe.stats.counts import Counts, bin_edges, log_bins


def leading(scores: Floats, k: int) -> Ints:
    """Where the k largest scores are, in order of place. Of equal scores the earliest count."""
    if len(scores) <= k:
        return np.arange(len(scores))
    cutoff = np.partition(scores, -k)[-k]
    above = np.flatnonzero(scores > cutoff)
    tied = np.flatnonzero(scores == cutoff)
    return np.sort(np.concatenate([above, tied[: k - len(above)]]))


@dataclass(frozen=True, eq=False)
class Top:
    """The k largest scores with their positions in the input, kept in the input's order."""

    k: int
    scores: Floats
    positions: Ints

    @classmethod
    def from_scores(cls, k: int, scores: Floats, positions: Ints) -> Top:
        kept = leading(scores, k)
        return cls(k, scores[kept], positions[kept])

    def merge(self, later: Top) -> Top:
        scores = np.concatenate([self.scores, later.scores])
        return Top.from_scores(self.k, scores, np.concatenate([self.positions, later.positions]))


_FDR_BITS = 12  # bins 0.02% wide


@dataclass(frozen=True, eq=False)
class PValueCounts:
    """A fine histogram of the p-values up to the false discovery rate."""

    rate: float
    total: int
    counts: Counts

    @classmethod
    def from_p_values(cls, rate: float, p_values: Floats, bits: int = _FDR_BITS) -> PValueCounts:
        """Fewer `bits` fill only some of the bins, each rounded up, which keeps the counts
        short."""
        small = np.maximum(p_values[p_values <= rate], 1e-20)
        coarse = Counts.of(log_bins(small, bits))
        return cls(
            rate, len(p_values), Counts((coarse.values + 1 << _FDR_BITS - bits) - 1, coarse.counts)
        )

    def merge(self, other: PValueCounts) -> PValueCounts:
        return PValueCounts(self.rate, self.total + other.total, self.counts.merge(other.counts))

    def cutoff(self) -> float:
        """The largest p-value to flag (Benjamini and Hochberg, 1995). Each bin counts at its
        upper edge, so rounding can only flag fewer."""
        edges = bin_edges(self.counts.values + 1, _FDR_BITS)
        line = np.cumsum(self.counts.counts) * self.rate / max(self.total, 1)
        return float(line[edges <= line].max(initial=0.0))

    def n_discoveries(self) -> int:
        edges = bin_edges(self.counts.values + 1, _FDR_BITS)
        return int(self.counts.counts[edges <= self.cutoff()].sum())
