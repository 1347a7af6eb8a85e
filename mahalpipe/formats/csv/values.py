"""Reading the text of CSV cells as numbers, without guessing and without losing a spelling."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from mahalpipe.formats.arrow import nulled, numbers, text_array, truths
from mahalpipe.stats.arrays import Mask

MARKERS = ["", "na", "n/a", "#n/a", "#na", "<na>", "nan", "null", "none", "\\n"]
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
# 1,234 or 1.234: three decimals, or a thousand.
AMBIGUOUS = r"^[-+]?[1-9]\d{0,2}[%s]\d{3}$"
_PADDED_QUOTES = r'^\s+"([^"]*)"\s*$'
_GROUPS = {".": "[, '\u00a0\u202f]", ",": "[. '\u00a0\u202f]"}


class NotANumberError(ValueError):
    """The cells in these rows are no numbers."""

    def __init__(self, bad: Mask) -> None:
        self.rows = np.flatnonzero(bad)


def value_of(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def matching(cells: pa.Array, pattern: str) -> Mask:
    return truths(pc.match_substring_regex(cells, pattern))


def unpadded(cells: pa.Array) -> pa.Array:
    """Padding also hides a cell's quotes from the parser."""
    trimmed = pc.utf8_trim_whitespace(cells)
    if trimmed.equals(cells):
        return cells
    if truths(pc.starts_with(trimmed, '"')).any():
        trimmed = pc.utf8_trim_whitespace(pc.replace_substring_regex(cells, _PADDED_QUOTES, r"\1"))
    return nulled(trimmed, numbers(pc.binary_length(trimmed), null=1) == 0)


def cleaned(cells: pa.Array, markers: Sequence[str] = MARKERS) -> pa.Array:
    """Without padding, and with the markers as nulls, whatever their case."""
    cells = unpadded(cells)
    lowered = text_array([marker.lower() for marker in markers])
    return nulled(cells, truths(pc.is_in(pc.utf8_lower(cells), lowered)))


def decimal_mark(cells: pa.Array) -> str | None:
    """The mark that some cell shows to be the decimal one."""
    for mark in ".,":
        other = _GROUPS[mark]
        decimal = matching(
            cells, rf"^\s*[-+]?(\d*|\d{{1,3}}({other}\d{{3}})+)[{mark}]\d+([eE].*)?\s*$"
        )
        if (decimal & ~matching(cleaned(cells), AMBIGUOUS % mark)).any():
            return mark
    return None


def parse_numbers(cells: pa.Array, mark: str, stated: bool, codes: Sequence[str]) -> pa.Array:
    """Unless the decimal mark was `stated`, a lone other mark is not taken to group thousands."""
    if mark == ".":
        try:
            return cells.cast(pa.float64())
        except pa.ArrowInvalid:
            pass
    cells = pc.replace_substring(cleaned(cells, [*MARKERS, *codes]), "\u2212", "-")
    other = "," if mark == "." else "."
    if mark == "." or truths(pc.match_substring(cells, other)).any():
        grouped = matching(cells, rf"^[-+]?[1-9]\d{{0,2}}({_GROUPS[mark]}\d{{3}})+([{mark}]\d*)?$")
        if not stated:
            grouped &= ~matching(cells, AMBIGUOUS % other)
        stray = truths(pc.match_substring(cells, other)) & ~grouped
        if stray.any():
            raise NotANumberError(stray)
    cells = pc.replace_substring(pc.replace_substring(cells, other, ""), mark, ".")
    try:
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        pass
    for pattern, value in ((r"(?i)^true$", "1"), (r"(?i)^false$", "0")):
        cells = pc.replace_substring_regex(cells, pattern, value)
    spaced = r"(\d)[ '\x{00a0}\x{202f}](\d{3})\b"
    for _ in range(5):
        cells = pc.replace_substring_regex(cells, spaced, r"\1\2")
    if (bad := truths(cells.is_valid()) & ~matching(cells, _NUMBER)).any():
        raise NotANumberError(bad)
    return cells.cast(pa.float64())


# From narrowest to widest. A carried column takes the first that spells all its values as given.
KINDS = {"empty": pa.null(), "integer": pa.int64(), "float": pa.float64(), "text": pa.string()}


def widest(*kinds: str) -> str:
    return max(kinds, key=list(KINDS).index)


def lossless_kind(
    cells: pa.Array, at_least: str, mark: str, markers: Sequence[str] = MARKERS
) -> str:
    if at_least == "text" or cells.null_count == len(cells):
        return at_least
    if at_least != "float" and _spelled_as(cells, pa.int64()):
        return "integer"
    cells = cleaned(cells, markers)
    if at_least != "float" and _spelled_as(cells, pa.int64()):
        return "integer"
    if truths(pc.match_substring(cells, "," if mark == "." else ".")).any():
        return "text"
    cells = pc.replace_substring_regex(pc.replace_substring(cells, mark, "."), r"\.0$", "")
    return "float" if _spelled_as(cells, pa.float64()) else "text"


def _spelled_as(cells: pa.Array, kind: pa.DataType) -> bool:
    try:
        return bool(cells.cast(kind).cast(pa.string()).equals(cells))
    except pa.ArrowInvalid:
        return False


def typed_columns(batch: pa.RecordBatch, types: dict[str, pa.DataType]) -> pa.RecordBatch:
    """Gives the text columns of a converted file the types that all its fellows agreed on."""
    for place, name in enumerate(batch.schema.names):
        cells = batch.column(place)
        kind = types.get(name, pa.string())
        if cells.type != pa.string() or kind == pa.string():
            continue
        try:
            values = pa.nulls(len(cells)) if kind == pa.null() else cells.cast(kind)
        except pa.ArrowInvalid:
            values = pc.replace_substring(cleaned(cells), ",", ".").cast(kind)
        batch = batch.set_column(place, name, values)
    return batch


def blank_rows(batch: pa.RecordBatch) -> Mask:
    if not all(column.null_count for column in batch.columns):
        return np.zeros(len(batch), bool)
    return np.logical_and.reduce([truths(column.is_null()) for column in batch.columns])
