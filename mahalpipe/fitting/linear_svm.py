"""Fitting a linear SVM to all the training rows: on a sample, then by passes."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from mahalpipe.fitting.svm_inputs import SvmInputs
from mahalpipe.fitting.training import Training
from mahalpipe.model.classifiers import SvmClassifier
from mahalpipe.sources.selection import Selection
from mahalpipe.stats import duels, hinge, svm
from mahalpipe.stats.arrays import Floats, Ints, scratch, spans
from mahalpipe.stats.hinge import HingeProblem

_SAMPLE_ROWS = 20_000
_ROWS_OF_A_CLASS = 1000  # up to here, solving a pair whole costs less than correcting it by passes
_SAMPLE_VALUES = 1 << 21


def fit(training: Training, inputs: SvmInputs) -> tuple[SvmClassifier, dict[str, Any]]:
    """Also what the solver has to report."""
    n_classes = len(training.strata)
    pairs = duels.pairs(n_classes)
    by_class = min(_ROWS_OF_A_CLASS * n_classes, _SAMPLE_VALUES // inputs.width)
    sample, chances = inputs.draw(training, max(_SAMPLE_ROWS, 50 * inputs.width, by_class))

    def solve(problems: Sequence[HingeProblem]) -> list[tuple[Floats, bool]]:
        batches = hinge.batches(problems)
        work = [[problems[place] for place in batch] for batch in batches]
        solved = training.passes.engine.map_here(hinge.solve, work)
        found = dict(zip(chain(*batches), chain(*solved), strict=True))
        return [found[place] for place in range(len(problems))]

    def read_all(probes: svm.Probes) -> svm.Reading:
        return training.sweep("Training the SVM", partial(_read, inputs, probes, training.seed))

    if (chances == 1).all():
        solution = svm.solve_in_memory(sample, pairs, solve)
    else:
        solution = svm.solve_in_passes(sample, 1 / chances, pairs, solve, read_all)
    weights = solution.planes[:, :-1]
    intercept = solution.planes[:, -1]
    flat = weights**2 @ inputs.variance < 1e-6
    _warn_of_flat(training, pairs[flat], intercept[flat])
    report = {
        "objective": solution.objective.tolist(),
        "converged": bool(solution.converged.all()),
        "passes": solution.passes,
    }
    classifier = SvmClassifier(
        inputs.origin, inputs.scale, None, None, weights, intercept, n_classes
    )
    return classifier, report


def _read(inputs: SvmInputs, probes: svm.Probes, seed: int, rows: Selection) -> svm.Reading:
    assert rows.codes is not None
    draws = rows.draws("margin", seed)
    total = None
    for run in spans(len(rows), 1 << 15):
        examples = inputs.examples(
            [column[run] for column in rows.columns],
            rows.codes[run],
            None if rows.weights is None else rows.weights[run],
            scratch("examples", inputs.width, run.stop - run.start),
        )
        reading = svm.read_probes(probes, examples, draws[run])
        total = total.merge(reading) if total else reading
    assert total is not None
    return total


def _warn_of_flat(training: Training, pairs: Ints, intercept: Floats) -> None:
    """A plane with no slope gives every row to one class of its pair."""
    losers = np.zeros(len(training.strata), bool)
    losers[np.where(intercept > 0, pairs[:, 0], pairs[:, 1])] = True
    if losers.any():
        training.warnings.append(
            f"No plane sets these classes apart from some other, so the linear SVM has next to "
            f"nothing to predict them by: {training.strata.listed(losers)}. Try `priors: equal`, "
            "`kernel: rbf` or `method: mahalanobis`."
        )
