"""Finding a CSV file's header row and separator from the columns that the job names."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice

import pyarrow as pa

from mahalpipe.errors import DataError, listed
from mahalpipe.job.schema import Csv
from mahalpipe.sources.csv.values import MARKERS
from mahalpipe.sources.files.listing import SourceFile

HEADER_WITHIN_ROWS = 100
_SAMPLE_ROWS = 1_000
_HEAD_CHARACTERS = 1 << 21
# In any country's spelling, but not a date such as 01.03.2026.
_NUMBER = re.compile(
    r"(?!.*\.\d\d?\.)[-+\u2212]?[\d.,' \u00a0\u202f]*\d[.,]?([eE][-+]?\d+)?|true|false", re.I
)


@dataclass(frozen=True)
class Needs:
    """What a job asks of a CSV file's columns."""

    numbers: tuple[str, ...]  # features, their patterns, and the weight
    computed: tuple[str, ...] = ()  # used in derived features
    filtered: tuple[str, ...] = ()  # used in `where`
    keys: tuple[str, ...] = ()  # groups
    label: str | None = None
    others: tuple[str, ...] = ()
    keep_all: bool = True
    null_values: tuple[list[str] | dict[str, list[str]], ...] = ()  # the job's and the model's
    exploring: bool = False  # a pattern passes over a column with values such as 007 or 12%

    @property
    def names(self) -> list[str]:
        label = [self.label] if self.label else []
        return [*self.numbers, *self.computed, *self.filtered, *self.keys, *label, *self.others]

    def codes(self, name: str) -> list[str]:
        """Those that are text. One that is a number is found once the cells are numbers."""
        lists = (
            each.get(name, []) if isinstance(each, dict) else each for each in self.null_values
        )
        return [code for codes in lists for code in codes if _value(code) is None]


@dataclass(frozen=True)
class Layout:
    """Where a file's data starts, and what its columns are."""

    separator: str
    header_lines: int  # lines up to the first row of data
    names: list[str]  # spelled as the job spells them
    unnamed: list[str]
    numeric: list[str]  # the columns that must hold numbers
    computed: list[str]  # those of them that only expressions use, and that may be long integers
    label_markers: list[str]  # what means that a row has no label


