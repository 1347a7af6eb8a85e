"""The stages of a run as Prefect tasks: one per pass, with retries for transient failures."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger, task
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.cache_policies import NO_CACHE
from prefect.events import emit_event

from mahalpipe.engine.progress import LoggedProgress, Progress
from mahalpipe.errors import InputChangedError, UserError
from mahalpipe.job import Job, load_job
from mahalpipe.job.schema import DEFAULT_RETRIES
from mahalpipe.pipeline.stages import Mode, execute
from mahalpipe.report import text
from mahalpipe.report.summary import Summary

ALERT_EVENT = "mahalpipe.alert"
RETRY_SECONDS: list[float] = [2, 10, 60]

# The CLI's job, whose overrides may hold secrets and so must not travel as parameters.
_loaded: ContextVar[tuple[Job, Progress] | None] = ContextVar("loaded", default=None)


@flow(name="mahalpipe-run", persist_result=False)
def run_job(job: str | Path, force: bool = False) -> Summary:
    """Fit, then score. Skips whatever is up to date."""
    return _execute(job, "run", force)


@flow(name="mahalpipe-fit", persist_result=False)
def fit_job(job: str | Path, force: bool = False) -> Summary:
    """Fit the model and save it."""
    return _execute(job, "fit", force)


@flow(name="mahalpipe-score", persist_result=False)
def score_job(job: str | Path, force: bool = False) -> Summary:
    """Score every row with the saved model."""
    return _execute(job, "score", force)


def run_loaded(job: Job, mode: Mode, force: bool, progress: Progress) -> Summary:
    token = _loaded.set((job, progress))
    try:
        chosen = {"run": run_job, "fit": fit_job, "score": score_job}[mode]
        return chosen(str(Path(job.origin).absolute()), force)
    finally:
        _loaded.reset(token)


def _execute(path: str | Path, mode: Mode, force: bool) -> Summary:
    job, terminal = _loaded.get() or (load_job(path), Progress())
    retries = job.schedule.retries if job.schedule else DEFAULT_RETRIES
    for retries_left in range(retries, -1, -1):
        try:
            summary = execute(job, mode, force, _Progress(terminal), partial(_as_task, retries))
            break
        except InputChangedError as error:  # no task can mend this: the plan itself is out of date
            if not retries_left:
                raise
            get_run_logger().warning("Planning again: %s", error)
    _announce(job, summary)
    return summary


def _as_task(retries: int, name: str, stage: Callable[[], Any]) -> Any:
    @task(
        name=name,
        retries=retries,
        retry_delay_seconds=RETRY_SECONDS,
        retry_condition_fn=_is_transient,
        cache_policy=NO_CACHE,
        persist_result=False,
    )
    def run_stage() -> Any:
        return stage()

    return run_stage()


def _is_transient(_task: Any, _run: Any, state: Any) -> bool:
    return not isinstance(state.result(raise_on_failure=False), UserError | InputChangedError)


def _announce(job: Job, summary: Summary) -> None:
    logger, slug = get_run_logger(), re.sub(r"[^a-z0-9]+", "-", job.name.lower()).strip("-")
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


class _Progress(LoggedProgress):
    """To the run's log and a progress artifact per pass, and to the terminal if there is one."""

    def __init__(self, terminal: Progress) -> None:
        super().__init__(lambda line: get_run_logger().info("%s", line), 5, 0)
        self._terminal = terminal

    def start(self, title: str, total_rows: int) -> None:
        self._artifact: Any = create_progress_artifact(0.0, description=title)
        super().start(title, total_rows)
        self._terminal.start(title, total_rows)

    def advance(self, rows: int) -> None:
        super().advance(rows)
        self._terminal.advance(rows)

    def finish(self) -> None:
        super().finish()
        self._terminal.finish()

    def report(self, text: str) -> None:
        super().report(text)
        update_progress_artifact(
            self._artifact, 100.0 * self.done / self.total if self.total else 100.0
        )
