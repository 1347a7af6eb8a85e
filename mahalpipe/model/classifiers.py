"""Classifiers. Each gives a score per class and row, and the highest score wins."""

from dataclasses import dataclass

import numpy as np

from mahalpipe.stats.arrays import Columns, Floats, centred, spans
from mahalpipe.stats.discriminant import Discriminant
from mahalpipe.stats.nystrom import rbf_kernel


@dataclass(frozen=True, eq=False)
class GaussianClassifier(Discriminant):
    """Picks the class of highest posterior, under Gaussians on the features or on components."""

    has_posterior: bool  # minimum distance ranks classes, but on no probability scale


@dataclass(frozen=True, eq=False)
class SvmClassifier:
    """A support vector machine, linear or on kernel values against landmarks."""

    origin: Floats  # (n_inputs,)
    scale: Floats  # (n_inputs,): multiplies the centred inputs
    landmarks: Floats | None  # (n_inputs, n_landmarks), scaled; None for the linear kernel
    gamma: float | None
    weights: Floats  # (n_problems, n_inputs or n_landmarks)
    intercept: Floats  # (n_problems,)

    def decisions(self, columns: Columns) -> Floats:
        """(n_classes, n_rows): positive on the class's side of its boundary."""
        tile = centred(columns, self.origin)
        if self.landmarks is None or self.gamma is None:
            decisions = (self.weights * self.scale) @ tile
        else:
            tile *= self.scale[:, None]
            decisions = np.empty((len(self.weights), tile.shape[1]))
            for rows in spans(tile.shape[1], 1024):
                kernel = rbf_kernel(self.landmarks, tile[:, rows], self.gamma)
                decisions[:, rows] = self.weights @ kernel
        decisions += self.intercept[:, None]
        return np.vstack([-decisions, decisions]) if len(decisions) == 1 else decisions
