"""The first rows of a text table, split by each separator that it may have."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from mahalpipe.errors import DataError
from mahalpipe.formats.csv.text import delimiter_of, tabbed
from mahalpipe.job.schema import WHITESPACE

_SAMPLE_ROWS = 1_000
_JUDGED_ROWS = 30
_ONE_VALUE = re.compile(r"\s*[-+]?[\d.]+(,[\d.]+)?([eE][-+]?\d+)?\s*")


class Row(NamedTuple):
    """A row that is not blank, with the lines that it starts and ends on."""

    first_line: int
    last_line: int
    cells: list[str]


def rows_of(head: str, separator: str) -> list[Row]:
    def each_row() -> Iterator[Row]:
        lines = io.StringIO(head, newline="")
        reader = csv.reader(
            map(tabbed, lines) if separator == WHITESPACE else lines,
            delimiter=delimiter_of(separator),
            skipinitialspace=True,
        )
        start = 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield Row(start, reader.line_num, cells)
                start = reader.line_num + 1
        except csv.Error:  # an endless cell: the wrong separator, or what the full read reports
            return

    return list(islice(each_row(), _SAMPLE_ROWS))


def usual_width(rows: list[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0] if rows else 0


def splits(path: str, head: str, decimal: str | None) -> dict[str, list[Row]]:
    """By separator. One that cuts through numbers, or leaves them joined, gives way to one that
    does not."""
    tables = {each: rows_of(head, each) for each in ",;\t|"}
    wide = {each: _whole_numbers(rows) for each, rows in tables.items() if usual_width(rows) > 1}
    if max(wide.values(), default=0) < 0.9:
        spaced = rows_of(head, WHITESPACE)
        if usual_width(spaced) > 1 and (not wide or _whole_numbers(spaced) > 0.9):
            tables[WHITESPACE] = spaced
            wide[WHITESPACE] = _whole_numbers(spaced)
    body = [",".join(row.cells) for row in tables[","][1:]]
    if body and all(re.fullmatch(r"-?\d+(,\d+)?", each) for each in body) and "," in wide:
        if decimal == ",":
            return {";": tables[";"]}
        if decimal is None and len(tables[","][0].cells) == 1:
            raise DataError(
                f"{path}: {body[0]!r} could be one number or two. Set `csv.decimal` under `input` "
                'to "," for one, or to "." for two.'
            )
    best = max(wide.values(), default=0)
    return {each: rows for each, rows in tables.items() if wide.get(each, 0) >= best - 0.2}


def _whole_numbers(rows: list[Row]) -> float:
    """The share of the last rows' digits that lie in cells of one number, in rows of the usual
    width."""
    width = usual_width(rows)
    n_digits = 0
    n_whole = 0
    for row in rows[-_JUDGED_ROWS:]:
        for cell in row.cells[:100]:
            n_digits += (count := sum(map(str.isdigit, cell)))
            n_whole += count * bool(len(row.cells) == width and _ONE_VALUE.fullmatch(cell))
    return n_whole / max(n_digits, 1)
