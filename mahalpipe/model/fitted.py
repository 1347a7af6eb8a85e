"""What a fit produces."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mahalpipe.encoding import TRANSIENT, digest
from mahalpipe.job.schema import Window
from mahalpipe.model.classifiers import GaussianClassifier, SvmClassifier
from mahalpipe.model.decision import Decision
from mahalpipe.model.spec import Feature, FitSpec
from mahalpipe.model.strata import Strata
from mahalpipe.stats.arrays import Floats
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.pca import Pca
from mahalpipe.version import FORMAT_VERSION


@dataclass(frozen=True, eq=False)
class Provenance:
    """Where a model's rows came from, and what its fit had to say. No part of the model's id."""

    rows: int = 0  # fitted on
    rows_read: int = 0  # that passed `where`
    rows_total: int = 0
    files: int = 0
    partitions: int = 0
    first_partition: str | None = None
    last_partition: str | None = None
    where: str | None = None
    window: Window | None = None
    missing: dict[str, int] = field(default_factory=dict)  # gaps, by feature
    array_columns: list[str] | None = None  # the names that an array's columns were given
    evaluation: dict[str, Any] | None = None
    svm: dict[str, Any] | None = None  # what its solver reported
    warnings: tuple[str, ...] = ()
    identities: tuple[str, ...] = ()  # of the training files, by which a run recognises them
    format_version: int = FORMAT_VERSION  # of the release that made the fit
    files_read: int = field(default=0, metadata=TRANSIENT)  # rather than taken from the cache


@dataclass(frozen=True, eq=False)
class FittedModel:
    """All that scoring needs: the Gaussians of the strata, any classifier, and the decision."""

    features: tuple[Feature, ...]
    spec: FitSpec
    decision: Decision
    strata: Strata
    gaussians: Gaussians  # what distances and p-values come from
    provenance: Provenance
    unstratified: Gaussians | None = None  # all the rows as one, where there are several strata
    pca: Pca | None = None
    classifier: GaussianClassifier | SvmClassifier | None = None
    reference: Floats | None = None  # for `empirical`: sorted -log p of sampled training rows
    known_id: str | None = field(default=None, metadata=TRANSIENT)  # as loaded, or as first found

    @cached_property
    def model_id(self) -> str:
        """The same for any two fits that hold the same numbers. Saving and loading keep it."""
        return self.known_id or digest(replace(self, decision=None, provenance=None))  # type: ignore[arg-type]

    @property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def feature_entries(self) -> list[str | dict[str, str]]:
        return [feature.entry for feature in self.features]

    @property
    def overall(self) -> Gaussians:
        """All the training rows as one stratum."""
        return self.unstratified or self.gaussians

    @property
    def rank(self) -> int:
        """The highest of any stratum."""
        return int(self.gaussians.factor.rank.max())

    def deciding(self, decision: Decision) -> "FittedModel":
        return self if decision == self.decision else replace(self, decision=decision)

    def for_input(self, resolution: Floats) -> "FittedModel":
        """The model with its constraints widened for rows stored more coarsely than it saw."""
        if (resolution <= self.gaussians.slack).all():
            return self
        gaussians = replace(self.gaussians, slack=np.maximum(resolution, self.gaussians.slack))
        return replace(self, gaussians=gaussians, known_id=self.model_id)
