"""Fitting, saving and scoring from Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mahalpipe.api.in_memory import as_fitted, score_table
from mahalpipe.api.inputs import is_path, opened, settings_for
from mahalpipe.api.order import require_one_order
from mahalpipe.encoding import plain
from mahalpipe.errors import JobError
from mahalpipe.fitting.evaluation import evaluate_on
from mahalpipe.fitting.models import fit_model
from mahalpipe.fitting.training import TrainingPlan
from mahalpipe.job import Settings
from mahalpipe.job.schema import RULES
from mahalpipe.model.compare import compare_models
from mahalpipe.model.document import load_model, save_model
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.spec import adopt
from mahalpipe.report.summary import describe_model
from mahalpipe.scoring import columns as output_columns
from mahalpipe.sources.memory import kind_of
from mahalpipe.stats.arrays import Floats, diagonals
from mahalpipe.storage import is_url, store_for

PathLike = str | os.PathLike[str]
_SCORING_KEYS = ("outliers", "output", "engine")


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted model. Get one from `fit` or `load`."""

    _fitted: FittedModel
    _keywords: Mapping[str, Any] = field(default_factory=dict)  # how to score, unless told anew

    @property
    def features(self) -> list[str]:
        return self._fitted.feature_names

    @property
    def feature_entries(self) -> list[str | dict[str, str]]:
        """The features as a job lists them, with any expressions."""
        return self._fitted.feature_entries

    @property
    def keys(self) -> list[Any] | None:
        """The classes, or the groups as tuples of text. None for a plain fit."""
        model = self._fitted
        if model.label:
            return output_columns.class_values(model).to_pylist()
        return list(model.keys) if model.group_by else None

    @property
    def mean(self) -> Floats:
        """(n_features,), or one row for each of `keys`."""
        return self._by_key(self._fitted.gaussians.mean)

    @property
    def covariance(self) -> Floats:
        """(n_features, n_features), or one matrix for each of `keys`."""
        return self._by_key(self._fitted.gaussians.covariance)

    def _by_key(self, stack: Floats) -> Floats:
        model = self._fitted
        view = np.broadcast_to(stack, (len(model.keys), *stack.shape[1:]))  # read-only
        return view if model.label or model.group_by else view[0]

    @property
    def rank(self) -> int:
        return self._fitted.rank

    @property
    def model_id(self) -> str:
        return self._fitted.model_id

    @property
    def warnings(self) -> list[str]:
        return list(self._fitted.warnings)

    @property
    def summary(self) -> dict[str, Any]:
        """What `mahalpipe inspect --json` shows."""
        model = self._fitted
        facts = {
            "rows": model.training["rows"],
            "settings": model.settings,
            "warnings": model.warnings,
        }
        spread = {
            "mean": model.overall.mean[0],
            "sd": np.sqrt(diagonals(model.overall.covariance[0])),
        }
        return plain(describe_model(model) | facts | spread)

    def __repr__(self) -> str:
        return f"<Model {self.model_id}: {len(self.features)} features, rank {self.rank}>"

    def save(self, path: PathLike, storage_options: Mapping[str, Any] | None = None) -> None:
        """Write JSON to `path`. A large model puts an .npz file beside it."""
        location = _location(path)
        save_model(self._fitted, store_for(location, storage_options), location)

    def score(self, data: Any, **keywords: Any) -> Any:
        """The table with its scores: pandas, Polars or Arrow as given, and Polars for a path.
        An array gives a Polars frame of the scores alone.

        Keywords are the job keys `outliers`, `output`, `input` and `engine`. They are laid over
        those given to `fit`.
        """
        model, job, names = self._fitted, self._job(data, keywords), self._names_for(data)
        return score_table(data, job, model, names)

    def holdout_evaluation(self, data: Any, **keywords: Any) -> dict[str, Any] | None:
        """The evaluation on the rows of `data` that this model's `holdout` and `seed` keep back.

        A row of a file stays held out as files come and go, so models fitted at different times
        can be compared on the same rows. None if there are no such rows.
        """
        model, job = self._fitted, self._job(data, keywords)
        if not (job.classify and job.classify.holdout):
            raise JobError("This model has no holdout. Fit it with `classify.holdout`.")
        with opened(data, job, job.input, model, self._names_for(data)) as (dataset, engine):
            plan = TrainingPlan.make(as_fitted(job, model, job.input.where), dataset)
            return evaluate_on(plan, engine, model)

    def _job(self, data: Any, keywords: Mapping[str, Any]) -> Settings:
        return self._adopted(data, keywords) if keywords or is_path(data) else self._usual_job

    @cached_property
    def _usual_job(self) -> Settings:
        return self._adopted(None, {})

    def _adopted(self, data: Any, keywords: Mapping[str, Any]) -> Settings:
        given = {**self._keywords, **keywords}
        for name in self._keywords.keys() & keywords.keys() & set(_SCORING_KEYS):
            given[name] = _laid_over(self._keywords[name], keywords[name])
        if given.keys() & {"features", "train"}:
            raise JobError("`features` and `train` belong to the fit. Leave them out here.")
        given["model"] = {**given.get("model", {}), "path": "/"}  # as a job with a saved model
        return adopt(settings_for(data, given), self._fitted, "the model", None)

    def _names_for(self, data: Any) -> Sequence[str] | None:
        if is_path(data) or kind_of(data) != "numpy":
            return None
        names = self._fitted.training.get("array_columns")
        return names if names and (len(names),) == np.shape(data)[1:] else self.features


