"""`run`, `fit` and `score`: as a flow where there is a Prefect server, and directly otherwise."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path

from mahalpipe.cli.display import warn
from mahalpipe.cli.progress import terminal_progress
from mahalpipe.job import Job
from mahalpipe.pipeline import stages
from mahalpipe.pipeline.plan import Mode
from mahalpipe.report.summary import RunSummary
lazy from mahalpipe.flows.jobs import run_from_terminal


def run_job(
    job: Job,
    mode: Mode,
    overrides: Sequence[str],
    *,
    force: bool,
    prefect: bool,
    quiet: bool,
    verbose: bool,
) -> tuple[RunSummary, bool]:
    """The summary, and whether it is for the terminal alone to deliver its alerts."""
    with terminal_progress(quiet) as progress:
        if not (prefect or _has_prefect_server()):
            return stages.execute(job, mode, force, progress), True
        if not verbose:  # the server gets the logs; the terminal gets the result
            os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
        path = str(Path(job.origin).absolute())
        if summary := run_from_terminal(mode, path, force, overrides, progress):
            return summary, False
        warn("Warning: Prefect could not start the flow, so this run is not recorded there.")
        return stages.execute(job, mode, force, progress), False


def _has_prefect_server() -> bool:
    """By the environment or the active profile. Asking Prefect itself would take a second."""
    if "PREFECT_API_URL" in os.environ:
        return bool(os.environ["PREFECT_API_URL"])
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect"))
    path = Path(os.environ.get("PREFECT_PROFILES_PATH", home / "profiles.toml"))
    try:
        settings = tomllib.loads(path.expanduser().read_text())
        active = os.environ.get("PREFECT_PROFILE") or settings["active"]
        return bool(settings["profiles"][active]["PREFECT_API_URL"])
    except OSError, ValueError, LookupError, RuntimeError:
        return False
