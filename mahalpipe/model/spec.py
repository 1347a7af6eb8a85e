"""The settings that shape a fit. They are saved with the model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mahalpipe.encoding import digest, plain
from mahalpipe.job import Settings
from mahalpipe.job.schema import PcaSettings, Svm, Time
from mahalpipe.model.strata import Division

NullValues = list[str] | dict[str, list[str]] | None


class Feature(NamedTuple):
    """A column, or a named SQL expression."""

    name: str
    expression: str | None = None
    verbatim: bool = False  # Polars reads the expression unchecked, as it did for format 1

    @classmethod
    def from_entry(cls, entry: str | dict[str, str], verbatim: bool = False) -> Feature:
        if isinstance(entry, str):
            return cls(entry)
        [(name, expression)] = entry.items()
        return cls(name, expression, verbatim)

    @property
    def entry(self) -> str | dict[str, str]:
        """As a job lists it."""
        return self.name if self.expression is None else {self.name: self.expression}


@dataclass(frozen=True)
class ClassSpec:
    """The part of `classify` that shapes the fit."""

    label: str
    method: str
    priors: str | dict[str, float] | None
    holdout: float
    svm: Svm | None = None
    holdout_by_place: bool | None = None  # format 1 held rows out by file and row, not by value
    never_held_out: tuple[str, ...] | None = None  # classes that the holdout would have emptied


@dataclass(frozen=True)
class FitSpec:
    """Everything but the features and the rows that decides what a fit gives."""

    estimator: str
    group_by: tuple[str, ...]
    classify: ClassSpec | None = None
    weights: str | None = None
    pca: PcaSettings | None = None
    null_values: NullValues = None
    stated: str | None = None  # a hash of the mean and the matrix, where the job states them
    uses_gaps: bool | None = None  # rows that lack some features are fitted on too
    clusters: int | None = None
    context: list[Any] | None = None  # as a job lists it
    time: Time | None = None
    seed: int | None = None  # None where nothing in the fit is random

    @classmethod
    def from_job(cls, job: Settings) -> FitSpec:
        model = job.model
        classify = None
        if given := job.classify:
            classify = ClassSpec(given.label, given.method, given.priors, given.holdout, given.svm)
        stated = None
        if model.mean is not None:
            stated = "stated " + digest(model.mean, model.covariance, model.precision)
        return cls(
            estimator=model.estimator,
            group_by=tuple(job.group_by),
            classify=classify,
            weights=model.weights,
            pca=model.pca,
            null_values=job.training.null_values,
            stated=stated,
            uses_gaps=job.missing == "partial",
            clusters=model.clusters,
            context=job.context or None,
            time=job.time,
            seed=model.seed,
        )

    @property
    def division(self) -> Division:
        return Division.of(self.group_by, self.classify.label if self.classify else None)

    @property
    def method(self) -> str | None:
        return self.classify.method if self.classify else None

    @property
    def holdout(self) -> float:
        return self.classify.holdout if self.classify else 0.0

    @property
    def reserved_columns(self) -> set[str]:
        """Those that cannot be features."""
        context = (feature.name for feature in self.context_features)
        ordering = (self.time.column, *self.time.series) if self.time else ()
        return {*self.division.columns, *filter(None, [self.weights]), *context, *ordering}

    @property
    def context_features(self) -> tuple[Feature, ...]:
        return tuple(map(Feature.from_entry, self.context or ()))

    @property
    def adjusts(self) -> bool:
        """Whether rows are judged against their context, or against the row before."""
        return bool(self.context or (self.time and self.time.wandering))

    def by_setting(self) -> dict[str, Any]:
        """Under the names that a job gives them, for people and for messages."""
        settings: dict[str, Any] = {
            "model.estimator": self.estimator,
            "model.clusters": self.clusters,
            "model.weights": self.weights,
            "model.pca": self.pca,
            "model.mean": self.stated,
            "group_by": self.group_by,
            "context": self.context or [],
            "time": self.time,
            "null_values": self.null_values,
        }
        for name in ("label", "method", "priors", "holdout", "svm"):
            settings[f"classify.{name}"] = getattr(self.classify, name, None)
        if self.seed is not None:
            settings["model.seed"] = self.seed
        return plain(settings)
