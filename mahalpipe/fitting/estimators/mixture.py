"""Local Gaussians, fitted on the sample, for data with clusters or curves."""

from dataclasses import replace

import numpy as np

from mahalpipe.engine import budget
from mahalpipe.fitting.estimator import Estimator
from mahalpipe.fitting.estimators.auto import AUTO
from mahalpipe.fitting.training import Training
from mahalpipe.stats import clustering
from mahalpipe.stats.arrays import Floats, Ints, diagonals, outer, ratio
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.mixture import Mixture, Space
from mahalpipe.stats.sampling import repeated

FITTED_ROWS = 8_192  # of a stratum, at most
_CLUSTERS = 32
_ROWS_PER_CLUSTER = 10
_MIXED_FEATURES = 64
_RIDGE = 1e-3  # of each variance
_COMPETING_CLUSTERS = 512  # of all classes, since each row meets them all
_STORED_VALUES = 1 << 22
_BORROWED_ROWS = 100  # the weight of like strata in judging a small one's usual measures


def cluster_counts(training: Training, most: int | None) -> Ints:
    """For each stratum. It takes more rows to beat a Gaussian of rows beyond the sample."""
    sample = training.sample
    n_mixed = min(len(sample.values), _MIXED_FEATURES)
    rows_each = _ROWS_PER_CLUSTER + (0 if sample.is_whole else 2 * n_mixed)
    counts = np.bincount(sample.codes, minlength=len(training.strata))
    return np.clip(counts // rows_each, 1, most or _usual_count(training, n_mixed))


def fit_mixture(training: Training, whole: Gaussians, n_clusters: Ints) -> Mixture:
    """`whole` is each stratum as one Gaussian, and serves those that get no more."""
    sample = training.filled_sample
    n_strata = len(training.strata)
    space = _space(whole, training.strata.kind == "classes")
    n_mixed = space.n_mixed
    members = [_spaced(rows, sample.weights) for rows in sample.by_stratum(n_strata)]
    counts = np.array([len(rows) for rows in members])
    wanted = np.clip(counts // 2, 1, n_clusters)

    mean, covariance = _in_space(whole, space)
    ridge = _ridges(covariance, training.strata.kind == "classes")
    floor = _rounding(training.steps, space)
    weight = np.eye(1, wanted.max()).repeat(n_strata, axis=0)
    mean = mean[:, None].repeat(wanted.max() + 1, axis=1)
    covariance = covariance[:, None].repeat(wanted.max() + 1, axis=1)
    for code in np.flatnonzero(wanted > 1).tolist():
        deviations = sample.values[:, members[code]] - space.origin_of(code)[:, None]
        values = space.of(deviations)[:n_mixed]
        if counts[code] > 3 * n_mixed:
            core = clustering.core(values, ridge[code])
            _, mean[code, -1:], covariance[code, -1:] = core
            values = values[:, ~clustering.strays(values, core, ridge[code])]
        found = clustering.cells(values, wanted[code], training.seed)
        for stack, part in zip((weight, mean, covariance), found, strict=True):
            stack[code, : len(part)] = part
    diagonals(covariance)[...] += np.maximum(ridge, floor)[:, None]

    unscaled = np.ones((2, n_strata))
    mixture = Mixture(space, weight, mean, covariance, unscaled, unscaled)
    rows = np.concatenate(members)
    measures = mixture.place(sample.values[:, rows], sample.codes[rows]).measures
    middle, spread = _usual_measures(np.split(measures, np.cumsum(counts)[:-1], axis=1), wanted)
    return replace(mixture, middle=middle, spread=spread)


def _usual_count(training: Training, n_mixed: int) -> int:
    n_strata = len(training.strata)
    affordable = _STORED_VALUES // (n_strata * n_mixed**2)
    if training.strata.kind == "classes":
        affordable = min(affordable, _COMPETING_CLUSTERS // n_strata)
    return int(np.clip(affordable, 2, _CLUSTERS))


def _spaced(rows: Ints, weights: Floats) -> Ints:
    """Few enough of a stratum's rows, each as often as its weight says."""
    own = weights[rows]
    if len(rows) and own.min() < own.max():
        rows = rows[repeated(own, len(rows))]
    if len(rows) <= FITTED_ROWS:
        return rows
    # Steps of the golden ratio fall in with no cycle that the rows may have.
    return rows[np.sort(np.arange(FITTED_ROWS) * 0.6180339887 % 1 * len(rows)).astype(int)]


def _space(whole: Gaussians, competing: bool) -> Space:
    """Classes share an origin, so that a row is prepared once for them all."""
    shares = whole.count / whole.count.sum()
    covariance = whole.covariance[0] if whole.shared else np.tensordot(shares, whole.covariance, 1)
    origin = whole.mean
    if competing:
        origin = (shares @ whole.mean)[None]
        covariance = covariance + (whole.mean - origin).T * shares @ (whole.mean - origin)
    sd = np.sqrt(diagonals(covariance))
    scale = ratio(1.0, sd * (sd > whole.resolution * np.abs(whole.mean).max(axis=0)))
    if len(sd) <= _MIXED_FEATURES:
        return Space(origin, scale, len(sd))
    variances, vectors = np.linalg.eigh(covariance * outer(scale))
    gain = 1 / np.sqrt(np.maximum(variances[::-1], 0) + _RIDGE)
    gain[:_MIXED_FEATURES] = 1.0
    return Space(
        origin, scale, _MIXED_FEATURES, np.ascontiguousarray(gain[:, None] * vectors.T[::-1])
    )


def _in_space(whole: Gaussians, space: Space) -> tuple[Floats, Floats]:
    axes = np.eye(space.n_mixed) if space.axes is None else space.axes[: space.n_mixed]
    axes = axes * space.scale
    shape = (len(whole.mean), space.n_mixed, space.n_mixed)
    covariance = np.broadcast_to(axes @ whole.covariance @ axes.T, shape)
    return (whole.mean - space.origin) @ axes.T, covariance


def _ridges(covariance: Floats, competing: bool) -> Floats:
    """(n_strata, n_mixed). Classes get the same, or a tied value would favour the narrowest."""
    variance = diagonals(covariance)
    if covariance.shape[1] == _MIXED_FEATURES:  # components have no units of their own
        variance = np.minimum(variance, 1.0)
    usual = np.maximum(variance.mean(axis=0), 1e-6)
    return _RIDGE * np.where((variance > 1e-20) & (not competing), variance, usual)


def _rounding(steps: Floats, space: Space) -> Floats:
    """The variance of coarse readings about their steps, so that no cluster sits on one step."""
    variance = np.minimum((np.maximum(steps, 0) * space.scale) ** 2 / 12, 1.0)
    return variance if space.axes is None else space.axes[: space.n_mixed] ** 2 @ variance


def _usual_measures(measures: list[Floats], n_clusters: Ints) -> tuple[Floats, Floats]:
    """Each stratum's `middle` and `spread`, drawn toward those with as many clusters."""
    counts = np.array([each.shape[1] for each in measures])
    found = np.zeros((2, 2, len(measures)))
    for code in np.flatnonzero(counts).tolist():
        ordered = np.sort(measures[code], axis=1)
        low, middle, high = ordered[:, (np.array([0.1, 0.5, 0.9]) * counts[code]).astype(int)].T
        found[:, :, code] = middle, high - low
    trust = counts / (counts + _BORROWED_ROWS)
    for size in np.unique(n_clusters):
        alike = np.flatnonzero(n_clusters == size)
        usual = ratio(found[..., alike] @ counts[alike], counts[alike].sum())[..., None]
        found[..., alike] = usual + trust[alike] * (found[..., alike] - usual)
    return found[0], np.maximum(found[1], [[0.5], [0.05]])  # most rows may be one and the same


MIXTURE = Estimator(
    AUTO.estimate, seeded=True, cleans=True, mixes=True, driver_bytes=budget.search_bytes
)
