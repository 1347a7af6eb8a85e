"""The fit: from a training plan to a model."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mahalpipe.cache import Cache
from mahalpipe.engine import Engine
from mahalpipe.errors import DataError, JobError
from mahalpipe.fitting import classifiers as classification
from mahalpipe.fitting import covariances as assembly
from mahalpipe.fitting import estimators
from mahalpipe.fitting.estimators import Estimate
from mahalpipe.fitting.evaluation import evaluate_on
from mahalpipe.fitting.rows import Selection
from mahalpipe.fitting.training import Training, TrainingPlan, draw
from mahalpipe.job import Settings
from mahalpipe.model.classifiers import GaussianClassifier, SvmClassifier
from mahalpipe.model.distances import score_rows
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.law import Law
from mahalpipe.model.spec import fit_settings, reference_size
from mahalpipe.sources.dataset import file_names
from mahalpipe.sources.files.partitions import natural_order
from mahalpipe.stats.arrays import Floats, Mask, diagonals
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.pairwise import definite_factor
from mahalpipe.stats.pca import Pca
from mahalpipe.stats.sampling import repeated


def fit_model(
    plan: TrainingPlan, engine: Engine, cache: Cache | None = None, evaluate: bool = False
) -> tuple[FittedModel, int]:
    """Also how many files were read for it. `evaluate` asks for a classifier's training accuracy;
    a holdout is always evaluated."""
    job = plan.job
    empirical = job.outliers.p_values == "empirical"
    if job.model.mean is not None and not empirical:
        return _stated_model(plan), 0
    training = Training.survey(plan, engine, cache)
    model = _estimated_model(training) if job.model.mean is None else _stated_model(plan)
    if empirical:
        model = replace(model, reference=_reference(training, model))
    facts = model.training | _provenance(training)
    if job.classify and (job.classify.holdout or evaluate):
        facts["evaluation"] = evaluate_on(plan, engine, model)
        if facts["evaluation"] is None:
            training.warnings.append("No row fell in the holdout. Raise `classify.holdout`.")
    model = replace(model, training=facts, warnings=(*plan.dataset.warnings, *training.warnings))
    read_all = training.sweeps or "evaluation" in facts
    return model, facts["files"] if read_all else len(training.census.files_read)


def _stated_model(plan: TrainingPlan) -> FittedModel:
    settings, n_features = plan.job.model, len(plan.features)
    if len(settings.mean or []) != n_features:
        raise JobError(
            f"`model.mean` has {len(settings.mean or [])} values, but there are {n_features} "
            "features. Give one per feature, in their order."
        )
    key = "covariance" if settings.precision is None else "precision"
    try:
        factor = definite_factor(getattr(settings, key), n_features)
    except ValueError as error:
        raise JobError(f"`model.{key}` {error}. Correct it.") from None
    # A matrix's whitener W has W'W equal to its inverse.
    inverse = factor.whitener[0].T @ factor.whitener[0]
    covariance = inverse if key == "precision" else np.array(settings.covariance)
    gaussians = Gaussians.from_known(np.array([settings.mean]), (covariance + covariance.T) / 2)
    return FittedModel(
        features=plan.features,
        settings=fit_settings(plan.job),
        keys=((),),
        label_type=None,
        gaussians=gaussians,
        small=np.zeros(1, bool),
        overall=gaussians,
        pca=_pca(plan.job, gaussians),
        classifier=None,
        reference=None,
        training={"rows": 0},
        warnings=(),
    )


def _estimated_model(training: Training) -> FittedModel:
    plan, job, moments = training.plan, training.plan.job, training.moments
    if job.model.estimator != "mcd" and not np.isfinite(moments.scatter).all():
        huge, bounds = (
            np.any(~np.isfinite(diagonals(moments.scatter)), axis=0),
            training.census.bounds,
        )
        raise DataError(
            f"{plan.dataset.label}: {training.names(np.asarray(huge))} reaches "
            f"{max(bounds[np.isfinite(bounds)], key=abs, default=np.inf):.17g}, whose square "
            "overflows. If that is a code, list it in `input.null_values`; otherwise rescale it."
        )
    if job.classify:
        classification.require_classes(training, job.classify)
    estimate = estimators.estimate(training)
    gaussians, small = _gaussians(training, estimate)
    training.warnings.extend(assembly.rank_warnings(training, gaussians))

    overall = gaussians
    if len(moments.count) > 1 or (job.model.pca and job.model.estimator != "mcd"):
        total = Estimate.from_moments(moments.total(), plan.reader.resolution)
        overall = assembly.pooled_gaussians(total)
    pca = _pca(job, overall)

    classifier: GaussianClassifier | SvmClassifier | None = None
    facts: dict[str, Any] = {}
    if job.classify and job.classify.method == "svm":
        classifier, facts["svm"] = classification.svm_classifier(training, job.classify, pca)
    elif job.classify:
        classifier = classification.gaussian_classifier(
            training, job.classify, estimate, gaussians, pca
        )
    return FittedModel(
        features=plan.features,
        settings=fit_settings(job),
        keys=tuple(training.census.keys),
        label_type=None if plan.label_type is None else str(plan.label_type),
        gaussians=gaussians,
        small=small,
        overall=overall if len(moments.count) > 1 else gaussians,
        pca=pca,
        classifier=classifier,
        reference=None,
        training=facts,
        warnings=(),
    )


def _gaussians(training: Training, estimate: Estimate) -> tuple[Gaussians, Mask]:
    job, (n_groups, n_features) = training.plan.job, estimate.mean.shape
    gaussians, small = assembly.pooled_gaussians(estimate), np.zeros(n_groups, bool)
    assembly.require_enough_rows(training, gaussians)
    notes: list[tuple[Mask, str]] = []
    if job.group_by:
        gaussians, small = assembly.group_gaussians(estimate)
        notes = [(small, f"Groups with under {n_features + 2} rows borrow the pooled covariance")]
    elif job.classify and job.classify.method == "maximum_likelihood":
        gaussians, singular = assembly.class_gaussians(estimate)
        notes = [
            (singular, "Classes with a singular covariance were shrunk toward the pooled one"),
            (
                estimate.count < 10 * n_features,
                "`method: mahalanobis` may do better, as some classes have under 10 rows "
                "per feature",
            ),
        ]
    training.warnings.extend(
        f"{text}: {assembly.key_names(training, chosen)}." for chosen, text in notes if chosen.any()
    )
    return gaussians, small


def _pca(job: Settings, overall: Gaussians) -> Pca | None:
    if (settings := job.model.pca) is None:
        return None
    if settings.components > (rank := overall.factor.rank[0]):
        raise JobError(
            f"`model.pca` asks for {settings.components:.0f} components, but the features have "
            f"rank {rank}. Ask for at most that many."
        )
    mean, covariance = overall.mean[0], overall.covariance[0]
    return Pca.from_covariance(mean, covariance, settings.components, settings.standardize)


def _reference(training: Training, model: FittedModel) -> Floats:
    job = training.plan.job
    size, law = reference_size(job), Law.choose(model, "empirical")
    uncorrected = law.dof[~law.exact] < 100 * len(model.features)
    if job.model.estimator != "identity" and uncorrected.any():
        training.warnings.append(
            "With under 100 rows per feature behind a covariance, new rows lie farther than the "
            "training rows, so `empirical` flags more than alpha of them. Add rows, or use an "
            "unweighted `sample` covariance, for which this is corrected."
        )
    step = partial(_sampled_surprise, model, law, training.rates(size), job.model.seed)
    surprise, weights = np.hstack(training.sweep("Sampling distances", step) or [])
    return np.sort(surprise[repeated(weights, size)] if job.model.weights else surprise)


def _sampled_surprise(
    model: FittedModel, law: Law, rates: Floats, seed: int, rows: Selection
) -> list[Floats]:
    sample = draw(rates, seed, rows)
    scores = score_rows(model, sample.values, sample.codes if model.group_by else None)
    surprise = law.surprise(scores, scores.codes == sample.codes)
    return [np.array([surprise, sample.weights])]


def _provenance(training: Training) -> dict[str, Any]:
    census, dataset, source = training.census, training.plan.dataset, training.plan.job.training
    partitions = sorted({unit.partition for unit in dataset.units} - {""}, key=natural_order)
    names = training.plan.selector.feature_names
    return {
        "rows": census.n_fitted,
        "rows_read": census.n_read,
        "rows_total": dataset.n_rows,
        "files": len(file_names(dataset.units)),
        "partitions": len(partitions),
        "first_partition": partitions[0] if partitions else None,
        "last_partition": partitions[-1] if partitions else None,
        "where": source.where,
        "window": source.window and source.window.model_dump(),
        "missing": {n: int(gaps) for n, gaps in zip(names, census.n_missing, strict=True) if gaps},
    }
