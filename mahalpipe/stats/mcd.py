"""The minimum covariance determinant (Rousseeuw and Van Driessen, 1999), in memory.

Arrays lead with a stack of tables of one size, so that many strata share each call.
"""

from typing import NamedTuple

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints, Mask, diagonals, ratio, spans, squared_lengths
from mahalpipe.stats.tails import chi2_tail, normal_quantile, squared_at

# Added to variances, in robust units, so that ties and planes leave the distances finite.
RIDGE = 1e-3
_REWEIGHTED_TAIL = 0.025
_SEARCH_FLOATS = 800_000
_STEP_FLOPS = 3e9  # for all the steps of one search
_CORE_SHARE = 0.78
_VALLEY = 0.35  # in log squared distance: this far with next to no rows sets those beyond apart
_MOST_STARTS = 3000
_START_ROWS = 1500
_FINALISTS = 10


class Core(NamedTuple):
    """The rows that each table's fit rests on."""

    members: Mask  # (n_tables, n_rows)
    tail: float  # the share of clean Gaussian rows that would be left out
    edge: Floats  # (n_tables,): a squared distance within which rows are members in any case


def subset_size(n_rows: int, n_features: int) -> int:
    return min((n_rows + n_features + 1) // 2, n_rows)


def consistency_factor(share: float, rank: int) -> float:
    """Makes up for the variance lost by keeping only the nearest `share` of a Gaussian."""
    if share >= 1:
        return 1.0
    edge = squared_at(normal_quantile(share), np.array([rank]), np.array([np.inf]))
    inside = 1 - np.concatenate([chi2_tail(edge, rank), chi2_tail(edge, rank + 2)])
    return float(inside[0] / inside[1])


def robust_scores(values: Floats) -> tuple[Floats, Floats]:
    """Each feature less its median, over a robust deviation; and those deviations.

    That is the MAD or, where ties make it small, follows from the 90th or 99th percentile.
    """
    deviation = values - np.median(values, axis=-1, keepdims=True)
    half, most, nearly_all = np.quantile(np.abs(deviation), [0.5, 0.9, 0.99], axis=-1)
    spread = np.where(half > 0, 1.4826 * half, most / 1.645)
    spread = np.where(spread > 0, spread, nearly_all / 2.576)
    spread = np.where(spread > 0, spread, np.abs(deviation).max(axis=-1) / 3)
    return np.clip(deviation * ratio(1.0, spread)[..., None], -1e100, 1e100), spread


def ridges(scores: Floats) -> Floats:
    """(n_tables, n_features): what to add to each variance. A half could consist of one value
    alone where that is common, so such a feature keeps a spread of its own."""
    at_median = (scores == 0).mean(axis=2)
    return RIDGE + np.where(at_median < 1, np.clip(4 * at_median - 1, 0, 1), 0.0) / 2


def best_subset(scores: Floats, seed: int, ridge: Floats) -> Ints:
    """(n_tables, size): the best half of each table of robust scores (n_tables, n_features,
    n_rows).

    A tight cluster of outliers can have the least determinant itself. So a random start wins only
    if its centre is among the half of the rows that lie nearest to the median.
    """
    n_tables, n_features, n_rows = scores.shape
    size = subset_size(n_rows, n_features)
    starts = _robust_starts(scores)
    radius = np.median(starts[:, 0], axis=1)
    distances = np.concatenate([starts, _random_starts(scores, seed, ridge)], axis=1)
    subsets = _nearest(distances, size)
    previous = np.full(subsets.shape[:2], np.inf)
    for _ in range(_affordable(scores, 100)):
        distances, log_determinant, centre = _measure(scores, subsets, ridge)
        # Beside a large sample's own noise, smaller gains are not worth a step.
        if np.mean(previous - log_determinant > 1e-7 * n_rows) <= 0.1 * (n_tables > 10):
            break
        subsets = _nearest(distances, size)
        previous = log_determinant
    off_centre = (centre**2).sum(axis=2) > radius[:, None] / 2
    off_centre[:, 0] = False
    best = np.where(off_centre, np.inf, log_determinant).argmin(axis=1)
    return np.sort(subsets[np.arange(n_tables), best])


def core_of(scores: Floats, subset: Ints, ridge: Floats, rank: int) -> Core:
    """The subset, grown by every row that it does not show to be an outlier.

    Under heavy tails a Gaussian cutoff would keep little more than the half, which says too
    little of the rest. So the core is first widened, unless a valley sets the other rows apart.
    """
    n_rows = scores.shape[2]
    half = _members(subset, n_rows)
    rows_per_feature = n_rows / rank
    # A small subset fits itself too well, so there the cutoff is wider and growing is repeated.
    tail = _REWEIGHTED_TAIL * min(rows_per_feature / 100, 1.0) ** 2
    steps = _affordable(scores, int(np.clip(1000 / rows_per_feature, 1, 12)))
    squared = _reweighted(scores, half, ridge, rank, tail, steps)[1]
    sizes = _core_sizes(squared, subset.shape[1])
    core = concentrated(scores, half, sizes, ridge)
    steps = _affordable(scores, int(np.clip((16 / rows_per_feature) ** 2, 1, 12)))
    members, squared = _reweighted(scores, core, ridge, rank, tail, steps)
    return Core(members, tail, _smallest(squared, sizes))


def concentrated(scores: Floats, members: Mask, sizes: Ints, ridge: Floats) -> Mask:
    """Each table's `sizes` rows that are nearest under their own fit, starting from `members`."""
    for _ in range(_affordable(scores, 6)):
        squared = _from_members(scores, members, 1.0, ridge)
        earlier = members
        members = squared <= _smallest(squared, sizes)[:, None]
        if (members == earlier).all():
            break
    return members


def _reweighted(
    scores: Floats, start: Mask, ridge: Floats, rank: int, tail: float, steps: int
) -> tuple[Mask, Floats]:
    """The rows within the Gaussian cutoff, and no fewer than `start` has; and their distances."""
    sizes = start.sum(axis=1)
    factor = consistency_factor(float(np.median(sizes)) / scores.shape[2], rank)
    members = start
    for _ in range(steps):
        count = members.sum(axis=1)
        squared = _from_members(scores, members, factor, ridge)
        cutoff = squared_at(normal_quantile(1 - tail), np.array([rank]), count - 1.0)
        cutoff = np.maximum(cutoff * (count + 1) / count, _smallest(squared, sizes))
        earlier = members
        members = squared <= cutoff[:, None]
        if (members == earlier).all():
            break
        factor = consistency_factor(1 - tail, rank)
    return members, squared


def _core_sizes(squared: Floats, fewest: int) -> Ints:
    n_rows = squared.shape[1]
    most = max(int(_CORE_SHARE * n_rows), fewest)
    window = max(n_rows // 50, 2)
    levels = np.log(np.sort(squared, axis=1) + 1e-300)
    starts = np.arange(fewest - 1, min(most, n_rows - window))
    if not len(starts):
        return np.full(len(squared), most)
    widths = levels[:, starts + window] - levels[:, starts]
    apart = widths.max(axis=1) > max(_VALLEY, 14 * window / n_rows)
    return np.where(apart, starts[widths.argmax(axis=1)] + 1, most)


def _from_members(scores: Floats, members: Mask, factor: float, ridge: Floats) -> Floats:
    count = members.sum(axis=1)
    deviations = scores - scores @ (members / count[:, None])[:, :, None]
    scatter = (deviations * members[:, None]) @ deviations.transpose(0, 2, 1)
    return _squared_distances(scatter * (factor / (count - 1))[:, None, None], deviations, ridge)[0]


def _members(subsets: Ints, n_rows: int) -> Mask:
    members = np.zeros((len(subsets), n_rows), bool)
    np.put_along_axis(members, subsets, True, axis=1)
    return members


def _smallest(squared: Floats, sizes: Ints) -> Floats:
    """Each table's distance of that rank."""
    return np.sort(squared, axis=1)[np.arange(len(sizes)), sizes - 1]


def _affordable(scores: Floats, steps: int) -> int:
    _, n_features, n_rows = scores.shape
    return int(np.clip(_STEP_FLOPS / (n_rows * n_features**2), 1, steps))


def _robust_starts(scores: Floats) -> Floats:
    """Two measures of how far out each row is, (n_tables, 2, n_rows): from the median, and the same
    along the axes of the spatial signs, which sees rows that only break a correlation."""
    radius = squared_lengths(scores)
    signs = scores / np.sqrt(np.maximum(radius, 1e-300))[:, None]
    axes = np.linalg.eigh(signs @ signs.transpose(0, 2, 1)).eigenvectors
    rotated = robust_scores(axes.transpose(0, 2, 1) @ scores)[0]
    return np.stack([radius, squared_lengths(rotated)], axis=1)


def _random_starts(scores: Floats, seed: int, ridge: Floats) -> Floats:
    """The distances of every row under the best of many small random subsets. The number tried
    shrinks with the work that each takes, down to none."""
    n_tables, n_features, n_rows = scores.shape
    few = scores[:, :, :: -(-n_rows // _START_ROWS)]
    n_starts = min(_SEARCH_FLOATS // (few.size * (1 + n_features // 16)), _MOST_STARTS)
    if n_starts < _FINALISTS or few.shape[2] <= n_features + 1:
        return np.empty((n_tables, 0, n_rows))
    draws = np.random.default_rng(seed).random((n_tables, n_starts, few.shape[2]))
    subsets = _nearest(draws, n_features + 1)
    for _ in range(4):
        distances, log_determinant, _ = _measure(few, subsets, ridge)
        subsets = _nearest(distances, subset_size(few.shape[2], n_features))
    n_kept = int(np.clip(_SEARCH_FLOATS // (20 * scores.size), 1, 100))
    finalists = np.argsort(log_determinant, axis=1)[:, :n_kept, None]
    return _measure(
        scores, np.take_along_axis(subsets, finalists, 1) * -(-n_rows // _START_ROWS), ridge
    )[0]


def _measure(scores: Floats, subsets: Ints, ridge: Floats) -> tuple[Floats, Floats, Floats]:
    """For subsets (n_tables, n_subsets, size): every row's squared distance from each, its log
    determinant, and its centre."""
    n_tables, n_subsets, size = subsets.shape
    distances = np.empty((n_tables, n_subsets, scores.shape[2]))
    log_determinant = np.empty((n_tables, n_subsets))
    centre = np.empty((n_tables, n_subsets, scores.shape[1]))
    for run in spans(n_subsets, (1 << 20) // scores.size):
        members = scores.transpose(0, 2, 1)[np.arange(n_tables)[:, None, None], subsets[:, run]]
        centre[:, run] = members.mean(axis=2)
        members -= centre[:, run, None]
        covariance = members.transpose(0, 1, 3, 2) @ members / size
        deviations = scores[:, None] - centre[:, run, :, None]
        distances[:, run], log_determinant[:, run] = _squared_distances(
            covariance, deviations, ridge[:, None]
        )
    return distances, log_determinant, centre


def _squared_distances(
    covariance: Floats, deviations: Floats, ridge: Floats
) -> tuple[Floats, Floats]:
    """Also the log determinants. `covariance` is overwritten."""
    variances = diagonals(covariance)
    variances += ridge + 1e-12 * variances.max(axis=-1, keepdims=True)
    factor = np.linalg.cholesky(covariance)
    return squared_lengths(np.linalg.inv(factor) @ deviations), 2 * np.log(diagonals(factor)).sum(
        -1
    )


def _nearest(distances: Floats, size: int) -> Ints:
    return np.argpartition(distances, size - 1, axis=-1)[..., :size]
