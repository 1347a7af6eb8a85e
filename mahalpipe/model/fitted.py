"""What a fit produces."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mahalpipe.encoding import digest, field_values
from mahalpipe.model.classifiers import GaussianClassifier, SvmClassifier
from mahalpipe.stats.arrays import Floats, Ints, Mask
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.pca import Pca

# A group or class as text, one value per column, so that it matches across column types.
Key = tuple[str | None, ...]


class Feature(NamedTuple):
    name: str
    expression: str | None = None


@dataclass(frozen=True, eq=False)
class FittedModel:
    features: tuple[Feature, ...]
    settings: dict[str, Any]  # the job keys that shaped the fit, by their dotted names
    keys: tuple[Key, ...]  # one per mean of `gaussians`; the empty key for a plain fit
    label_type: str | None  # the Arrow type of the classes
    gaussians: Gaussians  # what distances and p-values come from
    small: Mask  # (n_groups,): borrows the pooled covariance
    overall: Gaussians  # all the training rows as one group
    pca: Pca | None
    classifier: GaussianClassifier | SvmClassifier | None
    reference: Floats | None  # for `empirical`: sorted -log p of sampled training rows
    training: dict[str, Any]  # where the rows came from; no part of the id
    warnings: tuple[str, ...]

    @cached_property
    def model_id(self) -> str:
        """The same for any two models that score alike because they hold the same numbers."""
        return digest({**field_values(self), "training": None, "warnings": None})

    @property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def feature_entries(self) -> list[str | dict[str, str]]:
        """The features as a job lists them."""
        return [name if text is None else {name: text} for name, text in self.features]

    @property
    def group_by(self) -> list[str]:
        return self.settings["group_by"]

    @property
    def label(self) -> str | None:
        return self.settings.get("classify.label")

    @property
    def rank(self) -> int:
        """The highest of any group or class."""
        return int(self.gaussians.factor.rank.max())

    @cached_property
    def _codes(self) -> dict[Key, int]:
        return {key: code for code, key in enumerate(self.keys)}

    def codes_of(self, keys: list[Key]) -> Ints:
        """-1 for a key that the fit never saw."""
        known = self._codes
        return np.array([known.get(key, -1) for key in keys], np.intp)

    def key_name(self, code: int) -> str:
        return key_name(self.keys[code])

    def for_input(self, resolution: Floats) -> "FittedModel":
        """The model with its constraints widened for rows stored more coarsely than it saw."""
        if (resolution <= self.gaussians.slack).all():
            return self
        slack = np.maximum(resolution, self.gaussians.slack)
        return replace(self, gaussians=replace(self.gaussians, slack=slack))


def key_name(key: Key) -> str:
    return "/".join("(null)" if value is None else value for value in key)
