"""The engine: picks a scheduler, bounds how many units run at once, and reports progress."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from operator import add
from typing import Any, Self

lazy from dask.callbacks import Callback
lazy from dask.system import CPU_COUNT

from mahalpipe.engine.blas import single_threaded_blas
from mahalpipe.engine.budget import CONVERSION_BYTES, Allotment, Budget, Demand
from mahalpipe.engine.progress import Progress
from mahalpipe.job.schema import EngineSettings
from mahalpipe.stats.arrays import keep_freed_memory
from mahalpipe.storage import Store
from mahalpipe.storage.ranges import IN_FLIGHT, spooling
lazy from mahalpipe.engine import cluster, local
lazy from mahalpipe.engine.cluster import active_client, check_workers, connect
lazy from mahalpipe.engine.graph import build_graph

# Units smaller than this are mostly Python, so threads would only pass the GIL to and fro.
_THREADED_UNIT_BYTES = 1_500_000
_WAITING_BYTES = 400_000_000
_NOTHING = Demand()


class Engine:
    """Runs passes on the scheduler that the job names. Enter it before the first."""

    def __init__(self, settings: EngineSettings, progress: Progress | None = None) -> None:
        self.settings = settings
        self.progress = progress or Progress()
        self.budget = Budget(settings)
        self._remote = False  # whether units wait on a network
        self._paths: list[tuple[Store, str]] = []  # that workers must see
        self._client: Any = None
        self._processes: Any = None
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        scheduler = self.settings.scheduler
        if scheduler is None and "distributed" in sys.modules:
            self._client = active_client()
        elif scheduler and "://" in scheduler:
            self._client = connect(scheduler)
            self._exit.callback(self._client.close)
        self._exit.enter_context(single_threaded_blas())
        self._exit.callback(self._stop_processes)
        # The temporary folder may be in memory, so the spool is kept to a share of that.
        self._exit.enter_context(spooling(self.budget.limit_bytes // 4))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    @property
    def in_process(self) -> bool:
        return self._client is None and self.settings.scheduler != "processes"

    def work_on(self, paths: Sequence[tuple[Store, str]]) -> None:
        """On a cluster, checks that every worker has this version and sees these paths."""
        self._remote |= any(store.remote for store, _ in paths)
        if self._client is not None:
            self._paths += paths
            self.budget = Budget(self.settings, check_workers(self._client, paths))

    def require_footer(self, path: str, n_bytes: int) -> None:
        self.budget.require_footer(path, n_bytes)

    def allot(self, n_units: int, demand: Demand) -> Allotment:
        """How many units of a pass run at once, by the cores and then by the memory."""
        wanted = min(max(n_units, 1), self.settings.workers or n_units or 1)
        if n_units > 1 and self._client is None and self.settings.workers is None:
            tiny = 0 < demand.unit_bytes < _THREADED_UNIT_BYTES
            most = 1 if tiny and self.in_process else CPU_COUNT
            if self._remote and self.in_process:  # small units mostly wait
                most = max(
                    2 * CPU_COUNT, min(IN_FLIGHT, _WAITING_BYTES // max(demand.unit_bytes, 1))
                )
            wanted = min(wanted, most)
        return self.budget.allot(demand, wanted)

    def map_reduce[U, S](
        self,
        title: str | None,
        units: Sequence[U],
        summarise: Callable[[U], S],
        merge: Callable[[S, S], S],
        demand: Demand = _NOTHING,
    ) -> S:
        """Merge the summaries of one or more units, earlier with later, in a fixed tree.

        Both functions may run twice, and must pickle. A pass with a `title` shows its progress
        by the units' `n_rows`.
        """
        at_once = self.allot(len(units), demand).at_once
        progress = self.progress if title else Progress()
        rows = [getattr(unit, "n_rows", 0) for unit in units]
        progress.start(title or "", sum(rows))
        try:
            if sum(rows) > 100_000:
                keep_freed_memory()
            # Dask's callbacks, such as a ProgressBar, see only what runs as a graph.
            watched = "dask" in sys.modules and Callback.active
            if len(units) == 1 and self._client is None and not watched:
                result = summarise(units[0])
            else:
                result = self._run(units, rows, summarise, merge, at_once, progress)
            progress.finish()
            return result
        except BaseException:
            self._stop_processes()
            raise

    def _run[U, S](
        self,
        units: Sequence[U],
        rows: Sequence[int],
        summarise: Callable[[U], S],
        merge: Callable[[S, S], S],
        at_once: int,
        progress: Progress,
    ) -> S:
        def finished(key: Any) -> None:
            if key in graph.leaves:
                progress.advance(graph.leaves[key])

        if self._client is not None:
            graph = build_graph(
                units,
                rows,
                cluster.OnWorker(summarise, at_once, cluster.Needs.here(self._paths)),
                merge,
            )
            return cluster.run_on_cluster(self._client, graph, finished)
        graph = build_graph(units, rows, summarise, merge)
        if self.in_process:
            return local.run_in_threads(graph, at_once, finished)
        if self._processes is None or self._processes.workers != at_once:
            self._stop_processes()
            self._processes = local.Processes(at_once)
        return self._processes.run(graph, finished)

    def run_one[U, S](self, function: Callable[[U], S], item: U, demand: Demand) -> S:
        """One task, wherever the tasks run."""
        return self.map_reduce(None, [item], partial(_in_a_list, function), add, demand)[0]

    def map_here[U, S](self, function: Callable[[U], S], items: Sequence[U]) -> list[S]:
        """For work on data that is already in this process, two at a time: a demand's
        `driver_bytes` must cover it."""
        if not items:
            return []
        settings = EngineSettings(scheduler="threads", workers=min(self.settings.workers or 2, 2))
        return Engine(settings).map_reduce(None, items, partial(_in_a_list, function), add)

    def convert_each[U, S](self, convert: Callable[[U], S], items: Sequence[U]) -> list[S]:
        """Turn text files into Parquet."""
        demand = Demand(CONVERSION_BYTES)
        return self.map_reduce("Reading CSV", items, partial(_in_a_list, convert), add, demand)

    def _stop_processes(self) -> None:
        if self._processes is not None:
            self._processes.close()
            self._processes = None


def _in_a_list[U, S](function: Callable[[U], S], item: U) -> list[S]:
    return [function(item)]
