"""Which features make a row an outlier."""

from typing import NamedTuple

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints, complete_rows, ratio, spans
from mahalpipe.stats.factor import EIGENVALUE_NOISE
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.marginal import marginals


class Reasons(NamedTuple):
    """Each is (n_rows, n_leading), largest share first. A missing feature's value is NaN."""

    feature: Ints
    value: Floats
    expected: Floats  # from the row's other features
    share: Floats  # infinite for a feature in a broken constraint


def leading_reasons(gaussians: Gaussians, values: Floats, codes: Ints, leading: int = 3) -> Reasons:
    """A share is how far the squared distance would fall if the feature had its expected value."""
    return ranked(values, *explained(gaussians, values, codes), leading)


def explained(gaussians: Gaussians, values: Floats, codes: Ints) -> tuple[Floats, Floats]:
    """(n_rows, n_features): the root of each share, and each expected value."""
    root = np.empty(values.T.shape)
    expected = np.empty(values.T.shape)
    complete = complete_rows(values)
    whole = np.flatnonzero(complete)
    gapped = np.flatnonzero(~complete)
    for rows in spans(len(whole), (1 << 20) // len(values) ** (1 if gaussians.shared else 2)):
        at = whole[rows]
        root[at], expected[at] = _explain(gaussians, values[:, at], codes[at])
    for rows, marginal, case, filled in marginals(gaussians, values[:, gapped], codes[gapped]):
        root[gapped[rows]], expected[gapped[rows]] = _explain(marginal, filled, case)

    return root, expected


def ranked(values: Floats, root: Floats, expected: Floats, leading: int = 3) -> Reasons:
    present = np.isfinite(values.T)
    feature = np.argsort(np.where(present, -root, np.inf), axis=1, kind="stable")[:, :leading]
    with np.errstate(over="ignore"):
        columns = (np.where(present, values.T, np.nan), expected, root**2)
    return Reasons(feature, *(np.take_along_axis(each, feature, axis=1) for each in columns))


def _explain(gaussians: Gaussians, values: Floats, codes: Ints) -> tuple[Floats, Floats]:
    """The roots of the shares, which keep their order where shares overflow, and `expected`."""
    factor = gaussians.factor
    entries = np.zeros(1, int) if gaussians.shared else codes
    sd = factor.sd[entries]
    directions = factor.directions[entries]
    relations = factor.relations[entries]

    def combine(weights: Floats, matrices: Floats) -> Floats:
        return weights @ matrices[0] if gaussians.shared else (weights[:, None] @ matrices)[:, 0]

    mean = gaussians.mean[codes]
    across = directions.transpose(0, 2, 1)
    standard = ratio(values.T - mean, sd)
    scores = combine(standard, across)
    precision = ratio(1.0, factor.eigenvalues[entries] * factor.kept[entries])
    pull = np.abs(combine(scores * precision, directions))
    root = ratio(pull, np.sqrt(combine(precision, directions**2)))

    # A relation predicts its features all but exactly: a direction of very high precision.
    precision = precision + relations / EIGENVALUE_NOISE
    own = combine(precision, directions**2)

    def predicted(rows: Floats) -> Floats:
        return rows - ratio(combine(combine(rows, across) * precision, directions), own)

    # Apart, so that a fill value such as 1e37 cannot round away what the others predict of it.
    largest = np.arange(len(values)) == np.abs(standard).argmax(axis=1)[:, None]
    from_largest = np.where(largest, 0.0, predicted(standard * largest))
    expected = mean + sd * (predicted(standard * ~largest) + from_largest)

    broken = gaussians.measure(values, codes)[1] if gaussians.constraints else None
    if broken is not None:
        strayed = (sd == 0) & (np.abs(values.T - mean) / 8 > gaussians.slack * np.abs(mean))
        excess = np.abs(combine(scores * relations, directions))
        unbalanced = excess > 1e-3 * excess.max(axis=1, keepdims=True)
        culprits = np.where(strayed.any(axis=1, keepdims=True), strayed, unbalanced)
        # Ahead of all the others, and among themselves the most unusual first.
        root = np.where(broken[:, None] & culprits, 1e200 * (1 + np.abs(standard)), root)
    return root, expected
