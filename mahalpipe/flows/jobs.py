"""The flows that run a job, with retries for transient failures."""

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from prefect import Flow, get_run_logger
from prefect.utilities.annotations import opaque

from mahalpipe.engine import Progress
from mahalpipe.errors import InputChangedError, MahalpipeError
from mahalpipe.flows import tasks
from mahalpipe.job import Job, load_job
from mahalpipe.job.schema import DEFAULT_RETRIES
from mahalpipe.pipeline.plan import Mode
from mahalpipe.report.summary import RunSummary
from mahalpipe.sources.bad_files import without_bad_files

_MAY_BE_SECRET = re.compile(r"storage_options|://\S*[@?]")


@dataclass
class _Terminal:
    """What the command line shares with the flow that it starts."""

    progress: Progress
    outcome: RunSummary | MahalpipeError | None = None


_terminal: ContextVar[_Terminal | None] = ContextVar("terminal", default=None)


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


def run_from_terminal(
    mode: Mode, job: str, force: bool, overrides: Sequence[str], progress: Progress
) -> RunSummary | None:
    """The run's own result or error, whatever Prefect makes of recording it. None if Prefect
    failed before the run had either."""
    terminal = _Terminal(progress)
    token = _terminal.set(terminal)
    try:
        FLOWS[mode](job, force, overrides)
    except MahalpipeError:
        raise
    except Exception:
        if isinstance(terminal.outcome, MahalpipeError):
            raise terminal.outcome from None
    finally:
        _terminal.reset(token)
    return cast(RunSummary | None, terminal.outcome)


def _execute(job: Job, mode: Mode, force: bool) -> RunSummary:
    terminal = _terminal.get() or _Terminal(Progress())
    try:
        terminal.outcome = summary = _replanning(job, mode, force, terminal.progress)
    except MahalpipeError as error:
        terminal.outcome = error
        raise
    return summary


def _replanning(job: Job, mode: Mode, force: bool, progress: Progress) -> RunSummary:
    retries = job.schedule.retries if job.schedule else DEFAULT_RETRIES
    for _ in range(retries):
        try:
            return _run_stages(job, mode, force, retries, progress)
        except InputChangedError as error:  # no task can mend this: the plan itself is out of date
            get_run_logger().warning("Planning again: %s", error)
    return _run_stages(job, mode, force, retries, progress)


def _run_stages(job: Job, mode: Mode, force: bool, retries: int, progress: Progress) -> RunSummary:
    def run(stage: Any, *arguments: Any, **keywords: Any) -> Any:
        options = {"retries": retries, "retry_delay_seconds": tasks.RETRY_SECONDS}
        # Otherwise Prefect would search every unit of the plan for futures.
        return stage.with_options(**options)(*map(opaque, arguments), **keywords)

    def attempt() -> RunSummary:
        plan = run(tasks.plan, job, force, mode=mode)
        model = run(tasks.fit, plan)
        staged = run(tasks.score, plan, model) if plan.input else None
        return run(tasks.publish, plan, model, staged)

    with tasks.one_workspace(job, progress) as workspace:
        return without_bad_files(attempt, workspace.bad_files)
