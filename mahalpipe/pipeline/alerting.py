"""The alerts of an output: listing them, accepting them, and what they keep out of a baseline."""

from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from mahalpipe.errors import DataError, JobError, listed
from mahalpipe.fitting.baseline import Exclusions
from mahalpipe.formats.files.partitions import partition_order, period_of
from mahalpipe.job import Job, load_job
from mahalpipe.job.loading import JobLike
from mahalpipe.output import alerts
from mahalpipe.output.folder import OutputFolder
from mahalpipe.pipeline.failures import explained
from mahalpipe.sources.selection import Held
from mahalpipe.storage import is_url

_ABOUT_ROWS = ("outlier_rate", "event", "dead_sensor", "frozen_sensor", "silent_group")


def listed_alerts(location: str) -> list[alerts.Alert]:
    """Newest first. `location` is an output folder or a job file."""
    if not is_url(location) and Path(location).is_file():
        job = load_job(location)
        folder = OutputFolder.of(job)
    else:
        folder = OutputFolder(location.rstrip("/"), None)
    found = alerts.recorded(folder)
    if not (found or folder.store.stat(folder.at("model.json"))):
        raise DataError(f"{folder.path} is no output of mahalpipe. Check the path, or run the job.")
    accepted = _accepted_ids(folder)
    return [alert | {"accepted": alert["id"] in accepted} for alert in reversed(found)]


def accept(job: JobLike, ids: Sequence[str] = ()) -> list[alerts.Alert]:
    """Say that what these alerts found, or all that has alerted, is the new normal.

    The next run lets those rows into a rolling baseline. Gives the alerts that were waiting.
    """
    loaded = load_job(job)
    folder = OutputFolder.of(loaded)
    with explained(loaded), folder.claimed():
        folder.finish_commit()
        known = {alert["id"]: alert for alert in alerts.recorded(folder)}
        if unknown := [each for each in ids if each not in known]:
            raise JobError(f"{folder.path} has no alert {listed(unknown)}. See `mahalpipe alerts`.")
        if not folder.store.stat(folder.at("model.json")):
            raise JobError(f"{folder.path} has no results yet. Run the job first.")
        earlier = _accepted_ids(folder)
        waiting = [known[each] for each in ids or known if each not in earlier]
        periods = {period_of(entry.partition) for entry in folder.contents().manifest.entries}
        alerts.mark_accepted(folder, _with_starts(waiting, sorted(periods, key=partition_order)))
    return [each | {"accepted": True} for each in waiting]


def _accepted_ids(folder: OutputFolder) -> set[str]:
    return {alert["id"] for alert in alerts.accepted(folder)}


def _is_change(alert: alerts.Alert) -> bool:
    """Whether it found its group changed throughout a partition, or at its end."""
    if alert["kind"] == "outlier_rate":
        return alert["outlier_rate"] > 0.5 and "by_groups" not in alert
    return alert["kind"] in _ABOUT_ROWS and alert.get("open", True)


def _with_starts(accepted: list[alerts.Alert], periods: list[str]) -> Iterator[alerts.Alert]:
    """Where a change goes on in the newest period, its alerts say where the new baseline starts."""
    changed: dict[tuple[str | None, str], set[str]] = {}
    for alert in filter(_is_change, accepted):
        changed.setdefault((alert["group"], alert["kind"]), set()).add(
            period_of(alert["partition"])
        )
    for alert in accepted:
        own = changed.get((alert["group"], alert["kind"]), set())
        streak = list(takewhile(own.__contains__, reversed(periods)))
        # The period in which the change came has rows of both kinds.
        yield alert | {"new_from": streak[-2:][0]} if streak else alert


def is_rolling(job: Job) -> bool:
    """Whether its baseline moves on by itself, and so could take in what has alerted."""
    return bool(job.alerts and job.train and job.train.window)


def exclusions(
    folder: OutputFolder, window: Collection[str], unjudged: Collection[str]
) -> Exclusions:
    """What stays out of a baseline of the partitions in `window`."""
    accepted = alerts.accepted(folder)
    ids = {alert["id"] for alert in accepted}
    waiting: dict[str, list[Held]] = {}
    for alert in alerts.recorded(folder):
        if alert["kind"] in _ABOUT_ROWS and alert["id"] not in ids and "by_groups" not in alert:
            waiting.setdefault(alert["partition"], []).append(
                Held(alert["group"], alert.get("span"))
            )
    held = {
        name: [h for key in dict.fromkeys([name, period_of(name)]) for h in waiting.get(key, ())]
        for name in window
    }
    held_groups = frozenset(each.group for own in held.values() for each in own)
    if 2 * len(unjudged) > len(window):
        held_groups |= {None}

    orders = {name: partition_order(period_of(name)) for name in window}
    newest = max(orders.values(), default=[])
    starts = {
        alert["group"]: alert["new_from"]
        for alert in accepted
        if "new_from" in alert and partition_order(alert["new_from"]) <= newest
    }
    for name in window:
        held[name] += [
            Held(g) for g, start in starts.items() if orders[name] < partition_order(start)
        ]
        if name in unjudged:
            held[name] = [Held(None)]
    return Exclusions({name: own for name, own in held.items() if own}, held_groups, starts)
