"""Flows against a real Prefect server."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import httpx
import pytest
import yaml
from prefect import flow
from prefect.settings import PREFECT_API_URL, temporary_settings

import mahalpipe
from mahalpipe import flows
from mahalpipe.pipeline import stages

from services import S3, free_port, proxy, s3_server, started, wait_for
from support import ROOT, B, cli, gaussian, table


@pytest.fixture(scope="module")
def server():
    port = free_port()
    url = f"http://127.0.0.1:{port}/api"
    with (
        started(
            "prefect",
            "server",
            "start",
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--no-ui",
            port=port,
        ),
        temporary_settings({PREFECT_API_URL: url}),
        httpx.Client(base_url=url, trust_env=False, timeout=30) as client,
    ):
        client.environment = os.environ | {"PREFECT_API_URL": url}
        yield client


def records(server, kind, **query):
    return server.post(f"/{kind}/filter", json=query).raise_for_status().json()


def tasks_of_last_run(server, count):
    run = next(r for r in records(server, "flow_runs", sort="START_TIME_DESC") if r["start_time"])

    def finished():
        tasks = records(server, "task_runs", flow_runs={"id": {"any_": [run["id"]]}})
        done = [task for task in tasks if task["state_type"] in ("COMPLETED", "FAILED")]
        return len(done) == count and {
            task["name"].split("-")[0]: task["run_count"] for task in done
        }

    return wait_for(finished, every=0.3)


def events(server, name):
    query = {"event": {"name": [name]}}
    return wait_for(lambda: records(server, "events", filter=query)["events"], every=0.3)


def test_diamonds_as_a_flow_shows_tasks_progress_logs_and_the_summary(server, tmp_path):
    job = ROOT / "configs/diamonds.yaml"
    result = cli("run", job, "--set", f"output={tmp_path}", "--json", env=server.environment)
    assert json.loads(result.stdout)["outliers"] == 2677
    assert tasks_of_last_run(server, 4) == dict.fromkeys(["plan", "fit", "score", "publish"], 1)
    artifacts = records(server, "artifacts")
    assert any(
        each["key"] == "mahalpipe-diamonds" and "2,677" in each["data"] for each in artifacts
    )
    assert {
        each["description"]: each["data"] for each in artifacts if each["type"] == "progress"
    } == {"Fitting": 100, "Scoring": 100}
    assert any("rows/s" in log["message"] for log in records(server, "logs"))


def test_a_transient_failure_is_retried_and_a_changed_file_replans(server, site, monkeypatch):
    site.write(gaussian(100))
    score, faults = stages.score, [lambda: site.write(gaussian(50)), lambda: os.close(-1)]

    def unreliable(*given):
        if faults:
            faults.pop(0)()
        return score(*given)

    monkeypatch.setattr(stages, "score", unreliable)
    monkeypatch.setattr(flows.tasks, "RETRY_SECONDS", [0])
    assert flows.run_job(site.job_file())["rows"]["scored"] == 50
    assert not faults


def test_a_wrong_job_is_not_retried_and_prints_one_message(server, site):
    site.write(B[:1])
    result = cli("run", site.job_file(), "--prefect", "--quiet", env=server.environment)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert tasks_of_last_run(server, 2)["fit"] == 1


def test_fit_job_then_score_job(server, site):
    site.write(B)
    assert flows.fit_job(site.job_file())["rows"] == {"fitted": 5, "scored": 0, "skipped": 0}
    assert flows.score_job(str(site.job_file()))["rows"]["scored"] == 5


def test_no_secret_reaches_the_server(server, site):
    secret, port = "s3cr3t-never-shown", free_port()
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "testing", "secret": secret}
    with s3_server(port, secret):
        s3 = S3(port, secret)
        s3.make_bucket("lake")
        s3.upload(site.write(gaussian(100)), "lake/in/a.parquet")
        job = site.job_file(input="s3://lake/in", output="s3://lake/out")
        arguments = (
            "run",
            job,
            "--verbose",
            "--set",
            f"input.storage_options={json.dumps(options)}",
        )
        results = [
            cli(*arguments, "--set", f"features={f}", env=server.environment)
            for f in ("[x, y]", "[w]")
        ]
    assert [result.returncode for result in results] == [0, 2]
    tasks_of_last_run(server, 1)
    assert secret not in "".join(result.stdout + result.stderr for result in results)
    stored = [
        path.read_bytes() for path in Path(os.environ["PREFECT_HOME"]).rglob("*") if path.is_file()
    ]
    assert any(b"s3://lake/in" in contents for contents in stored)
    assert not any(secret.encode() in contents for contents in stored)


def test_nightly_monitoring_passes_on_each_alert_once_by_machine(server, tmp_path):
    nightly = runpy.run_path(ROOT / "flows/nightly_monitoring.py")["nightly_monitoring"]
    for folder in ("configs", "data/pumps"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    job = str(tmp_path / "configs/pumps.yaml")
    [(subject, [line])] = nightly(job).items()
    assert subject == "pumps: 7"
    assert "pump 7, from 2026-03-12 02:10" in line and "vibration too high" in line
    [event] = [e for e in events(server, flows.ALERT_EVENT) if "pumps" in json.dumps(e["resource"])]
    assert event["resource"]["prefect.resource.id"] == "mahalpipe.job.pumps"
    assert [alert["id"] for alert in event["payload"]["alerts"]] == line.split()[:1]
    wait_for(lambda: any(log["message"] == f"{subject}\n{line}" for log in records(server, "logs")))
    assert nightly(job) == {}


def test_no_two_deployments_share_an_output():
    deployments = yaml.safe_load((ROOT / "flows/prefect.yaml").read_text())["deployments"]
    jobs = [mahalpipe.load_job(ROOT / each["parameters"]["job"]) for each in deployments]
    assert len({job.output.path for job in jobs}) == len(jobs)


@pytest.mark.parametrize("name", ["live/model.json", "live"])
def test_retraining_promotes_only_a_model_that_is_no_worse(server, site, name):
    retraining = runpy.run_path(ROOT / "flows/retraining.py")["retraining"]
    rows, promoted = gaussian(3000), str(site.root / name)
    (site.root / "live").mkdir()
    site.write(table(rows, label=rows[:, 0] + rows[:, 1] > 20))

    def attempt(features):
        job = site.job_file(features=features, classify={"label": "label", "holdout": 0.3})
        return retraining(str(job), promoted)["promoted"], mahalpipe.load(promoted).features

    assert attempt(["x"]) == (True, ["x"])
    (site.input / "a.parquet").rename(site.input / "renamed.parquet")
    assert attempt(["x", "y"]) == (True, ["x", "y"])
    assert attempt(["z"]) == (False, ["x", "y"])


def test_prefect_yaml_runs_on_a_worker_by_its_own_commands(server, tmp_path):
    for folder in ("configs", "data", "flows"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    text = (ROOT / "flows/prefect.yaml").read_text()
    *setup, worker = (line.split() for line in re.findall(r"#   prefect (.*)", text))
    environment = server.environment | {"PREFECT_WORKER_QUERY_SECONDS": "1"}
    for words in setup:
        command = [sys.executable, "-m", "prefect", "--no-prompt", *words]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)

    def start(deployment):
        """A busy server asks its clients to try again."""
        return (
            server.post(f"/deployments/{deployment['id']}/create_flow_run", json={})
            .json()
            .get("id")
        )

    ids = [wait_for(partial(start, each), 30, 0.5) for each in records(server, "deployments")]

    def final_states():
        runs = records(server, "flow_runs", flow_runs={"id": {"any_": ids}})
        states = [run["state_type"] for run in runs]
        return not {"SCHEDULED", "PENDING", "RUNNING"} & set(states) and states

    with started("prefect", *worker, env=environment, cwd=tmp_path):
        assert wait_for(final_states, 200, 0.5) == ["COMPLETED"] * 3
    assert (tmp_path / "out/promoted/cancer.json").exists()
    assert "vibration" in (tmp_path / "out/pumps/alerts.jsonl").read_text()


ALERTING = {"outliers": {"alpha": 0.5}, "alerts": {"outlier_rate": 0.1}}


def test_a_server_that_fails_loses_neither_the_run_nor_its_alert(server, site):
    site.write(gaussian(100))
    job = site.job_file("failing.yaml", **ALERTING)
    refused = []

    def fault(method, path, body):
        return 500 if any(part in path for part in refused) else None

    def alerts_sent():
        query = {
            "event": {"name": [flows.ALERT_EVENT]},
            "resource": {"id": ["mahalpipe.job.failing"]},
        }
        return records(server, "events", filter=query)["events"]

    with proxy(server.base_url.port, fault) as port:
        environment = os.environ | {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
        for refused[:] in (["/flow"], ["/artifacts", "/events"], ["/artifacts"]):
            assert not alerts_sent()
            assert cli("run", job, env=environment).returncode == 3
    assert len(wait_for(alerts_sent)) == 1
    assert flows.run_job(job)["alerts"] == []


@pytest.mark.parametrize("has_server", [True, False])
def test_the_active_profile_decides_where_a_flow_runs(server, site, has_server):
    site.write(gaussian(100))
    setting = f'PREFECT_API_URL = "{server.environment["PREFECT_API_URL"]}"' * has_server
    site.write(f'active = "mine"\n[profiles.mine]\n{setting}\n', "profiles.toml", "home")
    job = site.job_file()
    environment = os.environ | {"PREFECT_HOME": str(site.root / "home")}
    result = cli("run", job, *["--prefect"] * (not has_server), env=environment)
    assert result.returncode == 0 and "not recorded" not in result.stderr
    assert (str(job) in json.dumps(records(server, "flow_runs"))) == has_server


def test_the_stages_are_tasks_for_a_flow_of_ones_own(server, site):
    site.write(gaussian(100))

    @flow
    def own(meddle):
        plan = flows.plan(site.job_file(), force=True, overrides=["outliers.top=3"])
        model = flows.fit(plan)
        staged = flows.score(plan, model)
        assert (model.rank == 3 and not (site.output / "scores").exists()) or meddle
        if meddle:
            site.run()
        return flows.publish(plan, model, staged)

    assert own(meddle=False)["outliers"] == 3
    assert tasks_of_last_run(server, 4) == dict.fromkeys(["plan", "fit", "score", "publish"], 1)
    with pytest.raises(mahalpipe.RunError, match="Another run has changed"):
        own(meddle=True)


def test_a_flow_takes_overrides_and_records_none_that_may_be_secret(server, site):
    site.write(gaussian(100))
    overrides = ["outliers.top=4", "output.storage_options={secret: never-recorded}"]
    assert flows.run_job(site.job_file(), overrides=overrides)["outliers"] == 4
    runs = records(server, "flow_runs")
    [run] = [run for run in runs if run["parameters"].get("job") == str(site.job_file())]
    assert run["parameters"]["overrides"][0] == "outliers.top=4"
    assert "never-recorded" not in json.dumps(run)
