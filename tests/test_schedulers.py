"""Threads, processes and a real two-worker cluster."""

import threading
from concurrent.futures import ThreadPoolExecutor
from operator import add
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from dask.callbacks import Callback
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

import mahalpipe
from mahalpipe.engine import Demand, Engine, cluster
from mahalpipe.engine.graph import build_graph
from mahalpipe.job.schema import EngineSettings
from mahalpipe.storage import ObjectStore, Store

from services import dask_scheduler, dask_worker, free_port, wait_for
from support import gaussian, table


@pytest.fixture(scope="module")
def address():
    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    with dask_scheduler(port), dask_worker(address), dask_worker(address):
        wait_for_workers(address, 2)
        yield address


def wait_for_workers(address, count):
    with Client(address, set_as_default=False) as client:
        wait_for(lambda: len(client.nthreads()) == count)


@pytest.mark.parametrize(
    "keys",
    [
        {"model": {"estimator": "mcd"}, "outliers": {"top": 50}},
        {"group_by": ["g"], "input": {"where": "x0 > 8"}, "output": {"extra": ["reasons"]}},
        {"classify": {"label": "g", "method": "svm", "holdout": 0.1}},
    ],
    ids=["mcd", "groups", "svm"],
)
def test_every_scheduler_gives_the_same_bits(site, address, keys):
    labels = np.arange(60_000) % 2
    site.split(table(gaussian(60_000, 6) + labels[:, None], g=labels), 7)
    results = []
    for engine in (
        {"workers": 1},
        {"workers": 3},
        {"scheduler": "processes"},
        {"scheduler": address},
    ):
        scores = site.result(force=True, engine=engine, **keys)
        results.append((site.summary["model_id"], site.summary["leading_outliers"], scores))
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("remote", [False, True])
def test_a_fault_in_a_worker_keeps_its_message(site, address, remote):
    site.split(table([[1, 2], [np.nan, 1], [3, 3], [4, 1.0]]), 2)
    engine = {"scheduler": address if remote else "processes"}
    site.refuses(r"^part-000.parquet, row 2: [^\n]*$", engine=engine, outliers={"missing": "error"})


def test_an_active_client_is_used(site, address):
    site.split(table(gaussian(100)), 2)
    with Client(address) as client:

        def executed():
            return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

        before = executed()
        site.run(engine={"scheduler": "threads"})
        assert executed() == before
        site.run(force=True)
        assert executed() > before


def test_workers_are_checked_for_version_and_paths(site, address, monkeypatch):
    site.write(gaussian(100))
    # Each process has a working folder of its own behind this path.
    monkeypatch.chdir(site.root)
    if Path("/proc/self/cwd").is_dir():
        site.refuses(
            "cannot see /proc/self", input="/proc/self/cwd/in", engine={"scheduler": address}
        )
    monkeypatch.setattr(cluster, "VERSION", "99")
    site.refuses(
        f"has mahalpipe {mahalpipe.__version__}, and this run has 99", engine={"scheduler": address}
    )


def test_a_worker_killed_while_writing_loses_nothing(site, address):
    site.split(table(gaussian(900_000, 4), id=np.arange(900_000)), 30)
    keys = {"outliers": {"alpha": 0.9}, "output": {"extra": ["reasons"]}}
    expected = site.result(**keys)
    with dask_worker(address) as victim, ThreadPoolExecutor() as pool:
        wait_for_workers(address, 3)
        running = pool.submit(site.run, force=True, engine={"scheduler": address}, **keys)

        def is_writing():
            return running.done() or any(
                f.path.endswith(".tmp") and "staging" in f.path for f in files()
            )

        files = psutil.Process(victim.pid).open_files
        wait_for(is_writing, every=0.001)
        assert not running.done()
        victim.kill()
        running.result()
    assert site.scores() == expected
    assert not list(site.output.glob("_state/staging/*"))


