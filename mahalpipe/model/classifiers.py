"""Classifiers. Each gives a score per class and row, and the highest score wins."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mahalpipe.stats import duels, rbf
from mahalpipe.stats.arrays import Columns, Floats, Ints, centred
from mahalpipe.stats.discriminant import Discriminant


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
    weights: Floats  # (n_problems, n_inputs or n_landmarks), unless there are `class_sizes`
    intercept: Floats  # (n_problems,)
    # With a problem for each pair of them. Format 1 had none: it set each class against the rest.
    n_classes: int | None = None
    # Where the landmarks are support vectors, in order of class. `weights` has a row per rival.
    class_sizes: Ints | None = None

    def decisions(self, columns: Columns) -> Floats:
        """(n_classes, n_rows): the winner's is highest, and positive if it beats every rival."""
        tile = centred(columns, self.origin)
        if self.n_classes is None:
            values = self.decision_values(tile)
            return duels.standings(values, 2) if len(values) == 1 else values
        standings = np.empty((self.n_classes, tile.shape[1]))
        for rows in duels.runs(tile.shape[1], len(self.intercept)):
            values = self.decision_values(tile[:, rows])
            standings[:, rows] = duels.standings(values, self.n_classes)
        return standings

    def decision_values(self, tile: Floats) -> Floats:
        """(n_problems, n_rows), for inputs less the origin."""
        if self.landmarks is None or self.gamma is None:
            values: Floats = self._slopes @ tile
        elif self.class_sizes is None:
            values = rbf.kernel_sums(self.landmarks, self.weights, self._scaled(tile), self.gamma)
        else:
            values = rbf.pair_sums(
                self.landmarks, self.weights, self.class_sizes, self._scaled(tile), self.gamma
            )
        values += self.intercept[:, None]
        return values

    @cached_property
    def _slopes(self) -> Floats:
        return self.weights * self.scale

    def _scaled(self, tile: Floats) -> Floats:
        return tile * self.scale[:, None]
