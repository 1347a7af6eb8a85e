"""A fleet under a rolling baseline: what alerts, and what stays out of the baseline."""

import os
import time

import numpy as np
import pytest
from typer.testing import CliRunner

from mahalpipe.cli.commands import app
from mahalpipe.report.text import alert_text

from support import gaussian, table

N_PUMPS = 40


class Fleet:
    def __init__(self, site):
        self.site = site
        self.day = 0
        self.keys = {
            "group_by": "pump",
            "train": {"window": {"partition": "day", "last": 4, "skip": 1}},
            "output": {"rescore": "new"},
            "alerts": {"outlier_rate": 0.1},
        }

    def add_day(self, change=None):
        self.day += 1
        steps, pumps = np.divmod(np.arange(100 * N_PUMPS), N_PUMPS)
        times = np.datetime64("2026-03-01", "s") + (self.day * 1440 + steps).astype("m8[m]")
        rows = table(gaussian(len(steps), seed=self.day), pump=pumps, ts=times).to_pandas()
        if change:
            change(rows, rows["pump"] == 7)
        self.site.write(
            table(rows[[*"xyz"]], pump=rows["pump"], ts=rows["ts"]), f"day={self.day}/a.parquet"
        )

    def night(self, change=None):
        self.add_day(change)
        self.summary = self.site.run(**self.keys)
        return [(alert["kind"], alert["group"]) for alert in self.summary["alerts"]]


@pytest.fixture
def fleet(site):
    fleet = Fleet(site)
    for _ in range(4):
        fleet.add_day()
    return fleet


def hot(rows, pump):
    rows.loc[pump, "y"] += 50


def dead(rows, pump):
    rows.loc[pump, "x"] = np.nan


def frozen(rows, pump):
    rows.loc[pump, "x"] = 10.0


def silent(rows, pump):
    rows.drop(rows.index[pump], inplace=True)


@pytest.mark.parametrize("timed", [False, True])
def test_a_lasting_fault_names_its_pump_each_night_until_it_is_accepted(fleet, timed):
    fleet.keys["time"] = "ts" if timed else None
    assert fleet.night() == []
    for _ in range(7):
        assert fleet.night(hot) == [("outlier_rate", "7")]
        assert fleet.summary["files"]["scored"] == 1 and fleet.summary["files"]["read_for_fit"] == 1
    message = alert_text(fleet.summary["alerts"][0])
    assert message.startswith("pump 7: 100.00% of the rows in day=12") and "y too high" in message
    assert ("from 2026-03-13 00:00:00 to 01:39:00" in message) == timed

    job = str(fleet.site.job_file(**fleet.keys))
    assert CliRunner().invoke(app, ["accept", job, "nothing"]).exit_code == 2
    assert CliRunner().invoke(app, ["accept", job]).stdout.count("Accepted.") == 7
    assert fleet.night(hot) == [] or timed  # its average takes some rows to come down
    assert fleet.night(hot) == []


@pytest.mark.parametrize(
    ("change", "kind"), [(dead, "dead_sensor"), (frozen, "frozen_sensor"), (silent, "silent_group")]
)
def test_a_sensor_alerts_and_faults_in_the_others_are_still_found(fleet, change, kind):
    fleet.night()
    assert (kind, "7") in fleet.night(change)
    assert alert_text(fleet.summary["alerts"][-1]).startswith("pump 7: ")
    if change is not silent:
        found = fleet.night(lambda *rows: (change(*rows), hot(*rows)))
        assert found == [("outlier_rate", "7"), (kind, "7")]


@pytest.mark.parametrize("sensors", [True, False])
def test_runs_go_on_when_a_dead_sensor_fills_the_window_and_is_repaired(fleet, sensors):
    def all_dead(rows, _):
        rows["x"] = np.nan

    fleet.keys["alerts"]["sensors"] = sensors
    fleet.night()
    for _ in range(6):
        assert len(fleet.night(all_dead)) == N_PUMPS * sensors
    assert fleet.night() == []
    assert fleet.night(hot) == [("outlier_rate", "7")]


def test_the_baselines_own_days_raise_no_alert(site):
    fleet = Fleet(site)
    fleet.add_day(frozen)
    for _ in range(3):
        fleet.add_day()
    assert fleet.night() == []


def test_one_incident_is_one_event_and_one_alert(fleet):
    def incident(rows, pump):
        rows.loc[rows.index[pump][20:42], "z"] -= 9

    fleet.keys |= {"time": "ts", "alerts": {"event_rows": 20}}
    fleet.night()
    assert fleet.night(incident) == [("event", "7")]
    message = alert_text(fleet.summary["alerts"][0])
    assert message.startswith("pump 7, from 2026-03-07 00:") and "z too low" in message
    fleet.night()
    assert 4 * 4000 - 70 < fleet.summary["rows"]["fitted"] <= 4 * 4000 - 22


def test_silence_alerts_until_new_input_comes(fleet):
    fleet.keys["alerts"] = {"silence": "26h"}
    for path in fleet.site.input.rglob("*.parquet"):
        os.utime(path, (time.time() - 30 * 3600,) * 2)
    for _ in range(2):
        assert [each["kind"] for each in fleet.site.run(**fleet.keys)["alerts"]] == ["silence"]
    assert fleet.night() == []


def test_a_missed_night_does_not_swallow_a_fault(fleet):
    fleet.night()
    fleet.add_day(hot)
    assert fleet.night(hot) == [("outlier_rate", "7")] * 2


def test_an_accepted_change_leaves_the_baseline_as_sensitive_as_it_was(fleet):
    def hotter(rows, pump):
        rows.loc[pump, "y"] += 60

    fleet.night()
    fleet.night(hot)
    CliRunner().invoke(app, ["accept", str(fleet.site.job_file(**fleet.keys))])
    assert fleet.night(hot) == []
    for _ in range(6):
        assert fleet.night(hotter) == [("outlier_rate", "7")]


def test_a_silent_pump_is_remembered_until_that_is_accepted(fleet):
    fleet.night()
    for _ in range(6):
        assert fleet.night(silent) == [("silent_group", "7")]
    assert fleet.night(hot) == [("outlier_rate", "7")]
    fleet.night(silent)
    CliRunner().invoke(app, ["accept", str(fleet.site.job_file(**fleet.keys))])
    assert fleet.night(silent) == []


def test_empty_days_alert_and_the_baseline_outlasts_them(fleet):
    fleet.night()
    for _ in range(6):
        assert len(fleet.night(lambda rows, _: rows.drop(rows.index, inplace=True))) == N_PUMPS
    assert fleet.night(hot) == [("outlier_rate", "7")]


def test_a_dead_context_alerts(fleet):
    fleet.keys |= {"features": ["y", "z"], "context": "x"}
    fleet.night()
    assert fleet.night(dead) == [("dead_sensor", "7")]
