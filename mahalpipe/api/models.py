"""Fitting, saving and scoring from Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from mahalpipe.api.in_memory import score_table
from mahalpipe.api.inputs import (
    Section,
    explaining_keywords,
    names_for_array,
    settings_for,
    with_dataset,
)
from mahalpipe.api.lazy import require_independent_rows, score_lazily
from mahalpipe.api.order import require_one_order
from mahalpipe.api.reports import Report, report_on
from mahalpipe.api.rows import OneRow
from mahalpipe.encoding import plain
from mahalpipe.engine import Engine
from mahalpipe.errors import DataError, JobError, listed, warn_of
from mahalpipe.fitting.evaluation import evaluate_on
from mahalpipe.fitting.models import fit_model
from mahalpipe.fitting.plan import FitPlan
from mahalpipe.fitting.rows import TrainingRows
from mahalpipe.job import Settings
from mahalpipe.model.adoption import adopted
from mahalpipe.model.compare import compare_models
from mahalpipe.model.document import load_model, save_model
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.spec import FitSpec
from mahalpipe.report.summary import describe_model
from mahalpipe.report.text import left_out_text
from mahalpipe.scoring import columns as output_columns
from mahalpipe.sources import roles
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.features import excluded_columns
from mahalpipe.sources.memory import is_array, is_lazy
from mahalpipe.sources.open import is_path
from mahalpipe.sources.units import Unit
from mahalpipe.stats.arrays import Floats, diagonals
from mahalpipe.storage import is_url, store_for
lazy from mahalpipe.report.page import render_model

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted model. Get one from `fit` or `load`."""

    fitted: FittedModel
    _sections: Mapping[str, Section] = field(default_factory=dict)  # for `score`, from `fit`

    @property
    def features(self) -> list[str]:
        return self.fitted.feature_names

    @property
    def feature_entries(self) -> list[str | dict[str, str]]:
        """The features as a job lists them, with any expressions."""
        return self.fitted.feature_entries

    @property
    def keys(self) -> list[Any] | None:
        """The classes, or the groups as tuples of text. None for a plain fit."""
        model = self.fitted
        if model.strata.label:
            return output_columns.class_values(model).to_pylist()
        return list(model.strata.values) if model.strata.group_by else None

    @property
    def mean(self) -> Floats:
        """(n_features,), or one row for each of `keys`."""
        return self._by_key(self.fitted.gaussians.mean)

    @property
    def covariance(self) -> Floats:
        """(n_features, n_features), or one matrix for each of `keys`."""
        return self._by_key(self.fitted.gaussians.covariance)

    def _by_key(self, stack: Floats) -> Floats:
        model = self.fitted
        view = np.broadcast_to(stack, (len(model.strata), *stack.shape[1:]))  # read-only
        return view if model.strata.label or model.strata.group_by else view[0]

    @property
    def rank(self) -> int:
        return self.fitted.rank

    @cached_property
    def threshold(self) -> float | Floats | None:
        """The distance beyond which a new, complete row is an outlier, or one for each group in
        `keys`. None where distance alone does not decide."""
        model = self.fitted
        decision = model.decision
        if decision.rule == "distance":
            return decision.limit
        if decision.spans_input or model.mixture or model.spec.time or model.strata.label:
            return None
        distances = np.sqrt(model.squared_at(decision.limit, np.arange(len(model.strata))))
        return self._by_key(distances) if model.strata.group_by else float(distances[0])

    @property
    def model_id(self) -> str:
        return self.fitted.model_id

    @property
    def warnings(self) -> list[str]:
        return list(self.fitted.provenance.warnings)

    @property
    def summary(self) -> dict[str, Any]:
        """What `mahalpipe inspect --json` shows."""
        model = self.fitted
        facts = {
            "rows": model.provenance.rows,
            "settings": model.spec.by_setting(),
            "decision": model.decision,
        }
        spread = {
            "mean": model.overall.mean[0],
            "sd": np.sqrt(diagonals(model.overall.covariance[0])),
        }
        return plain({**describe_model(model), **facts, **spread})

    def __repr__(self) -> str:
        return f"<Model {self.model_id}: {len(self.features)} features, rank {self.rank}>"

    def _repr_html_(self) -> str:
        return render_model(self.fitted, self.summary)

    def save(self, path: PathLike, storage_options: Mapping[str, Any] | None = None) -> None:
        """Write JSON to `path`. A large model puts an .npz file beside it."""
        location = _location(path)
        save_model(self.fitted, store_for(location, storage_options), location)

    @explaining_keywords
    def score(
        self,
        data: Any,
        *,
        outliers: Section | None = None,
        output: Section | None = None,
        input: Section | None = None,
        engine: Section | None = None,
        classify: Section | None = None,
        model: Section | None = None,
        group_by: str | Sequence[str] | None = None,
    ) -> Any:
        """The table with its scores: pandas, Polars or Arrow as given, and Polars for a path.
        An array gives a Polars frame of the scores alone. Dask and a LazyFrame stay lazy, and an
        Arrow stream gives a RecordBatchReader.

        Each keyword is the job's section of that name. `outliers` and `classify.reject` override
        the model's own. Any setting of the fit that is stated must match it.
        """
        job, fitted = self._job(
            data,
            outliers=outliers,
            output=output,
            input=input,
            engine=engine,
            classify=classify,
            model=model,
            group_by=group_by,
        )
        if not is_lazy(data):
            return score_table(data, job, fitted, self._names_for(data))
        if engine:
            raise JobError("A lazy table is scored by whatever computes it. Leave `engine` out.")
        return score_lazily(data, job, fitted, self._names_for(data))

    def score_one(self, row: Any) -> dict[str, Any]:
        """The columns that `score` would add to one row: a dict by column name, or a vector."""
        return self._one_row.score(row)

    @cached_property
    def _one_row(self) -> OneRow:
        job, fitted = self._job(None, output={"keep": [], "rows": "all"})
        require_independent_rows(job, fitted, "`score_one` has one", "Use `score` on a table.")
        return OneRow.of(job, fitted)

    @explaining_keywords
    def report(
        self,
        data: Any,
        path: PathLike | None = None,
        *,
        outliers: Section | None = None,
        input: Section | None = None,
        engine: Section | None = None,
    ) -> Report:
        """The page that a run would write for `data`, which is anything that `fit` takes. It is
        written to any `path`, and displays in a notebook."""
        job, fitted = self._job(data, outliers=outliers, input=input, engine=engine)
        work = partial(report_on, job, fitted)
        report = with_dataset(work, data, job, job.input, fitted, self._names_for(data))
        if path is not None:
            location = _location(path)
            store_for(location, job.input.storage_options).write(location, report.html.encode())
        return report

    @explaining_keywords
    def holdout_evaluation(
        self, data: Any, *, input: Section | None = None, engine: Section | None = None
    ) -> dict[str, Any] | None:
        """The evaluation on the rows of `data` that this model's `holdout` and `seed` keep back.

        A row stays held out as files come and go, so models fitted at different times can be
        compared on the same rows. None if there are no such rows.
        """
        job, model = self._job(data, input=input, engine=engine)
        if not model.spec.holdout:
            raise JobError("This model has no holdout. Fit it with `classify.holdout`.")

        def evaluate(dataset: Dataset[Unit], started: Engine) -> dict[str, Any] | None:
            rows = TrainingRows.make(dataset, model.features, model.spec, refuse_missing=False)
            return evaluate_on(rows, started, model)

        return with_dataset(evaluate, data, job, job.input, model, self._names_for(data))

    def _job(self, data: Any, **sections: Any) -> tuple[Settings, FittedModel]:
        """The job that a call amounts to, and the model as that job scores with it."""
        if is_path(data) or any(value is not None for value in sections.values()):
            return self._adopted(data, sections)
        return self._usual_job

    @cached_property
    def _usual_job(self) -> tuple[Settings, FittedModel]:
        return self._adopted(None, {})

    def _adopted(self, data: Any, sections: dict[str, Any]) -> tuple[Settings, FittedModel]:
        for name, earlier in self._sections.items():
            sections[name] = {**earlier, **(sections.get(name) or {})}
        if sections.get("classify") and self.fitted.strata.label:
            sections["classify"] = {"label": self.fitted.strata.label, **sections["classify"]}
        sections["model"] = {**(sections.get("model") or {}), "path": "/"}  # as for a saved model
        job = settings_for(data, sections)
        return job, adopted(self.fitted, job, "the model", borrowed=True)

    def _names_for(self, data: Any) -> Sequence[str] | None:
        if is_path(data) or not is_array(data):
            return None
        return names_for_array(self.fitted, np.shape(data)[1:])


