"""From readings in any order to wide rows in time order, in bounded memory."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from mahalpipe.cancellation import check_cancelled
from mahalpipe.errors import DataError
from mahalpipe.formats.arrow import texts_of, to_arrow
from mahalpipe.sources.pivot.readings import Readings, Recipe, Records
from mahalpipe.sources.units import Unit

HELD_READINGS = 1 << 20
_BATCH_CELLS = 1 << 22
_MARKS_PER_RUN = 1024
_CROWDING = 8  # how many times `HELD_READINGS` may share one time


class RepeatedReadingsError(DataError):
    """One cell has several readings, and nothing says to average them."""


def widened(units: Iterable[Unit], recipe: Recipe, title: str) -> Iterator[pa.RecordBatch]:
    """The index columns, then the tags by name. Nothing depends on the order of the readings."""
    readings = Readings(recipe)
    parts = (records for unit in units for records in readings.of(unit))
    for records in _in_spans_of_time(parts, title):
        check_cancelled()
        yield from _wide_rows(records, readings, title)


def _in_spans_of_time(parts: Iterable[Records], title: str) -> Iterator[Records]:
    """Reads all before it gives any. What is too much to hold waits on disk, in sorted runs."""
    with ExitStack() as stack:
        held: list[Records] = []
        runs: list[str] = []
        marks = []
        folder = ""

        def set_aside() -> None:
            run = np.concatenate(held)
            held.clear()
            run = run[np.argsort(run["time"], kind="stable")]
            marks.append(run["time"][:: max(HELD_READINGS // _MARKS_PER_RUN, 1)].copy())
            runs.append(f"{folder}/{len(runs)}.npy")
            np.save(runs[-1], run)

        for records in parts:
            if sum(map(len, held)) >= HELD_READINGS:
                folder = folder or stack.enter_context(
                    tempfile.TemporaryDirectory("", "mahalpipe-")
                )
                set_aside()
            held.append(records)
        if not runs:
            yield from [np.concatenate(held)] if held else []
            return
        set_aside()
        step = min(_MARKS_PER_RUN, HELD_READINGS)
        cuts = np.unique(np.sort(np.concatenate(marks))[::step])
        edges = np.array([_edges(run, cuts) for run in runs])
        for starts, stops in pairwise(edges.T):
            if (n_readings := (stops - starts).sum()) > _CROWDING * HELD_READINGS:
                raise DataError(
                    f"{title} has about {n_readings:,} readings in one step of time, too many to "
                    "pivot at once. Put a time in `pivot.index`, shorten `pivot.every`, or split "
                    "the input into partition folders."
                )
            spans = zip(runs, starts, stops, strict=True)
            yield np.concatenate([np.load(run, "r")[a:b].copy() for run, a, b in spans])


def _edges(run: str, cuts: Any) -> list[int]:
    times = np.load(run)["time"]
    return [*times.searchsorted(cuts), len(times)]


def _wide_rows(records: Records, readings: Readings, title: str) -> Iterator[pa.RecordBatch]:
    recipe = readings.recipe
    tags = sorted(map(str, texts_of(readings.tags.values)))
    ranks = [each.ranks()[records["keys"][:, at]] for at, each in enumerate(readings.keys.values())]
    # Values are summed in their own order, so that a mean is the same to the last bit.
    by_value = [records["value"]] if recipe.pivot.every else []
    records = records[np.lexsort([*by_value, *ranks[::-1], records["time"]])]
    is_first = np.ones(len(records), bool)
    is_first[1:] = records["time"][1:] != records["time"][:-1]
    is_first[1:] |= (records["keys"][1:] != records["keys"][:-1]).any(axis=1)
    firsts = np.flatnonzero(is_first)
    rows = np.cumsum(is_first) - 1
    columns = readings.tags.ranks()[records["tag"]]
    batch_rows = max(_BATCH_CELLS // len(tags), 1)
    for start in range(0, len(firsts), batch_rows):
        index = _index(records[firsts[start : start + batch_rows]], readings)
        n_rows = min(batch_rows, len(firsts) - start)
        span = slice(*rows.searchsorted([start, start + n_rows]))
        values = records["value"][span]
        known = ~np.isnan(values)
        cells = (columns[span] * n_rows + rows[span] - start)[known]
        counts = np.bincount(cells, minlength=len(tags) * n_rows).reshape(-1, n_rows)
        if not recipe.pivot.every and counts.max() > 1:
            tag, row = np.unravel_index(counts.argmax(), counts.shape)
            key = [f"{name} = {each[row].cast(pa.string())}" for name, each in index.items()]
            raise RepeatedReadingsError(
                f"{title} has {counts.max()} readings of `{tags[tag]}` for "
                f"{', '.join(key) or 'one row'}. Add the column that tells them apart to "
                "`pivot.index`, or set `pivot.every` to average them."
            )
        sums = np.bincount(cells, values[known], counts.size).reshape(counts.shape)
        means = (to_arrow(s / np.maximum(n, 1), n > 0) for s, n in zip(sums, counts, strict=True))
        yield pa.RecordBatch.from_arrays([*index.values(), *means], [*index, *tags])


def _index(firsts: Records, readings: Readings) -> dict[str, pa.Array]:
    found = {
        name: vocabulary.values.take(to_arrow(firsts["keys"][:, place]))
        for place, (name, vocabulary) in enumerate(readings.keys.items())
    }
    if readings.time:
        found[readings.time] = to_arrow(firsts["time"]).view(readings.time_type)
    return {name: found[name] for name, _ in readings.recipe.index}
