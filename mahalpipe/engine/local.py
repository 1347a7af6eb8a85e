"""Running a graph on this machine, in a pool that is ours to drain."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any

import dask.threaded
from dask.callbacks import Callback
lazy from dask.multiprocessing import get as get_in_processes

from mahalpipe.cancellation import watch
from mahalpipe.engine.graph import Graph
from mahalpipe.errors import MahalpipeError, RunError
from mahalpipe.stats.arrays import keep_freed_memory


def run_in_threads(graph: Graph, workers: int, finished: Callable[[Any], None]) -> Any:
    stop = threading.Event()
    pool = ThreadPoolExecutor(workers, "mahalpipe", watch, (stop,))
    try:
        return dask.threaded.get(graph.tasks, graph.root, pool=pool, callbacks=_hooks(finished))
    finally:
        # Dask raises while sibling tasks still run, and they must not write after the clean-up.
        stop.set()
        pool.shutdown(cancel_futures=True)


class _Spawner(SpawnContext):
    """Starts processes afresh, since Polars hangs after a fork, and remembers them."""

    def __init__(self) -> None:
        self.processes: list[SpawnProcess] = []

    def Process(self, *arguments: Any, **options: Any) -> SpawnProcess:  # type: ignore[override]
        self.processes.append(SpawnProcess(*arguments, **options))
        return self.processes[-1]


class Processes:
    """A pool of worker processes. Kept from pass to pass, because each process takes a while to
    start."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._context = _Spawner()
        self._pool = ProcessPoolExecutor(workers, self._context, _start)

    def run(self, graph: Graph, finished: Callable[[Any], None]) -> Any:
        try:
            return get_in_processes(
                graph.tasks,
                graph.root,
                pool=self._pool,
                optimize_graph=False,
                chunksize=1,
                callbacks=_hooks(finished),
            )
        except BrokenProcessPool:
            raise RunError(
                "A worker process died. If memory ran out, set `engine.memory`. A script must call "
                'mahalpipe under `if __name__ == "__main__":`. Finished work is kept.'
            ) from None
        except MahalpipeError as error:
            # Dask wraps it in a subclass whose message has the traceback in it.
            raise getattr(error, "exception", error) from None

    def close(self) -> None:
        for process in self._context.processes:
            if process.pid is not None:
                process.kill()
        self._pool.shutdown(cancel_futures=True)


def _hooks(finished: Callable[[Any], None]) -> list[tuple[Any, ...]]:
    """Ours, in the form that Dask documents, and any of the caller's, such as a ProgressBar."""
    return [(None, None, None, lambda key, *_: finished(key), None), *Callback.active]


def _start() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C for all
    keep_freed_memory()

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
