"""A pass's progress, as Prefect shows it."""

from typing import Any

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact

from mahalpipe.engine.progress import LoggedProgress, Progress
from mahalpipe.flows.announcing import bookkeeping


class PrefectProgress(LoggedProgress):
    """To the run's log and a progress artifact per pass, and to the terminal if there is one."""

    def __init__(self, terminal: Progress) -> None:
        super().__init__(lambda line: get_run_logger().info("%s", line), 5, 0)
        self._terminal = terminal

    def start(self, title: str, total_rows: int) -> None:
        self._artifact: Any = None
        with bookkeeping("show progress"):
            self._artifact = create_progress_artifact(0.0, description=title)
        super().start(title, total_rows)
        self._terminal.start(title, total_rows)

    def advance(self, rows: int) -> None:
        super().advance(rows)
        self._terminal.advance(rows)

    def finish(self) -> None:
        super().finish()
        self._terminal.finish()

    def report(self, text: str) -> None:
        super().report(text)
        # After one failure it is left alone, since each may cost a series of retries.
        artifact = self._artifact
        self._artifact = None
        if artifact:
            with bookkeeping("show progress"):
                update_progress_artifact(
                    artifact, 100.0 * self.done / self.total if self.total else 100.0
                )
                self._artifact = artifact
