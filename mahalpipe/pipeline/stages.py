"""The four stages of a run. Each takes the results of those before it, and may be called again
after a failure."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module

from mahalpipe.engine import Engine, Progress
from mahalpipe.fitting.models import fit_model
from mahalpipe.job import Job
from mahalpipe.model.fitted import FittedModel
from mahalpipe.output import alerts
from mahalpipe.output.folder import COMMIT, SUCCESS, OutputFolder
from mahalpipe.pipeline.alerting import is_rolling
from mahalpipe.pipeline.failures import explained
from mahalpipe.pipeline.plan import Mode, RunPlan, make_plan, output_folder
from mahalpipe.pipeline.publish import Staged, publish_run
from mahalpipe.report.summary import RunSummary
from mahalpipe.sources.bad_files import without_bad_files
from mahalpipe.storage import is_url


@dataclass(frozen=True, repr=False)
class Workspace:
    """What the stages of a run share: a started engine, and the output folder under its lock."""

    engine: Engine
    folder: OutputFolder
    bad_files: dict[str, str] = field(default_factory=dict)  # found by the passes so far


@contextmanager
def workspace_for(job: Job, progress: Progress | None = None) -> Iterator[Workspace]:
    with explained(job), Engine(job.engine, progress) as engine:
        if is_url(job.output.path or ""):
            threading.Thread(target=_warm_up, args=(job,)).start()
        folder = output_folder(job)
        with folder.claimed():
            yield Workspace(engine, folder)


def _warm_up(job: Job) -> None:
    """Loads what later stages need, while the first requests are under way."""
    import_module("mahalpipe.engine.local")
    if job.output.report:
        import_module("mahalpipe.report.page").prepare()


def plan(job: Job, mode: Mode, force: bool, workspace: Workspace) -> RunPlan:
    return make_plan(
        job, mode, force, workspace.folder, workspace.engine, bad_files=workspace.bad_files
    )


def fit(plan: RunPlan, workspace: Workspace) -> FittedModel:
    """The plan's model, fitted unless it is saved or up to date."""
    if plan.model:
        return plan.model
    assert plan.fit is not None
    folder = workspace.folder
    baselines = folder.cache("baseline") if is_rolling(plan.job) else None
    model = fit_model(
        plan.fit, workspace.engine, folder.cache("moments", not plan.force, listed=True), baselines
    )
    return replace(model, provenance=replace(model.provenance, fit_key=plan.fit_key))


def score(plan: RunPlan, model: FittedModel, workspace: Workspace) -> Staged:
    """Score what the output lacks into its staging folder."""
    due = plan.due_from(model)
    manifest = plan.contents.manifest
    folder = workspace.folder
    up_to_date = (
        model is plan.model
        and manifest.result_key == due.result_key
        and all(entry.key in due.reconciled.published for entry in manifest.entries)
        and not (plan.skipped or plan.contents.reread)
        and all(stat and stat.size for stat in folder.stats(*manifest.files, COMMIT))
        and folder.store.stat(folder.at(SUCCESS)) is not None
        and folder.summary() is not None
    )
    if up_to_date:
        return Staged(due, None)
    demand = plan.scoring_demand(due)
    outcome = due.scoring.run(workspace.engine, folder, due.reconciled, plan.force, demand)
    if model.spec.time:
        redone = [unit.entry for unit in outcome.units if unit.files_read]
        due = replace(due, reconciled=due.reconciled.with_redone(redone))
    return Staged(due, outcome)


def publish(
    plan: RunPlan, model: FittedModel, staged: Staged | None, workspace: Workspace
) -> RunSummary:
    """Commit the model, and any staged scores with their summary and report."""
    return publish_run(plan, model, staged, workspace.folder)


def execute(
    job: Job, mode: Mode = "run", force: bool = False, progress: Progress | None = None
) -> RunSummary:
    """The summary's alerts stay in the outbox until the caller reports them `delivered`."""

    def attempt() -> RunSummary:
        planned = plan(job, mode, force, workspace)
        model = fit(planned, workspace)
        staged = score(planned, model, workspace) if planned.input else None
        return publish(planned, model, staged, workspace)

    with workspace_for(job, progress) as workspace:
        return without_bad_files(attempt, workspace.bad_files)


def delivered(job: Job, summary: RunSummary) -> None:
    folder = OutputFolder.of(job)
    alerts.mark_delivered(folder, summary["alerts"])
