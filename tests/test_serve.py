import os
import signal
import subprocess
from contextlib import suppress

import httpx
import psutil

from services import alive, free_port, started, wait_for
from support import cli, gaussian


def serve_environment(site, port):
    return os.environ | {
        "PREFECT_HOME": str(site.root / "prefect"),
        "PREFECT_SERVER_API_PORT": str(port),
        "PREFECT_RUNNER_POLL_FREQUENCY": "1",
        "PREFECT_SERVER_UI_ENABLED": "false",
    }


def test_a_cron_tick_writes_scores_and_stopping_leaves_no_process(site):
    site.write(gaussian(100))
    # The sixth field is seconds.
    schedule = {"cron": "* * * * * */15", "timezone": "Asia/Shanghai"}
    job, port = site.job_file(schedule=schedule, output={"rescore": "new"}), free_port()
    environment = serve_environment(site, port)
    log = site.root / "serve.log"
    with (
        log.open("w") as file,
        started(
            "mahalpipe", "serve", job, env=environment, stdout=file, stderr=subprocess.STDOUT
        ) as serve,
    ):
        wait_for(
            lambda: (site.output / "scores/_SUCCESS").exists() or serve.poll() is not None, 200
        )
        assert f"Prefect UI: http://127.0.0.1:{port}" in log.read_text()
        assert len(site.scores()) == 100
        [deployment] = httpx.post(
            f"http://127.0.0.1:{port}/api/deployments/filter", trust_env=False
        ).json()
        assert schedule.items() <= deployment["schedules"][0]["schedule"].items()
        assert deployment["global_concurrency_limit"]["limit"] == 1
        children = psutil.Process(serve.pid).children(recursive=True)
        serve.send_signal(signal.SIGTERM)
        serve.wait(60)
        wait_for(lambda: not alive(children), 20)


def test_a_bad_cron_is_refused_before_a_server_starts(site):
    result = cli("serve", site.job_file(schedule={"cron": "nightly"}, output={"rescore": "all"}))
    assert result.returncode == 2
    assert "schedule.cron" in result.stderr and "Starting" not in result.stderr


def test_after_a_kill_in_the_middle_of_a_run_the_next_tick_runs(site):
    site.write(gaussian(100))
    job = site.job_file(schedule={"cron": "* * * * * */10"}, output={"rescore": "new"})
    environment = serve_environment(site, port := free_port())

    def runs():
        with suppress(httpx.TransportError):
            return httpx.post(
                f"http://127.0.0.1:{port}/api/flow_runs/filter", trust_env=False
            ).json()

    with started("mahalpipe", "serve", job, env=environment) as serve:
        wait_for(
            lambda: any(run["state_type"] in ("PENDING", "RUNNING") for run in runs() or ()), 200
        )
        children = psutil.Process(serve.pid).children(recursive=True)
        for child in children:
            child.kill()
    wait_for(lambda: not alive(children))
    assert not site.output.exists()
    with started("mahalpipe", "serve", job, env=environment):
        wait_for((site.output / "_COMMIT").exists, 100)
