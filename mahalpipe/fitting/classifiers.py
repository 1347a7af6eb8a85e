"""Fitting a classifier: from the class moments, or for an SVM from further passes."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mahalpipe.engine import budget
from mahalpipe.errors import DataError, JobError, listed, nearest
from mahalpipe.fitting.covariances import class_gaussians, pooled_gaussians
from mahalpipe.fitting.estimator import Estimate
from mahalpipe.fitting.training import Training
from mahalpipe.job.schema import DEFAULT_LANDMARKS, Svm
from mahalpipe.model.classifiers import GaussianClassifier, SvmClassifier
from mahalpipe.model.spec import ClassSpec, FitSpec
from mahalpipe.sources.selection import Selection
from mahalpipe.stats import nystrom, svm
from mahalpipe.stats.arrays import Columns, Floats, Ints, centred, diagonals, ratio, scratch, spans
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.hinge import HingeProblem
from mahalpipe.stats.pca import Pca

RBF_SAMPLE_ROWS = 20_000


def passes(spec: FitSpec) -> tuple[str, ...]:
    """Those that the classifier adds to the fit."""
    if not (spec.classify and spec.classify.svm):
        return ()
    return ("sample", "solve (usually 2 or 3)")[: 1 if spec.classify.svm.kernel == "rbf" else 2]


def driver_bytes(spec: FitSpec, n_rows: int, n_features: int) -> int:
    if not (spec.classify and (settings := spec.classify.svm)):
        return 0
    if settings.kernel == "linear":
        return budget.search_bytes(n_rows, n_features)
    return budget.kernel_bytes(
        min(n_rows, RBF_SAMPLE_ROWS), settings.landmarks or DEFAULT_LANDMARKS
    )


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


@dataclass(frozen=True, eq=False)
class _Inputs:
    """Turns training rows into the solver's examples."""

    pca: Pca | None
    origin: Floats
    scale: Floats
    class_cost: Floats

    def examples(
        self, columns: Columns, codes: Ints, weights: Floats | None, rows: Floats
    ) -> svm.Examples:
        """`rows` is where to put them."""
        inputs = columns if self.pca is None else self.pca.project(columns)
        np.multiply(centred(inputs, self.origin), self.scale[:, None], out=rows[:-1])
        rows[-1] = 1.0
        return svm.Examples(
            rows, codes, self.class_cost[codes] * (1.0 if weights is None else weights)
        )


@dataclass(frozen=True, eq=False)
class _Readings:
    """One reading for each problem."""

    each: list[svm.Reading]

    def merge(self, later: "_Readings") -> "_Readings":
        return _Readings([a.merge(b) for a, b in zip(self.each, later.each, strict=True)])


def svm_classifier(
    training: Training, classify: ClassSpec, pca: Pca | None
) -> tuple[SvmClassifier, dict[str, Any]]:
    """Also what the solver has to report."""
    settings = classify.svm or Svm()
    count = training.moments.count
    inputs, variance = _svm_inputs(training, classify, settings, pca)
    width = len(inputs.origin) + 1
    n_classes = len(count)
    size = RBF_SAMPLE_ROWS
    if settings.kernel == "linear":
        size = max(50 * width, min(20_000, 200_000 // len(svm.positives(n_classes))))
    # A rare class is drawn more densely than a common one.
    sample = training.draw(size * np.maximum(count / count.sum(), 1 / (5 * n_classes)))
    rows = np.empty((width, len(sample.codes)))
    examples = inputs.examples(sample.values, sample.codes, sample.weights, rows)
    solve = partial(training.passes.engine.map_here, HingeProblem.solve)
    seed = training.seed
    whole = bool((sample.chances == 1).all())

    landmarks = gamma = None
    if settings.kernel == "rbf":
        gamma = settings.gamma or 1 / float(variance.sum())
        landmarks = nystrom.choose_landmarks(
            rows[:-1], settings.landmarks or DEFAULT_LANDMARKS, seed
        )
        basis = nystrom.feature_map(landmarks, gamma)
        features = np.vstack([basis @ nystrom.rbf_kernel(landmarks, rows[:-1], gamma), rows[-1:]])
        # The sample stands alone, at its own size: scaled up to the whole, it would be overfitted.
        cost = examples.cost * (1.0 if whole else len(sample.codes) / training.n_fitted)
        solution = svm.solve_in_memory(
            replace(examples, rows=features, cost=cost), n_classes, solve
        )
        weights: Floats = solution.planes[:, :-1] @ basis
    else:

        def read_all(probes: list[svm.Probe]) -> list[svm.Reading]:
            readings = training.sweep("Training the SVM", partial(_read, inputs, probes, seed))
            return readings.each

        if whole:
            solution = svm.solve_in_memory(examples, n_classes, solve)
        else:
            solution = svm.solve_in_passes(examples, 1 / sample.chances, n_classes, solve, read_all)
        weights = solution.planes[:, :-1]
        training.warnings.extend(_flat_warning(training, weights**2 @ variance))

    if not solution.converged.all():
        training.warnings.append(
            f"The SVM did not converge in {solution.passes} passes, so its boundary may be off. "
            "Set `classify.svm.standardize: true`, or lower `c`."
        )
    report = {
        "objective": solution.objective.tolist(),
        "converged": bool(solution.converged.all()),
        "passes": solution.passes,
    }
    intercept = solution.planes[:, -1]
    return SvmClassifier(inputs.origin, inputs.scale, landmarks, gamma, weights, intercept), report


def _svm_inputs(
    training: Training, classify: ClassSpec, settings: Svm, pca: Pca | None
) -> tuple[_Inputs, Floats]:
    """Also the variance of each input as the solver sees it."""
    total = training.moments.total()
    count = training.moments.count
    origin = total.mean[0]
    covariance = total.scatter[0] / total.count[0]
    if pca is not None:
        origin = np.zeros(len(pca.loadings))
        covariance = pca.loadings @ covariance @ pca.loadings.T
    variance = np.maximum(diagonals(covariance), 0)
    scale = ratio(1.0, np.sqrt(variance)) if settings.standardize else np.ones(len(origin))
    class_cost = settings.c * _priors(training, classify) * count.sum() / count
    return _Inputs(pca, origin, scale, class_cost), variance * scale**2


def _read(inputs: _Inputs, probes: list[svm.Probe], seed: int, rows: Selection) -> _Readings:
    assert rows.codes is not None
    draws = rows.draws("margin", seed)
    total = None
    for run in spans(len(rows), 1 << 15):
        examples = inputs.examples(
            [column[run] for column in rows.columns],
            rows.codes[run],
            None if rows.weights is None else rows.weights[run],
            scratch("examples", len(inputs.origin) + 1, run.stop - run.start),
        )
        readings = _Readings(svm.read_probes(probes, examples, draws[run]))
        total = total.merge(readings) if total else readings
    assert total is not None
    return total


def _flat_warning(training: Training, decision_variance: Floats) -> list[str]:
    flat = np.zeros(len(training.strata.values), bool)
    flat[svm.positives(len(flat))] = decision_variance < 1e-6
    if not flat.any():
        return []
    return [
        f"No plane sets these classes apart from the rest, so the linear SVM has next to nothing "
        f"to predict them by: {training.strata.listed(flat)}. Try `priors: equal`, `kernel: rbf` "
        "or `method: mahalanobis`."
    ]
