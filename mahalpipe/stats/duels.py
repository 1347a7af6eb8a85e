"""One versus one: each pair of classes has a decision value, positive where the later one wins."""

from collections.abc import Iterator

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints, spans

_TILE_VALUES = 1 << 20


def pairs(n_classes: int) -> Ints:
    """(n_pairs, 2): the earlier and the later class, in the order that every table here has."""
    return np.transpose(np.triu_indices(n_classes, 1))


def places(code: int, n_classes: int) -> Ints:
    """Where a class's pairs are, in the order of its rivals."""
    rivals = np.delete(np.arange(n_classes), code)
    earlier = np.minimum(rivals, code)
    return earlier * (2 * n_classes - earlier - 3) // 2 + np.maximum(rivals, code) - 1


def runs(n_rows: int, n_pairs: int) -> Iterator[slice]:
    """Rows to decide at a time, so that the table of decision values stays small."""
    return spans(n_rows, max(_TILE_VALUES // n_pairs, 8))


def standings(decisions: Floats, n_classes: int) -> Floats:
    """(n_classes, n_rows): each class's least decision value against a rival, the winner's highest.

    The winner has the most votes, and of those that tie, the mildest defeat. Where the votes
    overrule a class with a milder one, that class is put just below the winner.
    """
    if n_classes == 2:
        return np.vstack([-decisions, decisions])
    least = np.full((n_classes, decisions.shape[1]), np.inf)
    for code, against_later in _by_earlier_class(decisions, n_classes):
        np.minimum(least[code], -against_later.max(axis=0), out=least[code])
        np.minimum(least[code + 1 :], against_later, out=least[code + 1 :])
    # A class that beats every rival has won already.
    if len(rows := np.flatnonzero(least.max(axis=0) <= 0)):
        votes = np.zeros((n_classes, len(rows)), np.intp)
        for code, lost in _by_earlier_class(decisions[:, rows] > 0, n_classes):
            votes[code] += len(lost) - lost.sum(axis=0)
            votes[code + 1 :] += lost
        contested = least[:, rows]
        leading = votes == votes.max(axis=0)
        best = np.where(leading, contested, -np.inf).max(axis=0)
        below = np.minimum(contested, np.nextafter(best, -np.inf))
        least[:, rows] = np.where(leading, contested, below)
    return least


def _by_earlier_class(table: np.ndarray, n_classes: int) -> Iterator[tuple[int, np.ndarray]]:
    start = 0
    for code in range(n_classes - 1):
        stop = start + n_classes - 1 - code
        yield code, table[start:stop]
        start = stop
