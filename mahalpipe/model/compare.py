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
    if differing := set(first.features) ^ set(second.features):
        raise DataError(
            f"The models differ in their features: {listed(sorted({f.name for f in differing}))}. "
            "Fit both on the same ones."
        )
    order, one, two = (
        list(map(second.features.index, first.features)),
        first.overall,
        second.overall,
    )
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
            "rows": [first.training["rows"], second.training["rows"]],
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
    if not first.group_by or first.group_by != second.group_by:
        return []
    codes = first.codes_of(list(second.keys))
    if not (shared := codes >= 0).any():
        return []
    codes, later = codes[shared], second.gaussians
    counts, names = later.count[shared], first.feature_names
    with np.errstate(all="ignore"):
        distances, p_values, moved = compare_groups(
            first.for_input(later.resolution[order]).gaussians,
            codes,
            later.mean[shared][:, order],
            counts,
        )
    return [
        {
            "group": first.key_name(codes[at]),
            "rows": [first.gaussians.count[codes[at]], counts[at]],
            "mahalanobis": distances[at],
            "p_value": p_values[at],
            "features": [names[place] for place in moved[at]],
        }
        for at in np.lexsort((-distances, p_values))
    ]
