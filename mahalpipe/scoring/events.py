"""Events as they are kept, and as events.parquet gives them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mahalpipe.formats.arrow import text_array, to_arrow
from mahalpipe.model.strata import Stratum
from mahalpipe.scoring.columns import reasons_column
from mahalpipe.scoring.states import States
from mahalpipe.scoring.writer import writer_options
from mahalpipe.sources.clock import Clock
from mahalpipe.stats import events
from mahalpipe.stats.arrays import Floats, Ints, Mask
from mahalpipe.stats.reasons import Reasons

EVENTS = "events.parquet"
_LEADING = 100
_TAIL_ROWS = 15
_SUMMARISED = 20
_SORTED_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class Events:
    """The events that some rows have ended, and those that they leave open."""

    clock: Clock
    features: list[str]
    names: list[Stratum]
    series: Ints  # into `names`
    table: Floats  # (n_events, events.WIDTH)
    is_open: Mask

    def take(self, rows: Ints | Mask) -> Events:
        arrays = {name: getattr(self, name)[rows] for name in ("series", "table", "is_open")}
        return replace(self, **arrays)

    @property
    def reasons(self) -> Reasons:
        parts = self.table[:, events.REASONS].reshape(-1, events.N_REASONS, 4).transpose(2, 0, 1)
        return Reasons(np.nan_to_num(parts[0]).astype(int), *parts[1:])

    def leading(self, fewest_rows: int, before: States) -> list[dict[str, Any]]:
        """The largest of those that have grown since `before`, for people."""
        rows = self.table[:, events.ROWS]
        earlier = before.of(self.names)[self.series]
        is_same = earlier[:, events.ID] == self.table[:, events.ID]
        told = np.where(
            is_same & (earlier[:, events.ROWS] >= fewest_rows), earlier[:, events.ROWS], 0
        )
        # An event that is over still gains a few rows, while its average comes down.
        grown = np.flatnonzero(
            rows - told >= np.where(told, max(fewest_rows, _TAIL_ROWS), fewest_rows)
        )
        return self.take(grown[np.argsort(-rows[grown], kind="stable")[:_LEADING]]).described()

    def described(self) -> list[dict[str, Any]]:
        """`span` has the start and the end as numbers."""
        reasons = np.stack(self.reasons, axis=2).tolist()
        return [
            {
                "event": int(row[events.ID]),
                "series": dict(zip(self.clock.series, self.names[series], strict=True)),
                "start": self.clock.text(row[events.START]),
                "end": self.clock.text(row[events.END]),
                "span": [row[events.START], row[events.END]],
                "rows": int(row[events.ROWS]),
                "open": is_open,
                "mahalanobis": row[events.PEAK],
                "p_value": row[events.LEAST_P],
                "reasons": [
                    dict(zip(Reasons._fields, [self.features[int(at)], *figures], strict=True))
                    for at, *figures in own
                    if figures[0] == figures[0]
                ],
            }
            for row, series, own, is_open in zip(
                self.table.tolist(), self.series, reasons, self.is_open.tolist(), strict=True
            )
        ]

    def as_table(self, clock: Clock) -> pa.Table:
        """With the columns of `clock`, which may be later than its own."""
        table = self.table
        series = {}
        for name in clock.series:
            at = self.clock.series.index(name) if name in self.clock.series else None
            texts = text_array([None if at is None else each[at] for each in self.names])
            series[name] = texts.take(to_arrow(self.series))
        own = {
            "start": clock.as_column(table[:, events.START]),
            "end": clock.as_column(table[:, events.END]),
            "rows": to_arrow(table[:, events.ROWS].astype(np.int64)),
            "mahalanobis": to_arrow(table[:, events.PEAK]),
            "p_value": to_arrow(table[:, events.LEAST_P]),
            "reasons": reasons_column(self.reasons, self.features, np.ones(len(table), bool)),
            "open": to_arrow(self.is_open),
        }
        series = {f"{n}_" if n in (*own, "event") else n: each for n, each in series.items()}
        columns = {"event": to_arrow(table[:, events.ID].astype(np.int64)), **series, **own}
        return pa.Table.from_arrays(list(columns.values()), names=list(columns))


def latest(parts: Callable[[], Iterable[Events]]) -> Iterator[Events]:
    """Each event once. One that a part leaves open may go on, or end, in another."""
    unended: dict[float, tuple[float, int]] = {}
    for number, part in enumerate(parts()):
        for event, rows in part.table[part.is_open][:, [events.ID, events.ROWS]].tolist():
            unended[event] = max(unended.get(event, (0, 0)), (rows, number))
    ids = np.array(list(unended))
    for part in parts() if unended else ():
        ended = part.table[~part.is_open, events.ID]
        for event in ended[np.isin(ended, ids)].tolist():
            unended.pop(event, None)
    for number, part in enumerate(parts()):
        kept = ~part.is_open
        own = part.table[part.is_open, events.ID].tolist()
        kept[part.is_open] = [unended.get(event, (0, -1))[1] == number for event in own]
        yield part.take(kept)


def write_events(
    path: str, parts: Iterable[Events], clock: Clock
) -> tuple[int, list[dict[str, Any]]]:
    """In order of their starts, a long stretch at a time. Gives their number, and the largest."""
    nothing = np.zeros(0, int)
    empty = Events(clock, [], [], nothing, np.zeros((0, events.WIDTH)), nothing > 0)
    count = 0
    largest: list[dict[str, Any]] = []
    pending: list[pa.Table] = []
    filled = (part for part in parts if len(part.table))
    first = list(islice(filled, 1))
    example = (*first, empty)[0].as_table(clock)
    schema = example.schema
    options = writer_options(example, n_carried=0)
    with pq.ParquetWriter(path, schema, **options) as writer:
        for part in chain(first, filled):
            count += len(part.table)
            floor = largest[-1]["rows"] if len(largest) == _SUMMARISED else 0
            rows = part.table[:, events.ROWS]
            order = np.lexsort((-part.table[:, events.PEAK], -rows))[:_SUMMARISED]
            largest += part.take(order[rows[order] >= floor]).described()
            largest = sorted(largest, key=lambda e: (-e["rows"], -e["mahalanobis"]))[:_SUMMARISED]
            pending.append(part.as_table(clock).cast(schema))
            if sum(map(len, pending)) > _SORTED_ROWS:
                writer.write_table(_by_start(pending))
                pending = []
        if pending:
            writer.write_table(_by_start(pending))
    return count, largest


def _by_start(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables).sort_by([("start", "ascending"), ("event", "ascending")])
