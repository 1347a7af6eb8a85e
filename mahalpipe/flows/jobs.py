"""The flows that run a job, with retries for transient failures."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from prefect import Flow, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.events import emit_event
from prefect.utilities.annotations import opaque

from mahalpipe.engine import Progress
from mahalpipe.errors import InputChangedError
from mahalpipe.flows import tasks
from mahalpipe.job import Job, load_job
from mahalpipe.job.schema import DEFAULT_RETRIES
from mahalpipe.pipeline.plan import Mode
from mahalpipe.report import text
from mahalpipe.report.summary import RunSummary

ALERT_EVENT = "mahalpipe.alert"

_MAY_BE_SECRET = re.compile(r"storage_options|://\S*[@?]")
_terminal: ContextVar[Progress | None] = ContextVar("terminal", default=None)


class _DiscreetFlow(Flow[..., Any]):
    """A flow whose overrides are recorded on the server without any that may hold a secret."""

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        recorded = super().serialize_parameters(parameters)
        overrides = recorded.get("overrides") or []
        recorded["overrides"] = [
            "(an override that may hold a secret)" if _MAY_BE_SECRET.search(str(each)) else each
            for each in (overrides if isinstance(overrides, list) else [overrides])
        ]
        return recorded


def _flow(name: str) -> Callable[[Callable[..., Any]], Any]:
    return lambda function: _DiscreetFlow(function, name=name, persist_result=False)


@_flow("mahalpipe-run")
def run_job(job: str | Path, force: bool = False, overrides: Sequence[str] = ()) -> RunSummary:
    """Fit, then score. Skips whatever is up to date."""
    return _execute(load_job(job, overrides), "run", force)


@_flow("mahalpipe-fit")
def fit_job(job: str | Path, force: bool = False, overrides: Sequence[str] = ()) -> RunSummary:
    """Fit the model and save it."""
    return _execute(load_job(job, overrides), "fit", force)


@_flow("mahalpipe-score")
def score_job(job: str | Path, force: bool = False, overrides: Sequence[str] = ()) -> RunSummary:
    """Score every row with the saved model."""
    return _execute(load_job(job, overrides), "score", force)


FLOWS = {"run": run_job, "fit": fit_job, "score": score_job}


@contextmanager
def shown_by(terminal: Progress) -> Iterator[None]:
    """Flows that run in this block also show their progress there."""
    token = _terminal.set(terminal)
    try:
        yield
    finally:
        _terminal.reset(token)


def _execute(job: Job, mode: Mode, force: bool) -> RunSummary:
    retries = job.schedule.retries if job.schedule else DEFAULT_RETRIES
    for retries_left in range(retries, -1, -1):
        try:
            summary = _run_stages(job, mode, force, retries)
            break
        except InputChangedError as error:  # no task can mend this: the plan itself is out of date
            if not retries_left:
                raise
            get_run_logger().warning("Planning again: %s", error)
    _announce(job, summary)
    return summary


def _run_stages(job: Job, mode: Mode, force: bool, retries: int) -> RunSummary:
    def run(stage: Any, *arguments: Any, **keywords: Any) -> Any:
        options = {"retries": retries, "retry_delay_seconds": tasks.RETRY_SECONDS}
        # Otherwise Prefect would search every unit of the plan for futures.
        return stage.with_options(**options)(*map(opaque, arguments), **keywords)

    with tasks.one_workspace(job, _terminal.get()):
        plan = run(tasks.plan, job, force, mode=mode)
        model = run(tasks.fit, plan)
        staged = run(tasks.score, plan, model) if plan.input else None
        return run(tasks.publish, plan, model, staged)


def _announce(job: Job, summary: RunSummary) -> None:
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
    if summary["alerts"]:
        emit_event(
            ALERT_EVENT,
            {"prefect.resource.id": f"mahalpipe.job.{job.name}", "prefect.resource.name": job.name},
            payload={
                "count": len(summary["alerts"]),
                "alerts": summary["alerts"][-100:],
                "output": summary["output"],
            },
        )
