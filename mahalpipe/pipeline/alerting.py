"""The alerts of an output: listing them, accepting them, and what they keep out of a baseline."""

from collections.abc import Sequence
from pathlib import Path

from mahalpipe.errors import DataError, JobError, listed
from mahalpipe.job import Job, load_job
from mahalpipe.job.loading import JobLike
from mahalpipe.output import alerts
from mahalpipe.output.folder import OutputFolder
from mahalpipe.pipeline.failures import explained
from mahalpipe.sources.selection import Held
from mahalpipe.storage import is_url

_ABOUT_ROWS = ("outlier_rate", "event", "dead_sensor", "frozen_sensor")


def listed_alerts(location: str) -> list[alerts.Alert]:
    """Newest first. `location` is an output folder or a job file."""
    if not is_url(location) and Path(location).is_file():
        job = load_job(location)
        folder = OutputFolder(job.output.path or "", job.output_storage_options)
    else:
        folder = OutputFolder(location.rstrip("/"), None)
    found = alerts.recorded(folder)
    if not (found or folder.store.stat(folder.at("model.json"))):
        raise DataError(f"{folder.path} is no output of mahalpipe. Check the path, or run the job.")
    accepted = set(alerts.accepted(folder))
    return [alert | {"accepted": alert["id"] in accepted} for alert in reversed(found)]


def accept(job: JobLike, ids: Sequence[str] = ()) -> list[alerts.Alert]:
    """Say that what these alerts found, or all that has alerted, is the new normal.

    The next run lets those rows into a rolling baseline. Gives the alerts that were waiting.
    """
    loaded = load_job(job)
    folder = OutputFolder(loaded.output.path or "", loaded.output_storage_options)
    with explained(loaded), folder.claimed():
        folder.finish_commit()
        known = {alert["id"]: alert for alert in alerts.recorded(folder)}
        if unknown := [each for each in ids if each not in known]:
            raise JobError(f"{folder.path} has no alert {listed(unknown)}. See `mahalpipe alerts`.")
        if not folder.store.stat(folder.at("model.json")):
            raise JobError(f"{folder.path} has no results yet. Run the job first.")
        earlier = set(alerts.accepted(folder))
        waiting = [each for each in ids or known if each not in earlier]
        alerts.mark_accepted(folder, waiting)
    return [known[each] | {"accepted": True} for each in waiting]


def is_rolling(job: Job) -> bool:
    """Whether its baseline moves on by itself, and so could take in what has alerted."""
    return bool(job.alerts and job.train and job.train.window)


def quarantine(folder: OutputFolder) -> dict[str, list[Held]]:
    """By partition: the rows that have alerted, and have not been accepted."""
    accepted = set(alerts.accepted(folder))
    held: dict[str, list[Held]] = {}
    for alert in alerts.recorded(folder):
        if (
            alert["kind"] in _ABOUT_ROWS
            and alert["id"] not in accepted
            and "by_groups" not in alert
        ):
            rows = Held(alert["group"], alert.get("span"))
            held.setdefault(alert["partition"], []).append(rows)
    return held
