"""The errors that users see. Each says where, what was found and what to change."""

import inspect
import traceback
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import takewhile

_FAULTS_SHOWN = 10


class MahalpipeError(Exception):
    """Any failure of ours. `exit_code` is what the command line exits with."""

    exit_code = 1


class UserError(MahalpipeError):
    """The job or the data is wrong, so running it again cannot help."""

    exit_code = 2


class JobError(UserError):
    """A setting is wrong."""


class DataError(UserError):
    """A file or its contents are wrong."""


class BadFilesError(DataError):
    """Input files cannot be read. `faults` has a message for each one's path."""

    def __init__(self, faults: dict[str, str]) -> None:
        super().__init__(faults)
        self.faults = faults

    def __str__(self) -> str:
        shown = list(self.faults.values())[:_FAULTS_SHOWN]
        others = list(self.faults)[_FAULTS_SHOWN:]
        lines = [f"{len(self.faults):,} input files cannot be read."] * (len(shown) > 1) + shown
        return "\n".join(lines + [f"Likewise {listed(others, 100)}."] * bool(others))


class RunError(MahalpipeError):
    """The run failed for a reason that may pass."""


class InputChangedError(RunError):
    """A file changed after the plan was made, so the run must start again from the plan."""


def listed(names: Iterable[object], limit: int = 8) -> str:
    """Names for a message, cut short when there are many."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def nearest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or the choices when none is close."""
    by_folded = {choice.strip().casefold(): choice for choice in choices}
    close = get_close_matches(name.strip().casefold(), by_folded, n=1)
    if close:
        return f"Did you mean `{by_folded[close[0]]}`?"
    return f"Choose from: {listed(by_folded.values(), 12)}."


class DataWarning(UserWarning):
    """The result stands, but something about the data deserves a look."""


def warn_of(messages: Iterable[str]) -> None:
    """For a function of the Python API, whose caller gets the blame."""
    modules = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    depth = 1 + len(list(takewhile(lambda name: name.startswith("mahalpipe."), modules)))
    for message in messages:
        warnings.warn(message, DataWarning, stacklevel=depth)


def missing_extra(what: str, extra: str) -> JobError:
    return JobError(f"{what} need an extra. Install it with: pip install 'mahalpipe[{extra}]'")
