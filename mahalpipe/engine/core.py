"""The engine: picks a scheduler, bounds how many units run at once, and reports progress."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any, Self, TypeVar

from mahalpipe.engine.blas import single_threaded_blas
from mahalpipe.engine.progress import Progress
from mahalpipe.errors import JobError
from mahalpipe.job.schema import EngineSettings
from mahalpipe.stats.arrays import keep_freed_memory
from mahalpipe.storage import Store

U = TypeVar("U")
S = TypeVar("S")

# The interpreter with our libraries loaded, before any data.
PROCESS_BYTES = 170_000_000
# Units smaller than this are mostly Python, so threads would only pass the GIL to and fro.
_THREADED_UNIT_BYTES = 1_500_000


@cache
def _machine_bytes() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


class Engine:
    def __init__(self, settings: EngineSettings, progress: Progress | None = None) -> None:
        self.settings, self.progress = settings, progress or Progress()
        self.reserved_bytes = 0  # for work between passes, which the allocator may hold on to
        self._remote = False  # whether units wait on a network
        self._client: Any = None
        self._processes: Any = None
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        scheduler = self.settings.scheduler
        if scheduler is None and "distributed" in sys.modules:
            from distributed.client import _get_global_client

            self._client = _get_global_client()
        elif scheduler and "://" in scheduler:
            from mahalpipe.engine.cluster import connect

            self._client = connect(scheduler)
            self._exit.callback(self._client.close)
        self._exit.enter_context(single_threaded_blas())
        self._exit.callback(self._stop_processes)
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    @property
    def in_process(self) -> bool:
        return self._client is None and self.settings.scheduler != "processes"

    @property
    def limit_bytes(self) -> int:
        return self.settings.memory_bytes or int(0.8 * _machine_bytes())

    def work_on(self, paths: Sequence[tuple[Store, str]]) -> None:
        """On a cluster, checks that every worker has this version and sees these paths."""
        self._remote = any(store.remote for store, _ in paths)
        if self._client is not None:
            from mahalpipe.engine.cluster import check_workers

            check_workers(self._client, paths)

    def allot(self, n_units: int, unit_bytes: int, shared_bytes: int = 0) -> tuple[int, int]:
        """How many units may run at once (per worker on a cluster), and the memory that takes."""
        process = PROCESS_BYTES + shared_bytes
        fixed = process + self.reserved_bytes
        each = unit_bytes + (process if self.settings.scheduler == "processes" else 0)
        fitting = (self.limit_bytes - fixed) // max(each, 1)
        if fitting < 1:
            raise self.over_budget("With one unit at a time, this job needs", fixed + each)
        at_once = min(fitting, max(n_units, 1), self.settings.workers or fitting)
        if n_units > 1 and self._client is None and self.settings.workers is None:
            from dask.system import CPU_COUNT

            crumbs = self.in_process and not self._remote and 0 < unit_bytes < _THREADED_UNIT_BYTES
            at_once = 1 if crumbs else min(at_once, CPU_COUNT)
        return at_once, fixed + at_once * each

    def over_budget(self, subject: str, needed_bytes: int) -> JobError:
        limit = f"`engine.memory` is {self.settings.memory}. Raise it"
        if self.settings.memory is None:
            limit = f"this machine can spare {self.limit_bytes / 1e6:,.0f} MB. Use a larger one"
        return JobError(
            f"{subject} about {needed_bytes / 1e6:,.0f} MB, but {limit}, or use fewer features, "
            "groups or carried columns."
        )

    def map_reduce(
        self,
        title: str | None,
        units: Sequence[U],
        summarise: Callable[[U], S],
        merge: Callable[[S, S], S],
        unit_bytes: int = 0,
        shared_bytes: int = 0,
    ) -> S:
        """Merge the summaries of one or more units, earlier with later, in a fixed tree.

        Both functions may run twice, and must pickle. A pass with a `title` shows its progress
        by the units' `n_rows`.
        """
        at_once, _ = self.allot(len(units), unit_bytes, shared_bytes)
        progress = self.progress if title else Progress()
        rows = [getattr(unit, "n_rows", 0) for unit in units]
        progress.start(title or "", sum(rows))
        try:
            if sum(rows) > 100_000:
                keep_freed_memory()
            if len(units) == 1 and self._client is None:  # a graph of one task
                result = summarise(units[0])
            else:
                result = self._run(units, rows, summarise, merge, at_once, progress)
            progress.finish()
            return result
        except BaseException:
            self._stop_processes()
            raise

    def _run(
        self,
        units: Sequence[U],
        rows: Sequence[int],
        summarise: Callable[[U], S],
        merge: Callable[[S, S], S],
        at_once: int,
        progress: Progress,
    ) -> S:
        from mahalpipe.engine import local
        from mahalpipe.engine.graph import build_graph

        def finished(key: Any) -> None:
            if key in graph.leaves:
                progress.advance(graph.leaves[key])

        if self._client is not None:
            from mahalpipe.engine import cluster

            graph = build_graph(units, rows, cluster.OnWorker(summarise, at_once), merge)
            return cluster.run_on_cluster(self._client, graph, finished)
        graph = build_graph(units, rows, summarise, merge)
        if self.in_process:
            return local.run_in_threads(graph, at_once, finished)
        if self._processes is None or self._processes.workers != at_once:
            self._stop_processes()
            self._processes = local.Processes(at_once)
        return self._processes.run(graph, finished)

    def map_here(self, function: Callable[[U], S], items: Sequence[U]) -> list[S]:
        """For work on data that is already in this process, two at a time: `reserved_bytes`
        must cover it."""
        if not items:
            return []
        settings = EngineSettings(scheduler="threads", workers=min(self.settings.workers or 2, 2))
        return Engine(settings).map_reduce(None, items, lambda item: [function(item)], list.__add__)

    def _stop_processes(self) -> None:
        if self._processes is not None:
            self._processes.close()
            self._processes = None
