"""How far apart the data behind two models is."""

from dataclasses import replace
from typing import Any

import numpy as np

from mahalpipe.encoding import plain
from mahalpipe.errors import DataError, listed
from mahalpipe.model.fitted import FittedModel
from mahalpipe.stats.comparison import compare, compare_groups


def compare_models(first: FittedModel, second: FittedModel) -> dict[str, Any]:
    """Features are matched by name. Groups or classes are taken together, and groups also one
    by one where both models have the same `group_by`."""
    if differing := {f[:2] for f in first.features} ^ {f[:2] for f in second.features}:
        raise DataError(
            "The models differ in their features: "
            f"{listed(sorted({name for name, _ in differing}))}. Fit both on the same ones."
        )
    order = list(map(second.feature_names.index, first.feature_names))
    one = first.overall
    two = second.overall
    two = replace(
        two,
        mean=two.mean[:, order],
        covariance=two.covariance[:, order][:, :, order],
        resolution=two.resolution[order],
    )
    with np.errstate(all="ignore"):
        found = compare(one, two)
    features = [
        {
            "feature": first.features[place].name,
            "first_mean": one.mean[0, place],
            "second_mean": two.mean[0, place],
            "shift": found.shift[place],
            "share": found.share[place],
        }
        for place in np.argsort(-found.share, kind="stable")
    ]
    return plain(
        {
            "models": [first.model_id, second.model_id],
            "rows": [first.provenance.rows, second.provenance.rows],
            "mahalanobis": found.mahalanobis,
            "hotelling": {
                "t_squared": found.t_squared,
                "rank": found.rank,
                "p_value": found.p_value,
            },
            "bhattacharyya": found.bhattacharyya,
            "features": features,
            "groups": _groups(first, second, order),
        }
    )


def _groups(first: FittedModel, second: FittedModel, order: list[int]) -> list[dict[str, Any]]:
    """Those that both models have, the surest to have moved first."""
    if not first.strata.group_by or first.strata.group_by != second.strata.group_by:
        return []
    codes = first.strata.codes_of(second.strata.values)
    if not (shared := codes >= 0).any():
        return []
    codes = codes[shared]
    later = second.gaussians
    counts = later.count[shared]
    names = first.feature_names
    with np.errstate(all="ignore"):
        distances, p_values, moved = compare_groups(
            first.for_input(later.resolution[order]).gaussians,
            codes,
            later.mean[shared][:, order],
            counts,
        )
    return [
        {
            "group": first.strata.name(codes[at]),
            "rows": [first.gaussians.count[codes[at]], counts[at]],
            "mahalanobis": distances[at],
            "p_value": p_values[at],
            "features": [names[place] for place in moved[at]],
        }
        for at in np.lexsort((-distances, p_values))
    ]
