"""All that can be checked and decided about a fit from the columns alone."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from mahalpipe.encoding import digest
from mahalpipe.engine import Demand, budget
from mahalpipe.errors import DataError, JobError
from mahalpipe.fitting import classifiers
from mahalpipe.fitting.adjusting import stated_wandering
from mahalpipe.fitting.baseline import Exclusions
from mahalpipe.fitting.estimator import Estimator
from mahalpipe.fitting.estimators import ESTIMATORS
from mahalpipe.fitting.rows import TrainingRows
from mahalpipe.fitting.sample import sample_size
from mahalpipe.formats.arrow import is_number, is_text, value_type
from mahalpipe.job import Settings
from mahalpipe.job.schema import ModelSettings, Window
from mahalpipe.model.decision import Decision
from mahalpipe.model.spec import Feature, FitSpec
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.features import resolve_features
from mahalpipe.sources.units import FileUnit, Unit
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.pairwise import definite_factor


@dataclass(frozen=True, eq=False, repr=False)
class FitPlan:
    """A fit that is ready to run."""

    features: tuple[Feature, ...]
    spec: FitSpec
    decision: Decision
    rows: TrainingRows
    window: Window | None
    stated: Gaussians | None  # the job's own mean and covariance
    evaluates: bool  # a classifier's accuracy is measured, which takes a pass
    exclusions: Exclusions | None = None  # of a rolling baseline

    @classmethod
    def make(cls, job: Settings, dataset: Dataset[Unit], evaluate: bool = False) -> FitPlan:
        """`evaluate` asks for a classifier's training accuracy. A holdout is always evaluated."""
        spec = FitSpec.from_job(job)
        decision = Decision.from_job(job)
        features = resolve_features(job, dataset, spec.reserved_columns)
        stated_wandering(spec, tuple(feature.name for feature in features))
        sampled = ESTIMATORS[spec.estimator].seeded or dataset.n_rows > sample_size(len(features))
        if not (sampled or spec.holdout or spec.method == "svm"):
            spec = replace(spec, seed=None)
        rows = TrainingRows.make(dataset, features, spec, decision.missing == "error")
        _check_label(rows)
        stated = _stated_gaussians(job.model, len(features)) if spec.stated else None
        evaluates = bool(spec.classify and (evaluate or spec.holdout))
        return cls(features, spec, decision, rows, job.training.window, stated, evaluates)

    @property
    def estimator(self) -> Estimator:
        return ESTIMATORS[self.spec.estimator]

    @property
    def seed(self) -> int:
        return self.spec.seed or 0

    @property
    def sample_gain(self) -> int:
        """Groups whose whole fit rests on the sample need a larger one."""
        return 3 if self.spec.adjusts and self.spec.group_by else 1

    def without(self, exclusions: Exclusions) -> FitPlan:
        rows = self.rows.selecting(quarantine=exclusions.rows)
        return replace(self, rows=rows, exclusions=exclusions)

    @property
    def reads_rows(self) -> bool:
        return self.stated is None or self.decision.p_values == "empirical"

    @property
    def passes(self) -> tuple[str, ...]:
        return (
            *["moments"] * self.reads_rows,
            *self.estimator.passes,
            *classifiers.passes(self.spec),
            *["evaluate"] * self.evaluates,
        )

    @cached_property
    def driver_bytes(self) -> int:
        size = (self.rows.dataset.n_rows, len(self.features))
        solver_bytes = max(
            self.estimator.driver_bytes(*size), classifiers.driver_bytes(self.spec, *size)
        )
        sampled_rows = min(size[0], sample_size(size[1]) * self.sample_gain)
        width = size[1] * (3 if self.spec.adjusts else 1)  # with the row before, and adjusted
        return solver_bytes + budget.sample_bytes(sampled_rows, width)

    def demand(self, n_strata: int) -> Demand:
        shared_bytes = budget.strata_bytes(n_strata, len(self.features), budget.FITTING_COPIES)
        return Demand(self.rows.unit_bytes, shared_bytes, self.driver_bytes)

    @property
    def key(self) -> str:
        """Changes whenever a fit on files may give another model."""
        dataset = self.rows.dataset
        units = [u.key for u in dataset.units if isinstance(u, FileUnit) and self.reads_rows]
        how = (self.spec, self.rows.key, self.rows.reader.resolution, self.reads_rows)
        return digest(how, units, self.window, dataset.warnings, self.rows.selector.quarantine)


def _check_label(rows: TrainingRows) -> None:
    if (label := rows.selector.division.label) is None:
        return
    kind = value_type(rows.dataset.catalog.type_of(label))
    if pa.types.is_decimal(kind) or not (is_text(kind) or is_number(kind)):
        raise DataError(
            f"The label `{label}` is {kind} in {rows.dataset.title}. Labels must be text, "
            "integers or booleans, and some must not be null."
        )


def _stated_gaussians(settings: ModelSettings, n_features: int) -> Gaussians:
    if len(settings.mean or []) != n_features:
        raise JobError(
            f"`model.mean` has {len(settings.mean or [])} values, but there are {n_features} "
            "features. Give one per feature, in their order."
        )
    name = "covariance" if settings.precision is None else "precision"
    try:
        factor = definite_factor(getattr(settings, name), n_features)
    except ValueError as error:
        raise JobError(f"`model.{name}` {error}. Correct it.") from None
    # A matrix's whitener W has W'W equal to its inverse.
    inverse = factor.whitener[0].T @ factor.whitener[0]
    covariance = inverse if name == "precision" else np.array(settings.covariance)
    return Gaussians.from_known(np.array([settings.mean]), (covariance + covariance.T) / 2)
