"""A pass: every batch of a dataset to a summary, and the summaries merged in order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from mahalpipe.engine import Engine, check_cancelled
from mahalpipe.sources.batches import Batch, Reader
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.files.parquet import BATCH_BYTES, decoding_bytes
from mahalpipe.sources.units import FileUnit, Unit
from mahalpipe.stats.arrays import TILE_ROWS

S = TypeVar("S")


def merge(earlier: Any, later: Any) -> Any:
    """Summaries merge themselves, lists join, and None stands for no rows."""
    if earlier is None or later is None:
        return later if earlier is None else earlier
    return earlier + later if isinstance(earlier, list) else earlier.merge(later)


@dataclass(frozen=True, repr=False)
class Fold(Generic[S]):
    reader: Reader
    summarise: Callable[[Batch], S | None]

    def __call__(self, unit: Unit) -> S | None:
        total = None
        for summary in map(self.summarise, self.reader.batches(unit)):
            check_cancelled()
            total = merge(total, summary)
        return total


def run_pass(
    engine: Engine,
    title: str,
    dataset: Dataset[Unit],
    reader: Reader,
    summarise: Callable[[Batch], S | None],
    shared_bytes: int = 0,
) -> S | None:
    if not dataset.units:
        return None
    fold = Fold(tuned(reader, engine, len(dataset.units)), summarise)
    return engine.map_reduce(
        title, dataset.units, fold, merge, unit_bytes(dataset, reader), shared_bytes
    )


def tuned(reader: Reader, engine: Engine, n_units: int) -> Reader:
    """A lone unit would leave cores idle, so its columns are decoded side by side."""
    alone = n_units == 1 and engine.in_process and engine.settings.workers != 1
    return reader.with_request(threads=True) if alone else reader


def unit_bytes(dataset: Dataset[Unit], reader: Reader, added_columns: int = 0) -> int:
    """The projected peak for one running unit. `benchmarks/scale.py` checks it."""
    request, n_features = reader.request, len(reader.features)
    sources = {
        id(p.source): p.source for u in dataset.units if isinstance(u, FileUnit) for p in u.pieces
    }
    group_rows, group_bytes = max(
        (g for s in sources.values() for g in s.row_groups), default=(0, 0)
    )
    batch_rows = min(request.batch_rows, max((unit.n_rows for unit in dataset.units), default=0))
    decoding = decoding_bytes(group_rows, batch_rows, request)
    if any(source.stored.store.remote for source in sources.values()):
        decoding += 2 * min(group_bytes, 1 << 28)
    batch = (
        8 * batch_rows * (len(request.columns) * (reader.where is not None) + 2 * added_columns + 4)
    )
    tiles = 8 * n_features * (3 * min(batch_rows, TILE_ROWS) + 6 * n_features)
    text = min(7 * BATCH_BYTES, 4 * group_bytes) if request.unsized else 0
    return decoding + batch + tiles + text
