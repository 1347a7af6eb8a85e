"""What a row's context, and the row before it, lead one to expect of its features."""

from dataclasses import dataclass

import numpy as np

from mahalpipe.stats.arrays import Columns, Floats, Ints, Mask, ratio, spans, stacked

_MOST_KNOTS = 17
_ROWS_PER_KNOT = 25
_STIFFNESS = 1e-2  # in rows: settles the knots that no row lies near
_TIME_BLOCKS = 8
_WANDERING_SHARE = 0.6
_MARGIN = 0.02  # of the training range: a context this far beyond it is no news


@dataclass(frozen=True, eq=False)
class Adjustment:
    """Gives each feature's offset from its stratum's mean. The rest is what gets judged."""

    knots: Floats  # (n_strata, n_context, n_knots): rising, with the last repeated if too few
    effects: Floats  # (n_strata, n_context, n_knots, n_features): the offset at each knot
    mean: Floats  # (n_strata, n_features)
    persistence: Floats  # (n_strata, n_features): how much of a departure the next row keeps

    @property
    def wandering(self) -> Mask:
        return np.asarray(self.persistence.any(axis=0))

    @np.errstate(all="ignore")
    def applied(
        self, columns: Columns, context: Floats, previous: Floats | None, codes: Ints
    ) -> Floats:
        """The features less their offsets. `previous` has the features and then the context of
        the row before each."""
        values = stacked(columns)
        for rows in spans(len(codes), 4096):
            own = codes[rows]
            values[:, rows] -= self.of_context(context[:, rows], own)
            if previous is not None:
                features, earlier_context = np.split(previous[:, rows], [len(values)])
                before = features - self.of_context(earlier_context, own)
                # A series' first reading has not changed.
                before = np.where(np.isfinite(before), before, values[:, rows])
                values[:, rows] -= self.persistence[own].T * (before - self.mean[own].T)
        return values

    def of_context(self, context: Floats, codes: Ints) -> Floats:
        """Straight between knots, and beyond the last."""
        offsets = np.zeros((len(codes), self.mean.shape[1]))
        for column, values in enumerate(context):
            knots = self.knots[:, column]
            left, along = _segments(knots[codes] if len(knots) > 1 else knots, values)
            low = self.effects[codes, column, left]
            offsets += low + along[:, None] * (self.effects[codes, column, left + 1] - low)
        return offsets.T

    def is_outside(self, context: Floats, codes: Ints) -> Mask:
        low = self.knots[codes, :, 0].T
        high = self.knots[codes, :, -1].T
        margin = _MARGIN * (high - low)
        return np.asarray(((context < low - margin) | (context > high + margin)).any(axis=0))


def _segments(knots: Floats, values: Floats) -> tuple[Ints, Floats]:
    """For knots (n_rows or 1, n_knots): the knot at each value's left, and how far along it is."""
    inner = knots[:, 1:-1]
    left = ((values[:, None] >= inner) & (inner < knots[:, -1:])).sum(axis=1)
    low = np.take_along_axis(knots, left[:, None], axis=1)[:, 0]
    high = np.take_along_axis(knots, left[:, None] + 1, axis=1)[:, 0]
    return left, ratio(values - low, high - low)


def n_knots_for(n_rows: int, n_context: int) -> int:
    return int(np.clip(n_rows // (_ROWS_PER_KNOT * max(n_context, 1)), 2, _MOST_KNOTS))


def context_effects(
    values: Floats, context: Floats, weights: Floats, width: int
) -> tuple[Floats, Floats]:
    """One stratum's knots and effects, `width` of each: least squares on an additive,
    piecewise-linear basis, and then again without the rows that it leaves far out."""
    n_context, n_rows = context.shape
    shares = np.linspace(0, 1, n_knots_for(n_rows, n_context))
    knots = np.empty((n_context, width))
    basis = np.zeros((n_rows, n_context, width))
    for column, own in enumerate(context):
        distinct = _apart(np.quantile(own, shares, method="nearest"))
        knots[column] = np.pad(distinct, (0, width - len(distinct)), mode="edge")
        left, along = _segments(knots[column, None], own)
        basis[np.arange(n_rows), column, left] = 1 - along
        basis[np.arange(n_rows), column, left + 1] = along
    design = basis.reshape(n_rows, -1)
    steps = np.kron(np.eye(n_context), np.diff(np.eye(width), axis=0))
    penalty = _STIFFNESS * steps.T @ steps + 1e-6 * np.eye(design.shape[1])
    centred = values - np.median(values, axis=1, keepdims=True)
    weights = weights / weights.mean()
    for _ in range(2):
        middle = weights @ design / weights.sum()
        weighted = (design - middle).T * weights
        effects = np.linalg.solve(weighted @ (design - middle) + penalty, weighted @ centred.T)
        weights = weights * is_tame(centred - (design @ effects).T)
    effects = effects.reshape(n_context, width, -1) - middle @ effects / n_context
    return knots, effects


def _apart(knots: Floats) -> Floats:
    """Without those so near their neighbours that the slope between would be noise."""
    span = knots[-1] - knots[0]
    clear = (np.diff(knots, prepend=-np.inf) > 1e-6 * span) & (knots < knots[-1] - 1e-6 * span)
    return np.append(knots[clear], knots[-1])


def is_tame(values: Floats) -> Mask:
    """The rows with no value far beyond nearly all of its column."""
    low, high = np.quantile(values, [0.01, 0.99], axis=1, keepdims=True)
    reach = np.where(high > low, 3 * (high - low), np.inf)
    return np.asarray(((values >= low - reach) & (values <= high + reach)).all(axis=0))


def wanders(residuals: Floats) -> Mask:
    """For (n_features, n_rows) in time order: whether the means of long stretches hold most of
    the variance."""
    if residuals.shape[1] < 5 * _TIME_BLOCKS:
        return np.zeros(len(residuals), bool)
    means = [each.mean(axis=1) for each in np.array_split(residuals, _TIME_BLOCKS, axis=1)]
    return np.var(means, axis=0) > _WANDERING_SHARE * residuals.var(axis=1)


def persistence(departures: Floats, earlier: Floats) -> Floats:
    """The slope of each feature's departure from its mean on that of the row before."""
    earlier = np.where(np.isfinite(earlier), earlier, 0.0)
    tame = is_tame(earlier)
    slope = ratio((departures * earlier) @ tame, (earlier * earlier) @ tame)
    # So near to one, the plain change is as good, and stays so however far the feature drifts.
    return np.where(slope > 0.98, 1.0, np.maximum(slope, -1.0))