@explaining_keywords
def fit(
    data: Any,
    *,
    features: str | Sequence[str | Mapping[str, str]] | None = None,
    exclude: str | Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    context: str | Sequence[str | Mapping[str, str]] | None = None,
    time: str | Section | None = None,
    group_by: str | Sequence[str] | None = None,
    model: Section | None = None,
    outliers: Section | None = None,
    classify: Section | None = None,
    input: Section | None = None,
    train: Section | None = None,
    output: Section | None = None,
    engine: Section | None = None,
    name: str | None = None,
) -> Model:
    """Fit on a path, on a pandas, Polars, Arrow or NumPy table, or on one that need not fit in
    memory: from Dask, a LazyFrame, a PyArrow Dataset or anything with `__arrow_c_stream__`.

    Each keyword but `columns` is the job's setting of that name. An array's columns are named by
    `columns`, or by `features` if it lists one name for each, or else x0, x1, ...

    Without `features`, it takes the numeric columns that `mahalpipe init` would, and names the
    others in a warning.
    """
    sections = {
        "features": "*" if features is None else features,
        "exclude": exclude,
        "context": context,
        "time": time,
        "group_by": group_by,
        "model": model,
        "outliers": outliers,
        "classify": classify,
        "input": input,
        "train": train,
        "output": output,
        "engine": engine,
        "name": name,
    }
    job = settings_for(data, sections)
    if job.model.path:
        raise JobError("`model.path` leaves nothing to fit. Use `mahalpipe.load`.")
    if job.train and (job.input.where or job.input.window):
        raise JobError("With `train`, the fit would ignore `input.where` and `input.window`.")
    names = None if columns is None else list(map(str, columns))
    if not is_path(data) and is_array(data):
        names = names or _names_from_features(job, np.shape(data)[-1] if np.ndim(data) else 0)
    elif names:
        raise JobError("`columns` names the columns of an array. Choose a table's with `features`.")

    def fit_on(dataset: Dataset[Unit], started: Engine) -> FittedModel:
        chosen = job if features is not None or names else _with_measurements_only(job, dataset)
        return fit_model(FitPlan.make(chosen, dataset), started)

    fitted = with_dataset(fit_on, data, job, job.training, None, names)
    if names and names != fitted.feature_names:
        fitted = replace(fitted, provenance=replace(fitted.provenance, array_columns=names))
    if model and job.model.mean is not None:
        require_one_order({f"model.{each}": model[each] for each in model}, fitted.feature_names)
    warn_of(fitted.provenance.warnings)
    if left_out := fitted.provenance.left_out:
        warn_of([f"Left out of the fit: {left_out_text(plain(left_out))}."])
    return Model(
        fitted, {each: given for each, given in (("output", output), ("engine", engine)) if given}
    )


