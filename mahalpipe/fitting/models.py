"""The fit: from a plan to a model."""

from dataclasses import replace
from functools import partial

import numpy as np

from mahalpipe.cache import Cache
from mahalpipe.engine import Engine
from mahalpipe.engine.passes import Parts
from mahalpipe.errors import DataError, JobError
from mahalpipe.fitting import classifiers, covariances
from mahalpipe.fitting.estimator import Estimate
from mahalpipe.fitting.evaluation import evaluate_on
from mahalpipe.fitting.plan import FitPlan
from mahalpipe.fitting.training import Training, draw
from mahalpipe.job.schema import PcaSettings
from mahalpipe.model.distances import score_rows
from mahalpipe.model.fitted import FittedModel, Provenance
from mahalpipe.model.law import Law
from mahalpipe.model.strata import WHOLE, Strata
from mahalpipe.sources.dataset import file_names
from mahalpipe.sources.selection import Selection
from mahalpipe.sources.units import FileUnit
from mahalpipe.stats.arrays import Floats, Mask, diagonals
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.pca import Pca
from mahalpipe.stats.sampling import repeated


def fit_model(plan: FitPlan, engine: Engine, cache: Cache | None = None) -> FittedModel:
    if plan.stated and not plan.reads_rows:
        return _stated_model(plan, plan.stated)
    training = Training.start(plan.rows, engine, cache, plan.spec.seed or 0, plan.driver_bytes)
    model = _stated_model(plan, plan.stated) if plan.stated else _estimated_model(plan, training)
    if plan.reference_size:
        model = replace(model, reference=_reference(training, model, plan.reference_size))
    evaluation = evaluate_on(plan.rows, engine, model) if plan.evaluates else None
    if plan.evaluates and evaluation is None:
        training.warnings.append("No row fell in the holdout. Raise `classify.holdout`.")
    provenance = replace(
        _provenance(plan, training), evaluation=evaluation, svm=model.provenance.svm
    )
    return replace(model, provenance=provenance)


def _stated_model(plan: FitPlan, gaussians: Gaussians) -> FittedModel:
    strata = Strata("whole", (), (WHOLE,))
    pca = _pca(plan.spec.pca, gaussians)
    return FittedModel(
        plan.features, plan.spec, plan.decision, strata, gaussians, Provenance(), pca=pca
    )


def _estimated_model(plan: FitPlan, training: Training) -> FittedModel:
    spec = plan.spec
    moments = training.moments
    if not plan.estimator.robust:
        _refuse_overflow(training)
    if spec.classify:
        classifiers.require_classes(training, spec.classify)
    estimate = plan.estimator.estimate(training)
    gaussians, small = _gaussians(plan, training, estimate)
    training.warnings.extend(covariances.rank_warnings(training, gaussians))
    stratified = len(training.strata) > 1
    overall = gaussians
    if stratified or (spec.pca and not plan.estimator.robust):
        total = Estimate.from_moments(moments.total(), training.resolution)
        overall = covariances.pooled_gaussians(total)
    pca = _pca(spec.pca, overall)
    model = FittedModel(
        plan.features,
        spec,
        plan.decision,
        replace(training.strata, small=small),
        gaussians,
        Provenance(),
        unstratified=overall if stratified else None,
        pca=pca,
    )
    if spec.classify is None:
        return model
    if spec.method == "svm":
        svm, report = classifiers.svm_classifier(training, spec.classify, pca)
        return replace(model, classifier=svm, provenance=Provenance(svm=report))
    classifier = classifiers.gaussian_classifier(training, spec.classify, estimate, gaussians, pca)
    return replace(model, classifier=classifier)


def _refuse_overflow(training: Training) -> None:
    huge = np.asarray(np.any(~np.isfinite(diagonals(training.moments.scatter)), axis=0))
    if huge.any():
        bounds = training.survey.bounds
        raise DataError(
            f"{training.title}: {training.listed_features(huge)} reaches "
            f"{max(bounds[np.isfinite(bounds)], key=abs, default=np.inf):.17g}, whose square "
            "overflows. If that is a code, list it in `input.null_values`; otherwise rescale it."
        )


