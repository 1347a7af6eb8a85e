"""Running a graph on a Dask cluster."""

import queue
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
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

_CONNECT_SECONDS = 30
WAIT_SECONDS = 120  # for a worker, while there is none
_STARTING_SECONDS = 1800  # the same, if the cluster is known to have asked for some
_checked: dict[str, str] = {}
_slots: dict[tuple[str, int], threading.Semaphore] = {}


def active_client() -> Client | None:
    try:
        return default_client()
    except ValueError:
        return None


def connect(address: str) -> Client:
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except OSError:
        raise RunError(
            f"No Dask scheduler answered at {address}. Start one, or change `engine.scheduler`."
        ) from None


@dataclass(frozen=True, repr=False)
class Needs:
    """What a worker must have. Dask's own check only warns, and leaves out both these packages."""

    versions: dict[str, str]
    paths: tuple[tuple[Store, str], ...]
    token: str  # so that a worker is checked once

    @classmethod
    def here(cls, paths: Sequence[tuple[Store, str]]) -> Needs:
        versions = {"mahalpipe": VERSION, "pyarrow": pa.__version__}
        return cls(versions, tuple(paths), uuid.uuid4().hex)

    def require_versions(self, worker: str, found: Mapping[str, str | None]) -> None:
        for name, version in self.versions.items():
            if found[name] != version:
                raise JobError(
                    f"Worker {worker} has {name} {found[name] or 'missing'}, and this run has "
                    f"{version}. Install the same version on every worker."
                )

    def check(self, dask_worker: Any) -> None:
        """On the worker itself."""
        if _checked.get(dask_worker.address) == self.token:
            return
        self.require_versions(dask_worker.address, Needs.here(()).versions)
        for store, path in self.paths:
            if not (store.stat(path) or store.is_folder(path)):
                raise JobError(
                    f"Worker {dask_worker.address} cannot see {path}. Mount it at the same path on "
                    "every worker, or use an object store."
                )
        _checked[dask_worker.address] = self.token


def check_workers(client: Client, paths: Sequence[tuple[Store, str]]) -> int | None:
    """Checks the workers that there are, and gives the least memory that any is allowed."""

    def versions() -> dict[str, str | None]:  # nested, so that it travels without this package
        from importlib import import_module

        found: dict[str, str | None] = {}
        for name in ("mahalpipe", "pyarrow"):
            try:
                found[name] = import_module(name).__version__
            except ImportError, AttributeError:
                found[name] = None
        return found

    if not client.nthreads():  # an adaptive cluster starts workers only once it has a task
        _wait(client, client.submit(int, pure=False), (), lambda _: None)
    needs = Needs.here(paths)
    for worker, found in client.run(versions, on_error="ignore").items():
        needs.require_versions(worker, found)
    for outcome in client.run(needs.check, on_error="return").values():
        if isinstance(outcome, JobError):  # any other failure is that of a worker which is leaving
            raise outcome
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    return min(filter(None, (each["memory_limit"] for each in workers)), default=None)


@dataclass(frozen=True, repr=False)
class OnWorker:
    """Runs `summarise` on no more than `at_once` units per worker."""

    summarise: Callable[[Any], Any]
    at_once: int
    needs: Needs  # since workers may join at any time

    def __call__(self, unit: Any) -> Any:
        self.needs.check(get_worker())
        worker = get_worker().address
        with _slots.setdefault((worker, self.at_once), threading.Semaphore(self.at_once)):
            return self.summarise(unit)


def run_on_cluster(client: Client, graph: Graph, finished: Callable[[Any], None]) -> Any:
    # Futures of the summaries themselves would keep them all in memory.
    name = f"finished-{uuid.uuid4().hex}"
    markers = {(name, place): leaf for place, leaf in enumerate(graph.leaves)}
    tasks = graph.tasks | {key: Task(key, _nothing, TaskRef(leaf)) for key, leaf in markers.items()}
    root, *others = client.get(tasks, [graph.root, *markers], sync=False)
    return _wait(client, root, others, lambda key: finished(markers.get(key)))


def _wait(client: Client, root: Any, others: Sequence[Any], finished: Callable[[Any], None]) -> Any:
    """The root's result, unless the cluster stays without workers."""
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
                    continue
                starting = getattr(client.cluster, "plan", None)
                patience = _STARTING_SECONDS if starting else WAIT_SECONDS
                if time.monotonic() - staffed > patience:
                    raise RunError(
                        f"The Dask cluster had no workers for {patience} s. Start some."
                    ) from None
            else:
                finished(future.key)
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
