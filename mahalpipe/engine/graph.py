"""The graph of a pass: a task per unit, and a tree of merges that depends only on their number."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task, TaskRef

Key = tuple[str, int]


class Graph(NamedTuple):
    tasks: dict[Any, Any]
    leaves: list[Key]
    root: Key


class _Opaque:
    """Keeps Dask from searching a value for keys, and from printing it in a log."""

    def __init__(self, value: Any) -> None:
        self.value = value


def build_graph(
    units: Sequence[Any], summarise: Callable[[Any], Any], merge: Callable[[Any, Any], Any]
) -> Graph:
    token = uuid.uuid4().hex  # a cluster must never answer from an earlier run's results
    shared = f"model-{token}"
    tasks: dict[Any, Any] = {shared: DataNode(shared, _Opaque(summarise))}
    leaves = [(f"summarise-{token}", place) for place in range(len(units))]
    for key, unit in zip(leaves, units, strict=True):
        tasks[key] = Task(key, _summarise, TaskRef(shared), _Opaque(unit))

    def join(first: int, last: int) -> Key:
        if last - first == 1:
            return leaves[first]
        middle = (first + last) // 2
        key = (f"merge-{token}", middle)
        tasks[key] = Task(key, merge, TaskRef(join(first, middle)), TaskRef(join(middle, last)))
        return key

    return Graph(tasks, leaves, join(0, len(units)))


def _summarise(summarise: _Opaque, unit: _Opaque) -> Any:
    return summarise.value(unit.value)
