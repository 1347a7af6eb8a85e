"""How a pass tells of its progress."""

import time
from collections.abc import Callable


class Progress:
    """Hears of each pass. This one says nothing."""

    def start(self, title: str, total_rows: int) -> None: ...

    def advance(self, rows: int) -> None: ...

    def finish(self) -> None: ...


class LoggedProgress(Progress):
    """A line now and then during a pass, and one at the end of any pass that took a while."""

    def __init__(
        self, log: Callable[[str], None], every_seconds: float = 15, from_seconds: float = 0.5
    ) -> None:
        self._log = log
        self._every = every_seconds
        self._from = from_seconds

    def start(self, title: str, total_rows: int) -> None:
        self.title = title
        self.total = total_rows
        self.done = 0
        self._started = self._logged = time.perf_counter()

    def advance(self, rows: int) -> None:
        self.done += rows
        if self.done and (now := time.perf_counter()) - self._logged > self._every:
            self._logged = now
            rate = self.done / (now - self._started)
            self.report(
                f"{self.done / self.total:.0%} of {self.total:,} rows, {rate:,.0f} rows/s, "
                f"{(self.total - self.done) / rate:,.0f} s left"
            )

    def finish(self) -> None:
        self.done = self.total
        seconds = time.perf_counter() - self._started
        if seconds >= self._from:
            rate = f", {self.total:,} rows at {self.total / seconds:,.0f} rows/s" * bool(self.total)
            self.report(f"{seconds:.1f} s{rate}")

    def report(self, text: str) -> None:
        self._log(f"{self.title}: {text}")
