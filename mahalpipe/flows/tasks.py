"""The four stages as Prefect tasks, for `run_job` and for flows of your own.

Called apart, each holds the output's lock while it runs, and `publish` refuses if another run has
changed the output since `plan`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from mahalpipe.api import Model
from mahalpipe.engine import Progress
from mahalpipe.errors import InputChangedError, UserError
from mahalpipe.flows.announcing import announce
from mahalpipe.flows.progress import PrefectProgress
from mahalpipe.job import Job, load_job
from mahalpipe.job.loading import JobLike
from mahalpipe.job.schema import DEFAULT_RETRIES
from mahalpipe.pipeline import stages
from mahalpipe.pipeline.failures import explained
from mahalpipe.pipeline.plan import Mode, RunPlan
from mahalpipe.pipeline.publish import Staged
from mahalpipe.pipeline.stages import Workspace
from mahalpipe.report.summary import RunSummary

RETRY_SECONDS: list[float] = [2, 10, 60]

_shared: ContextVar[Workspace | None] = ContextVar("workspace", default=None)


@contextmanager
def one_workspace(job: Job, terminal: Progress | None = None) -> Iterator[Workspace]:
    """Within this block the stages share an engine, and the lock is never let go."""
    if workspace := _shared.get():
        with explained(job):
            yield workspace
        return
    with stages.workspace_for(job, PrefectProgress(terminal or Progress())) as workspace:
        token = _shared.set(workspace)
        try:
            yield workspace
        finally:
            _shared.reset(token)


def _is_transient(_task: Any, _run: Any, state: Any) -> bool:
    return not isinstance(state.result(raise_on_failure=False), UserError | InputChangedError)


_stage = task(
    retries=DEFAULT_RETRIES,
    retry_delay_seconds=RETRY_SECONDS,
    retry_condition_fn=_is_transient,
    cache_policy=NO_CACHE,
    persist_result=False,
)


@_stage
def plan(
    job: JobLike, force: bool = False, overrides: Sequence[str] = (), mode: Mode = "run"
) -> RunPlan:
    """List the files, read their footers, and decide what the run must do."""
    loaded = job if isinstance(job, Job) and not overrides else load_job(job, overrides)
    with one_workspace(loaded) as workspace:
        return stages.plan(loaded, mode, force, workspace)


@_stage
def fit(plan: RunPlan) -> Model:
    """The plan's model, fitted unless it is saved or up to date."""
    with one_workspace(plan.job) as workspace:
        return Model(stages.fit(plan, workspace))


@_stage
def score(plan: RunPlan, model: Model) -> Staged:
    """Score what the output lacks. Nothing shows in the output until `publish`."""
    with one_workspace(plan.job) as workspace:
        return stages.score(plan, model.fitted, workspace)


@_stage
def publish(plan: RunPlan, model: Model, staged: Staged | None = None) -> RunSummary:
    """Commit the model, and any staged scores with their summary and report, and send the
    alerts."""
    with one_workspace(plan.job) as workspace:
        summary = stages.publish(plan, model.fitted, staged, workspace)
    announce(plan.job, summary)
    return summary
