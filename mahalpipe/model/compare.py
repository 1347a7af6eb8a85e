"""How far apart the data behind two models is."""

from dataclasses import replace
from typing import Any

import numpy as np

from mahalpipe.encoding import plain
from mahalpipe.errors import DataError, listed
from mahalpipe.model.fitted import FittedModel
from mahalpipe.stats import comparison
from mahalpipe.stats.arrays import Floats, Ints, diagonals, ratio
from mahalpipe.stats.comparison import Differences, Side
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.reasons import leading_reasons


@np.errstate(all="ignore")
def compare_models(first: FittedModel, second: FittedModel) -> dict[str, Any]:
    """Features are matched by name. Groups or classes are taken together, and groups also one
    by one where both models have the same `group_by`."""
    if differing := {f[:2] for f in first.features} ^ {f[:2] for f in second.features}:
        raise DataError(
            "The models differ in their features: "
            f"{listed(sorted({name for name, _ in differing}))}. Fit both on the same ones."
        )
    names = first.feature_names
    order = list(map(second.feature_names.index, names))
    resolution = np.maximum(first.overall.resolution, second.overall.resolution[order])
    only = np.zeros(1, int)
    one = Side.of(first.overall, only, list(range(len(names))))
    two = Side.of(second.overall, only, order)
    found = comparison.differences(one, two, resolution)
    pooled = comparison.pooled(one, two, resolution)
    distance = _distances(pooled, two.mean, only)[0]
    reasons = leading_reasons(pooled, two.mean.T, only, len(names))
    shift = ratio((two.mean - one.mean)[0], np.sqrt(diagonals(pooled.covariance[0])))
    mean_p_value = 0.0 if np.isinf(distance) else found.mean_p_value[0]
    features = [
        {
            "feature": names[place],
            "first_mean": one.mean[0, place],
            "second_mean": two.mean[0, place],
            "shift": shift[place],
            "share": share,
            "sd_ratio": found.sd_ratio[0, place],
        }
        for place, share in zip(reasons.feature[0], reasons.share[0], strict=True)
    ]
    return plain(
        {
            "models": [first.model_id, second.model_id],
            "rows": [first.provenance.rows, second.provenance.rows],
            "mahalanobis": distance,
            "p_value": _either(mean_p_value, found.spread_p_value[0]),
            "hotelling": {
                "t_squared": found.t_squared[0],
                "rank": found.rank[0],
                "p_value": mean_p_value,
            },
            "spread": {"box_m": found.box_m[0], **_spread(found, 0, names)},
            "bhattacharyya": np.inf if np.isinf(distance) else found.bhattacharyya[0],
            "features": features,
            "groups": _groups(first, second, order, resolution),
        }
    )


def _distances(gaussians: Gaussians, means: Floats, codes: Ints) -> Floats:
    """Infinite where a constant has moved."""
    squared, broken = gaussians.measure(means.T, codes)
    return np.sqrt(squared if broken is None else np.where(broken, np.inf, squared))


def _either(first: float, second: float) -> float:
    """The p-value of a change in the means or in the spread."""
    return float(np.minimum(2 * np.fmin(first, second), 1.0))


def _spread(found: Differences, at: int, names: list[str]) -> dict[str, Any]:
    most = int(np.abs(np.log(found.sd_ratio[at])).argmax())
    return {
        "p_value": found.spread_p_value[at],
        "feature": names[most],
        "sd_ratio": found.sd_ratio[at, most],
    }


def _groups(
    first: FittedModel, second: FittedModel, order: list[int], resolution: Floats
) -> list[dict[str, Any]]:
    """Those that both models have, the surest to have changed first."""
    if not first.strata.group_by or first.strata.group_by != second.strata.group_by:
        return []
    codes = first.strata.codes_of(second.strata.values)
    if not len(shared := np.flatnonzero(codes >= 0)):
        return []
    codes = codes[shared]
    names = first.feature_names
    one = Side.of(first.gaussians, codes, list(range(len(names))))
    two = Side.of(second.gaussians, shared, order)
    found = comparison.differences(one, two, resolution)
    earlier = replace(first.gaussians, slack=np.maximum(first.gaussians.slack, resolution))
    distances = _distances(earlier, two.mean, codes)
    p_values = np.where(np.isinf(distances), 0.0, found.mean_p_value)
    moved = leading_reasons(earlier, two.mean.T, codes).feature
    return [
        {
            "group": first.strata.name(codes[at]),
            "rows": [one.count[at], two.count[at]],
            "mahalanobis": distances[at],
            "p_value": p_values[at],
            "features": [names[place] for place in moved[at]],
            "spread": _spread(found, at, names),
        }
        for at in np.lexsort((-distances, np.fmin(p_values, found.spread_p_value)))
    ]
