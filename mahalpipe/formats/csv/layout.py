"""Finding where a text table's rows start, and what its columns are, from what the job names."""

import re
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile

from mahalpipe.errors import DataError, listed
from mahalpipe.formats.csv.first_rows import NUMBER, are_values, is_units, may_be_data
from mahalpipe.formats.csv.needs import Needs
from mahalpipe.formats.csv.splitting import Row, rows_of, splits, usual_width
from mahalpipe.formats.csv.text import Text, UnstatedError, delimiter_of
from mahalpipe.formats.csv.values import MARKERS
from mahalpipe.job.schema import Csv

HEADER_WITHIN_ROWS = 100
MAX_ROW_BYTES = 1 << 21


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


def folded(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()


def find_layout(text: Text, needs: Needs, settings: Csv) -> Layout:
    path = text.file.path
    head = _head(text)
    stated = "," if text.sheet is not None else settings.separator
    tables = {stated: rows_of(head, stated)} if stated else splits(path, head, settings.decimal)
    if not any(tables.values()):
        raise DataError(f"{path} is empty: it has no header row. Remove it.")

    separator, place = _find_header(path, tables, needs, settings.header)
    rows = tables[separator][place:]
    first = rows[0]
    if settings.header is False:
        header = [f"column_{number}" for number in range(1, len(first.cells) + 1)]
        header_lines = first.first_line - 1
    else:
        header = _aligned(first.cells, rows[1 + settings.skip_rows :])
        header_lines = rows.pop(0).last_line
    if skipped := rows[: settings.skip_rows]:
        header_lines = skipped[-1].last_line
    rows = [row for row in rows[settings.skip_rows :] if len(row.cells) == len(header)]

    names = _spell(header, needs)
    columns = {
        name: [row.cells[at].strip() for row in rows]
        for at, name in enumerate(names)
        if header[at].strip()
    }
    numeric = [n for n, cells in columns.items() if _is_numeric(n, cells, needs, settings.decimal)]
    declared = any(name in needs.names for name in numeric)
    if settings.header is None and not declared and are_values(header, [r.cells for r in rows]):
        raise _no_header(path, first)
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise DataError(
            f"{path}, line {first.last_line}: two columns are named `{repeated[0]}`. Rename one."
        )
    _refuse_units(path, rows, [names.index(name) for name in numeric], needs, names, settings)
    computed = [name for name in numeric if not needs.is_feature(name)]
    unnamed = [name for name in names if name not in columns]
    markers = _label_markers(columns.get(needs.label or "", []), needs)
    return Layout(separator, header_lines, names, unnamed, numeric, computed, markers)


def _head(text: Text) -> str:
    with text.open() as stream:
        head = stream.read(MAX_ROW_BYTES)
    if "\0" in head:
        raise DataError(
            f"{text.file.path} has NUL bytes in it. If it is UTF-16, set `csv.encoding: utf-16` "
            "under `input`; otherwise it is damaged or no text table, so export it again."
        )
    if len(head) == MAX_ROW_BYTES and not re.search(r"[\r\n]", head):
        raise row_too_long(text.file.path, 1)
    return head


def row_too_long(path: str, line: int) -> DataError:
    return DataError(
        f"{path}, line {line}: the row is longer than the limit of 2 MB. Shorten it, or save the "
        "table as Parquet."
    )


def _find_header(
    path: str, tables: dict[str, list[Row]], needs: Needs, has_header: bool | None
) -> tuple[str, int]:
    """The separator, and the place of the row that names most of the job's columns. Failing
    that, of the first row that is as wide as the table."""
    spellings = set(map(folded, needs.names))
    patterns = [name for name in spellings if re.search(r"[*?\[]", name)]
    specific = [pattern for pattern in patterns if pattern.strip("*?")]

    def is_wanted(cell: str, wildcards: bool) -> bool:
        name = folded(cell)
        if name in spellings or not name or NUMBER.fullmatch(cell.strip()):
            return name in spellings
        usable = patterns if wildcards and name not in MARKERS else specific
        return any(fnmatchcase(name, pattern) for pattern in usable)

    candidates = []
    for separator, rows in tables.items():
        below_data = False
        widths = Counter(len(row.cells) for row in rows)
        for place, (_, _, cells) in enumerate(rows[:HEADER_WITHIN_ROWS]):
            usual = widths[len(cells)] * 2 > len(rows)
            after_preamble = _follows_preamble(rows, place)
            below_data = below_data and not after_preamble
            # A row that may be data is the header only if it is the table's first.
            wildcards = not may_be_data(cells) or (usual and not below_data)
            n_wanted = sum(is_wanted(cell, wildcards) for cell in cells)
            if has_header is False or (below_data and not specific and "*" in patterns):
                n_wanted = 0
            elif usual and len(cells) > 1 and not below_data and "*" in patterns:
                n_wanted = max(n_wanted, 1)
            fit = (n_wanted, usual, len(cells), widths[len(cells)], after_preamble)
            candidates.append((*fit, -place, separator))
            below_data = below_data or (usual and _is_mostly_numbers(cells))
    n_wanted, *_, height, separator = max(candidates, key=lambda candidate: candidate[:-1])
    first = tables[separator][-height]
    if n_wanted or has_header is False or "*" in patterns:
        return separator, -height
    if has_header is None and are_values(first.cells, [r.cells for r in tables[separator][1:]]):
        raise _no_header(path, first)
    start = delimiter_of(separator).join(tables[separator][0].cells)
    raise DataError(
        f"{path} has no header row that names any of {listed(needs.names)} in its first "
        f"{HEADER_WITHIN_ROWS} rows. It starts with {start[:80]!r}. "
        "Check the names, or set `csv.separator` or `csv.encoding`."
    )


def _follows_preamble(rows: list[Row], place: int) -> bool:
    """Whether a row of new names comes after a few lines of facts and a blank line."""
    above = [row.cells for row in rows[:place]]
    return (
        0 < place < min(len(rows) / 4, 30)
        and rows[place].first_line > rows[place - 1].last_line + 1
        and not may_be_data(rows[place].cells)
        and rows[place].cells not in above
        and any(map(may_be_data, above))
    )


def _is_mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(bool(NUMBER.fullmatch(cell.strip())) for cell in cells) > len(cells)


def _no_header(path: str, first: Row) -> UnstatedError:
    return UnstatedError(
        f"{path}, line {first.first_line}: {listed(first.cells, 4)} look like values, not names. "
        "If it has no header row, set `csv.header: false` under `input`, and the columns are "
        "column_1, column_2 and so on. If this is one, set `csv.header: true`.",
        "header",
        False,
        "the first row holds values, not names",
    )


def _aligned(header: list[str], below: list[Row]) -> list[str]:
    """The header with a cell for each column, where it is one off for a known reason."""
    surplus = usual_width(below) - len(header) if below else 0
    rows = [row.cells for row in below if len(row.cells) == len(header) + surplus]
    if surplus == -1 and header[0].strip() in ("#", "%"):  # a header written as a comment
        return header[1:]
    if surplus == -1 and header[-1].strip().lower() in ("", "comment"):
        return header[:-1]
    if surplus == 1 and not any(cells[-1].strip() for cells in rows):  # a closing separator
        return [*header, ""]
    row_names = {cells[0] for cells in rows if not re.fullmatch(r"\s*-?\d*[.,]\d+\s*", cells[0])}
    if surplus == 1 and len(row_names) == len(below) > 1:  # as R writes them
        return ["", *header]
    return header


def _refuse_units(
    path: str, rows: list[Row], numeric: list[int], needs: Needs, names: list[str], settings: Csv
) -> None:
    sample = [row.cells for row in rows]
    codes = {code.lower() for at in numeric for code in needs.codes(names[at])}
    units = list(takewhile(lambda row: is_units(row.cells, sample, numeric, codes), rows[:10]))
    if units and len(units) < len(rows):
        count = settings.skip_rows + len(units)
        shown = listed(filter(None, (units[0].cells[at].strip() for at in numeric)), 4)
        raise UnstatedError(
            f"{path}, line {units[0].first_line}: {shown} look like units or notes, not values. "
            f"Set `csv.skip_rows: {count}` under `input`.",
            "skip_rows",
            count,
            f"under the header: {shown}",
        )


def _breaks_mark(cell: str, decimal: str) -> bool:
    other = "," if decimal == "." else "."
    return bool(re.search(rf"[{other}](?!\d{{3}}(\D|$))", cell))


def _label_markers(cells: list[str], needs: Needs) -> list[str]:
    """Among words, `None` is a likely class. So is `NA`, if `null_values` says what is none."""
    if any(isinstance(each, dict) and needs.label in each for each in needs.null_values):
        return [""]
    values = [cell for cell in cells if cell.lower() not in MARKERS]
    numbered = values and all(map(NUMBER.fullmatch, values))
    return [marker for marker in MARKERS if numbered or marker != "none"]


def _spell(header: list[str], needs: Needs) -> list[str]:
    spellings = {folded(name): name for name in needs.names}
    patterns = [name for name in spellings if re.search(r"[*?\[]", name)]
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


def _is_numeric(name: str, cells: list[str], needs: Needs, decimal: str | None) -> bool:
    """Judged by most cells, so that stray text is an error rather than a lost feature."""
    if name in needs.numbers:
        return True
    if name in needs.keys or name == needs.label:
        return False
    in_expression = name in needs.computed or name in needs.filtered
    if not (in_expression or needs.is_feature(name)):
        return False
    missing = {*MARKERS, *map(str.lower, needs.codes(name))}
    values = [cell for cell in cells if cell.lower() not in missing]
    if in_expression or needs.exploring:
        if any(re.fullmatch(r"0\d+", cell) for cell in values):
            return False
        if decimal and 10 * sum(_breaks_mark(cell, decimal) for cell in values) > len(values):
            return False  # lists, such as 1,2
    else:  # 12% is a number in disguise, and a dash stands for a value of either kind
        values = [cell.strip("%$€£¥ ") for cell in values if re.search(r"\w", cell)] or values
    n_numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in values)
    if name in needs.computed or needs.is_feature(name):
        return 2 * n_numbers >= len(values)
    return n_numbers == len(values)
