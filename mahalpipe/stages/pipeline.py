"""The stages of a run, in the one order that the CLI, the Python API and the flows all follow."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

from mahalpipe.engine import Engine, Progress
from mahalpipe.errors import MahalpipeError, RunError
from mahalpipe.job import Job
from mahalpipe.stages.publishing import Publisher
from mahalpipe.stages.run import Run
from mahalpipe.stages.summary import Summary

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


@contextmanager
def explained(job: Job) -> Iterator[None]:
    """Any failure becomes one of ours, with no secret in its message."""
    try:
        yield
    except Exception as error:
        ours = isinstance(error, MahalpipeError)
        message = original = str(error) if ours else f"{type(error).__name__}: {error}"
        options = [
            job.input.storage_options,
            job.training.storage_options,
            job.output.storage_options,
        ]
        for secret in (text for each in options for text in _secrets(each or {})):
            message = message.replace(secret, "***")
        if message != original:
            raise (type(error) if ours else RunError)(message) from None
        if ours:
            raise
        raise RunError(
            f"The run failed ({message}). Finished work is kept: remove the cause and run it again."
        ) from error


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif len(str(value)) > 5 and any(
            word in key.lower() for word in ("key", "secret", "token", "pass")
        ):
            yield str(value)
