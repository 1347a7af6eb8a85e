"""Training rows as an SVM's solver sees them: projected, scaled, and each with its cost."""

from dataclasses import dataclass

import numpy as np

from mahalpipe.fitting.training import Training
from mahalpipe.job.schema import Svm
from mahalpipe.stats.arrays import Columns, Floats, Ints, centred, diagonals, ratio
from mahalpipe.stats.pca import Pca
from mahalpipe.stats.svm import Examples

_FEWEST_DRAWN = 40  # of each class, so that chance leaves none without rows


@dataclass(frozen=True, eq=False)
class SvmInputs:
    """Turns training rows into the solver's examples."""

    pca: Pca | None
    origin: Floats
    scale: Floats
    variance: Floats  # of each input, once scaled
    class_cost: Floats

    @classmethod
    def of(cls, training: Training, settings: Svm, priors: Floats, pca: Pca | None) -> SvmInputs:
        total = training.moments.total()
        count = training.moments.count
        origin = total.mean[0]
        covariance = total.scatter[0] / total.count[0]
        if pca is not None:
            origin = np.zeros(len(pca.loadings))
            covariance = pca.loadings @ covariance @ pca.loadings.T
        variance = np.maximum(diagonals(covariance), 0)
        scale = ratio(1.0, np.sqrt(variance)) if settings.standardize else np.ones(len(origin))
        class_cost = settings.c * priors * count.sum() / count
        return cls(pca, origin, scale, variance * scale**2, class_cost)

    @property
    def width(self) -> int:
        """Of an example, which ends in a 1."""
        return len(self.origin) + 1

    def examples(
        self, columns: Columns, codes: Ints, weights: Floats | None, rows: Floats
    ) -> Examples:
        """`rows` is where to put them."""
        inputs = columns if self.pca is None else self.pca.project(columns)
        np.multiply(centred(inputs, self.origin), self.scale[:, None], out=rows[:-1])
        rows[-1] = 1.0
        return Examples(rows, codes, self.class_cost[codes] * (1.0 if weights is None else weights))

    def draw(self, training: Training, size: int) -> tuple[Examples, Floats]:
        """About `size` examples, and the chance that each had, which is higher in a rare class."""
        count = training.moments.count
        sizes = size * np.maximum(count / count.sum(), 1 / (5 * len(count)))
        sample = training.draw(np.maximum(sizes, _FEWEST_DRAWN))
        rows = np.empty((self.width, len(sample.codes)))
        return self.examples(sample.values, sample.codes, sample.weights, rows), sample.chances
