"""`mahalpipe serve`: a deployment per job, run on its schedule by this process."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from prefect import get_client, serve
from prefect.client.schemas.filters import DeploymentFilter, FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import (
    ConcurrencyLimitConfig,
    ConcurrencyLimitStrategy,
    StateType,
)
from prefect.schedules import Cron
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect.states import Crashed
from prefect.types.entrypoint import EntrypointType

from mahalpipe.errors import JobError
from mahalpipe.flows.jobs import run_job
from mahalpipe.flows.server import local_server
from mahalpipe.job import Job, load_job


def serve_jobs(paths: Sequence[str], say: Callable[[str], None]) -> None:
    """Returns when it is interrupted."""
    jobs = [load_job(path) for path in paths]
    names = [job.name for job in jobs]
    outputs = [str(job.output.path) for job in jobs]
    for key, values in {"name": names, "output": outputs}.items():
        if shared := [value for value, times in Counter(values).items() if times > 1]:
            raise JobError(
                f"Two of the jobs have the {key} {shared[0]}. Give each its own `{key}`."
            )
    deployments = [deployment_for(job) for job in jobs]

    with ExitStack() as stack:
        settings = get_current_settings()
        address = settings.ui_url
        # Schedules fire only on a real server, never on Prefect's temporary one.
        if not settings.api.url:
            say("Starting a Prefect server...")
            address = stack.enter_context(local_server())
            os.environ["PREFECT_API_URL"] = f"{address}/api"
            stack.callback(os.environ.pop, "PREFECT_API_URL")
            stack.enter_context(temporary_settings({PREFECT_API_URL: f"{address}/api"}))
        for job in jobs:
            when = job.schedule and f"{job.schedule.cron} ({job.schedule.timezone})"
            say(f"Serving {job.name}: {when or 'no `schedule`, so start it from the UI'}")
        say(f"Prefect UI: {address}")
        _close_abandoned_runs(names)
        serve(*deployments, print_starting_message=False)


def _close_abandoned_runs(names: list[str]) -> None:
    """A run that died with the last `serve` would keep its deployment's one slot for minutes.
    Should it still be alive, it has the output's lock."""
    unfinished = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(
            flow_filter=FlowFilter.model_validate({"name": {"any_": [run_job.name]}}),
            deployment_filter=DeploymentFilter.model_validate({"name": {"any_": names}}),
            flow_run_filter=FlowRunFilter.model_validate({"state": {"type": {"any_": unfinished}}}),
        ):
            if not run.work_pool_name:
                crashed: Any = Crashed(message="`mahalpipe serve` stopped during this run.")
                client.set_flow_run_state(run.id, crashed, force=True)


def deployment_for(job: Job) -> Any:
    try:
        return run_job.to_deployment(
            job.name,
            schedule=Cron(job.schedule.cron, timezone=job.schedule.timezone)
            if job.schedule
            else None,
            parameters={"job": str(Path(job.origin).absolute())},
            # A tick that finds the last run still going is dropped: the next scores what is new.
            concurrency_limit=ConcurrencyLimitConfig(
                limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
            ),
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
    except ValueError as error:
        raise JobError(
            f"{job.origin}: Prefect refuses its `name` or `schedule.cron`: {error}"
        ) from None
