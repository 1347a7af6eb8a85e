"""Judging reference distances: whether they follow a law, and which of them are contamination."""

import numpy as np

from mahalpipe.stats.arrays import Floats, Mask, inner_products, ratio
from mahalpipe.stats.tails import chi2_tail, squared_at

CLEAR_RATE = 0.01  # the false discovery rate at which rows stand clear of the tail
TESTABLE_ROWS = 20

_CHECKED_SHARES = np.array([0.5, 0.2, 0.05, 0.01, 0.002, 0.0005])
_TOLERANCE = np.array([0.04, 0.06, 0.1, 0.15, 0.3, 0.5])  # a relative error that does no harm
_MOST_CONTAMINATION = 0.1


def discoveries(p_values: Floats, n_tests: int | None = None) -> Mask:
    """Benjamini and Hochberg's (1995) at `CLEAR_RATE`. The tests left out of `p_values` have
    none."""
    small = np.sort(p_values[p_values <= CLEAR_RATE])
    passed = small[small <= CLEAR_RATE * np.arange(1, len(small) + 1) / (n_tests or len(p_values))]
    return p_values <= passed.max(initial=-1.0)


def is_uniform(p_values: Floats, n_tests: int = 1) -> bool:
    """Whether the p-values could be right, but for any that stand clear.

    It takes an error that is both large and beyond chance to say no. Chance allows for `n_tests`.
    """
    clear = discoveries(p_values)
    rest = p_values[~clear]
    if len(rest) < TESTABLE_ROWS:
        return True
    deviations = np.sqrt(2 * np.log(n_tests) + 9)
    floor = p_values[clear].max(initial=0.0)  # ordinary rows below it went with them
    expected = len(rest) * np.maximum(_CHECKED_SHARES - floor, 0.0) / (1 - floor)
    found = np.array([np.count_nonzero(rest < share) for share in _CHECKED_SHARES])
    # The root of a count has a deviation of a half, however small the count.
    unlikely = 2 * np.abs(np.sqrt(found + 0.375) - np.sqrt(expected + 0.375)) > deviations
    harmful = np.abs(found - expected) > _TOLERANCE * expected
    spread = abs(np.abs(rest - 0.5).mean() - 0.25)  # heavy tails crowd both ends
    spread_differs = spread > max((deviations - 0.3) / np.sqrt(48 * len(rest)), 0.015)
    return not (spread_differs or (unlikely & harmful).any() or clear.mean() > 0.5)


def standing_clear(levels: Floats, rank: int) -> Mask:
    """Which of the log squared distances lie too far beyond the rest to be their tail.

    Where the rest follow a scaled chi-square, that law is the judge. Otherwise it is a power law
    through the upper part of the bulk, which is heavier than most real tails.
    """
    squared = np.exp(levels - np.median(levels))
    middle = squared_at(0.0, np.array([rank]), np.array([np.inf]))
    clear = np.zeros(len(levels), bool)
    for _ in range(3):
        p_values = chi2_tail(squared * (middle / np.median(squared[~clear])), rank)
        clear = discoveries(p_values)
    if len(levels) >= 500 and is_uniform(p_values):
        return clear
    return _beyond_power_law(levels)


def _beyond_power_law(levels: Floats) -> Mask:
    ordered = np.sort(levels)
    n_rows = len(ordered)
    n_suspects = max(int(_MOST_CONTAMINATION * n_rows), 1)
    start = int(0.6 * n_rows)
    end = n_rows - n_suspects - 1
    # The suspects count as reaching the end of the window, and no further.
    exposure = (np.minimum(ordered[start + 1 :], ordered[end]) - ordered[start]).sum()
    if end <= start or exposure <= 0:
        return np.zeros(n_rows, bool)
    excess = np.maximum(levels - ordered[end], 0.0)
    p_values = (
        (n_suspects + 1) / (n_rows + 1) * np.exp(-(end - start) * np.log1p(excess / exposure))
    )
    return discoveries(p_values)


def follows_order(standard: Floats, same_series: Mask) -> bool:
    """Whether rows (n_features, n_rows) of unit variance resemble the rows before them.

    `same_series` marks the neighbours, (n_rows - 1,), that belong together.
    """
    bounded = np.clip(np.nan_to_num(standard), -3.0, 3.0)
    bounded -= bounded.mean(axis=1, keepdims=True)
    products = bounded[:, 1:] * bounded[:, :-1]
    sums = inner_products(products, same_series * 1.0)
    scores = ratio(sums, np.sqrt(inner_products(products**2, same_series * 1.0)))
    return bool(scores.max() > 4.5 or scores.sum() > 3.5 * np.sqrt(len(scores)))
