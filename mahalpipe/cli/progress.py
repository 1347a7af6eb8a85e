"""Progress on stderr: bars on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy from rich import console, progress

from mahalpipe.cli.display import warn
from mahalpipe.engine import Progress
from mahalpipe.engine.progress import LoggedProgress


@contextmanager
def terminal_progress(quiet: bool) -> Iterator[Progress]:
    if quiet or not sys.stderr.isatty():
        yield Progress() if quiet else LoggedProgress(warn)
        return
    bars = progress.Progress(
        progress.TextColumn("{task.description:<18}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[rate]:>18}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(stderr=True),
        refresh_per_second=4,
    )
    with bars:
        yield _Bars(bars)


class _Bars(Progress):
    """A progress bar for each pass."""

    def __init__(self, bars: Any) -> None:
        self._bars = bars

    def start(self, title: str, total_rows: int) -> None:
        self._task = self._bars.add_task(title, total=max(total_rows, 1), rate="")
        self._total = total_rows
        self._done = 0
        self._started = time.perf_counter()

    def advance(self, rows: int) -> None:
        self._done += rows
        rate = self._done / (time.perf_counter() - self._started)
        self._bars.update(self._task, completed=self._done, rate=f"{rate:,.0f} rows/s" * bool(rate))

    def finish(self) -> None:
        self.advance(self._total - self._done)
        self._bars.update(self._task, completed=max(self._total, 1))
