"""Recognising a spreadsheet's closing rows of sums, which would be fitted as enormous outliers."""

import re
from itertools import combinations_with_replacement

import numpy as np
import pyarrow as pa

from mahalpipe.sources.arrow import numbers

_CLOSING_ROWS = 6
_TOTAL = re.compile(r"\s*(((grand )?totals?|summ?e?)\b|gesamt|合计|总计)", re.IGNORECASE)
_AVERAGE = re.compile(r"\s*((average|avg|mean|mittelwert)\b|平均)", re.IGNORECASE)


class Totals:
    def __init__(self, names: list[str]) -> None:
        self.names, self.sums = names, np.zeros(len(names))
        self._last: list[tuple[pa.RecordBatch, pa.RecordBatch]] = []

    @np.errstate(all="ignore")
    def add(self, cells: pa.RecordBatch, converted: pa.RecordBatch) -> None:
        """The next rows, as text and as numbers."""
        self.sums += self._sums(converted)
        rows = range(len(cells))[-_CLOSING_ROWS:]
        self._last += [(cells[row : row + 1], converted[row : row + 1]) for row in rows]
        del self._last[:-_CLOSING_ROWS]

    @np.errstate(all="ignore")
    def closing_row(self, n_rows: int) -> int | None:
        """The number, from 0, of one of the last rows that sums up those before them."""
        values = np.array([self._sums(converted) for _, converted in self._last])
        before = n_rows - len(values)
        for end, row in combinations_with_replacement(range(len(values)), 2):
            sums, own = self.sums - values[end:].sum(axis=0), values[row]
            summed = np.isclose(sums, own, rtol=1e-4, atol=0) & (own != 0)
            averaged = np.isclose(sums / (before + end), own, rtol=1e-3, atol=0) & (own != 0)
            if (
                (summed.any() and self._says(row, _TOTAL))
                or (averaged.any() and self._says(row, _AVERAGE))
                or (summed.all() and before + end >= 10 and len(own) > 1)
            ):
                return before + row
        return None

    def _sums(self, converted: pa.RecordBatch) -> list[float]:
        return [numbers(converted.column(name), null=0).sum() for name in self.names]

    def _says(self, row: int, word: re.Pattern[str]) -> bool:
        """A word that the earliest of these rows has too is more likely a value."""
        first, this = (
            any(word.match(column[0].as_py() or "") for column in self._last[at][0].columns)
            for at in (0, row)
        )
        return this and not first
