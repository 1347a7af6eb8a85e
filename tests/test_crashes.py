"""However a run ends, no row is lost or doubled, and _SUCCESS never lies."""

import errno
import itertools
import resource
import shutil
import signal
import subprocess
import time

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

import mahalpipe
from mahalpipe.scoring import units as scoring
from mahalpipe.storage import Store

from faults import Killed, failing_at
from services import alive, started, wait_for
from support import COMMAND, cli, gaussian, snapshot, table


def assert_honest(site, *whole_results):
    """Every visible file is whole, and _SUCCESS stands only beside a complete result."""
    folder = site.output / "scores"
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "_SUCCESS"]
    model_ids = {pq.read_schema(path).metadata[b"model_id"].decode() for path in files}
    if (folder / "_SUCCESS").exists():
        assert any(site.scores() == each for each in whole_results)
        assert site.model().model_id in model_ids


@pytest.mark.parametrize("rescore", ["all", "new"])
@pytest.mark.parametrize(
    ("error", "after"), [(Killed(), True), (OSError(errno.ENOSPC, "No space left"), False)]
)
def test_a_failure_at_every_file_operation(site, rescore, error, after):
    def write(number, name):
        return site.write(table(gaussian(30, seed=number), id=np.arange(30) + 30 * number), name)

    for number, name in enumerate(
        ["d=1/a.parquet", "d=2/b.parquet", "d=3/a.parquet", "d=4/a.parquet"]
    ):
        write(number, name)
    keys = {"output": {"rescore": rescore}, "train": {"where": "d >= 3"}, "engine": {"workers": 1}}
    old = site.result(**keys)
    shutil.copytree(site.output, site.root / "before")
    shutil.rmtree(site.input / "d=1")
    write(4, "d=2/a.parquet"), write(5, "d=5/a.parquet")
    site.write(table(gaussian(9), id=range(90, 99)), "d=4/a.parquet")
    new = site.result(**keys)

    for step in itertools.count():
        shutil.rmtree(site.output)
        shutil.copytree(site.root / "before", site.output)
        with failing_at(step, error, after) as counter:
            try:
                site.run(**keys)
            except Killed, mahalpipe.RunError:
                assert_honest(site, old, new)
        assert site.result(**keys) == new
        assert (site.output / "scores/_SUCCESS").exists()
        assert len(list(site.output.glob("superseded/d=4/*"))) == (rescore == "new")
        if next(counter) <= step:
            break
    assert step > 15


def test_finished_units_are_not_redone_but_damaged_ones_are(site, monkeypatch):
    site.split(table(gaussian(600)), 6)
    write, calls = scoring.write_scores, itertools.count()

    def write_four(*arguments, **options):
        if next(calls) >= 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(mahalpipe.RunError, match="No space left"):
        patch.setattr(scoring, "write_scores", write_four)
        site.run(engine={"workers": 1})
    assert not (site.output / "scores").exists()
    staged = next(site.output.glob("_state/staging/*.parquet"))
    staged.write_bytes(staged.read_bytes()[::-1])
    assert len(site.result()) == 600
    assert site.summary["files"] == {"total": 6, "read_for_fit": 0, "scored": 3}


def test_a_write_that_the_system_refuses_leaves_the_last_result_whole(site):
    site.write(gaussian(50_000))
    site.run()
    before = snapshot(site.output / "scores")

    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    result = cli("run", site.job_file(outliers={"alpha": 0.2}), "--quiet", preexec_fn=small_files)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert snapshot(site.output / "scores") == before
    assert not list(site.output.glob("_state/staging/*"))


@pytest.fixture
def slow_job(site):
    """Takes a second or so to score, most of it in many small units."""
    site.split(table(gaussian(600_000, 4), id=np.arange(600_000)), 30)
    return lambda **keys: site.job_file(
        outliers={"alpha": 0.9}, output={"extra": ["reasons"]}, **keys
    )


def wait_for_scoring(site):
    wait_for(lambda: list(site.output.glob("_state/staging/*")), every=0.005)


def test_sigkill_at_random_moments(site, slow_job):
    job = slow_job()
    mahalpipe.run(job)
    expected = site.scores()
    for delay in np.random.default_rng(0).uniform(0, 0.5, 4):
        with started("mahalpipe", "run", job, "--force"):
            wait_for(lambda: (site.output / "_state/lock-holder").exists())
            time.sleep(delay)
        assert_honest(site, expected)
        mahalpipe.run(job)
        assert site.scores() == expected


@pytest.mark.parametrize(
    ("scheduler", "stop"),
    [
        ("threads", signal.SIGINT),
        ("threads", signal.SIGTERM),
        ("processes", signal.SIGTERM),
        ("processes", signal.SIGKILL),
    ],
)
def test_a_signal_stops_the_run_and_leaves_no_process(site, slow_job, scheduler, stop):
    job = slow_job(engine={"scheduler": scheduler})
    with started("mahalpipe", "run", job, stderr=subprocess.PIPE, text=True) as process:
        wait_for_scoring(site)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)
        assert process.wait(20) == (-stop if stop == signal.SIGKILL else 128 + stop)
        wait_for(lambda: not alive(children), 20)
        assert "Traceback" not in process.stderr.read()
    assert mahalpipe.run(job, overrides=["engine.scheduler=threads"])["rows"]["scored"] == 600_000


def test_a_second_run_says_who_holds_the_lock(site, slow_job):
    with subprocess.Popen([*COMMAND, "run", slow_job(), "--quiet"]) as first:
        wait_for_scoring(site)
        first.send_signal(signal.SIGSTOP)
        second = cli("run", site.root / "job.yaml")
        first.send_signal(signal.SIGCONT)
    assert (first.returncode, second.returncode) == (0, 1)
    assert f"process {first.pid} on" in second.stderr
    assert len(site.scores()) == 600_000


@pytest.mark.parametrize("moves", [0, 2, 5])
def test_check_says_that_a_commit_is_pending_and_leaves_it_so(site, monkeypatch, moves):
    site.split(table(gaussian(300)), 3)
    site.run()
    site.split(table(gaussian(400)), 4)
    move, calls = Store.move, itertools.count()
    with monkeypatch.context() as patch, pytest.raises(mahalpipe.RunError):
        patch.setattr(Store, "move", lambda *given: move(*given) if next(calls) < moves else 1 / 0)
        site.run()
    before = snapshot(site.output)
    result = cli("check", site.job_file())
    assert result.returncode == 0 and "A commit is pending" in result.stdout
    assert snapshot(site.output) == before
    assert len(site.result()) == 400
    assert "pending" not in cli("check", site.job_file()).stdout
