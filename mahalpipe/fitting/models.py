"""The fit: from a plan to a model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mahalpipe.cache import Cache
from mahalpipe.engine import Engine
from mahalpipe.errors import DataError, JobError, listed
from mahalpipe.fitting import classifiers, covariances
from mahalpipe.fitting.adjusting import adjusted, fit_adjustment, stated_wandering
from mahalpipe.fitting.baseline import Baseline
from mahalpipe.fitting.calibration import Measurer, calibrate
from mahalpipe.fitting.cleaning import Cleaned, cleaned
from mahalpipe.fitting.estimator import Estimate
from mahalpipe.fitting.estimators.mixture import cluster_counts, fit_mixture
from mahalpipe.fitting.evaluation import evaluate_on
from mahalpipe.fitting.plan import FitPlan
from mahalpipe.fitting.rows import Passes
from mahalpipe.fitting.training import Training
from mahalpipe.job.schema import PcaSettings
from mahalpipe.model.fitted import FittedModel, Provenance
from mahalpipe.model.strata import WHOLE, Strata
from mahalpipe.sources.dataset import file_names
from mahalpipe.sources.null_codes import is_numeric_code
from mahalpipe.sources.units import FileUnit
from mahalpipe.stats.arrays import Mask, diagonals
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.pca import Pca

_JUDGED_ROWS = 16_384
_QUIET_SHARES = {"absent": 0.5, "steady": 0.8}


def fit_model(
    plan: FitPlan, engine: Engine, cache: Cache | None = None, baselines: Cache | None = None
) -> FittedModel:
    if plan.stated and not plan.reads_rows:
        return _stated_model(plan, plan.stated)
    baseline = Baseline(baselines, plan.exclusions) if baselines and plan.exclusions else None
    passes = Passes(engine, cache, plan.seed, plan.driver_bytes, plan.sample_gain, baseline)
    surveyed = Training.start(plan.rows, passes, bool(plan.spec.uses_gaps))
    clean = Cleaned.untouched(surveyed)
    if plan.estimator.cleans and not plan.stated:
        clean = cleaned(surveyed)
    training = clean.training
    if plan.stated:
        calibration = calibrate(clean, Measurer(plan.stated, None, False), None)
        model = replace(_stated_model(plan, plan.stated), calibration=calibration)
    else:
        model = _estimated_model(plan, clean)
    evaluation = None
    if plan.evaluates:
        passes.files_read.update(file_names(plan.rows.dataset.units))
        if (evaluation := evaluate_on(surveyed.rows, engine, model)) is None:
            training.warnings.append("No row fell in the holdout. Raise `classify.holdout`.")
    provenance = replace(
        _provenance(plan, surveyed, training),
        left_out=clean.left_out,
        evaluation=evaluation,
        svm=model.provenance.svm,
    )
    return replace(model, provenance=provenance)


def _stated_model(plan: FitPlan, gaussians: Gaussians) -> FittedModel:
    strata = Strata("whole", (), (WHOLE,))
    pca = _pca(plan.spec.pca, gaussians)
    return FittedModel(
        plan.features, plan.spec, plan.decision, strata, gaussians, Provenance(), pca=pca
    )


def _estimated_model(plan: FitPlan, clean: Cleaned) -> FittedModel:
    training = clean.training
    spec = plan.spec
    estimator = plan.estimator
    if not estimator.robust:
        _refuse_overflow(training)
    if spec.classify:
        classifiers.require_classes(training, spec.classify)
        spared = training.rows.selector.never_held_out or None
        spec = replace(spec, classify=replace(spec.classify, never_held_out=spared))

    adjustment = None
    if spec.adjusts:
        adjustment = fit_adjustment(training, stated_wandering(spec, training.feature_names))
        training = adjusted(training, adjustment)

    def refit(rows: Training) -> Measurer:
        if adjustment is None:
            return refit_adjusted(rows)
        wandering = adjustment.persistence[training.strata.codes_of(rows.strata.values)] != 0
        own = fit_adjustment(rows, wandering)
        return replace(refit_adjusted(adjusted(rows, own)), adjustment=own)

    def refit_adjusted(rows: Training) -> Measurer:
        if estimator.mixes and not training.sample.is_whole:  # few of their rows are left out
            kept = gaussians.take(training.strata.codes_of(rows.strata.values))
            return mixed(rows, replace(fit, gaussians=kept))
        found = covariances.measurer(rows, estimator, estimator.estimate(rows), spec.method)[0]
        return mixed(rows, found)

    def mixed(rows: Training, found: Measurer) -> Measurer:
        if not estimator.mixes:
            return found
        counts = cluster_counts(training, spec.clusters)  # the same in every refit
        mixture = fit_mixture(
            rows, found.gaussians, counts[training.strata.codes_of(rows.strata.values)]
        )
        return replace(found, mixture=mixture, sharpness=None, own_scales=True)

    estimate = estimator.estimate(training)
    if (passed_over := estimate.count == 0).any():  # such strata keep their plain means
        mean = np.where(passed_over[:, None], training.moments.mean, estimate.mean)
        estimate = replace(estimate, mean=mean, count=np.where(passed_over, 1.0, estimate.count))
    fit, small = covariances.measurer(training, estimator, estimate, spec.method)
    fit = replace(mixed(training, fit), adjustment=adjustment)
    gaussians = fit.gaussians
    training.warnings.extend(_warnings(plan, training, gaussians, small))
    stratified = len(training.strata) > 1
    overall = gaussians
    if stratified or (spec.pca and not estimator.robust):
        moments = estimate.as_moments() if estimator.robust else training.moments
        overall = covariances.pooled_gaussians(
            Estimate.from_moments(moments.total(), training.resolution)
        )
    pca = _pca(spec.pca, overall)
    strata = training.strata
    if spec.group_by and small is not None:
        single = training.moments.n_effective < 1 + 1e-9
        strata = replace(strata, small=small, single=single if single.any() else None)
    model = FittedModel(
        plan.features,
        spec,
        plan.decision,
        strata,
        gaussians,
        Provenance(),
        unstratified=overall if stratified else None,
        mixture=fit.mixture,
        adjustment=adjustment,
        pca=pca,
        calibration=calibrate(clean, fit, refit, spec.time.smoothing if spec.time else 1.0),
        no_data=training.rows.selector.no_data,
    )
    if spec.classify is None:
        return model
    if spec.method == "svm":
        svm, report = classifiers.svm_classifier(training, spec.classify, pca)
        return replace(model, classifier=svm, provenance=Provenance(svm=report))
    classifier = classifiers.gaussian_classifier(training, spec.classify, estimate, gaussians, pca)
    return replace(model, classifier=classifier)


def _refuse_overflow(training: Training) -> None:
    huge = np.asarray(np.any(~np.isfinite(diagonals(training.survey.moments.scatter)), axis=0))
    if huge.any():
        bounds = training.survey.bounds
        raise DataError(
            f"{training.title}: {training.listed_features(huge)} reaches "
            f"{max(bounds[np.isfinite(bounds)], key=abs, default=np.inf):.17g}, whose square "
            "overflows. If that is a code, list it in `input.null_values`; otherwise rescale it."
        )


def _warnings(
    plan: FitPlan, training: Training, gaussians: Gaussians, small: Mask | None
) -> Iterator[str]:
    strata = training.strata
    if small is not None and small.any():
        yield (
            f"These {strata.kind} are too small or singular for a covariance of their own, and "
            f"lean on the pooled one: {strata.listed(small)}."
        )
    if training.unseen_features.any():
        yield (
            f"Too few training rows have {training.listed_features(training.unseen_features)}, so "
            "rows are judged by their other features."
        )
    if spared := training.rows.selector.never_held_out:
        yield f"These classes are too small to have rows held out: {listed(spared)}."
    reader = training.rows.reader
    declared = {code for name in reader.sources for code in reader.null_values.get(name, ())}
    unused = [
        code for code in sorted(declared - {*training.survey.codes_seen}) if is_numeric_code(code)
    ]
    if unused and not training.rows.dataset.is_pivoted:
        yield f"No training row has {listed(unused)}, which `null_values` lists. Check it."
    yield from covariances.rank_warnings(training, gaussians)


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


def _provenance(plan: FitPlan, surveyed: Training, training: Training) -> Provenance:
    survey = surveyed.survey
    dataset = plan.rows.dataset
    partitions = list(dict.fromkeys(unit.partition for unit in dataset.units if unit.partition))
    files = file_names(dataset.units)
    on_disk = [unit for unit in dataset.units if isinstance(unit, FileUnit) and not plan.stated]
    gaps = zip(training.feature_names, survey.n_missing.tolist(), strict=True)
    return Provenance(
        rows=training.n_fitted,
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
        survey_mean=surveyed.survey_mean,
        **_quiet_features(training),
        files_read=len(training.passes.files_read),
        cache_keys=frozenset(training.passes.cache_keys),
    )


def _quiet_features(training: Training) -> dict[str, Any]:
    """Those that are often absent or steady in a stratum, where that is then no cause for alarm."""
    sample = training.sample
    members = sample.by_stratum(len(training.strata))
    if len(members) == 1:
        members = [members[0][:_JUDGED_ROWS]]
    counts = np.array(list(map(len, members)))
    filled = np.flatnonzero(counts)
    values = sample.values.take(np.concatenate(members), axis=1)
    found = {}
    for name, marks in (("absent", np.isnan(values)), ("steady", values == np.roll(values, 1, 1))):
        shares = np.zeros((len(counts), len(values)))
        if marks.any():
            starts = (np.cumsum(counts) - counts)[filled]
            shares[filled] = (np.add.reduceat(marks, starts, axis=1, dtype=int) / counts[filled]).T
        found[name] = np.flatnonzero(shares > _QUIET_SHARES[name]).tolist() or None
    return found
