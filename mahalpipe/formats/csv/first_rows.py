"""Whether a table's first rows are names, units or values.

Nothing here changes how a file is read. It only decides when to ask for a key.
"""

import re
from collections.abc import Collection

import numpy as np

from mahalpipe.formats.csv.values import MARKERS, value_of

# In any country's spelling, but not a date such as 01.03.2026.
NUMBER = re.compile(
    r"(?!.*\.\d\d?\.)[-+\u2212]?[\d.,' \u00a0\u202f]*\d[.,]?([eE][-+]?\d+)?|true|false", re.I
)
_DATE_OR_TIME = re.compile(r"\d+[-/.]\w+[-/.]\d+|\d:\d\d")


def may_be_data(cells: list[str]) -> bool:
    filled = [cell.strip() for cell in cells if cell.strip()]
    return 2 * len(filled) > len(cells) and any(map(NUMBER.fullmatch, filled))


def are_values(first: list[str], below: list[list[str]]) -> bool:
    """Whether each column of numbers starts with one too, and they are no axis, such as years or
    wavelengths."""
    below = [cells for cells in below if len(cells) == len(first)]
    heads = []
    n_among = 0
    n_words = 0
    for head, *cells in zip(first, *below, strict=True):
        if all(map(_DATE_OR_TIME.match, (head, *cells[:5]))):
            return True
        values = [value for value in map(_number, cells) if value is not None]
        if 2 * len(values) <= len(cells):
            continue
        if (own := _number(head)) is not None:
            spread = max(values) - min(values)
            heads.append(own)
            n_among += min(values) - spread <= own <= max(values) + spread
        elif head.strip().lower() not in MARKERS and re.search(r"\w", head):
            n_words += 1
    has_fractions = not all(each.is_integer() for each in heads)
    if n_words and not (n_among == len(heads) and (has_fractions or n_among > n_words)):
        return False
    steps = np.diff(heads)
    ordered = len(heads) > 1 and ((steps > 0).all() or (steps < 0).all())
    even = len(heads) > 2 and np.ptp(steps) <= 0.05 * np.abs(steps).max()
    apart = not n_among and (ordered or not has_fractions)
    return not (apart or (ordered and (even or len(heads) >= 20)))


def is_units(
    cells: list[str], sample: list[list[str]], numeric: list[int], codes: Collection[str]
) -> bool:
    """Whether a row has words where the numbers belong, and not those of a status, which recur
    among the values, or stand beside a time."""
    if any(map(_DATE_OR_TIME.search, cells)):
        return False
    if not any(cells[at].strip() for at in numeric):  # such as the name of an index
        return cells[0][:1].isalpha() and sample[-1][0][:1].isdigit()
    words = [
        at
        for at in numeric
        if (cell := cells[at].strip().lower()) not in (*MARKERS, *codes)
        and not NUMBER.fullmatch(cell)
        and re.search(r"[^\W\d]|^\W*[-%]\W*$", cell)
        and not re.match(r"[-+]?(inf|\d*[.,]\d)", cell)
        and sum(row[at] == cells[at] for row in sample) <= 2
    ]
    return len(words) > sum(bool(NUMBER.fullmatch(cells[at].strip())) for at in numeric)


def _number(cell: str) -> float | None:
    value = value_of(cell.replace(",", "."))
    return value if value is not None and abs(value) < 1e300 else None