def _value(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def folded(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()


@contextmanager
def open_bytes(file: SourceFile) -> Iterator[pa.NativeFile]:
    raw = file.store.open(file.path, streaming=True) if file.store.remote else pa.OSFile(file.path)
    with raw, pa.input_stream(raw, "gzip" if file.path.lower().endswith(".gz") else None) as stream:
        yield stream


@contextmanager
def open_text(file: SourceFile, encoding: str) -> Iterator[io.TextIOWrapper]:
    try:
        with open_bytes(file) as stream:
            yield io.TextIOWrapper(
                stream, "utf-8-sig" if encoding == "utf-8" else encoding, newline=""
            )
    except UnicodeError:
        raise wrong_encoding(file, encoding) from None


def wrong_encoding(file: SourceFile, encoding: str) -> DataError:
    return DataError(
        f"{file.path} is not {encoding} text. Set `csv.encoding` under `input` (such as cp1252, "
        "gbk or utf-16), or save the file as UTF-8."
    )


def find_layout(file: SourceFile, needs: Needs, settings: Csv) -> Layout:
    with open_text(file, settings.encoding) as text:
        head = text.read(_HEAD_CHARACTERS)
    if "\0" in head:
        raise DataError(
            f"{file.path} has NUL bytes in it. If it is UTF-16, set `csv.encoding: utf-16` under "
            "`input`; otherwise it is damaged, so export it again."
        )
    spellings = {folded(name): name for name in needs.names}
    patterns = [name for name in spellings if re.search(r"[*?\[]", name)]

    specific = [pattern for pattern in patterns if pattern.strip("*?")]

    def is_wanted(cell: str, wildcards: bool) -> bool:
        name = folded(cell)
        if name in spellings or not name or _NUMBER.fullmatch(cell.strip()):
            return name in spellings
        usable = patterns if wildcards and name not in MARKERS else specific
        return any(fnmatchcase(name, pattern) for pattern in usable)

    candidates: list[tuple[tuple[int, ...], str, list[tuple[int, list[str]]], int]] = []
    for separator in settings.separator or ",;\t|":
        rows = list(islice(_records(head, separator), _SAMPLE_ROWS))
        below_data = False
        widths = Counter(len(cells) for _, cells in rows)
        for place, (_, cells) in enumerate(rows[:HEADER_WITHIN_ROWS]):
            usual = widths[len(cells)] * 2 > len(rows)
            # Below what may be data, `*` would take a row with some stray text for the header.
            wildcards = not (below_data and _may_be_data(cells))
            fit = (sum(is_wanted(cell, wildcards) for cell in cells), usual, len(cells))
            candidates.append(((*fit, widths[len(cells)], -place), separator, rows, place))
            below_data = below_data or (usual and _may_be_data(cells))
    if not candidates:
        raise DataError(f"{file.path} is empty: it has no header row. Remove it.")
    best, separator, rows, place = max(candidates, key=lambda candidate: candidate[0])
    if not best[0]:
        raise DataError(
            f"{file.path} has no header row that names any of {listed(needs.names)} in its first "
            f"{HEADER_WITHIN_ROWS} rows. It starts with {head.strip().splitlines()[0][:80]!r}. "
            "Check the names, or set `csv.separator` or `csv.encoding`."
        )

    line, header = rows[place]
    names = _spell(header, spellings, patterns)
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise DataError(
            f"{file.path}, line {line}: two columns are named `{repeated[0]}`. Rename one."
        )
    sample = [cells for _, cells in rows[place + 1 :] if len(cells) == len(names)]
    columns = {
        name: [cells[at].strip() for cells in sample]
        for at, name in enumerate(names)
        if header[at].strip()
    }
    numeric = [name for name, cells in columns.items() if _is_numeric(name, cells, needs)]
    if numeric and all(n not in needs.names and _lies_among(n, columns[n]) for n in numeric):
        raise DataError(
            f"{file.path}, line {line}: {listed(numeric, 3)} look like values, not names. Add a "
            "header row or, if this is one, list its names in `features`."
        )
    computed = [name for name in numeric if not _is_feature(name, needs)]
    unnamed = [name for name in names if name not in columns]
    markers = _label_markers(columns.get(needs.label or "", []), needs)
    return Layout(separator, line, names, unnamed, numeric, computed, markers)


def _label_markers(cells: list[str], needs: Needs) -> list[str]:
    """Among words, `None` is a likely class. So is `NA`, if `null_values` says what is none."""
    if any(isinstance(each, dict) and needs.label in each for each in needs.null_values):
        return [""]
    values = [cell for cell in cells if cell.lower() not in MARKERS]
    numbered = values and all(map(_NUMBER.fullmatch, values))
    return [marker for marker in MARKERS if numbered or marker != "none"]


def _may_be_data(cells: list[str]) -> bool:
    filled = [cell.strip() for cell in cells if cell.strip()]
    return 2 * len(filled) > len(cells) and any(map(_NUMBER.fullmatch, filled))


def _lies_among(name: str, cells: list[str]) -> bool:
    """Numbers that head columns, such as years or wavelengths, are far from the values below."""
    own, *below = (_value(cell.replace(",", ".")) for cell in (name, *cells))
    values = [value for value in below if value is not None]
    if own is None or not values:
        return False
    spread = max(values) - min(values)
    return min(values) - spread <= own <= max(values) + spread


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line that it ends on."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
    except csv.Error:  # an endless cell: the wrong separator, or a fault that the full read reports
        return


def _spell(header: list[str], spellings: dict[str, str], patterns: list[str]) -> list[str]:
    cells = [cell.strip() for cell in header]
    names = []
    for place, cell in enumerate(cells, 1):
        name = spellings.get(folded(cell), cell)
        if name != cell and (name in cells or cell in spellings.values()):
            name = cell  # the file has both spellings, so they are different columns
        for pattern in (spellings[each] for each in patterns):
            if not fnmatchcase(name, pattern) and folded(name) not in spellings:
                forms = (folded(name), folded(name).upper(), folded(name).capitalize())
                name = next((form for form in forms if fnmatchcase(form, pattern)), name)
        names.append(name or f"column_{place}")
    return names


def _is_feature(name: str, needs: Needs) -> bool:
    return name in needs.numbers or any(fnmatchcase(name, each) for each in needs.numbers)


def _is_numeric(name: str, cells: list[str], needs: Needs) -> bool:
    """Judged by most cells, so that stray text is an error rather than a lost feature."""
    if name in needs.numbers:
        return True
    if name in needs.keys or name == needs.label:
        return False
    in_expression = name in needs.computed or name in needs.filtered
    if not (in_expression or _is_feature(name, needs)):
        return False
    missing = {*MARKERS, *map(str.lower, needs.codes(name))}
    values = [cell for cell in cells if cell.lower() not in missing]
    if in_expression or needs.exploring:
        if any(re.match(r"0\d", cell) for cell in values):
            return False
    else:  # 12% is a number in disguise, and a dash stands for a value of either kind
        values = [cell.strip("%$€£¥ ") for cell in values if re.search(r"\w", cell)] or values
    n_numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in values)
    if name in needs.computed or _is_feature(name, needs):
        return 2 * n_numbers >= len(values)
    return n_numbers == len(values)
