"""One-versus-one linear SVMs over more rows than memory holds.

A pass at the current planes gives the exact objective, and a small problem that has the exact
subgradient there: rows near the margin are held whole, farther ones are sampled ever more thinly,
and a linear term makes up the difference. Solving that problem gives the next planes. Once a step
is smaller than the band that is held whole, it is exact.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mahalpipe.stats.arrays import Floats, Ints, Mask, inner_products, spans
from mahalpipe.stats.hinge import HingeProblem

MAX_PASSES = 20  # for each pair of classes
_TOLERANCE = 1e-5  # of the objective, for the gain that one more step promises
_TINY = 1e-12  # rows exactly on the margin must be open to sampling too
_HELD_VALUES = 1 << 22  # by all the problems that are being solved together
_FEWEST_HELD = 30  # rows of a problem, for each number in its plane

Solver = Callable[[Sequence[HingeProblem]], list[tuple[Floats, bool]]]


@dataclass(frozen=True, eq=False)
class Examples:
    """Labelled rows, each with its cost in the hinge loss."""

    rows: Floats  # (n_features + 1, n_rows), the last being all ones
    codes: Ints
    cost: Floats

    @cached_property
    def by_class(self) -> list[Ints]:
        """The rows of each class, up to the last that has any."""
        sizes = np.bincount(self.codes, minlength=1)
        order = np.argsort(self.codes.astype(np.min_scalar_type(len(sizes))), kind="stable")
        return np.split(order, np.cumsum(sizes)[:-1])

    def members(self, pair: Ints) -> Ints:
        return np.concatenate([self.by_class[code] for code in pair])

    def problem(self, pair: Ints) -> HingeProblem:
        members = self.members(pair)
        signed = self.rows.take(members, axis=1) * _signs(self.codes[members], pair[1])
        return HingeProblem(signed, self.cost[members], np.zeros(len(self.rows)))


@dataclass(frozen=True, eq=False)
class Probes:
    """A plane for each of some pairs of classes, and the band around its margin to hold whole."""

    n_classes: int
    pairs: Ints  # (n_probes, 2)
    planes: Floats  # (n_probes, n_features + 1)
    bands: Floats  # (n_probes, 2): half-widths outside and inside the margin


@dataclass(frozen=True, eq=False)
class Held:
    """Rows that a pass keeps, each for one probe."""

    probes: Ints
    rows: Floats  # times their signs
    cost: Floats

    @classmethod
    def joined(cls, parts: Sequence[Held]) -> Held:
        return cls(
            np.concatenate([part.probes for part in parts]),
            np.hstack([part.rows for part in parts]),
            np.concatenate([part.cost for part in parts]),
        )


@dataclass(frozen=True, eq=False)
class Reading:
    """What a pass finds at each probe: the loss, and a small problem with the same subgradient."""

    loss: Floats  # (n_probes,)
    pull: Floats  # (n_probes, n_features + 1)
    held: tuple[Held, ...]

    def merge(self, other: Reading) -> Reading:
        return Reading(self.loss + other.loss, self.pull + other.pull, self.held + other.held)

    def problems(self) -> list[HingeProblem]:
        held = Held.joined(self.held)
        ends = np.cumsum(np.bincount(held.probes, minlength=len(self.loss)))
        members = np.split(np.argsort(held.probes, kind="stable"), ends[:-1])
        return [
            HingeProblem(held.rows.take(own, axis=1), held.cost[own], pull)
            for own, pull in zip(members, self.pull, strict=True)
        ]


def read_probes(probes: Probes, examples: Examples, draws: Floats) -> Reading:
    """`draws` is a uniform number per row."""
    loss = np.zeros(len(probes.planes))
    pull = np.zeros(probes.planes.shape)
    held = [Held(np.zeros(0, np.intp), examples.rows[:, :0].copy(), np.zeros(0))]
    for own, members, signs in _blocks(probes, examples):
        rows = examples.rows[:, members]
        cost = examples.cost[members]
        shortfall = 1 - signs * (probes.planes[own] @ rows)
        inside = shortfall > 0
        gap = np.abs(shortfall) + _TINY
        bands = probes.bands[own]
        reach = draws[members] * gap
        near = np.flatnonzero(reach < bands.max(axis=1, keepdims=True))
        band = bands[near // len(cost), inside.take(near).astype(np.intp)]
        within = reach.take(near) < band
        at = np.divmod(near[within], len(cost))
        held_cost = cost[at[1]] / np.minimum(band[within] / gap[at], 1.0)
        signed = rows[:, at[1]] * np.broadcast_to(signs, gap.shape)[at]
        held.append(Held(own[at[0]], signed, held_cost))
        active = cost * inside
        loss[own] += np.einsum("ij,ij->i", active, shortfall)
        active[at] -= held_cost * inside[at]
        active *= signs
        pull[own] += inner_products(active, rows)
    return Reading(loss, pull, (Held.joined(held),))


def _blocks(probes: Probes, examples: Examples) -> Iterator[tuple[Ints, Ints | slice, Floats]]:
    """Some probes, rows that count for all of them, and the signs that those rows have there."""
    if probes.n_classes == 2:  # every row counts, so none need be moved
        yield np.zeros(1, np.intp), slice(None), _signs(examples.codes, 1)[None]
        return
    for code, members in enumerate(examples.by_class):
        own, sides = np.nonzero(probes.pairs == code)
        for run in spans(len(members), (1 << 16) // len(own)) if len(own) else ():
            yield own, members[run], _signs(sides, 1)[:, None]


@dataclass(frozen=True, eq=False)
class Solution:
    """The planes of some pairs of classes, and how their solving went."""

    planes: Floats  # (n_pairs, n_features + 1)
    objective: Floats  # (n_pairs,)
    converged: Mask  # (n_pairs,)
    passes: int


def solve_in_memory(examples: Examples, pairs: Ints, solve: Solver) -> Solution:
    planes = []
    objective = []
    converged = []
    # Each problem holds a signed copy of its rows, so only some are made at a time.
    most_values = 2 * max(map(len, examples.by_class)) * len(examples.rows)
    for run in spans(len(pairs), max(2, _HELD_VALUES // most_values)):
        problems = [examples.problem(pair) for pair in pairs[run]]
        for problem, (plane, closed) in zip(problems, solve(problems), strict=True):
            planes.append(plane)
            objective.append(problem.objective(plane))
            converged.append(closed)
    return Solution(np.array(planes), np.array(objective), np.array(converged), 0)


def solve_in_passes(
    sample: Examples,
    stands_for: Floats,
    pairs: Ints,
    solve: Solver,
    read_all: Callable[[Probes], Reading],
) -> Solution:
    """Start from the solution of a sample whose rows each stand for `stands_for` rows of the
    whole. `read_all` makes one pass, which as many pairs share as memory allows."""
    width = len(sample.rows)
    budget = max(_FEWEST_HELD * width, min(20_000, _HELD_VALUES // (2 * len(pairs) * width)))
    at_once = max(_HELD_VALUES // (budget * width), 1)
    trial = solve_in_memory(sample, pairs, solve).planes
    best = trial.copy()
    objective = np.full(len(pairs), np.inf)
    converged = np.zeros(len(pairs), bool)
    tries = np.zeros(len(pairs), int)
    passes = 0
    while len(pending := np.flatnonzero(~converged & (tries < MAX_PASSES))[:at_once]):
        passes += 1
        tries[pending] += 1
        bands = [
            _bands(sample.problem(pair), plane, stands_for[sample.members(pair)], budget)
            for pair, plane in zip(pairs[pending], trial[pending], strict=True)
        ]
        probes = Probes(len(sample.by_class), pairs[pending], trial[pending], np.array(bands))
        reading = read_all(probes)
        problems = {}
        for k, loss, problem in zip(pending, reading.loss, reading.problems(), strict=True):
            value = trial[k, :-1] @ trial[k, :-1] / 2 + loss
            if value < objective[k] * (1 + _TOLERANCE):
                best[k] = trial[k]
                objective[k] = value
                problems[k] = problem
            else:
                trial[k] = best[k] + (trial[k] - best[k]) / 4
        del reading
        for (k, problem), (plane, closed) in zip(
            problems.items(), solve(list(problems.values())), strict=True
        ):
            gain = problem.objective(best[k]) - problem.objective(plane)
            converged[k] = closed and gain <= _TOLERANCE * objective[k]
            trial[k] = plane
    return Solution(best, objective, converged, passes)


def _signs(codes: Ints, positive: int) -> Floats:
    return (codes == positive) * 2.0 - 1.0


def _bands(sampled: HingeProblem, plane: Floats, stands_for: Floats, budget: int) -> list[float]:
    """The half-widths, outside and inside the margin, that hold about `budget` rows in all."""
    shortfall = 1 - plane @ sampled.rows
    # A plane fitted to the sample passes through some of its rows, which are not typical.
    gaps = np.abs(shortfall) + _TINY
    typical = min(2 * len(plane), len(gaps) - 1)
    gaps = np.maximum(gaps, np.partition(gaps, typical)[typical])
    sides = (shortfall <= 0, shortfall > 0)
    return [_band(gaps[side], stands_for[side], budget / 2) for side in sides]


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
