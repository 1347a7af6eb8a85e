"""Alerts are records, and each is delivered at least once."""

import itertools
import json
import shutil
from contextlib import suppress

import pyarrow.parquet as pq
import pytest

import mahalpipe
from mahalpipe.pipeline.stages import execute

from faults import Killed, failing_at, zero_a_block
from support import add_day, cli, gaussian, table

ALERTING = {
    "outliers": {"alpha": 0.5},
    "alerts": {"outlier_rate": 0.1},
    "output": {"rescore": "new"},
}


def on_record(site):
    return list(map(json.loads, (site.output / "alerts.jsonl").read_text().splitlines()))


def test_an_alert_outlives_a_kill_at_any_step_and_a_failed_run_after_it(site):
    add_day(site, 1)
    job = mahalpipe.load_job(site.job(**ALERTING))
    for step in itertools.count():
        shutil.rmtree(site.output, ignore_errors=True)
        with failing_at(step, Killed(), True) as counter, suppress(Killed):
            execute(job)
        site.refuses("no column", features=["absent"], **ALERTING)
        [alert] = site.run(**ALERTING)["alerts"]
        assert site.run(**ALERTING)["alerts"] == []
        assert on_record(site) == [alert]
        if next(counter) <= step:
            break
    assert step > 15


def test_the_command_lists_them_newest_first_and_each_once(site):
    job = site.job_file(**ALERTING)
    for day in (1, 2):
        add_day(site, day)
        assert cli("run", job).returncode == 3
    assert cli("run", job).returncode == 0
    assert cli("run", job, "--force").returncode == 3
    listed = json.loads(cli("alerts", site.output, "--json").stdout)
    assert [(each["kind"], each["partition"]) for each in listed] == [
        ("outlier_rate", "day=2"),
        ("outlier_rate", "day=1"),
    ]
    assert cli("alerts", job).stdout.startswith(listed[0]["id"])
    assert cli("alerts", site.input).returncode == 2


def test_a_spoilt_line_loses_no_other(site):
    add_day(site, 1)
    site.run(**ALERTING)
    with (site.output / "alerts.jsonl").open("a") as file:
        file.write('{"id": "cut sho')
    add_day(site, 2)
    site.run(**ALERTING)
    assert len(json.loads(cli("alerts", site.output, "--json").stdout)) == 2


@pytest.fixture
def three_bad_files(site):
    for day in range(5):
        site.write(table(gaussian(500, seed=day)), f"day={day}/a.parquet", write_page_checksum=True)
    empty, short, zeroed = bad = [site.input / f"day={day}/a.parquet" for day in (1, 2, 4)]
    whole = [path.read_bytes() for path in bad]
    empty.write_bytes(b""), short.write_bytes(whole[1][:-100]), zero_a_block(zeroed)
    return dict(zip(bad, whole, strict=True))


def test_every_bad_file_is_named(site, three_bad_files):
    result = cli("run", site.job_file())
    assert result.returncode == 2 and "on_bad_file" in result.stderr
    assert all(str(path) in result.stderr for path in three_bad_files)


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_bad_files_are_skipped_with_alerts_and_tried_again(site, three_bad_files, scheduler):
    keys = {"input": {"on_bad_file": "skip"}, "engine": {"scheduler": scheduler}}
    for _ in range(2):
        assert len(site.result(**keys)) == 1000
        assert {alert["file"] for alert in site.summary["alerts"]} == set(map(str, three_bad_files))
        assert site.warned(*map(str, three_bad_files))
    assert mahalpipe.fit(site.input, features="[xyz]", **keys).summary["rows"] == 1000
    for path, data in three_bad_files.items():
        path.write_bytes(data)
    assert len(site.result(**keys)) == 2500
    assert (site.summary["alerts"], len(on_record(site))) == ([], 3)


@pytest.mark.parametrize("rescore", [None, "all", "new"])
def test_the_scores_of_a_file_that_goes_bad_are_kept(site, rescore):
    add_day(site, 1, "a.parquet", range(50)), add_day(site, 1, "b.parquet", range(50, 100))
    keys = {"input": {"on_bad_file": "skip"}, "output": {"rescore": rescore}}
    site.run(**keys)
    (site.input / "day=1/b.parquet").write_bytes(b"")
    assert len(site.result(**keys)) == 50
    kept = pq.read_table(site.output / "superseded")["id"].to_pylist()
    assert set(range(150, 200)) <= set(kept)


def test_a_bad_text_file_is_skipped_too(site):
    site.write("x,y\n1,2\n2,1\n4,4\n0,3\n", "a.csv"), site.write("x,y\n1,2\n3", "b.csv")
    site.refuses("b.csv, line 3")
    assert len(site.result(input={"on_bad_file": "skip"})) == 4
