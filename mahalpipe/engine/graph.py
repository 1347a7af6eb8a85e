"""The graph of a pass: tasks that summarise units, under a tree of merges that depends only on the
number of units."""

import uuid
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task, TaskRef

from mahalpipe.engine.blas import single_threaded_blas

TaskName = tuple[str, int]
# A task costs more than a small unit does, so a branch of the tree with few rows is one task,
# provided that this leaves enough tasks to share out.
_BRANCH_ROWS = 1 << 18
_ENOUGH_TASKS = 64


class Graph(NamedTuple):
    """The Dask tasks of one pass."""

    tasks: dict[Any, Any]
    leaves: dict[TaskName, int]  # the tasks that read units, with their rows
    root: TaskName


class _Opaque:
    """Keeps Dask from searching a value for keys, and from printing it in a log."""

    def __init__(self, value: Any) -> None:
        self.value = value


def build_graph(
    units: Sequence[Any],
    rows: Sequence[int],
    summarise: Callable[[Any], Any],
    merge: Callable[[Any, Any], Any],
) -> Graph:
    token = uuid.uuid4().hex  # a cluster must never answer from an earlier run's results
    shared = f"model-{token}"
    leaves = dict[TaskName, int]()
    before = [0, *accumulate(rows)]
    tasks: dict[Any, Any] = {shared: DataNode(shared, _Opaque(summarise))}

    def join(first: int, last: int) -> TaskName:
        n_units = last - first
        n_rows = before[last] - before[first]
        if n_units == 1 or (n_units * _ENOUGH_TASKS <= len(units) and n_rows <= _BRANCH_ROWS):
            key = (f"summarise-{token}", first)
            tasks[key] = Task(key, _summarise, TaskRef(shared), merge, _Opaque(units[first:last]))
            leaves[key] = n_rows
            return key
        middle = first + n_units // 2
        key = (f"merge-{token}", middle)
        tasks[key] = Task(
            key, _merge, merge, TaskRef(join(first, middle)), TaskRef(join(middle, last))
        )
        return key

    return Graph(tasks, leaves, join(0, len(units)))


@single_threaded_blas()
def _merge(merge: Callable[[Any, Any], Any], earlier: Any, later: Any) -> Any:
    return merge(earlier, later)


@single_threaded_blas()
def _summarise(summarise: _Opaque, merge: Callable[[Any, Any], Any], branch: _Opaque) -> Any:
    """Halves as `build_graph` does, so that sharing a task changes no bit of the result."""

    def join(units: Sequence[Any]) -> Any:
        middle = len(units) // 2
        if not middle:
            return summarise.value(units[0])
        return merge(join(units[:middle]), join(units[middle:]))

    return join(branch.value)
