"""Values that no fit should see: wild ones, and codes that stand for no data."""

import re

import numpy as np

from mahalpipe.stats.arrays import Floats, Mask, ratio

INFLATION = 10  # wild values are left out only if they raise a variance this many times
MOST_WILD = 0.01  # as a share of the rows

_MOST_GROSS = 0.05  # the share, if they are several times as far out again
_GAUSSIAN_HEAVINESS = 2.9  # the 95th percentile of the deviations, over their median
_FEWEST_VALUES = 4
_TYPE_LIMITS = {2**bits + step for bits in (7, 8, 12, 15, 16, 24, 31, 32) for step in (-1, 0)}
_CONTINUOUS_VALUES = 10


def bounds(values: Floats, variances: Floats, most: float | None = None) -> Floats:
    """(2, n_features): beyond what each row of `values` is wild. They are a sample, and
    `variances` those of all the rows. The bounds are infinite where nothing wild matters.

    `most` is the largest share that may be wild, if that is to be less than usual.
    """
    ends = np.repeat([[-np.inf], [np.inf]], len(values), axis=1)
    centre, reach, heaviness = np.array(list(map(_tame_range, values))).T
    distances = np.nan_to_num(np.abs(values - centre[:, None]), nan=-1.0, posinf=-1.0)
    wild = _inflated(distances, reach, variances)
    if not wild.any():
        return ends
    excess = np.sort((distances[wild] / reach[wild, None]).max(axis=0))
    # More than a few rows out there belong to the data, unless they are much further still.
    ordinary = excess[-1 - max(int((most or MOST_WILD) * len(excess)), 1)]
    gross = (
        most is None and ordinary >= heaviness[wild].max() and np.mean(excess > 1) <= _MOST_GROSS
    )
    if ordinary > 1 and not gross:
        reach *= ordinary
        wild &= _inflated(distances, reach, variances)
    # On a coarse grid, so that a few new rows seldom move them and cached work stays of use.
    step = 2.0 ** np.floor(np.log2(reach[wild]) - 1)
    ends[0, wild] = np.floor((centre - reach)[wild] / step) * step
    ends[1, wild] = np.ceil((centre + reach)[wild] / step) * step
    return ends


def _inflated(distances: Floats, reach: Floats, variances: Floats) -> Mask:
    """Whether the values beyond the reach hold nearly all of each variance. A gap is negative."""
    present = distances >= 0
    tame = present & (distances <= reach[:, None])
    total, within = (
        ratio(np.where(each, distances**2, 0).sum(axis=1), each.sum(axis=1))
        for each in (present, tame)
    )
    return np.isfinite(reach) & (np.maximum(variances, total) >= INFLATION * within)


def _tame_range(values: Floats) -> tuple[float, float, float]:
    """The centre of some values, how far from it they may plausibly lie, and how heavy their tails
    are. The reach is ten deviations of a Gaussian, and more under heavier tails."""
    values = values[np.isfinite(values)]
    centre = float(np.median(values)) if len(values) else 0.0
    varied = np.sort(np.abs(values[values != centre] - centre))  # rest says nothing of the spread
    if len(varied) < _FEWEST_VALUES:
        return centre, np.inf, np.inf
    upper = varied[min(int((1 - _MOST_GROSS) * len(varied)), len(varied) - 2)]
    heaviness = max(upper / varied[(len(varied) - 1) // 2], _GAUSSIAN_HEAVINESS)
    caution = 1 + (12 / len(varied)) ** 3
    # In a series, a far stretch is a regime of its own rather than a spoilt entry.
    is_series = np.median(np.abs(np.diff(values))) < 0.7 * varied[(len(varied) - 1) // 2]
    mostly_at_rest = 2 * len(varied) <= len(values)
    return (
        centre,
        upper * heaviness**1.5 * caution,
        np.inf if mostly_at_rest or is_series else heaviness,
    )


def no_data_codes(values: Floats) -> list[float]:
    """The values that are often repeated, at an extreme and far from the rest of a column that is
    otherwise continuous."""
    values = values[np.isfinite(values)]
    codes: list[float] = []
    while len(values):
        extremes = (float(values.min()), float(values.max()))
        found = [each for each in extremes if _is_code(each, values)]
        if not found:
            break
        codes += found
        values = values[~np.isin(values, found)]
    return codes


def _is_code(value: float, values: Floats) -> bool:
    is_it = values == value
    if value == 0 or np.count_nonzero(is_it) <= max(MOST_WILD * len(values), 1):
        return False
    rest = values[~is_it]
    if len(np.unique(rest[:: max(len(rest) // 1000, 1)])) < _CONTINUOUS_VALUES:
        return False
    low, high = np.quantile(rest, [0.25, 0.75])
    low, high = np.quantile(rest[np.abs(rest - low) <= 50 * (high - low)], [0.01, 0.99])
    gap = max(low - value, value - high)
    if 0 < value < low or high < value < 0:  # toward zero: where a machine rests
        return False
    if _is_usual_code(value) or (value < 0 <= low and value.is_integer()):
        return bool(
            gap > 0.75 * (high - low)
            and gap > 2 * np.abs(rest - value).min() / 3 > 0.4 * (high - low)
        )
    return bool(np.abs(rest - value).min() > 20 * (high - low) and is_it.mean() < 0.5)


def _is_usual_code(value: float) -> bool:
    nines = re.fullmatch(r"9{2,}\d?(\.9+)?", f"{abs(value):.7g}")
    return bool(nines) or abs(value) in _TYPE_LIMITS or abs(value) >= 1e15