def _gaussians(
    plan: FitPlan, training: Training, estimate: Estimate
) -> tuple[Gaussians, Mask | None]:
    n_features = len(plan.features)
    gaussians = covariances.pooled_gaussians(estimate)
    covariances.require_enough_rows(training, gaussians, plan.estimator)
    small = None
    notes: list[tuple[Mask, str]] = []
    if plan.spec.group_by:
        gaussians, small = covariances.group_gaussians(estimate)
        notes = [(small, f"Groups with under {n_features + 2} rows borrow the pooled covariance")]
    elif plan.spec.method == "maximum_likelihood":
        gaussians, singular = covariances.class_gaussians(estimate)
        notes = [
            (singular, "Classes with a singular covariance were shrunk toward the pooled one"),
            (
                estimate.count < 10 * n_features,
                "`method: mahalanobis` may do better, as some classes have under 10 rows "
                "per feature",
            ),
        ]
    training.warnings.extend(
        f"{text}: {training.strata.listed(chosen)}." for chosen, text in notes if chosen.any()
    )
    return gaussians, small


def _pca(settings: PcaSettings | None, overall: Gaussians) -> Pca | None:
    if settings is None:
        return None
    if settings.components > (rank := overall.factor.rank[0]):
        raise JobError(
            f"`model.pca` asks for {settings.components:.0f} components, but the features have "
            f"rank {rank}. Ask for at most that many."
        )
    return Pca.from_covariance(
        overall.mean[0], overall.covariance[0], settings.components, settings.standardize
    )


def _reference(training: Training, model: FittedModel, size: int) -> Floats:
    law = Law.of(model)
    uncorrected = law.dof[~law.exact] < 100 * len(model.features)
    if model.spec.estimator != "identity" and uncorrected.any():
        training.warnings.append(
            "With under 100 rows per feature behind a covariance, new rows lie farther than the "
            "training rows, so `empirical` flags more than alpha of them. Add rows, or use an "
            "unweighted `sample` covariance, for which this is corrected."
        )
    step = partial(_sampled_surprise, model, law, training.rates(size), training.seed)
    surprise, weights = np.hstack(training.sweep("Sampling distances", step).items)
    return np.sort(surprise[repeated(weights, size)] if model.spec.weights else surprise)


def _sampled_surprise(
    model: FittedModel, law: Law, rates: Floats, seed: int, rows: Selection
) -> Parts[Floats]:
    sample = draw(rates, seed, rows)
    scores = score_rows(model, sample.values, sample.codes if model.strata.group_by else None)
    surprise = law.surprise(scores, scores.codes == sample.codes)
    return Parts((np.array([surprise, sample.weights]),))


def _provenance(plan: FitPlan, training: Training) -> Provenance:
    survey = training.survey
    dataset = plan.rows.dataset
    partitions = list(dict.fromkeys(unit.partition for unit in dataset.units if unit.partition))
    files = file_names(dataset.units)
    on_disk = [unit for unit in dataset.units if isinstance(unit, FileUnit) and not plan.stated]
    gaps = zip(training.feature_names, survey.n_missing.tolist(), strict=True)
    return Provenance(
        rows=survey.n_fitted,
        rows_read=survey.n_read,
        rows_total=dataset.n_rows,
        files=len(files),
        partitions=len(partitions),
        first_partition=partitions[0] if partitions else None,
        last_partition=partitions[-1] if partitions else None,
        where=dataset.where.text if dataset.where else None,
        window=plan.window,
        missing={name: count for name, count in gaps if count},
        warnings=(*dataset.warnings, *training.warnings),
        identities=tuple(dict.fromkeys(p.identity for unit in on_disk for p in unit.pieces)),
        files_read=len(files if training.sweeps or plan.evaluates else survey.files_read),
    )
