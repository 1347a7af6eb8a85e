"""What a fit produces."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mahalpipe.encoding import TRANSIENT, digest
from mahalpipe.job.schema import Window
from mahalpipe.model.classifiers import GaussianClassifier, SvmClassifier
from mahalpipe.model.decision import Decision
from mahalpipe.model.law import (
    EXACT_BELOW_ROWS_PER_FEATURE,
    Calibration,
    FirstLaw,
    GaussianLaw,
    Law,
)
from mahalpipe.model.scores import Scores
from mahalpipe.model.spec import Feature, FitSpec
from mahalpipe.model.strata import Strata
from mahalpipe.stats.adjustment import Adjustment
from mahalpipe.stats.arrays import Floats, Ints
from mahalpipe.stats.discriminant import Discriminant
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.mixture import Mixture
from mahalpipe.stats.pca import Pca
from mahalpipe.version import FORMAT_VERSION


@dataclass(frozen=True)
class LeftOut:
    """What a fit kept from shaping the model."""

    wild_rows: int
    wild_features: list[str]
    examples: list[str]  # where some of the wild rows are
    no_data: dict[str, list[float]]  # by feature: the codes that were taken as missing
    no_data_values: int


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
    left_out: LeftOut | None = None
    survey_mean: Floats | None = None  # of the complete rows as read, to recognise them in memory
    # Places in (n_strata, n_features) where a feature is mostly missing, or seldom changes.
    absent: list[int] | None = None
    steady: list[int] | None = None
    array_columns: list[str] | None = None  # the names that an array's columns were given
    evaluation: dict[str, Any] | None = None
    svm: dict[str, Any] | None = None  # what its solver reported
    warnings: tuple[str, ...] = ()
    identities: tuple[str, ...] = ()  # of the training files, by which a run recognises them
    format_version: int = FORMAT_VERSION  # of the release that made the fit
    files_read: int = field(default=0, metadata=TRANSIENT)  # rather than taken from the cache
    cache_keys: frozenset[str] = field(default=frozenset(), metadata=TRANSIENT)  # that it used
    fit_key: str | None = field(default=None, metadata=TRANSIENT)  # of the plan that it came from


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
    mixture: Mixture | None = None  # with one, the Gaussians only say what is constant
    adjustment: Adjustment | None = None  # the Gaussians are of what it leaves unexplained
    pca: Pca | None = None
    classifier: GaussianClassifier | SvmClassifier | None = None
    calibration: Calibration | None = None  # None if no training row was read
    no_data: dict[str, list[float]] | None = None  # by feature: codes that the fit found
    reference: Floats | None = None  # format 1's calibration: sorted -log p of training rows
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

    @cached_property
    def law(self) -> Law:
        setting = self.decision.p_values
        if self.provenance.format_version > 1 or setting in ("chi2", "exact"):
            return Law.choose(setting, self.gaussians, self.calibration)
        empirical = setting == "empirical"
        plain = self.spec.estimator == "sample" and not self.spec.weights
        small = self.gaussians.count < EXACT_BELOW_ROWS_PER_FEATURE * len(self.features)
        exact = small & plain & (empirical or self.classifier is None)
        law = GaussianLaw.of(self.gaussians, exact)
        return FirstLaw(law, None, False, empirical, self.reference if empirical else None)

    @cached_property
    def every_class(self) -> Discriminant:
        """Measures rows from all the strata at once."""
        return Discriminant(self.gaussians, np.zeros(len(self.strata)))

    @cached_property
    def class_levels(self) -> Floats:
        """(n_strata,): the logarithm of the squared distance at which each one's p-value is 1%."""
        return np.log(self.squared_at(0.01, np.arange(len(self.strata))))

    def squared_at(self, p_value: float, codes: Ints) -> Floats:
        """For each of these strata, the squared distance at which a new, complete row has this
        p-value."""
        ranks = self.gaussians.factor.rank[self.gaussians.entries(codes)]
        nothing = np.zeros(len(codes), np.uint8)
        low, high = np.full((2, len(codes)), [[-700.0], [700.0]])
        for _ in range(60):
            middle = (low + high) / 2
            scores = Scores(np.exp(middle), ranks, codes, nothing)
            beyond = self.law.p_values(scores, nothing > 0) < p_value
            low = np.where(beyond, low, middle)
            high = np.where(beyond, middle, high)
        return np.exp(high)

    def deciding(self, decision: Decision) -> FittedModel:
        return self if decision == self.decision else replace(self, decision=decision)

    def for_input(self, resolution: Floats) -> FittedModel:
        """The model with its constraints widened for rows stored more coarsely than it saw."""
        if (resolution <= self.gaussians.slack).all():
            return self
        gaussians = replace(self.gaussians, slack=np.maximum(resolution, self.gaussians.slack))
        return replace(self, gaussians=gaussians, known_id=self.model_id)