def fit(data: Any, *, columns: Sequence[str] | None = None, **keywords: Any) -> Model:
    """Fit on a path, or on a pandas, Polars, Arrow or NumPy table.

    Keywords are job keys. `features` defaults to every numeric column. An array's columns are
    named by `columns`, or by `features` if it lists one name for each, or else x0, x1, ...
    """
    job = settings_for(data, {"features": ["*"], **keywords})
    if job.model.path:
        raise JobError("`model.path` leaves nothing to fit. Use `mahalpipe.load`.")
    if job.train and (job.input.where or job.input.window):
        raise JobError("With `train`, the fit would ignore `input.where` and `input.window`.")
    names = None if columns is None else list(map(str, columns))
    if not is_path(data) and kind_of(data) == "numpy":
        names = names or _names_from_features(job, np.shape(data)[-1] if np.ndim(data) else 0)
    elif names:
        raise JobError("`columns` names the columns of an array. Choose a table's with `features`.")
    with opened(data, job, job.training, None, names) as (dataset, engine):
        fitted, _ = fit_model(TrainingPlan.make(job, dataset), engine)
    if names and names != fitted.feature_names:
        fitted = replace(fitted, training=fitted.training | {"array_columns": names})
    if job.model.mean is not None:
        stated = dict(keywords["model"])
        require_one_order({f"model.{key}": stated[key] for key in stated}, fitted.feature_names)
    kept = {key: keywords[key] for key in _SCORING_KEYS if key in keywords}
    if job.classify and job.classify.reject:
        kept["classify"] = {"label": job.classify.label, "reject": True}
    return Model(fitted, kept)


def load(path: PathLike, storage_options: Mapping[str, Any] | None = None) -> Model:
    """From a model file or an output folder."""
    location = _location(path)
    return Model(load_model(store_for(location, storage_options), location))


def compare(first: Model | PathLike, second: Model | PathLike) -> dict[str, Any]:
    """What `mahalpipe compare --json` shows."""
    models = (each if isinstance(each, Model) else load(each) for each in (first, second))
    return compare_models(*(model._fitted for model in models))


def _laid_over(earlier: Any, later: Any) -> Any:
    """Two forms of a section as one. As with `--set`, an outlier rule replaces any other."""
    if not (isinstance(earlier, Mapping) and isinstance(later, Mapping)):
        return later
    dropped = RULES if any(later.get(rule) is not None for rule in RULES) else ()
    return {**{key: value for key, value in earlier.items() if key not in dropped}, **later}


def _location(path: PathLike) -> str:
    text = os.fspath(path)
    return text.rstrip("/") if is_url(text) else Path(text).expanduser().absolute().as_posix()


def _names_from_features(job: Settings, width: int) -> list[str]:
    default = [f"x{place}" for place in range(width)]
    names = [each for each in job.features if isinstance(each, str) and "*" not in each]
    return names if len(names) == width and not set(names) <= set(default) else default
