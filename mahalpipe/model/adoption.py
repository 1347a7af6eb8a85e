"""Using a saved model in a job: they must agree on the fit, and the job may decide anew."""

from collections.abc import Sequence
from dataclasses import replace

from mahalpipe.encoding import plain
from mahalpipe.errors import JobError, listed
from mahalpipe.job import Settings
from mahalpipe.job.combinations import refusal
from mahalpipe.job.schema import Classify, ModelSettings, Outliers
from mahalpipe.model.decision import Decision
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.spec import Feature, FitSpec

_NEW_DEFAULTS = ("model.estimator", "classify.priors")


def adopted(model: FittedModel, job: Settings, path: str, borrowed: bool) -> FittedModel:
    """The model as this job scores with it.

    A `borrowed` model supplies whatever the job leaves out. A job's own model must match it in
    full, and follows the job's decision.
    """
    saved = model.spec.by_setting()
    wanted = FitSpec.from_job(job).by_setting()
    if not borrowed:
        saved |= {"train.where": model.provenance.where, "train.window": model.provenance.window}
        wanted |= {"train.where": job.training.where, "train.window": job.training.window}
    for setting, value in wanted.items():
        differs = saved.get(setting, value) != value
        # A job that predates today's defaults meant those that its model has.
        follows_model = borrowed or (
            setting in _NEW_DEFAULTS and model.provenance.format_version == 1
        )
        if differs and (not follows_model or _is_stated(job, setting)):
            raise _differs(path, setting, plain(value), plain(saved[setting]), borrowed)
    decision = model.decision.overridden_by(job) if borrowed else Decision.from_job(job)
    if not borrowed and model.provenance.format_version == 1:
        decision = replace(decision, missing=job.outliers.missing or model.decision.missing)
    if decision.p_values == "empirical" and model.reference is None and model.calibration is None:
        raise JobError(
            f"`p_values: empirical` needs a sample of training distances, and {path} has none. "
            "Fit it again with that setting."
        )
    if refused := refusal(_as_one_job(job, model.spec, decision)):
        raise JobError(f"With the model {path}: {refused[1]}")
    return model.deciding(decision)


def require_features(
    model: FittedModel, features: Sequence[Feature], path: str, borrowed: bool
) -> None:
    """The job's features must be the model's, in any order."""

    def spelled(each: Sequence[Feature]) -> str:
        return listed(f.name if f.expression is None else f"{f.name}={f.expression}" for f in each)

    if {each[:2] for each in features} != {each[:2] for each in model.features}:
        raise _differs(path, "features", spelled(features), spelled(model.features), borrowed)


def _as_one_job(job: Settings, spec: FitSpec, decision: Decision) -> Settings:
    """The job that would fit this model and then score as `job` does."""
    classify = spec.classify and Classify.model_construct(None, **vars(spec.classify))
    sections = {
        "model": ModelSettings.model_construct(estimator=spec.estimator, pca=spec.pca),
        "outliers": Outliers.model_construct(
            None,
            p_values=decision.p_values,
            missing=decision.missing,
            **{decision.rule: decision.limit},
        ),
    }
    others = {"classify": classify, "group_by": list(spec.group_by), "time": spec.time}
    return job.model_copy(update=sections | others)


def _is_stated(job: Settings, setting: str) -> bool:
    section, _, name = setting.rpartition(".")
    owner = getattr(job, section) if section else job
    return owner is not None and name in owner.model_fields_set


def _differs(path: str, setting: str, wanted: object, saved: object, borrowed: bool) -> JobError:
    remedy = "Remove it from the job" if borrowed else "Use `mahalpipe run` or `fit` to refit"
    return JobError(
        f"`{setting}` is {wanted} in the job, but {path} was fitted with {saved}. {remedy}."
    )
