"""Shrinking a stack of covariances toward their diagonals, so that units never matter."""

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints, diagonals, ratio
from mahalpipe.stats.factor import correlation


def shrunk(covariance: Floats, intensity: Floats) -> Floats:
    """Every correlation times 1 - intensity, with the variances unchanged."""
    result = covariance * (1 - intensity)[:, None, None]
    diagonals(result)[...] = diagonals(covariance)
    return result


def ledoit_wolf_intensity(covariance: Floats, count: Floats, fourth_moment: Floats) -> Floats:
    """Ledoit and Wolf (2004). `fourth_moment` is the mean of |z|^4 over the rows z, centred and
    scaled to unit variance with divisor n."""
    squares, n_varying = _correlation_squares(covariance)
    return np.clip(ratio((fourth_moment - squares) / count, squares - n_varying), 0, 1)


def oas_intensity(covariance: Floats, count: Floats) -> Floats:
    """Chen, Wiesel, Eldar and Hero (2010), without the 2 / p terms, as scikit-learn has it."""
    squares, n_varying = _correlation_squares(covariance)
    return np.clip(ratio(squares + n_varying**2, (count + 1) * (squares - n_varying)), 0, 1)


def _correlation_squares(covariance: Floats) -> tuple[Floats, Ints]:
    squares = (correlation(covariance) ** 2).sum(axis=(1, 2))
    return squares, (diagonals(covariance) > 0).sum(axis=1)
