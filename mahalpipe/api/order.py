"""Vectors and matrices are matched by position. Those from pandas must not say otherwise."""

from collections.abc import Mapping, Sequence
from typing import Any

from mahalpipe.errors import DataError, listed
from mahalpipe.sources.memory import kind_of


def require_one_order(arguments: Mapping[str, Any], features: Sequence[str] | None = None) -> None:
    """Refuses arguments that label the same features in different orders."""
    orders = {} if features is None else {"features": list(features)}
    for name, value in arguments.items():
        labels = getattr(value, "columns", None)
        if labels is None and kind_of(value) == "pandas":
            labels = getattr(value, "index", None)
        if labels is None or kind_of(value) not in ("pandas", "polars"):
            continue
        own = list(map(str, labels))
        for other, order in orders.items():
            if own != order and set(own) == set(order):
                raise DataError(
                    f"`{name}` has {listed(own)} where `{other}` has {listed(order)}. They are "
                    "matched by position, so put them in one order."
                )
        orders[name] = own
