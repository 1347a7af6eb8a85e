"""Telling Prefect what a run found. None of it can fail the run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prefect import get_client, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.events import Event
from prefect.runtime import flow_run

from mahalpipe.job import Job
from mahalpipe.pipeline import stages
from mahalpipe.report import text
from mahalpipe.report.summary import RunSummary

ALERT_EVENT = "mahalpipe.alert"
_ALERTS_PER_EVENT = 100


@contextmanager
def bookkeeping(purpose: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(Exception):
            get_run_logger().warning("Prefect could not %s (%s).", purpose, type(error).__name__)


def announce(job: Job, summary: RunSummary) -> None:
    with bookkeeping("take the alerts, which the next run will send again"):
        _send_alerts(job, summary)
    with bookkeeping("record the summary"):
        _record(job, summary)


def _send_alerts(job: Job, summary: RunSummary) -> None:
    """By a request that the server answers: `emit_event` gives no sign of failure."""
    alerts = summary["alerts"]
    resource = {
        "prefect.resource.id": f"mahalpipe.job.{job.name}",
        "prefect.resource.name": job.name,
    }
    run = {
        "prefect.resource.id": f"prefect.flow-run.{flow_run.id}",
        "prefect.resource.role": "flow-run",
    }
    for start in range(0, len(alerts), _ALERTS_PER_EVENT):
        part = alerts[start : start + _ALERTS_PER_EVENT]
        event = Event.model_validate(
            {
                "event": ALERT_EVENT,
                "resource": resource,
                "related": [run] if flow_run.id else [],
                "payload": {
                    "count": len(alerts),
                    "alerts": part,
                    "messages": list(map(text.alert_text, part)),
                    "output": summary["output"],
                },
            }
        )
        with get_client(sync_client=True) as client:
            client.request(
                "POST", "/events", json=[event.model_dump(mode="json")]
            ).raise_for_status()
    stages.delivered(job, summary)


def _record(job: Job, summary: RunSummary) -> None:
    logger = get_run_logger()
    slug = re.sub(r"[^a-z0-9]+", "-", job.name.lower()).strip("-")
    lines = [f"{name:<10}{value}" for name, value in text.summary_facts(summary)]
    notices = [f"Warning: {warning}" for warning in summary["warnings"]]
    notices += [f"Alert: {text.alert_text(alert)}" for alert in summary["alerts"][-100:]]
    logger.info("%s", "\n".join(lines))
    for notice in notices:
        logger.warning("%s", notice)
    # As an indented block, so that no name from the data is read as Markdown.
    block = "\n".join(f"    {line}" for line in "\n".join(lines + notices).splitlines())
    create_markdown_artifact(
        f"### Summary\n\n{block}\n", f"mahalpipe-{slug or 'job'}"[:100], "Summary"
    )
