"""Joining flagged rows into events. An event is a row of numbers, so that many merge at once."""

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints

N_REASONS = 3
# The columns. SINCE counts its series' rows after its last. The reasons are those of its peak.
ID, START, END, ROWS, PEAK, LEAST_P, SINCE = range(7)
REASONS = slice(7, 7 + 4 * N_REASONS)
WIDTH = REASONS.stop


def joined(pieces: Floats, series: Ints, places: Floats, gap: float) -> tuple[Floats, Ints, Ints]:
    """Pieces, by series and in order, are one event while their `places` lie within `gap`.

    Gives the events, each piece's event, and each event's peak piece.
    """
    begins = (np.diff(series, prepend=-1) != 0) | (np.diff(places, prepend=-np.inf) > gap)
    firsts = np.flatnonzero(begins)
    owner = np.cumsum(begins) - 1
    if not len(firsts):
        return pieces, owner, firsts
    lasts = np.append(firsts[1:], len(pieces)) - 1
    peaks = np.lexsort((-pieces[:, PEAK], owner))[firsts]
    events = pieces[peaks]
    events[:, [ID, START]] = pieces[firsts][:, [ID, START]]
    events[:, [END, SINCE]] = pieces[lasts][:, [END, SINCE]]
    events[:, ROWS] = np.add.reduceat(pieces[:, ROWS], firsts)
    events[:, LEAST_P] = np.minimum.reduceat(pieces[:, LEAST_P], firsts)
    return events, owner, peaks
