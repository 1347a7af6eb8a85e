"""Fitting an RBF SVM: LIBSVM on a sample, then fewer landmarks where they serve as well."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.svm import SVC

from mahalpipe.engine import budget
from mahalpipe.fitting.svm_inputs import SvmInputs
from mahalpipe.fitting.training import Training
from mahalpipe.job.schema import Svm
from mahalpipe.model.classifiers import SvmClassifier
from mahalpipe.stats import rbf
from mahalpipe.stats.arrays import Floats, Mask
from mahalpipe.stats.svm import Examples

SAMPLE_ROWS = 25_000
LANDMARK_COUNTS = (256, 512, 1024, 2048)  # to try, when the job states none
MAX_STEPS = 1_000_000  # for each pair of classes
_SPARE_SHARE = 0.2
_ACCURACY_TO_SPARE = 0.0025
_KERNEL_COST = 100  # of one kernel value, in the products that weigh it


def fit(
    training: Training, inputs: SvmInputs, settings: Svm
) -> tuple[SvmClassifier, dict[str, Any]]:
    """Also what the solver has to report."""
    sample, chances = inputs.draw(training, SAMPLE_ROWS)
    thinned = chances < 1
    spare = thinned & (np.random.default_rng(training.seed).random(len(chances)) < _SPARE_SHARE)
    taught = _part(sample, ~spare, np.where(thinned, 1 - _SPARE_SHARE, 1.0))
    if thinned.any():
        # The sample stands alone, at its own size: scaled up to the whole, it would be overfitted.
        taught = replace(taught, cost=taught.cost * (len(taught.cost) / training.n_fitted))
    gamma = settings.gamma or 1 / (float(inputs.variance.sum()) or 1.0)
    machine, converged = _trained(taught, gamma)
    if settings.landmarks:
        machine = _reduced(machine, settings.landmarks, taught, training.seed)
    elif spare.any():
        # A class that was drawn whole has no rows to spare, and is judged on those it taught.
        check = _part(sample, spare | ~thinned, np.where(thinned, _SPARE_SHARE, 1.0))
        machine = _quickest(machine, taught, check, training.seed)
    report = {
        "converged": converged,
        "passes": 0,
        "rows": len(taught.cost),
        "landmarks": machine.weights.shape[1],
    }
    return replace(machine, origin=inputs.origin, scale=inputs.scale), report


def _part(sample: Examples, kept: Mask, chances: Floats) -> Examples:
    return Examples(sample.rows[:, kept], sample.codes[kept], (sample.cost / chances)[kept])


def _trained(taught: Examples, gamma: float) -> tuple[SvmClassifier, bool]:
    """A machine for inputs that are scaled already, and whether it converged."""
    solver = SVC(gamma=gamma, cache_size=budget.KERNEL_CACHE_BYTES / 2**20, max_iter=MAX_STEPS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        solver.fit(taught.rows[:-1].T, taught.codes, sample_weight=taught.cost)
    n_inputs = len(taught.rows) - 1
    n_classes = len(solver.classes_)
    sign = 1.0 if n_classes == 2 else -1.0  # with more, its values favour a pair's earlier class
    machine = SvmClassifier(
        origin=np.zeros(n_inputs),
        scale=np.ones(n_inputs),
        landmarks=np.ascontiguousarray(solver.support_vectors_.T),
        gamma=gamma,
        weights=sign * solver.dual_coef_,
        intercept=sign * solver.intercept_,
        n_classes=n_classes,
        class_sizes=solver.n_support_.astype(np.int64),
    )
    return machine, not solver.fit_status_


def _quickest(
    machine: SvmClassifier, taught: Examples, check: Examples, seed: int
) -> SvmClassifier:
    """With the fewest landmarks that are as accurate. Every misfit row is a support vector, so
    noisy classes have thousands that a smooth boundary does not need."""
    n_rivals, n_vectors = machine.weights.shape
    worthwhile = n_vectors * (_KERNEL_COST + n_rivals) / (_KERNEL_COST + len(machine.intercept)) / 2
    counts = [count for count in LANDMARK_COUNTS if count <= worthwhile]
    if not counts:
        return machine
    wanted = _accuracy(machine, check) - _ACCURACY_TO_SPARE
    shorter = (_reduced(machine, count, taught, seed) for count in counts)
    return next((each for each in shorter if _accuracy(each, check) >= wanted), machine)


def _accuracy(machine: SvmClassifier, check: Examples) -> float:
    right = machine.decisions(check.rows[:-1]).argmax(axis=0) == check.codes
    return float(np.average(right, weights=check.cost))


def _reduced(
    machine: SvmClassifier, n_landmarks: int, taught: Examples, seed: int
) -> SvmClassifier:
    """The nearest machine with at most that many landmarks."""
    assert machine.landmarks is not None and machine.gamma is not None
    if machine.landmarks.shape[1] <= n_landmarks:
        return machine
    values = taught.rows[:-1]
    landmarks = rbf.choose_landmarks(machine.landmarks, n_landmarks, seed)
    weights, intercept = rbf.imitation(
        lambda rows: machine.decision_values(values[:, rows]),
        len(machine.intercept),
        landmarks,
        values,
        machine.gamma,
    )
    return replace(
        machine, landmarks=landmarks, weights=weights, intercept=intercept, class_sizes=None
    )
