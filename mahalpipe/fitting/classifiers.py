"""Fitting a classifier: from the class moments, or for an SVM from further passes."""

from typing import Any

import numpy as np

from mahalpipe.engine import budget
from mahalpipe.errors import DataError, JobError, listed, nearest
from mahalpipe.fitting import linear_svm, rbf_svm
from mahalpipe.fitting.covariances import class_gaussians, pooled_gaussians
from mahalpipe.fitting.estimator import Estimate
from mahalpipe.fitting.svm_inputs import SvmInputs
from mahalpipe.fitting.training import Training
from mahalpipe.job.schema import Svm
from mahalpipe.model.classifiers import GaussianClassifier, SvmClassifier
from mahalpipe.model.spec import ClassSpec, FitSpec
from mahalpipe.stats.arrays import Floats
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.pca import Pca


def passes(spec: FitSpec) -> tuple[str, ...]:
    """Those that the classifier adds to the fit."""
    if not (spec.classify and spec.classify.svm):
        return ()
    return ("sample", "solve (usually 2 or 3)")[: 1 if spec.classify.svm.kernel == "rbf" else 2]


def driver_bytes(spec: FitSpec, n_rows: int, n_features: int) -> int:
    if not (spec.classify and (settings := spec.classify.svm)):
        return 0
    if settings.kernel == "linear":
        return budget.planes_bytes(n_rows, n_features)
    n_landmarks = settings.landmarks or rbf_svm.LANDMARK_COUNTS[-1] * (n_rows > rbf_svm.SAMPLE_ROWS)
    return budget.kernel_bytes(min(n_rows, rbf_svm.SAMPLE_ROWS), n_features, n_landmarks)


def require_classes(training: Training, classify: ClassSpec) -> None:
    names = training.strata.names
    if len(names) < 2:
        raise DataError(
            f"`{classify.label}` has only one class ({names[0]}) in the training rows of "
            f"{training.title}. Label rows of a second class, or remove `classify`."
        )
    if isinstance(classify.priors, dict):
        if (
            name := next((each for each in classify.priors if each not in names), None)
        ) is not None:
            raise JobError(
                f"`classify.priors` names `{name}`, which is not a class of `{classify.label}` in "
                f"the training rows. {nearest(name, names)}"
            )
        if omitted := [name for name in names if name not in classify.priors]:
            raise JobError(f"`classify.priors` leaves out {listed(omitted)}. Give every class one.")


def _priors(training: Training, classify: ClassSpec) -> Floats:
    priors = training.moments.count
    if classify.priors == "equal":
        priors = np.ones(len(priors))
    elif isinstance(classify.priors, dict):
        priors = np.array([classify.priors[name] for name in training.strata.names])
    return priors / priors.sum()


def gaussian_classifier(
    training: Training, classify: ClassSpec, estimate: Estimate, full: Gaussians, pca: Pca | None
) -> GaussianClassifier:
    """`full` is the classes' Gaussians on every feature."""
    gaussians = full
    if pca is not None:
        # Rounding in the features becomes spread in a component whose variance is next to none.
        covariance = pca.loadings @ estimate.covariance @ pca.loadings.T
        mean = (estimate.mean - pca.mean) @ pca.loadings.T
        estimate = Estimate(estimate.count, mean, covariance, np.full(len(pca.loadings), 2.0**-40))
        own = classify.method == "maximum_likelihood"
        gaussians = class_gaussians(estimate)[0] if own else pooled_gaussians(estimate)
    if classify.method == "minimum_distance":
        gaussians = Gaussians.from_known(estimate.mean, np.eye(estimate.mean.shape[1]))
    log_prior = np.log(_priors(training, classify))
    return GaussianClassifier(gaussians, log_prior, classify.method != "minimum_distance")


def svm_classifier(
    training: Training, classify: ClassSpec, pca: Pca | None
) -> tuple[SvmClassifier, dict[str, Any]]:
    """Also what the solver has to report."""
    settings = classify.svm or Svm()
    inputs = SvmInputs.of(training, settings, _priors(training, classify), pca)
    if settings.kernel == "rbf":
        classifier, report = rbf_svm.fit(training, inputs, settings)
    else:
        classifier, report = linear_svm.fit(training, inputs)
    if not report["converged"]:
        training.warnings.append(
            "The SVM did not converge, so its boundary may be off. Set "
            "`classify.svm.standardize: true`, or lower `c`."
        )
    return classifier, report
