"""Running a graph on this machine, in a pool that is ours to drain."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import dask.threaded

from mahalpipe.engine.blas import limit_blas
from mahalpipe.engine.cancellation import watch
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


class Processes:
    """Kept from pass to pass, because each process takes a while to start."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        # Polars hangs after a fork.
        self._pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start)

    def run(self, graph: Graph, finished: Callable[[Any], None]) -> Any:
        import dask.multiprocessing

        try:
            return dask.multiprocessing.get(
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
        for process in list(self._pool._processes.values()):
            process.kill()
        self._pool.shutdown(cancel_futures=True)


def _hooks(finished: Callable[[Any], None]) -> list[tuple[Any, ...]]:
    return [(None, None, None, lambda key, *_: finished(key), None)]


def _start() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C for all
    limit_blas()
    keep_freed_memory()

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