def load(path: PathLike, storage_options: Mapping[str, Any] | None = None) -> Model:
    """From a model file or an output folder."""
    location = _location(path)
    return Model(load_model(store_for(location, storage_options), location))


def compare(first: Model | PathLike, second: Model | PathLike) -> dict[str, Any]:
    """What `mahalpipe compare --json` shows."""
    models = (each if isinstance(each, Model) else load(each) for each in (first, second))
    return compare_models(*(model.fitted for model in models))


def _with_measurements_only(job: Settings, dataset: Dataset[Unit]) -> Settings:
    catalog = dataset.catalog
    passed_over = {*FitSpec.from_job(job).reserved_columns, *excluded_columns(job.exclude, catalog)}
    numeric = [name for name, why in roles.unusable_columns(dataset).items() if not why]
    samples = roles.first_values(dataset, [name for name in numeric if name not in passed_over])
    reasons = {name: roles.why_no_feature(name, values) for name, values in samples.items()}
    left_out = {name: reason for name, reason in reasons.items() if reason}
    nested = [name for name in roles.nested_measurements(dataset) if name not in passed_over]
    named = listed((f"{name} ({reason})" for name, reason in left_out.items()), 20)
    if left_out and len(left_out) == len(samples) and not nested:
        raise DataError(f"No column looks like a measurement: {named}. List them in `features`.")
    if left_out:
        warn_of([f"Not taken as features: {named}. To choose for yourself, pass `features`."])
    features = ["*"] * (len(left_out) < len(samples) or not nested) + nested
    return job.model_copy(update={"features": features, "exclude": [*job.exclude, *left_out]})


def _location(path: PathLike) -> str:
    text = os.fspath(path)
    return text.rstrip("/") if is_url(text) else Path(text).expanduser().absolute().as_posix()


def _names_from_features(job: Settings, width: int) -> list[str]:
    default = [f"x{place}" for place in range(width)]
    names = [each for each in job.features if isinstance(each, str) and "*" not in each]
    return names if len(names) == width and not set(names) <= set(default) else default
