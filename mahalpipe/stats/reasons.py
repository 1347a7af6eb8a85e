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
    share: Floats  # of the squared distance; infinite for a feature in a broken constraint


def leading_reasons(gaussians: Gaussians, values: Floats, codes: Ints, leading: int = 3) -> Reasons:
    """Shares are the squares of R^(-1/2) z, which sum to the squared distance."""
    share, expected = np.empty(values.T.shape), np.empty(values.T.shape)
    complete = complete_rows(values)
    whole, gapped = np.flatnonzero(complete), np.flatnonzero(~complete)
    for rows in spans(len(whole), (1 << 20) // len(values) ** (1 if gaussians.shared else 2)):
        at = whole[rows]
        share[at], expected[at] = _explain(gaussians, values[:, at], codes[at])
    for rows, marginal, case, filled in marginals(gaussians, values[:, gapped], codes[gapped]):
        share[gapped[rows]], expected[gapped[rows]] = _explain(marginal, filled, case)

    present = np.isfinite(values.T)
    feature = np.argsort(np.where(present, -share, np.inf), axis=1, kind="stable")[:, :leading]
    columns = (np.where(present, values.T, np.nan), expected, share)
    return Reasons(feature, *(np.take_along_axis(each, feature, axis=1) for each in columns))


def _explain(gaussians: Gaussians, values: Floats, codes: Ints) -> tuple[Floats, Floats]:
    factor = gaussians.factor
    entries = np.zeros(1, int) if gaussians.shared else codes
    sd, directions = factor.sd[entries], factor.directions[entries]
    relations = factor.relations[entries]

    def combine(weights: Floats, matrices: Floats) -> Floats:
        return weights @ matrices[0] if gaussians.shared else (weights[:, None] @ matrices)[:, 0]

    mean = gaussians.mean[codes]
    scores = combine(ratio(values.T - mean, sd), directions.transpose(0, 2, 1))
    precision = ratio(1.0, factor.eigenvalues[entries] * factor.kept[entries])
    share = combine(scores * np.sqrt(precision), directions) ** 2

    # A relation predicts its features all but exactly: a direction of very high precision.
    precision = precision + relations / EIGENVALUE_NOISE
    residual = ratio(combine(scores * precision, directions), combine(precision, directions**2))
    expected = np.where(sd > 0, values.T - sd * residual, mean)

    broken = gaussians.measure(values, codes)[1] if gaussians.constraints else None
    if broken is not None:
        strayed = (sd == 0) & (np.abs(values.T - mean) > 8 * gaussians.slack * np.abs(mean))
        excess = np.abs(combine(scores * relations, directions))
        unbalanced = excess > 1e-3 * excess.max(axis=1, keepdims=True)
        culprits = np.where(strayed.any(axis=1, keepdims=True), strayed, unbalanced)
        share[broken[:, None] & culprits] = np.inf
    return share, expected
