"""A pass: every batch of a dataset to a summary, and the summaries merged in order."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, Self, cast

from mahalpipe.cancellation import check_cancelled
from mahalpipe.engine import budget
from mahalpipe.engine.blas import single_threaded_blas
from mahalpipe.engine.budget import Demand
from mahalpipe.engine.core import Engine
from mahalpipe.sources.batches import Batch, Reader
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.units import Unit


class Mergeable(Protocol):
    """A summary of some rows. Merging is associative, and changes neither input."""

    def merge(self, later: Self) -> Self: ...


@dataclass(frozen=True, eq=False)
class Parts[T]:
    """The summary that keeps what each batch gave, in order."""

    items: tuple[T, ...]

    def merge(self, later: Parts[T]) -> Parts[T]:
        return Parts(self.items + later.items)


def merge[S: Mergeable](earlier: S | None, later: S | None) -> S | None:
    """None stands for no rows."""
    if earlier is None or later is None:
        return later if earlier is None else earlier
    return earlier.merge(later)


@dataclass(frozen=True, repr=False)
class Fold[S: Mergeable]:
    """Summarises a unit, batch by batch."""

    reader: Reader
    summarise: Callable[[Batch], S | None]
    merge: Callable[[S | None, S | None], S | None] = merge

    def __call__(self, unit: Unit) -> S | None:
        total = None
        for summary in map(self.summarise, self.reader.batches(unit)):
            check_cancelled()
            total = self.merge(total, summary)
        return total


def run_pass[S: Mergeable](
    engine: Engine,
    title: str,
    dataset: Dataset[Unit],
    reader: Reader,
    summarise: Callable[[Batch], S | None],
    shared_bytes: int = 0,
    driver_bytes: int = 0,
) -> S | None:
    if not dataset.units:
        return None
    fold: Callable[[Unit], S | None] = Fold(tuned(reader, engine, len(dataset.units)), summarise)
    demand = Demand(budget.unit_bytes(dataset, reader), shared_bytes, driver_bytes)
    return engine.map_reduce(title, dataset.units, fold, cast(Any, merge), demand)


def tuned(reader: Reader, engine: Engine, n_units: int) -> Reader:
    """A lone unit would leave cores idle, so its columns are decoded side by side."""
    alone = n_units == 1 and engine.in_process and engine.settings.workers != 1
    return reader.with_request(threads=True) if alone else reader


class ReadAhead[T]:
    """Makes each unit's items in another thread, while the one before is in use."""

    def __init__(self, items_of: Callable[[Unit], Iterator[T]]) -> None:
        self._items_of = items_of
        self._pool = ThreadPoolExecutor(1, "mahalpipe")
        self._started: tuple[Unit, Iterator[T], Future[T | None]] | None = None

    def items(self, unit: Unit, following: Unit | None = None) -> Iterator[T]:
        """The first of `following` is begun as soon as the last of these is made."""
        if not (self._started and self._started[0] is unit):
            self._start(unit)
        assert self._started is not None
        _, items, ahead = self._started
        self._started = None
        while (item := ahead.result()) is not None:
            ahead = self._pool.submit(self._next, items, following)
            yield item
            del item

    def _start(self, unit: Unit) -> None:
        items = self._items_of(unit)
        self._started = (unit, items, self._pool.submit(self._next, items, None))

    @single_threaded_blas()
    def _next(self, items: Iterator[T], following: Unit | None) -> T | None:
        item = next(items, None)
        if item is None and following:
            self._start(following)
        return item

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
