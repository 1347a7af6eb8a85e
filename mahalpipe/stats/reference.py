"""Judging reference distances: whether they follow a law, and which of them are contamination."""

import numpy as np

from mahalpipe.stats.arrays import Floats, Mask, inner_products, ratio
from mahalpipe.stats.tails import chi2_tail, squared_at

CLEAR_RATE = 0.01  # the false discovery rate at which rows stand clear of the tail
TESTABLE_ROWS = 20

_INNER_SHARES = np.array([0.05, 0.2])  # of the rows nearest to the mean
_OUTER_SHARES = np.array([0.5, 0.2, 0.05, 0.01, 0.002, 0.0005])
_TOLERANCE = np.array([0.25, 0.12, 0.05, 0.07, 0.1, 0.15, 0.3, 0.5])  # errors that do no harm
_FEW_ROWS = 500
_CAUTION = 3  # a tail can thicken beyond the part that the power law was fitted to
_GULF = 3.0  # in log squared distance
_CLUSTER_WIDTH = 0.4  # likewise
_MOST_CONTAMINATION = 0.1


def discoveries(p_values: Floats) -> Mask:
    """Benjamini and Hochberg's (1995) at `CLEAR_RATE`."""
    small = np.sort(p_values[p_values <= CLEAR_RATE])
    passed = small[small <= CLEAR_RATE * np.arange(1, len(small) + 1) / len(p_values)]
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
    shares = np.append(_INNER_SHARES, np.maximum(_OUTER_SHARES - floor, 0.0)) / (1 - floor)
    expected = len(rest) * shares
    inner = [np.count_nonzero(rest > 1 - share) for share in _INNER_SHARES]
    found = np.array([*inner, *(np.count_nonzero(rest < share) for share in _OUTER_SHARES)])
    # Beside outliers that stand clear lie others that do not quite.
    unclear = min(int(clear.sum()), CLEAR_RATE * len(rest))
    found = found - np.clip(found - expected, 0, unclear) * (np.arange(len(found)) >= len(inner))
    # The root of a count has a deviation of a half, however small the count.
    unlikely = 2 * (np.sqrt(found + 0.375) - np.sqrt(expected + 0.375)) / deviations
    harmful = np.abs(found - expected) > _TOLERANCE * expected
    spread = np.abs(rest - 0.5).mean() - 0.25  # heavy tails crowd both ends
    spread /= max((deviations - 0.3) / np.sqrt(48 * len(rest)), 0.015)
    errors = np.append(unlikely[harmful], spread)
    if clear.any() and len(rest) < _FEW_ROWS:  # a law that flags too few has found these at least
        return bool(errors.max() <= 1 and clear.mean() <= 0.5)
    return bool(np.abs(errors).max() <= 1 and clear.mean() <= 0.5)


def standing_clear(levels: Floats, rank: int, robust: bool) -> Mask:
    """Which of the log squared distances lie too far beyond the rest to be their tail.

    Where the rest follow a scaled chi-square, that law is the judge. Otherwise it is a power law
    through the upper part of the bulk, which is heavier than most real tails. Rows beyond a gulf
    are clear too: a tenth of all at most, or half under a `robust` fit.
    """
    squared = np.exp(levels - np.median(levels))
    if len(levels) >= _FEW_ROWS:
        p_values, clear = _under_chi2(squared, rank)
        if is_uniform(p_values):
            return clear | _surplus(p_values, clear)
        if clear.any() and rank > 1:
            # A cluster of outliers stretches the fit its way, so the rest have a direction fewer.
            p_values, clear = _under_chi2(squared, rank - 1)
            width = np.ptp(np.quantile(levels[clear], [0.25, 0.75])) if clear.any() else np.inf
            if width < _CLUSTER_WIDTH and is_uniform(2 * p_values[p_values < 0.5]):
                return clear
    return _beyond_power_law(levels) | beyond_gulf(levels, robust)


def beyond_gulf(levels: Floats, robust: bool) -> Mask:
    clear = np.zeros(len(levels), bool)
    upper = np.sort(levels)[int(len(levels) * (0.5 if robust else 1 - _MOST_CONTAMINATION)) - 1 :]
    if len(gulfs := np.flatnonzero(np.diff(upper) > _GULF)) and len(levels) >= TESTABLE_ROWS:
        clear |= levels > upper[gulfs[0]]
    return clear


def _under_chi2(squared: Floats, rank: int) -> tuple[Floats, Mask]:
    """The p-values under a chi-square that is scaled to the median, and its discoveries."""
    middle = squared_at(0.0, np.array([rank]), np.array([np.inf]))
    clear = np.zeros(len(squared), bool)
    for _ in range(3):
        p_values = chi2_tail(squared * (middle / np.median(squared[~clear])), rank)
        clear = discoveries(p_values)
    return p_values, clear


def _surplus(p_values: Floats, clear: Mask) -> Mask:
    """Rows of the tail to drop so that it holds no more than the law allows: at most as many
    again as stand clear."""
    tail = np.flatnonzero(~clear & (p_values < 5 * CLEAR_RATE))
    tail = tail[np.argsort(p_values[tail], kind="stable")]
    allowed = np.count_nonzero(~clear) * p_values[tail]
    over = np.floor(np.arange(1, len(tail) + 1) - allowed - np.sqrt(allowed))
    dropped = np.maximum.accumulate(
        np.clip(over, 0, min(int(clear.sum()), int(CLEAR_RATE * len(clear))))
    )
    surplus = np.zeros(len(p_values), bool)
    surplus[tail[np.diff(dropped, prepend=0) > 0]] = True
    return surplus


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
    return discoveries(_CAUTION * p_values)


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


def is_sorted_by_value(values: Floats) -> bool:
    """Whether some feature of (n_features, n_rows) is in order because the rows were sorted by it.
    A clock or a meter is in order too, but rises about evenly."""
    for column in values:
        steps = np.diff(column := column[np.isfinite(column)])
        rises = np.count_nonzero(steps > 0)
        falls = np.count_nonzero(steps < 0)
        if max(rises, falls) > 20 and min(rises, falls) <= 0.01 * max(rises, falls):
            ordered = np.sort(column)
            bend = np.abs(ordered - np.linspace(ordered[0], ordered[-1], len(ordered))).max()
            if bend > 0.15 * (ordered[-1] - ordered[0]):
                return True
    return False
