"""The minimum covariance determinant search (Rousseeuw and Van Driessen, 1999), in memory."""

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints, squared_lengths
from mahalpipe.stats.tails import chi2_quantile, chi2_tail

# Up to this many rows, random starts are tried too. On more rows a tight cluster of outliers can
# have the least determinant, so the search only refines starts that are robust already.
EXHAUSTIVE_ROWS = 500
_RIDGE = 1e-12  # lets the search pass through singular subsets; the caller checks the winner


def subset_size(n_rows: int, rank: int) -> int:
    return (n_rows + rank + 1) // 2


def consistency_factor(share: float, rank: int) -> float:
    """Makes up for the variance lost by keeping only the nearest `share` of a Gaussian."""
    if share >= 1:
        return 1.0
    return share / (1 - float(chi2_tail(np.array([chi2_quantile(share, rank)]), rank + 2)[0]))


def robust_scores(values: Floats) -> tuple[Floats, Floats]:
    """Each feature less its median, over its MAD as a deviation; and those deviations."""
    deviation = values - np.median(values, axis=1, keepdims=True)
    spread = 1.4826 * np.median(np.abs(deviation), axis=1)
    return deviation / np.where(spread > 0, spread, 1.0)[:, None], spread


def best_subset(scores: Floats, seed: int) -> Ints:
    """The rows of the best half found, for robust scores (n_features, n_rows) of full rank."""
    n_features, n_rows = scores.shape
    size = subset_size(n_rows, n_features)
    subsets = _nearest(_robust_starts(scores), size)
    if n_rows <= EXHAUSTIVE_ROWS:
        n_starts = int(np.clip(4e6 // scores.size, 100, 3000))
        draws = np.random.default_rng(seed).random((n_starts, n_rows))
        trials = _nearest(draws, n_features + 1)
        for _ in range(4):
            trials, log_determinant = _concentrate(scores, trials, size)
        subsets = np.concatenate([subsets, trials[np.argsort(log_determinant)[:100]]])

    previous = np.full(len(subsets), np.inf)
    # Beside a large sample's own noise, smaller gains are not worth a step.
    tolerance = 1e-10 if n_rows <= 10_000 else 1e-4
    for _ in range(200):
        following, log_determinant = _concentrate(scores, subsets, size)
        if (previous - log_determinant < tolerance).all():
            break
        subsets = following
        previous = log_determinant
    return np.sort(subsets[log_determinant.argmin()])


def _robust_starts(scores: Floats) -> Floats:
    """Two measures of how far out each row is, (2, n_rows): from the median, and the same along
    the axes of the spatial signs, which sees rows that only break a correlation."""
    radius = squared_lengths(scores)
    signs = scores / np.sqrt(np.maximum(radius, 1e-300))
    axes = np.linalg.eigh(signs @ signs.T).eigenvectors
    return np.array([radius, squared_lengths(robust_scores(axes.T @ scores)[0])])


def _concentrate(scores: Floats, subsets: Ints, size: int) -> tuple[Ints, Floats]:
    """One C-step per subset: the `size` rows nearest to it, and its own log determinant."""
    members = scores.T[subsets]
    mean = members.mean(axis=1, keepdims=True)
    members -= mean
    eigenvalues, vectors = np.linalg.eigh(members.transpose(0, 2, 1) @ members)
    eigenvalues = np.maximum(eigenvalues, _RIDGE * np.maximum(eigenvalues[:, -1:], 1.0))
    whitener = (vectors / np.sqrt(eigenvalues)[:, None]).transpose(0, 2, 1)
    whitened = whitener @ scores
    whitened -= whitener @ mean.transpose(0, 2, 1)
    return _nearest(squared_lengths(whitened), size), np.log(eigenvalues).sum(axis=1)


def _nearest(distances: Floats, size: int) -> Ints:
    return np.argpartition(distances, size - 1, axis=1)[:, :size]
