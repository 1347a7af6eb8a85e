"""The stages of a run, in the one order that the CLI, the Python API and the flows all follow."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from mahalpipe.engine import Engine, Progress
from mahalpipe.job import Job
from mahalpipe.pipeline.failures import explained
from mahalpipe.pipeline.publish import Publisher
from mahalpipe.pipeline.run import Run
from mahalpipe.report.summary import Summary

T = TypeVar("T")
Mode = Literal["run", "fit", "score"]
Step = Callable[[str, Callable[[], Any]], Any]


def _directly(_: str, stage: Callable[[], T]) -> T:
    return stage()


def execute(
    job: Job,
    mode: Mode = "run",
    force: bool = False,
    progress: Progress | None = None,
    step: Step = _directly,
) -> Summary:
    """`step` is handed each stage with its name. A stage that fails may be called again."""

    def stage(name: str, work: Callable[[], T]) -> T:
        return step(name, explained(job)(work))

    with explained(job), Engine(job.engine, progress) as engine:
        run = Run(job, engine, fitting=mode != "score", scoring=mode != "fit", force=force)
        stage("list", run.list_files)
        with run.folder.claimed():
            stage("plan", run.plan)
            if run.fitting:
                stage("fit", run.fit)
            if run.scoring:
                stage("score", run.score)
            return stage("publish", Publisher(run).publish)
