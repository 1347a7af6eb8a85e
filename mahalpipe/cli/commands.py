"""The commands. Each imports what it needs when it runs, so that the others start at once."""

import json
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from mahalpipe.cli import display
from mahalpipe.errors import MahalpipeError
from mahalpipe.version import VERSION
lazy from mahalpipe import api
lazy from mahalpipe.api import load
lazy from mahalpipe.cli.check import check_job
lazy from mahalpipe.cli.init import starter_job
lazy from mahalpipe.cli.running import run_job
lazy from mahalpipe.flows.serving import deployment_for, serve_jobs
lazy from mahalpipe.job import Job, load_job
lazy from mahalpipe.pipeline import alerting
lazy from mahalpipe.pipeline.alerting import listed_alerts
lazy from mahalpipe.pipeline.stages import delivered

app = typer.Typer(
    help="Mahalanobis distances, p-values and class labels for tables larger than memory.",
    epilog="Exit codes: 0 done, 1 the run failed, 2 wrong job or data, 3 done with alerts.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="A YAML job file.")]
ModelFile = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model.json or an output folder.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY.PATH=VALUE", help="Override a job key. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON on stdout.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Print only errors and alerts.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show tracebacks.")]
Force = Annotated[bool, typer.Option("--force", help="Redo everything.")]
Prefect = Annotated[
    bool, typer.Option("--prefect", help="Run as a Prefect flow, as when Prefect has a server set.")
]


def _show_version(asked: bool) -> None:
    if asked:
        display.say(f"mahalpipe {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@contextmanager
def _reported(verbose: bool) -> Iterator[None]:
    """One message and an exit code for any failure. SIGTERM unwinds as Ctrl-C does."""
    received = [signal.SIGINT]

    def interrupt(number: int, _: object) -> None:
        received[0] = signal.Signals(number)
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except Exception as error:
        if verbose:
            traceback.print_exc()
        ours = isinstance(error, MahalpipeError)
        display.warn(f"Error: {error}" if ours else f"Error: {type(error).__name__}: {error}")
        raise typer.Exit(error.exit_code if isinstance(error, MahalpipeError) else 1) from None
    except BaseException as error:  # Prefect delivers SIGTERM as an exception of its own
        display.warn("Stopped. Finished work is kept for the next run.")
        stopped_by = received[0] if isinstance(error, KeyboardInterrupt) else signal.SIGTERM
        raise typer.Exit(128 + stopped_by) from None
    finally:
        signal.signal(signal.SIGTERM, previous)


def _print(result: Any, as_json: bool, lines: Callable[[Any], Iterator[str]]) -> None:
    display.say(json.dumps(result, indent=1) if as_json else "\n".join(lines(result)))


def _add_pass_command(mode: Any, description: str) -> None:
    @app.command(mode, help=description)
    def command(
        job: JobFile,
        overrides: Overrides = None,
        as_json: Json = False,
        quiet: Quiet = False,
        verbose: Verbose = False,
        force: Force = False,
        prefect: Prefect = False,
    ) -> None:
        with _reported(verbose):
            loaded = load_job(job, overrides or ())
            summary, delivers = run_job(
                loaded,
                mode,
                overrides or [],
                force=force,
                prefect=prefect,
                quiet=quiet,
                verbose=verbose,
            )
        if as_json or not quiet:
            _print(summary, as_json, display.summary_lines)
        for line in display.notices(summary, quiet):
            display.warn(line)
        if delivers:
            delivered(loaded, summary)
        raise typer.Exit(3 if summary["alerts"] else 0)


_add_pass_command("run", "Fit, then score. Skips whatever is up to date.")
_add_pass_command("fit", "Fit the model and save it.")
_add_pass_command("score", "Score every row with the saved model.")


@app.command()
def init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder, glob or s3:// URL.")],
    overrides: Overrides = None,
    verbose: Verbose = False,
) -> None:
    """Print a commented starter job for this data."""
    with _reported(verbose):
        display.say(starter_job(data, overrides or ()).rstrip())


@app.command()
def check(
    job: JobFile, overrides: Overrides = None, as_json: Json = False, verbose: Verbose = False
) -> None:
    """Validate a job, and show what a run would do."""
    with _reported(verbose):
        loaded = load_job(job, overrides or ())
        if loaded.schedule:  # Prefect is the judge of a cron
            deployment_for(loaded)
        _print(check_job(loaded), as_json, display.check_lines)


@app.command()
def serve(
    jobs: Annotated[list[str], typer.Argument(metavar="JOB...", help="YAML job files.")],
    verbose: Verbose = False,
) -> None:
    """Run jobs on their schedules as Prefect deployments."""
    with _reported(verbose):
        serve_jobs(jobs, display.warn)


@app.command()
def alerts(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="An output folder, or its job.")],
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """List every alert that has been raised, newest first."""
    with _reported(verbose):
        _print(listed_alerts(output), as_json, display.alert_lines)


@app.command()
def accept(
    job: JobFile,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ALERT]...", help="Their ids. Default: all.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Say that what has alerted is the new normal, and may enter a rolling baseline."""
    with _reported(verbose):
        _print(alerting.accept(job, ids or ()), as_json, display.alert_lines)


@app.command()
def inspect(model: ModelFile, as_json: Json = False, verbose: Verbose = False) -> None:
    """Show a saved model."""
    with _reported(verbose):
        _print(load(model).summary, as_json, display.model_lines)


@app.command()
def compare(
    first: ModelFile, second: ModelFile, as_json: Json = False, verbose: Verbose = False
) -> None:
    """Show how far apart two fitted datasets are."""
    with _reported(verbose):
        _print(api.compare(first, second), as_json, display.comparison_lines)


@app.command()
def schema() -> None:
    """Print the job's JSON Schema, for completion in editors."""
    display.say(json.dumps(Job.model_json_schema(), indent=1))
