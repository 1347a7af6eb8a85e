"""The sample covariance, with a guard against the wild values that make it useless."""

from functools import partial

import numpy as np

from mahalpipe.errors import DataError
from mahalpipe.fitting.estimator import Estimate, Estimator, sample_estimate
from mahalpipe.fitting.training import Training
from mahalpipe.sources.selection import Selection
from mahalpipe.stats.arrays import Floats, Ints, diagonals, select, spans, stacked
from mahalpipe.stats.factor import PERFECT, correlation
from mahalpipe.stats.moments import Moments


def _estimate(training: Training) -> Estimate:
    _refuse_collapse(training)
    return sample_estimate(training)


def _refuse_collapse(training: Training) -> None:
    """A few rows with a code such as 1e12 in several columns make those columns perfectly
    correlated, which costs the rank and hides every other outlier. A true duplicate stays
    perfectly correlated when the far rows are left out; one more pass tells the two apart."""
    moments = training.moments
    groups, pairs = _suspects(training)
    if not len(groups):
        return
    place = np.full(len(moments.count), -1)
    place[groups] = np.arange(len(groups))
    centre = moments.mean[groups, pairs[0]]
    spread = np.sqrt(moments.covariance()[groups, pairs[0], pairs[0]])
    halves = training.sweep("Checking extremes", partial(_split, place, pairs, centre, spread))
    near, far = (halves.take(np.arange(side, 2 * len(groups), 2)) for side in (0, 1))
    tiny = diagonals(near.scatter)[:, 0] < 1e-8 * moments.scatter[groups, pairs[0], pairs[0]]
    unrelated = np.abs(correlation(near.scatter)[:, 0, 1]) < PERFECT
    if (collapsed := tiny & unrelated & diagonals(near.scatter).any(axis=1)).any():
        at = collapsed.argmax()
        name = training.feature_names[pairs[0, at]]
        key = training.strata.values[groups[at]]
        kind = training.strata.noun
        other_way = "use `model.estimator: auto`, which leaves them out"
        raise DataError(
            f"{training.title}: {far.count[at]:,.0f} row(s)"
            f"{f' of the {kind} `{training.strata.name(groups[at])}`' if key else ''} with "
            f"`{name}` at {far.mean[at, 0]:.10g}, "
            f"where the rest lie near {near.mean[at, 0]:.4g}, hold almost all the scatter of "
            "several features and would hide every other outlier. If that value is a code, list it "
            f"in `input.null_values`; otherwise {other_way}."
        )


def _suspects(training: Training) -> tuple[Ints, Ints]:
    """The groups that have a perfectly correlated pair of features, and each one's pair."""
    moments = training.moments
    n_features = len(training.feature_names)
    perfect = np.empty(moments.scatter.shape, bool)
    for run in spans(len(perfect), 1024):
        perfect[run] = np.triu(np.abs(correlation(moments.scatter[run])) > PERFECT, 1)
    perfect[moments.count < 4] = False
    if perfect.any():
        # Spare ordinary duplicates the pass: they are so in every group, and have no wild value.
        total = moments.total()
        low, high = training.survey.bounds - total.mean
        tame = np.maximum(np.maximum(high, -low), 0) ** 2 < 1e-3 * diagonals(total.scatter[0])
        perfect &= ~(tame & (np.abs(correlation(total.scatter[0])) > PERFECT))
    groups = np.flatnonzero(perfect.any(axis=(1, 2)))
    first = perfect[groups].reshape(-1, n_features**2).argmax(axis=1)
    return groups, np.array(np.divmod(first, n_features))


def _split(place: Ints, pairs: Ints, centre: Floats, spread: Floats, rows: Selection) -> Moments:
    """Moments of each suspect's pair, for its rows within one deviation and for those beyond."""
    suspect = np.flatnonzero(place[rows.codes] >= 0)
    codes = place[rows.codes][suspect]
    values = np.take_along_axis(stacked(select(rows.columns, suspect)), pairs[:, codes], axis=0)
    far = np.abs(values[0] - centre[codes]) > spread[codes]
    return Moments.from_groups(values, 2 * codes + far, 2 * len(centre))


SAMPLE = Estimator(_estimate, exact_law=True, needs_rows=True)
