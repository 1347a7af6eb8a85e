"""How coarsely values were read or written down."""

import numpy as np

from mahalpipe.stats.arrays import Floats, Mask

_PROBE_ROWS = 512
_MOST_DIGITS = 12
YES_OR_NO = -1.0  # in place of a step, since nothing was rounded


def reading_steps(values: Floats) -> Floats:
    """The usual gap between each feature's distinct values, or zero where few values repeat."""
    probe = np.sort(values[:, :: max(values.shape[1] // _PROBE_ROWS, 1)], axis=1)
    repeats = (probe[:, 1:] == probe[:, :-1]).sum(axis=1)
    steps = np.zeros(len(values))
    for feature in np.flatnonzero(2 * repeats > np.isfinite(probe).sum(axis=1)):
        column = values[feature]
        distinct, counts = np.unique(column[np.isfinite(column)], return_counts=True)
        # A grid repeats its other values too. A constant with a few departures is none.
        others = np.delete(counts, counts.argmax())
        if distinct.tolist() == [0, 1]:
            steps[feature] = YES_OR_NO
        elif len(others) and (len(others) == 1 or others.sum() >= 2 * len(others)):
            steps[feature] = np.quantile(np.diff(distinct), 0.25, method="lower")
    return steps


def printed_steps(values: Floats) -> Floats:
    """(n_features, n_rows): the unit of each value's last digit, supposing that its whole row was
    printed to one number of decimals or of significant digits. Zero for a row at full precision."""
    size = np.abs(np.nan_to_num(values, posinf=0.0, neginf=0.0))
    leading = 10 ** np.floor(np.log10(np.where(size > 0, size, 1.0)))
    steps = np.zeros(values.shape)
    for digits in range(_MOST_DIGITS, -1, -1):
        for unit in (np.full_like(size, 10.0**-digits), leading * 10.0**-digits):
            units = size / unit
            fits = ((np.abs(units - np.round(units)) <= 4e-16 * units) & (units < 1e13)).all(axis=0)
            steps[:, fits] = np.maximum(steps, unit)[:, fits]
    return steps


def rare_answers(values: Floats) -> Mask:
    """The rows that give the uncommon answer in some feature of zeros and ones."""
    found = np.zeros(values.shape[1], bool)
    first = values[:, :32]
    for column in values[((first == 0) | (first == 1) | np.isnan(first)).all(axis=1)]:
        rare, common = sorted((column == 0, column == 1), key=np.count_nonzero)
        if 0.003 < rare.mean() < 0.15 and (rare | common | np.isnan(column)).all():
            found |= rare
    return found
