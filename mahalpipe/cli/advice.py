"""Which estimator suits some rows, and why."""

import numpy as np

from mahalpipe.stats import clustering
from mahalpipe.stats.arrays import Floats, complete_rows, ratio, squared_lengths
from mahalpipe.stats.tails import chi2_tail

_FEWEST_ROWS = 200
_MOST_ROWS = 4_000
_MOST_FEATURES = 64
_RIDGE = 1e-3
_TELLING_GAIN = 0.2  # in log density a row: local Gaussians fit ordinary rows this much better


def suited_estimator(samples: list[Floats]) -> tuple[str, str]:
    """From the values of each feature in the same rows."""
    if not samples:
        return "auto", "for embeddings with several topics, try mixture"
    measured = [each for each in samples if len(np.unique(each)) > 3] or samples
    values = np.array(measured[:_MOST_FEATURES])
    shares = np.logical_and.accumulate(np.isfinite(values)).sum(axis=1) / max(values.shape[1], 1)
    values = values[: max(np.count_nonzero(shares > 0.4), 1)]  # as many as leave enough whole rows
    values = values[:, complete_rows(values)]
    values = np.clip(values[:, :: values.shape[1] // _MOST_ROWS + 1], -1e100, 1e100)
    if values.shape[1] < max(_FEWEST_ROWS, 10 * len(values)):
        return "auto", "there are too few rows for more than one Gaussian"
    low, middle, high = np.quantile(values, [0.02, 0.5, 0.98], axis=1, keepdims=True)
    values = np.clip(ratio(4 * (values - middle), high - low), -50, 50)
    core = clustering.core(values, np.full(len(values), _RIDGE))
    squared = _squared(core, values)[0][0]
    far = chi2_tail(squared / 2, len(values)) < 1e-4
    if (gain := _gain(values[:, ~far])) > _TELLING_GAIN or far.mean() > 0.25:
        likelier = np.exp(min(max(gain, _gain(values)), 20))
        return (
            "mixture",
            f"the rows form clusters or curves, which it fits {likelier:.2g} times better",
        )
    if far.mean() > 0.02:
        return "mcd", f"{far.mean():.0%} of the rows lie far from a Gaussian bulk, and bend its fit"
    return "auto", "one Gaussian fits these rows"


def _gain(values: Floats) -> float:
    """Of a few local Gaussians over one, on held-out rows."""
    fitted, held_out = np.array_split(np.random.default_rng(0).permutation(values, axis=1), 2, 1)
    densities = []
    for n_cells in (1, 3, 8):
        cells = clustering.cells(fitted, n_cells, 0)
        squared, peaks = _squared(cells, held_out)
        densities.append(np.logaddexp.reduce(peaks[:, None] - squared / 2))
    return max(float(np.clip(each - densities[0], -5, 5).mean()) for each in densities[1:])


def _squared(cells: clustering.Cells, values: Floats) -> tuple[Floats, Floats]:
    """Also the log density at each one's mean."""
    factor = np.linalg.cholesky(cells.covariance + _RIDGE * np.eye(len(values)))
    squared = squared_lengths(np.linalg.solve(factor, values - cells.mean[:, :, None]))
    return squared, np.log(cells.weight) - np.linalg.slogdet(factor).logabsdet
