"""Values so far out that no fit should see them."""

import numpy as np

from mahalpipe.stats.arrays import Floats, Mask, ratio

INFLATION = 10  # wild values are left out only if they raise a variance this many times
MOST_WILD = 0.01  # as a share of the rows

_MOST_GROSS = 0.05  # the share, if they are several times as far out again
_GAUSSIAN_HEAVINESS = 2.9  # the 95th percentile of the deviations, over their median
_FEWEST_VALUES = 4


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
