"""One-versus-rest linear SVMs over more rows than memory holds.

A pass at the current planes gives the exact objective, and a small problem that has the exact
subgradient there: rows near the margin are held whole, farther ones are sampled ever more thinly,
and a linear term makes up the difference. Solving that problem gives the next planes. Once a step
is smaller than the band that is held whole, it is exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints, Mask, inner_products
from mahalpipe.stats.hinge import HingeProblem

MAX_PASSES = 20
_TOLERANCE = 1e-5  # of the objective, for the gain that one more step promises
_TINY = 1e-12  # rows exactly on the margin must be open to sampling too

Solver = Callable[[Sequence[HingeProblem]], list[tuple[Floats, bool]]]


@dataclass(frozen=True, eq=False)
class Examples:
    """Labelled rows, each with its cost in the hinge loss."""

    rows: Floats  # (n_features + 1, n_rows), the last being all ones
    codes: Ints
    cost: Floats

    def signs(self, positive: int) -> Floats:
        return (self.codes == positive) * 2.0 - 1.0

    def problem(self, positive: int) -> HingeProblem:
        return HingeProblem(self.rows * self.signs(positive), self.cost, np.zeros(len(self.rows)))


@dataclass(frozen=True, eq=False)
class Probe:
    """One plane, with the half-widths of the band held whole, inside and outside the margin."""

    positive: int
    plane: Floats
    inner: float
    outer: float

    @classmethod
    def sized(
        cls, positive: int, plane: Floats, sample: Examples, stands_for: Floats, budget: int
    ) -> "Probe":
        """Bands that hold about `budget` rows, judged from a sample whose rows each stand for
        `stands_for` rows of the whole."""
        shortfall = 1 - sample.signs(positive) * (plane @ sample.rows)
        # A plane fitted to the sample passes through some of its rows, which are not typical.
        gaps = np.abs(shortfall) + _TINY
        typical = min(2 * len(plane), len(gaps) - 1)
        gaps = np.maximum(gaps, np.partition(gaps, typical)[typical])
        sides = (shortfall > 0, shortfall <= 0)
        inner, outer = (_band(gaps[side], stands_for[side], budget / 2) for side in sides)
        return cls(positive, plane, inner, outer)


@dataclass(frozen=True, eq=False)
class Reading:
    """What a pass finds at one probe: the loss, and a small problem with the same subgradient."""

    loss: float
    pull: Floats
    rows: tuple[Floats, ...]
    cost: tuple[Floats, ...]

    def merge(self, other: "Reading") -> "Reading":
        return Reading(
            self.loss + other.loss,
            self.pull + other.pull,
            self.rows + other.rows,
            self.cost + other.cost,
        )

    def problem(self) -> HingeProblem:
        return HingeProblem(np.hstack(self.rows), np.concatenate(self.cost), self.pull)


def read_probes(probes: Sequence[Probe], examples: Examples, draws: Floats) -> list[Reading]:
    """`draws` is a uniform number per row."""
    # Each row starts as a problem's decisions, and ends as the multipliers of its linear term.
    table = np.array([probe.plane for probe in probes]) @ examples.rows
    parts = []
    for probe, decisions in zip(probes, table, strict=True):
        signs = examples.signs(probe.positive)
        shortfall = 1 - signs * decisions
        inside = shortfall > 0
        gap = np.abs(shortfall) + _TINY
        near = np.flatnonzero(draws * gap < max(probe.inner, probe.outer))
        chance = np.minimum(np.where(inside[near], probe.inner, probe.outer) / gap[near], 1.0)
        held = near[draws[near] < chance]
        chance = chance[draws[near] < chance]
        cost = examples.cost[held] / chance
        active = examples.cost * inside
        parts.append((float(active @ shortfall), examples.rows[:, held] * signs[held], cost))
        active[held] -= cost * inside[held]
        np.multiply(active, signs, out=decisions)
    pulls = inner_products(table, examples.rows)
    return [
        Reading(loss, pull, (rows,), (cost,))
        for (loss, rows, cost), pull in zip(parts, pulls, strict=True)
    ]


@dataclass(frozen=True, eq=False)
class Solution:
    """The planes of all the problems, and how their solving went."""

    planes: Floats  # (n_problems, n_features + 1)
    objective: Floats  # (n_problems,)
    converged: Mask  # (n_problems,)
    passes: int


def positives(n_classes: int) -> list[int]:
    """The class on the positive side of each problem. Two classes need one problem."""
    return [1] if n_classes == 2 else list(range(n_classes))


def solve_in_memory(examples: Examples, n_classes: int, solve: Solver) -> Solution:
    planes = []
    objective = []
    converged = []
    classes = positives(n_classes)
    # Each problem holds a signed copy of the rows, so only a few are made at a time.
    at_once = max(2, (1 << 23) // examples.rows.size)
    for start in range(0, len(classes), at_once):
        problems = [examples.problem(positive) for positive in classes[start : start + at_once]]
        for problem, (plane, closed) in zip(problems, solve(problems), strict=True):
            planes.append(plane)
            objective.append(problem.objective(plane))
            converged.append(closed)
    return Solution(np.array(planes), np.array(objective), np.array(converged), 0)


def solve_in_passes(
    sample: Examples,
    stands_for: Floats,
    n_classes: int,
    solve: Solver,
    read_all: Callable[[list[Probe]], list[Reading]],
) -> Solution:
    """Start from the sample's solution. `read_all` makes one pass, for all unfinished problems."""
    classes = positives(n_classes)
    trial = solve_in_memory(sample, n_classes, solve).planes
    best = trial.copy()
    objective = np.full(len(classes), np.inf)
    converged = np.zeros(len(classes), bool)
    width = len(sample.rows)
    budget = int(max(30 * width, min(20_000, 2e6 // (len(classes) * width))))
    passes = 0
    while passes < MAX_PASSES and not converged.all():
        passes += 1
        pending = np.flatnonzero(~converged)
        probes = [Probe.sized(classes[k], trial[k], sample, stands_for, budget) for k in pending]
        problems = {}
        for k, reading in zip(pending, read_all(probes), strict=True):
            value = trial[k, :-1] @ trial[k, :-1] / 2 + reading.loss
            if value < objective[k] * (1 + _TOLERANCE):
                best[k] = trial[k]
                objective[k] = value
                problems[k] = reading.problem()
            else:
                trial[k] = best[k] + (trial[k] - best[k]) / 4
        for (k, problem), (plane, closed) in zip(
            problems.items(), solve(list(problems.values())), strict=True
        ):
            gain = problem.objective(best[k]) - problem.objective(plane)
            converged[k] = closed and gain <= _TOLERANCE * objective[k]
            trial[k] = plane
    return Solution(best, objective, converged, passes)


def _band(gaps: Floats, stands_for: Floats, budget: float) -> float:
    """The half-width at which about `budget` rows are held, each with chance width / gap."""
    low = 1e-30
    high = 1e3
    for _ in range(12):
        width = (low * high) ** 0.5
        low, high = (
            (width, high) if stands_for @ np.minimum(width / gaps, 1.0) < budget else (low, width)
        )
    return low
