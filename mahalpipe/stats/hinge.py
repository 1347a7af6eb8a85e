"""An exact in-memory solver for the hinge objective of a linear SVM."""

from dataclasses import dataclass

import numpy as np

from mahalpipe.stats.arrays import Floats, inner_products

_MAX_STEPS = 300
_TOLERANCE = 1e-8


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

    @np.errstate(all="ignore")
    def solve(self) -> tuple[Floats, bool]:
        """The best plane, and whether the duality gap closed.

        Mehrotra's (1992) interior-point method, whose few dozen steps do not depend on the cost or
        on the scale of the features. Each solves one system of the size of the plane.
        """
        rows = self.rows
        cost = self.cost
        penalty = np.append(np.ones(len(rows) - 1), 0.0)
        plane = np.zeros(len(rows))
        # plane @ rows + loss - surplus = 1 throughout. Each primal row has a dual row, and the two
        # duals sum to the cost.
        primal = cost.max() / cost + np.array([[0.0], [1.0]])  # surplus, loss
        dual = np.array([cost, cost]) / 2
        infeasibility = 1.0
        scaled = np.empty_like(rows)
        for _ in range(_MAX_STEPS):
            gap = float(np.vdot(primal, dual))
            scale = plane[:-1] @ plane[:-1] / 2 + cost @ primal[1]
            if gap <= _TOLERANCE * scale and infeasibility <= _TOLERANCE:
                return plane, True
            stiffness = 1 / (primal / dual).sum(axis=0)
            np.multiply(rows, np.sqrt(stiffness), out=scaled)
            system = inner_products(scaled, scaled)
            system += np.diag(penalty + 1e-14 * np.diag(system))
            residual = self.pull + inner_products(rows, dual[0]) - penalty * plane
            newton = _Newton(rows, primal, dual, stiffness, system, residual)

            _, d_primal, d_dual, length = newton.step(-primal * dual)
            left = np.vdot(primal + length * d_primal, dual + length * d_dual) / gap
            target = left**3 * gap / primal.size
            change = target - primal * dual - d_primal * d_dual
            d_plane, d_primal, d_dual, length = newton.step(change)
            if not np.isfinite(d_plane).all():  # `pull` can leave the intercept without a bound
                break
            length *= 0.99
            plane = plane + length * d_plane
            primal += length * d_primal
            dual += length * d_dual
            infeasibility *= 1 - length
        return plane, False


@dataclass(frozen=True, eq=False)
class _Newton:
    """The linear system at one iterate, which serves both of its steps."""

    rows: Floats
    primal: Floats
    dual: Floats
    stiffness: Floats
    system: Floats
    residual: Floats

    def step(self, change: Floats) -> tuple[Floats, Floats, Floats, float]:
        """The step that alters primal * dual by `change`, and how much of it stays positive."""
        wanted = change / self.dual
        push = wanted[0] - wanted[1]
        force = self.residual + inner_products(self.rows, self.stiffness * push)
        d_plane = np.linalg.solve(self.system, force).astype(np.float64, copy=False)
        d_first = self.stiffness * (push - d_plane @ self.rows)
        d_dual = np.array([d_first, -d_first])
        relative = d_dual / self.dual
        d_primal = wanted - self.primal * relative
        shrink = -min(relative.min(), (d_primal / self.primal).min())
        return d_plane, d_primal, d_dual, 1 / max(shrink, 1.0)
