"""Finding the codes, such as -9999, that stand for no data although nobody has said so."""

import re

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints
from mahalpipe.stats.wild import MOST_WILD

_TYPE_LIMITS = {2**bits + step for bits in (7, 8, 12, 15, 16, 24, 31, 32) for step in (-1, 0)}
_CONTINUOUS_VALUES = 10
_END_VALUES = 8  # a few strays may lie beyond a code
_PROBE_ROWS = 4096
# How many times the range of the other values it must lie from them:
_USUAL_CODE_GAP = 0.75
_GAP_IF_COARSE = 20
_GAP_IF_UNUSUAL = 150  # a timeout or a top speed is nearer


def no_data_codes(values: Floats, codes: Ints, are_classes: bool) -> list[list[float]]:
    """For each feature of (n_features, n_rows). A few rows with codes are merely wild."""
    found = [_far_repeats(column) for column in values]
    sizes = np.bincount(codes)
    coded = np.zeros(len(codes), bool)
    for column, own in zip(values, found, strict=True):
        for value in list(own):
            has_it = column == value
            if (
                are_classes
                and (np.bincount(codes[has_it], minlength=len(sizes)) > 0.95 * sizes).any()
            ):
                own.remove(value)  # it is what that class is like
            else:
                coded |= has_it
    counts = np.bincount(codes[coded], minlength=len(sizes))
    common = (counts > np.maximum(MOST_WILD * sizes, 2)).any()
    return found if common or coded.sum() > max(MOST_WILD * len(codes), 1) else [[] for _ in found]


def _far_repeats(values: Floats) -> list[float]:
    """The values that are repeated, at an end of a column and far from the rest of it."""
    values = np.sort(values)
    values = values[values.searchsorted(-np.inf, "right") : values.searchsorted(np.inf)]
    found: list[float] = []
    while candidates := _repeats_at_the_ends(values):
        usual = [each for each in candidates if _is_usual(each)]
        new = [
            each
            for each in candidates
            if _is_code(each, _without(values, {each, *usual}))
            or _is_code(each, _without(values, {each}))
        ]
        if not new:
            break
        found += new
        values = _without(values, set(new))
    return found


def _repeats_at_the_ends(ordered: Floats) -> list[float]:
    """The outermost repeated value at each end."""
    found = set()
    for end in (ordered[: _END_VALUES + 2], ordered[: -_END_VALUES - 3 : -1]):
        found.update(end[1:][end[1:] == end[:-1]][:1].tolist())
    return sorted(found - {0})


def _without(ordered: Floats, values: set[float]) -> Floats:
    return ordered[~np.isin(ordered, list(values))]


def _is_code(value: float, rest: Floats) -> bool:
    """`rest` is in order."""
    probe = rest[:: max(len(rest) // _PROBE_ROWS, 1)]
    if len(probe) < 4:
        return False
    low, high = np.quantile(probe, [0.25, 0.75])
    low, high = np.quantile(probe[np.abs(probe - low) <= 50 * (high - low or np.inf)], [0.01, 0.99])
    if 0 < value < low or high < value < 0 or low == high:  # toward zero: where a machine rests
        return False
    # A code stands alone. Many values around it would make it part of a tail.
    gap = max(low - value, value - high) / (high - low)
    near = np.diff(rest.searchsorted(value + np.array([-0.6, 0.6]) * max(gap, 1) * (high - low)))[0]
    if near > min(_END_VALUES, len(rest) // 200):
        return False
    usual = _is_usual(value) or (value < 0 <= low and value.is_integer())
    if np.count_nonzero(np.diff(probe)) < _CONTINUOUS_VALUES - 1:
        return bool(usual and gap > _GAP_IF_COARSE)
    return bool(
        gap > (_USUAL_CODE_GAP if usual else _GAP_IF_COARSE if value < 0 else _GAP_IF_UNUSUAL)
    )


def _is_usual(value: float) -> bool:
    text = f"{abs(value):.10g}"
    repeated = re.fullmatch(r"9{2,}\d?(\.9+)?|(\d)\2{3,}", f"{abs(value):.7g}")
    digits = text.replace(".", "")
    scaled_limit = digits.isdigit() and int(digits) in _TYPE_LIMITS and int(digits) > 30_000
    return bool(repeated) or scaled_limit or abs(value) in _TYPE_LIMITS or abs(value) >= 1e15
