"""An exact in-memory solver for the hinge objective of a linear SVM."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mahalpipe.stats.arrays import Floats, diagonals

_MAX_STEPS = 300
_TOLERANCE = 1e-8
_BATCH_VALUES = 1 << 18


@dataclass(frozen=True, eq=False)
class HingeProblem:
    """Minimise |w|^2 / 2 + sum(cost * max(0, 1 - plane @ rows)) - pull @ plane.

    A plane is the weights w followed by a free intercept.
    """

    rows: Floats  # (n_features + 1, n_rows): each row with a 1 appended, times its sign
    cost: Floats  # (n_rows,), positive
    pull: Floats  # (n_features + 1,): stands in for rows that are not held

    def objective(self, plane: Floats) -> float:
        loss = self.cost @ np.maximum(1 - plane @ self.rows, 0)
        return float(plane[:-1] @ plane[:-1] / 2 + loss - self.pull @ plane)

    def padded(self, n_rows: int) -> HingeProblem:
        """The same problem with more rows: copies, which share the cost of their original."""
        if n_rows == len(self.cost):
            return self
        originals = np.arange(n_rows) % len(self.cost)
        cost = self.cost / np.bincount(originals)
        return HingeProblem(self.rows.take(originals, axis=1), cost[originals], self.pull)


def batches(problems: Sequence[HingeProblem]) -> list[list[int]]:
    """The places of problems of like size. Solved singly, small ones would spend their time on
    calls to NumPy."""
    found: list[list[int]] = []
    for place in sorted(range(len(problems)), key=lambda place: problems[place].rows.size):
        if not found or (len(found[-1]) + 1) * problems[place].rows.size > _BATCH_VALUES:
            found.append([])
        found[-1].append(place)
    return found


@np.errstate(all="ignore")
def solve(problems: Sequence[HingeProblem]) -> list[tuple[Floats, bool]]:
    """Each one's best plane, and whether its duality gap closed.

    Mehrotra's (1992) interior-point method, whose few dozen steps do not depend on the cost or
    on the scale of the features. Each solves one system of the size of the plane.
    """
    n_rows = max(len(problem.cost) for problem in problems)
    problems = [problem.padded(n_rows) for problem in problems]
    alone = len(problems) == 1  # and so perhaps too large to copy
    rows = problems[0].rows[None] if alone else np.array([problem.rows for problem in problems])
    cost = np.array([problem.cost for problem in problems])
    pull = np.array([problem.pull for problem in problems])
    penalty = np.append(np.ones(pull.shape[1] - 1), 0.0)
    planes = np.zeros(pull.shape)
    closed = np.zeros(len(pull), bool)
    live = np.arange(len(pull))
    # plane @ rows + loss - surplus = 1 throughout. Each primal row has a dual row, and the two
    # duals sum to the cost.
    surplus = cost.max(axis=1, keepdims=True) / cost
    primal = np.array([surplus, surplus + 1])  # surplus, loss
    dual = np.array([cost, cost]) / 2
    infeasibility = np.ones(len(pull))
    buffer = np.empty_like(rows)
    for _ in range(_MAX_STEPS):
        plane = planes[live]
        gap = _gaps(primal, dual)
        scale = plane**2 @ penalty / 2 + np.einsum("ij,ij->i", cost, primal[1])
        closed[live] = (gap <= _TOLERANCE * scale) & (infeasibility[live] <= _TOLERANCE)
        if not (going := ~closed[live] & np.isfinite(gap)).all():
            if not going.any():
                break
            live = live[going]
            plane = plane[going]
            gap = gap[going]
            rows = rows[going]
            cost = cost[going]
            primal = primal.compress(going, axis=1)
            dual = dual.compress(going, axis=1)
        stiffness = 1 / (primal / dual).sum(axis=0)
        scaled = np.multiply(rows, np.sqrt(stiffness)[:, None], out=buffer[: len(live)])
        system = scaled @ scaled.transpose(0, 2, 1)
        diagonals(system)[:] += penalty + 1e-14 * diagonals(system)
        residual = pull[live] + _weighted_sums(rows, dual[0]) - penalty * plane
        newton = _Newton(rows, primal, dual, stiffness, system, residual)

        products = primal * dual
        _, d_primal, d_dual, length = newton.step(-products)
        left = _gaps(primal + length * d_primal, dual + length * d_dual) / gap
        target = left**3 * gap / (2 * n_rows)
        d_plane, d_primal, d_dual, length = newton.step(
            target[:, None] - products - d_primal * d_dual
        )
        length *= 0.99
        bounded = np.isfinite(d_plane).all(axis=1)  # `pull` can leave the intercept without a bound
        planes[live[bounded]] += (length * d_plane)[bounded]
        primal += length * d_primal
        dual += length * d_dual
        infeasibility[live] *= 1 - length[:, 0]
    return list(zip(planes, closed.tolist(), strict=True))


def _gaps(primal: Floats, dual: Floats) -> Floats:
    return np.einsum("kij,kij->i", primal, dual)


def _weighted_sums(rows: Floats, weights: Floats) -> Floats:
    return (rows @ weights[:, :, None])[:, :, 0]


@dataclass(frozen=True, eq=False)
class _Newton:
    """The linear systems at one iterate, which serve both of its steps."""

    rows: Floats  # (n_problems, n_features + 1, n_rows)
    primal: Floats  # (2, n_problems, n_rows)
    dual: Floats
    stiffness: Floats
    system: Floats
    residual: Floats

    def step(self, change: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """The steps that alter primal * dual by `change`, and how much of each stays positive."""
        wanted = change / self.dual
        push = wanted[0] - wanted[1]
        force = self.residual + _weighted_sums(self.rows, self.stiffness * push)
        d_plane = np.linalg.solve(self.system, force[:, :, None])[:, :, 0].astype(np.float64)
        d_first = self.stiffness * (push - (d_plane[:, None] @ self.rows)[:, 0])
        d_dual = np.array([d_first, -d_first])
        relative = d_dual / self.dual
        d_primal = wanted - self.primal * relative
        shrink = -np.minimum(relative, d_primal / self.primal).min(axis=2).min(axis=0)
        return d_plane, d_primal, d_dual, 1 / np.maximum(shrink, 1.0)[:, None]
