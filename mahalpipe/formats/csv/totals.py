"""Recognising a spreadsheet's closing rows of sums, which would be fitted as enormous outliers."""

from itertools import combinations_with_replacement

import numpy as np
import pyarrow as pa

from mahalpipe.formats.arrow import numbers, one_batch
from mahalpipe.formats.csv.values import matching

_CLOSING_ROWS = 6
_RECENT_ROWS = 2_000
_TOTAL = r"(?i)^\s*(((grand )?totals?|summ?e?)\b|gesamt|合计|总计)"
_AVERAGE = r"(?i)^\s*(average|avg|mean|mittelwert|平均值?)[\s.:]*$"


class Totals:
    """The running sums of a file's numeric columns, and its latest rows."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.sums = np.zeros(len(names))
        self._last: list[tuple[pa.RecordBatch, pa.RecordBatch]] = []  # two blocks

    @np.errstate(all="ignore")
    def add(self, cells: pa.RecordBatch, converted: pa.RecordBatch) -> None:
        """The next rows, as text and as numbers."""
        self.sums += [numbers(converted.column(name), null=0).sum() for name in self.names]
        self._last = [*self._last[-1:], (cells, converted)]

    @np.errstate(all="ignore")
    def closing_row(self, n_rows: int) -> int | None:
        """The number, from 0, of one of the last rows that sums up those before them."""
        if not (self._last and self.names):
            return None
        cells, converted = (
            one_batch(pa.Table.from_batches(each)[-_RECENT_ROWS:])
            for each in zip(*self._last, strict=True)
        )
        values = np.array([numbers(converted.column(n), null=0) for n in self.names])
        values = values.T[-_CLOSING_ROWS:]
        before = n_rows - len(values)
        for end, row in combinations_with_replacement(range(len(values)), 2):
            sums = self.sums - values[end:].sum(axis=0)
            own = values[row]
            summed = np.isclose(sums, own, rtol=1e-4, atol=0) & (own != 0)
            # An average is often rounded, and left out for some columns.
            averaged = np.isclose(sums / (before + end), own, rtol=0.02, atol=0.05)[own != 0]
            if (
                (summed.all() and before + end >= 10 and len(own) > 1)
                or (summed.any() and _alone_says(cells, row - len(values), _TOTAL))
                or (
                    own.any() and averaged.all() and _alone_says(cells, row - len(values), _AVERAGE)
                )
            ):
                return before + row
        return None


def _alone_says(cells: pa.RecordBatch, row: int, word: str) -> bool:
    """A word that earlier rows have in the same column is a value like any other."""
    found = (matching(column, word) for column in cells.columns)
    return any(each[row] and not each[:row].any() for each in found)