def test_a_cluster_with_no_workers_fails_instead_of_waiting(site, monkeypatch):
    site.write(gaussian(10))
    monkeypatch.setattr(cluster, "WAIT_SECONDS", 2)
    port = free_port()
    with dask_scheduler(port), pytest.raises(mahalpipe.RunError, match="no workers"):
        site.run(engine={"scheduler": f"tcp://127.0.0.1:{port}"})


def test_memory_limits_how_many_units_run_at_once():
    barrier, threads = threading.Barrier(2), set()

    def unit(number):
        threads.add(threading.get_ident())
        barrier.wait(10)
        return [number]

    with Engine(EngineSettings(workers=8, memory="1GB")) as engine:
        assert engine.map_reduce(None, range(8), unit, add, Demand(350_000_000)) == list(range(8))
    assert len(threads) == 2


def test_summaries_are_merged_as_the_run_goes():
    held = []

    def unit(_):
        held.append(held[-1] + 1 if held else 1)

    def merge(*_):
        held.append(held[-1] - 1)

    with Engine(EngineSettings(workers=1)) as engine:
        engine.map_reduce(None, range(1000), unit, merge)
    assert max(held) <= 12  # the depth of the tree


@pytest.mark.parametrize("n_units", [2, 63, 128, 777])
def test_small_units_share_tasks_without_changing_the_tree_of_merges(n_units):
    def tree(rows):
        graph = build_graph(range(n_units), [rows] * n_units, str, "({} {})".format)
        assert sum(graph.leaves.values()) == rows * n_units
        return len(graph.leaves), dask.get(graph.tasks, graph.root)

    (few, shared), (many, separate) = tree(rows=10), tree(rows=1_000_000)
    assert shared == separate
    assert many == n_units
    assert min(n_units, 64) <= few <= 128


def test_tiny_units_take_one_thread_unless_they_wait_on_a_network_or_more_are_asked_for():
    def at_once(store, **settings):
        engine = Engine(EngineSettings(**settings))
        engine.work_on([(store, "")])
        return engine.allot(1000, Demand(100_000)).at_once

    assert at_once(Store()) == 1
    assert at_once(Store(), workers=3) == 3
    assert at_once(ObjectStore({})) == 32
    assert at_once(Store(), scheduler="processes") == CPU_COUNT


def test_a_shared_worker_keeps_its_blas_threads(site, address):
    def blas_threads(limit=None):
        from threadpoolctl import threadpool_info, threadpool_limits

        threadpool_limits(limit, "blas")
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    site.split(table(gaussian(1000)), 4)
    with Client(address) as client:
        site.run()
        before = client.run(blas_threads, 2)
        site.run(force=True)
        assert client.run(blas_threads) == before


def test_dasks_own_callbacks_see_the_tasks(site):
    site.split(table(gaussian(1000)), 4)
    finished = []
    with Callback(posttask=lambda key, *_: finished.append(key)):
        site.run()
    assert len(finished) >= 8


def test_an_adaptive_cluster_scales_up_from_nothing_and_sets_the_memory_limit(site):
    site.split(table(gaussian(300)), 3)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "600MB"}
    with LocalCluster(n_workers=0, threads_per_worker=1, **options) as adaptive, Client(adaptive):
        adaptive.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        assert len(site.result()) == 300
        site.write(gaussian(50, 2000), folder="wide")
        site.refuses(
            "a worker can spare 480 MB", input=site.root / "wide", output=site.root / "other"
        )


def test_a_worker_that_joins_later_is_checked_too(site, monkeypatch):
    site.write(gaussian(10))
    monkeypatch.setattr(cluster, "check_workers", lambda *_: None)
    monkeypatch.setattr(cluster, "VERSION", "0.0.1")
    address = f"tcp://127.0.0.1:{(port := free_port())}"
    with dask_scheduler(port), dask_worker(address):
        site.refuses("Worker .* this run has 0.0.1", engine={"scheduler": address})
