"""Distances on the features that a row has, under the marginal Gaussian of those features."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints, Mask, outer, ratio, spans
from mahalpipe.stats.gaussians import Gaussians

_WORKING_FLOATS = 1 << 20


class PartialDistance(NamedTuple):
    """Distances of rows with gaps, with the rank and volume of each one's marginal."""

    squared: Floats  # within the kept directions
    broken: Mask
    rank: Ints
    log_determinant: Floats  # comparable between entries, for one row


def marginals(
    gaussians: Gaussians, values: Floats, codes: Ints
) -> Iterator[tuple[slice, Gaussians, Ints, Floats]]:
    """Runs of rows, each with one Gaussian per (group, pattern of gaps), its rows' codes into
    those, and its values with the gaps filled. A missing feature acts as a constant one."""
    for rows in spans(len(codes), _WORKING_FLOATS // len(values) ** 2):
        present = np.isfinite(values[:, rows]).T
        cases = np.column_stack([codes[rows], np.packbits(present, axis=1)])
        _, first, case = np.unique(cases, axis=0, return_index=True, return_inverse=True)
        groups = codes[rows][first]
        entries = gaussians.entries(groups)
        marginal = Gaussians(
            gaussians.mean[groups],
            gaussians.covariance[entries] * outer(present[first]),
            gaussians.count[groups],
            gaussians.dof[entries],
            gaussians.resolution,
            gaussians.slack,
        )
        filled = np.where(present, values[:, rows].T, gaussians.mean[codes[rows]]).T
        yield rows, marginal, case.reshape(-1), filled


def partial_distance(gaussians: Gaussians, values: Floats, codes: Ints) -> PartialDistance:
    """For rows (n_features, n_rows) with gaps, each under its own group."""
    n_rows = len(codes)
    result = PartialDistance(
        np.empty(n_rows), np.zeros(n_rows, bool), np.empty(n_rows, int), np.empty(n_rows)
    )
    # Where features depend on each other, a gap may cost no rank, so the marginal is factored.
    related = np.asarray(gaussians.factor.relations.any(axis=1))[gaussians.entries(codes)]
    chosen = np.flatnonzero(related)
    for rows, marginal, case, filled in marginals(gaussians, values[:, chosen], codes[chosen]):
        at = chosen[rows]
        result.squared[at], broken = marginal.measure(filled, case)
        result.broken[at] = False if broken is None else broken
        result.rank[at] = marginal.factor.rank[case]
        unit = gaussians.factor.sd.max(axis=0)
        result.log_determinant[at] = marginal.factor.log_determinant(unit)[case]

    missing = ~np.isfinite(values)
    n_missing = np.where(related, -1, missing.sum(axis=0))
    for gaps in np.flatnonzero(np.bincount(n_missing + 1)[1:]).tolist():
        chosen = np.flatnonzero(n_missing == gaps)
        width = gaps + 1 if gaussians.shared else len(values)
        for rows in spans(len(chosen), _WORKING_FLOATS // (4 * width * len(values))):
            at = chosen[rows]
            found = _project_out(gaussians, values.take(at, axis=1).T, codes[at], gaps)
            for target, part in zip(result, found, strict=True):
                target[at] = part
    return result


def _project_out(gaussians: Gaussians, rows: Floats, codes: Ints, gaps: int) -> PartialDistance:
    """The marginal distance is the least distance over the missing values, so it is what is left
    of the whitened row once the whitener's columns for those features are projected out."""
    factor = gaussians.factor
    entries = gaussians.entries(codes)
    missing = ~np.isfinite(rows)
    deviation = np.where(missing, 0.0, rows - gaussians.mean[codes])
    if gaussians.shared:
        whitened = deviation @ factor.whitener[0].T
    else:
        whitened = np.einsum("nkf,nf->nk", factor.whitener[entries], deviation)
    rank = factor.rank[entries]
    log_determinant = gaussians.log_determinant[entries]

    basis: list[Floats] = []
    for feature in np.nonzero(missing)[1].reshape(len(rows), gaps).T:
        vector = factor.whitener[entries, :, feature]
        for earlier in basis:
            vector -= earlier * np.einsum("nk,nk->n", earlier, vector)[:, None]
        length = np.sqrt(np.einsum("nk,nk->n", vector, vector))
        vector *= ratio(1.0, length)[:, None]
        whitened -= vector * np.einsum("nk,nk->n", vector, whitened)[:, None]
        basis.append(vector)
        rank = rank - (length > 0)  # a constant feature has a zero column, and had no rank
        log_determinant = log_determinant + 2 * np.log(np.where(length > 0, length, 1.0))

    squared = np.einsum("nk,nk->n", whitened, whitened)
    broken = np.zeros(len(rows), bool)
    if gaussians.constraints is not None:
        broken = gaussians.constraints.broken(deviation[:, :, None], entries, squared[:, None])[
            :, 0
        ]
    return PartialDistance(squared, broken, rank, log_determinant)
