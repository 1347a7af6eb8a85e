"""How unusual the rows were over time, in all and in the most flagged series."""

import math
from dataclasses import dataclass

import numpy as np

from mahalpipe.model.decision import Decision
from mahalpipe.model.strata import Stratum
from mahalpipe.model.verdicts import Verdict
from mahalpipe.sources.batches import Batch
from mahalpipe.sources.clock import Clock
from mahalpipe.stats.arrays import Floats, Ints
from mahalpipe.stats.selection import leading
from mahalpipe.stats.time_bins import N_BINS, TimeBins

KEPT_SERIES = 64
CEILING = 4  # limits: no height counts for more, so that one glitch cannot lift its whole bin
ROWS, FLAGGED, HEIGHTS = range(3)  # what is summed in each bin


def limit_height(decision: Decision) -> float:
    """A row's height is what the rule judges: its distance, or minus the log10 of its p-value."""
    return -math.log10(decision.limit) if decision.rule == "alpha" else decision.limit


def _heights(verdict: Verdict, rows: Ints | slice) -> Floats:
    decision = verdict.model.decision
    if decision.rule == "alpha":
        return -np.log10(np.maximum(verdict.p_value[rows], max(decision.limit**CEILING, 1e-300)))
    return np.minimum(verdict.distance[rows], CEILING * decision.limit)


@dataclass(frozen=True, eq=False)
class Timeline:
    """Scored rows by bin of time. Beyond `KEPT_SERIES`, a series lacks its quiet stretches."""

    clock: Clock
    bins: TimeBins
    totals: Floats  # (2, N_BINS): ROWS and FLAGGED, of every series
    names: list[Stratum]
    sums: Floats  # (n_names, 3, N_BINS)
    peaks: Floats  # (n_names, N_BINS): the greatest height

    @classmethod
    def of(cls, batch: Batch, verdict: Verdict, flagged: Ints) -> Timeline:
        assert batch.reader.clock is not None
        names, codes = batch.series
        bins = TimeBins.of(batch.times)
        places = bins.places(batch.times)
        scored = slice(None) if verdict.scored is None else np.flatnonzero(verdict.scored)
        totals = [np.bincount(places[rows], minlength=N_BINS) for rows in (scored, flagged)]

        kept = leading(np.bincount(codes[flagged], minlength=len(names)) * 1.0, KEPT_SERIES)
        rows = scored
        if len(kept) < len(names):
            is_kept = np.bincount(kept, minlength=len(names)).astype(bool).take(codes)
            rows = np.flatnonzero(is_kept if verdict.scored is None else is_kept & verdict.scored)
        offsets = np.zeros(len(names), np.intp)
        offsets[kept] = N_BINS * np.arange(len(kept))
        cells = offsets.take(codes[rows]) + places[rows]
        heights = _heights(verdict, rows)
        peaks = np.zeros(len(kept) * N_BINS)
        np.maximum.at(peaks, cells, heights)
        summed = [(cells, None), (cells[verdict.is_outlier[rows]], None), (cells, heights)]
        sums = [np.bincount(at, by, len(peaks)).reshape(-1, N_BINS) for at, by in summed]
        return cls(
            batch.reader.clock,
            bins,
            np.array(totals, float),
            [names[code] for code in kept],
            np.stack(sums, axis=1, dtype=float),
            peaks.reshape(-1, N_BINS),
        )

    def merge(self, later: Timeline) -> Timeline:
        bins = self.bins.joined(later.bins)
        counts: dict[Stratum, float] = {}
        for part in (self, later):
            for name, count in zip(part.names, part.sums[:, FLAGGED].sum(axis=1), strict=True):
                counts[name] = counts.get(name, 0) + count
        names = sorted(sorted(counts, key=lambda n: (-counts[n], str(n)))[:KEPT_SERIES], key=str)
        places = {name: place for place, name in enumerate(names)}
        totals = np.zeros((2, N_BINS))
        sums = np.zeros((len(names), 3, N_BINS))
        peaks = np.zeros((len(names), N_BINS))
        for part in (self, later):
            own = [at for at, name in enumerate(part.names) if name in places]
            to = [places[part.names[at]] for at in own]
            totals += part.bins.widened(part.totals, bins)
            sums[to] += part.bins.widened(part.sums[own], bins)
            peaks[to] = np.maximum(peaks[to], part.bins.widened(part.peaks[own], bins, np.maximum))
        return Timeline(later.clock, bins, totals, names, sums, peaks)
