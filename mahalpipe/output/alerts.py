"""Alerts as records: all of them in alerts.jsonl, and in an outbox until someone has been told."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from mahalpipe.encoding import digest, plain
from mahalpipe.output.folder import OutputFolder

Alert = dict[str, Any]
ALERTS = "alerts.jsonl"
ACCEPTED = "accepted.jsonl"
_OUTBOX = "_state/outbox"


def new_alert(
    kind: str, about: object, partition: str = "", group: str | None = None, **figures: Any
) -> Alert:
    """`about` is the data that gave rise to it, so that the same finding keeps its id."""
    alert = {"id": digest(kind, partition, group, about)[:10], "kind": kind}
    raised = datetime.now(UTC).isoformat(timespec="seconds")
    return plain(alert | {"partition": partition, "group": group, **figures, "raised": raised})


def recorded(folder: OutputFolder) -> list[Alert]:
    """Oldest first."""
    return _parsed(folder.store.read(folder.at(ALERTS)))


def accepted(folder: OutputFolder) -> list[Alert]:
    """Oldest first. One with `new_from` says that its group's baseline starts at that period."""
    return _parsed(folder.store.read(folder.at(ACCEPTED)))


def mark_accepted(folder: OutputFolder, alerts: Iterable[Alert]) -> None:
    folder.store.write(folder.at(ACCEPTED), _lines([*accepted(folder), *alerts]))
    folder.store.flush([folder.at(ACCEPTED), folder.path])


def files_raising(folder: OutputFolder, alerts: Sequence[Alert]) -> dict[str, bytes]:
    """What a commit must write to raise these. One that is on record is only delivered again."""
    if not alerts:
        return {}
    earlier = folder.store.read(folder.at(ALERTS)) or b""
    known = {alert["id"] for alert in _parsed(earlier)}
    earlier += b"\n" * (earlier[-1:] not in (b"", b"\n"))
    return {
        ALERTS: earlier + _lines(alert for alert in alerts if alert["id"] not in known),
        f"{_OUTBOX}/{digest([alert['id'] for alert in alerts])}": _lines(alerts),
    }


def undelivered(folder: OutputFolder) -> list[Alert]:
    alerts = {alert["id"]: alert for batch in _outbox(folder).values() for alert in batch}
    return sorted(alerts.values(), key=lambda alert: alert["raised"])


def mark_delivered(folder: OutputFolder, alerts: Sequence[Alert]) -> None:
    """Needs no lock. If it fails, they are merely delivered again."""
    ids = {alert["id"] for alert in alerts}
    with suppress(Exception):
        for path, batch in _outbox(folder).items() if ids else ():
            if all(alert["id"] in ids for alert in batch):
                folder.store.delete(path)


def _outbox(folder: OutputFolder) -> dict[str, list[Alert]]:
    paths = (folder.at(f"{_OUTBOX}/{name}") for name in folder.store.names(folder.at(_OUTBOX)))
    return dict(folder.store.each(lambda path: (path, _parsed(folder.store.read(path))), paths))


def _lines(alerts: Iterable[Alert]) -> bytes:
    return "".join(json.dumps(alert) + "\n" for alert in alerts).encode()


def _parsed(data: bytes | None) -> list[Alert]:
    """A line that someone has spoilt is passed over, and stays in the file."""
    alerts = []
    for line in (data or b"").splitlines():
        with suppress(ValueError, TypeError):
            if {"id", "kind", "raised"} <= set(alert := json.loads(line)):
                alerts.append(alert)
    return alerts
