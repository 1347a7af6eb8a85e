"""The two axes that the report's scatter plots use."""

from dataclasses import dataclass

import numpy as np

from mahalpipe.model.fitted import FittedModel
from mahalpipe.stats.arrays import Floats, Ints, diagonals, ratio
from mahalpipe.stats.pca import Pca


@dataclass(frozen=True, eq=False)
class Plane:
    """A projection of rows on two axes."""

    origin: Floats  # (n_groups or 1, n_features)
    axes: Floats  # (n_groups or 1, 2, n_features); with one feature the second is unused
    labels: tuple[str, str]
    is_classifier_space: bool  # the classifier sees these two numbers and nothing else

    @classmethod
    def of(cls, model: FittedModel) -> Plane:
        names = model.feature_names
        overall = model.overall
        pca = model.pca
        if len(names) <= 2 and (pca is None or len(pca.loadings) < 2):
            origin: Floats = np.zeros(len(names))
            axes: Floats = np.eye(2, len(names))
            labels = (names[0], names[1] if len(names) == 2 else "distance")
            whole = pca is None and len(names) == 2
        else:
            whole = pca is not None and len(pca.loadings) == 2
            if pca is None or len(pca.loadings) < 2:
                pca = Pca.from_factor(overall.mean[0], overall.factor, 2)
            origin = pca.mean
            axes = pca.loadings[:2]
            first, second = pca.variance_ratio[:2]
            labels = (f"component 1 ({first:.0%} of variance)", f"component 2 ({second:.0%})")
        if not model.strata.group_by or len(model.strata) == 1:
            return cls(origin[None], axes[None], labels, whole)

        # Each group is drawn about its own mean and in its own spread, so one cutoff serves all.
        covariance = axes @ model.gaussians.covariance @ axes.T
        slope = ratio(covariance[:, 0, 1], covariance[:, 0, 0])
        per_group = np.stack(np.broadcast_arrays(axes[0], axes[1] - slope[:, None] * axes[0]), 1)
        variance = diagonals(covariance).copy()
        variance[:, 1] -= slope * covariance[:, 0, 1]
        per_group *= np.sqrt(ratio(1.0, variance))[:, :, None]
        first_name = names[0] if len(names) <= 2 else "axis 1"
        labels = (
            f"{first_name}, in its group's deviations",
            "axis 2" if len(names) > 1 else "distance",
        )
        return cls(model.gaussians.mean, per_group, labels, False)

    def points(self, values: Floats, codes: Ints, distance: Floats) -> Floats:
        """(2, n_rows); not finite for a row with a missing value."""
        with np.errstate(all="ignore"):
            if len(self.axes) == 1:
                points = self.axes[0] @ (values - self.origin.T)
            else:
                points = np.einsum("naf,nf->an", self.axes[codes], values.T - self.origin[codes])
        return np.array([points[0], distance]) if len(values) == 1 else points
