"""Running a graph on a Dask cluster."""

import queue
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from dask.task_spec import Task, TaskRef
from distributed import Client, KilledWorker, default_client, get_worker

from mahalpipe.engine.graph import Graph
from mahalpipe.errors import JobError, RunError
from mahalpipe.storage import Store
from mahalpipe.version import VERSION

WAIT_SECONDS = 30  # for the scheduler, or for a worker while there is none
_slots: dict[tuple[str, int], threading.Semaphore] = {}


def active_client() -> Client | None:
    try:
        return default_client()
    except ValueError:
        return None


def connect(address: str) -> Client:
    try:
        return Client(address, timeout=WAIT_SECONDS, set_as_default=False)
    except OSError:
        raise RunError(
            f"No Dask scheduler answered at {address}. Start one, or change `engine.scheduler`."
        ) from None


def check_workers(client: Client, paths: Sequence[tuple[Store, str]]) -> None:
    """Dask's own version check only warns, and covers neither PyArrow nor this package."""

    def versions() -> dict[str, str | None]:  # nested, so that it travels without this package
        from importlib import import_module

        found: dict[str, str | None] = {}
        for name in ("mahalpipe", "pyarrow"):
            try:
                found[name] = import_module(name).__version__
            except (ImportError, AttributeError):
                found[name] = None
        return found

    try:
        client.wait_for_workers(1, timeout=WAIT_SECONDS)
    except TimeoutError:
        raise _no_workers() from None
    for worker, found in client.run(versions).items():
        for name, version in {"mahalpipe": VERSION, "pyarrow": pa.__version__}.items():
            if found[name] != version:
                raise JobError(
                    f"Worker {worker} has {name} {found[name] or 'missing'}, and this run has "
                    f"{version}. Install the same version on every worker."
                )
    for worker, path in client.run(_first_unseen, paths).items():
        if path:
            raise JobError(
                f"Worker {worker} cannot see {path}. Mount it at the same path on every worker, "
                "or use s3://."
            )


def _first_unseen(paths: Sequence[tuple[Store, str]]) -> str | None:
    return next((p for store, p in paths if not (store.stat(p) or store.is_folder(p))), None)


@dataclass(frozen=True, repr=False)
class OnWorker:
    """Runs `summarise` on no more than `at_once` units per worker."""

    summarise: Callable[[Any], Any]
    at_once: int

    def __call__(self, unit: Any) -> Any:
        worker = get_worker().address
        with _slots.setdefault((worker, self.at_once), threading.Semaphore(self.at_once)):
            return self.summarise(unit)


def run_on_cluster(client: Client, graph: Graph, finished: Callable[[Any], None]) -> Any:
    # Futures of the summaries themselves would keep them all in memory.
    name = f"finished-{uuid.uuid4().hex}"
    markers = {(name, place): leaf for place, leaf in enumerate(graph.leaves)}
    tasks = graph.tasks | {key: Task(key, _nothing, TaskRef(leaf)) for key, leaf in markers.items()}
    root, *others = client.get(tasks, [graph.root, *markers], sync=False)
    done = queue.SimpleQueue[Any]()
    for future in (root, *others):
        future.add_done_callback(done.put)
    try:
        staffed = time.monotonic()
        while not root.done():
            try:
                future = done.get(timeout=1)
            except queue.Empty:
                if client.nthreads():
                    staffed = time.monotonic()
                elif time.monotonic() - staffed > WAIT_SECONDS:
                    raise _no_workers() from None
            else:
                finished(markers.get(future.key))
        return root.result()
    except KilledWorker:
        raise RunError(
            "One unit killed several workers, probably for lack of memory. Set `engine.memory`."
        ) from None
    finally:
        with suppress(Exception):
            client.cancel([root, *others])


def _nothing(_: Any) -> None:
    return None


def _no_workers() -> RunError:
    return RunError(f"The Dask cluster had no workers for {WAIT_SECONDS} s. Start some.")
