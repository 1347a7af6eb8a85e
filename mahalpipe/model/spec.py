"""The settings that shape a fit: saved with the model, and checked when a job uses a saved one."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from mahalpipe.encoding import digest
from mahalpipe.errors import JobError, listed
from mahalpipe.job import Settings
from mahalpipe.job.combinations import refusal
from mahalpipe.job.schema import Classify, PcaSettings
from mahalpipe.model.fitted import Feature, FittedModel
from mahalpipe.sources.catalog import Catalog
from mahalpipe.sources.features import resolve_features

_CLASSIFY_KEYS = ("label", "method", "priors", "holdout", "svm")


def reference_size(job: Settings) -> int:
    """Sampled distances for `empirical`: enough that a hundred lie beyond alpha."""
    return int(min(max(250_000, 100 / (job.outliers.alpha or 1)), 2_000_000))


def fit_settings(job: Settings) -> dict[str, Any]:
    model, classify = job.model, job.classify
    settings: dict[str, Any] = {
        "model.estimator": model.estimator,
        "model.weights": model.weights,
        "model.pca": model.pca,
        "model.mean": model.mean
        and "stated " + digest(model.mean, model.covariance, model.precision),
        "group_by": job.group_by,
        "null_values": job.training.null_values,
    }
    settings |= {f"classify.{key}": classify and getattr(classify, key) for key in _CLASSIFY_KEYS}
    sampled = model.estimator == "mcd" or job.outliers.p_values == "empirical"
    if sampled or (classify and (classify.holdout or classify.svm)):
        settings["model.seed"] = model.seed
    return {k: v.model_dump() if isinstance(v, BaseModel) else v for k, v in settings.items()}


def adopt(job: Settings, model: FittedModel, path: str, catalog: Catalog | None) -> Settings:
    """The job with the model's fit settings, after checking that it contradicts none.

    With `model.path`, a setting that the job leaves out is the model's. A job's own saved model
    must match it in full.
    """
    borrowed = job.model.path is not None
    saved = model.settings | {
        f"train.{key}": model.training.get(key) for key in ("where", "window")
    }
    wanted = fit_settings(job) | {"model.seed": job.model.seed}
    if not borrowed and job.model.mean is None:
        window = job.training.window
        wanted |= {
            "train.where": job.training.where,
            "train.window": window and window.model_dump(),
        }
    for key, value in wanted.items():
        if key in saved and saved[key] != value and (not borrowed or _is_stated(job, key)):
            raise _differs(path, key, value, saved[key], borrowed)
    if job.features and catalog is not None:
        _check_features(job, model, path, catalog)
    if job.outliers.p_values == "empirical" and model.reference is None:
        raise JobError(
            f"`p_values: empirical` needs a sample of training distances, and {path} has none. "
            "Fit it again with that setting."
        )

    classify = None
    if model.label:
        stored = {key: model.settings[f"classify.{key}"] for key in _CLASSIFY_KEYS}
        classify = Classify(**stored, reject=bool(job.classify and job.classify.reject))
    pca = model.settings["model.pca"]
    inner = {key: model.settings[f"model.{key}"] for key in ("estimator", "weights")}
    inner |= {"pca": pca and PcaSettings(**pca), "seed": saved.get("model.seed", 0), "path": None}
    changes = {"classify": classify, "group_by": model.group_by}
    adopted = job.model_copy(update=changes | {"model": job.model.model_copy(update=inner)})
    if refused := refusal(adopted):
        raise JobError(f"With the model {path}: {refused[1]}")
    return adopted


def _is_stated(job: Settings, key: str) -> bool:
    section, _, name = key.rpartition(".")
    owner = getattr(job, section) if section else job
    return owner is not None and name in owner.model_fields_set


def _check_features(job: Settings, model: FittedModel, path: str, catalog: Catalog) -> None:
    reserved = {model.label, model.settings["model.weights"], *model.group_by}
    features = resolve_features(job.features, catalog, reserved)
    if set(features) != set(model.features):

        def spelled(each: Sequence[Feature]) -> str:
            return listed(
                f.name if f.expression is None else f"{f.name}={f.expression}" for f in each
            )

        borrowed = job.model.path is not None
        raise _differs(path, "features", spelled(features), spelled(model.features), borrowed)


def _differs(path: str, key: str, wanted: object, saved: object, borrowed: bool) -> JobError:
    remedy = "Remove it from the job" if borrowed else "Use `mahalpipe run` or `fit` to refit"
    return JobError(
        f"`{key}` is {wanted} in the job, but {path} was fitted with {saved}. {remedy}."
    )
