"""A text table as batches: numbers where the job needs them, and faults by line and column."""

import csv
import json
import re
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice, starmap

import pyarrow as pa
import pyarrow.csv

from mahalpipe.errors import DataError, listed
from mahalpipe.formats.arrow import filtered, to_arrow
from mahalpipe.formats.csv import values as csv_values
from mahalpipe.formats.csv.layout import MAX_ROW_BYTES, find_layout, row_too_long
from mahalpipe.formats.csv.needs import Needs
from mahalpipe.formats.csv.text import Text, UnstatedError, delimiter_of
from mahalpipe.formats.csv.totals import Totals
from mahalpipe.formats.files.listing import SourceFile
from mahalpipe.job.schema import Csv

_BLOCK_BYTES = MAX_ROW_BYTES  # the reader keeps a few dozen blocks in hand
_MOST_WORDS = 20
_NUMERAL = r"(?i)^\W*(\d|inf(inity)?$|true$|false$)"
_LIMIT_LOCK = threading.Lock()


def _read_ahead(blocks: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Splits the next block into cells while the last is turned into numbers."""
    with ThreadPoolExecutor(1) as pool:
        ahead = deque(pool.submit(next, blocks, None) for _ in range(8))
        while (block := ahead.popleft().result()) is not None:
            ahead.append(pool.submit(next, blocks, None))
            yield block


@contextmanager
def _long_cells() -> Iterator[None]:
    """The `csv` module's limit is the whole process's, so it is put back."""
    with _LIMIT_LOCK:
        previous = csv.field_size_limit(max(csv.field_size_limit(), 2 * _BLOCK_BYTES))
        try:
            yield
        finally:
            csv.field_size_limit(previous)


class _BadCellsError(Exception):
    """The first cell of a block's column that cannot be read as a number."""

    def __init__(self, name: str, row: int, value: str) -> None:
        self.name = name
        self.row = row
        self.value = value.strip()


class TextTable:
    """One file on its way to Parquet, with what its rows have shown so far."""

    def __init__(self, file: SourceFile, needs: Needs, settings: Csv) -> None:
        self.file = file
        self.needs = needs
        self.settings = settings
        self.text = Text.of(file, settings)
        self.layout = layout = find_layout(self.text, needs, settings)
        self.delimiter = delimiter_of(layout.separator)
        wanted = {*needs.names, *layout.numeric}
        names = [name for name in layout.names if needs.keep_all or name in wanted]
        features = set(layout.numeric) - set(layout.computed)
        self.kinds = {name: "empty" for name in names if name not in features}
        self.schema = pa.schema(
            (n, pa.string() if n in self.kinds else pa.float64()) for n in names
        )
        self.mark: str | None = settings.decimal
        self.marked: set[str] = set()  # the columns that have shown the mark themselves
        self.n_rows = 0
        self.blank_rows = 0
        self.marked_labels = 0
        self.totals = Totals(layout.numeric)

    def notes(self) -> dict[str, object]:
        return {
            "kinds": self.kinds,
            "unused": [name for name in self.layout.unnamed if self.kinds.get(name) == "empty"],
            "blank": self.blank_rows,
            "marked_labels": self.marked_labels,
        }

    def batches(self, preview: bool) -> Iterator[pa.RecordBatch]:
        blocks = _read_ahead(islice(self._blocks(), 1 if preview else None))
        for block in blocks:
            try:
                yield self._convert(block)
            except _BadCellsError as error:
                raise self._explain(error, chain([block], blocks)) from None
        self._refuse_totals()

    def _blocks(self) -> Iterator[pa.RecordBatch]:
        """The rows that are not blank, as text."""
        layout = self.layout
        last = None

        def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
            return "error" if row.text.replace(self.delimiter, "").strip() else "skip"

        try:
            with self.text.open_bytes(layout.separator) as (stream, encoding):
                for block in pyarrow.csv.open_csv(
                    stream,
                    pyarrow.csv.ReadOptions(
                        block_size=_BLOCK_BYTES,
                        skip_rows=layout.header_lines,
                        column_names=layout.names,
                        encoding=encoding,
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=self.delimiter,
                        newlines_in_values=True,
                        invalid_row_handler=on_ragged,
                    ),
                    pyarrow.csv.ConvertOptions(
                        column_types=dict.fromkeys(layout.names, pa.string()),
                        null_values=[""],
                        strings_can_be_null=True,
                    ),
                ):
                    if (blank := csv_values.blank_rows(block)).any():
                        self.blank_rows += int(blank.sum())
                        block = filtered(block, ~blank)
                    if len(block):
                        last = block.columns[-1][-1].as_py()
                        yield block
        except UnicodeError:
            raise self.text.wrong_encoding() from None
        except pa.ArrowInvalid as error:
            if self._count_rows():  # a header alone is a table with no rows
                raise DataError(f"{self.file.path} cannot be read as CSV: {error}.") from None
        # A quote left open in the last column swallows the rows after it without complaint.
        if last and ("\n" in last or "\r" in last):
            self._count_rows()

    def _convert(self, block: pa.RecordBatch) -> pa.RecordBatch:
        self.mark = self.mark or self._find_mark(block)
        self._refuse_unclear_marks(block)
        columns = [
            (self._text if name in self.kinds else self._numbers)(block.column(name), name)
            for name in self.schema.names
        ]
        converted = pa.RecordBatch.from_arrays(columns, schema=self.schema)
        self.totals.add(block, converted)
        self.n_rows += len(block)
        return converted

    def _numbers(self, cells: pa.Array, name: str) -> pa.Array:
        stated = self.settings.decimal is not None
        try:
            return csv_values.parse_numbers(cells, self.mark or ".", stated, self.needs.codes(name))
        except csv_values.NotANumberError as error:
            raise _BadCellsError(name, int(error.rows[0]), cells[error.rows[0]].as_py()) from None

    def _text(self, cells: pa.Array, name: str) -> pa.Array:
        cells = csv_values.unpadded(cells)
        markers = csv_values.MARKERS
        if name == self.needs.label:
            markers = self.layout.label_markers
            filled = csv_values.cleaned(cells, [""])
            cells = csv_values.cleaned(cells, markers)
            self.marked_labels += cells.null_count - filled.null_count
        kind = csv_values.lossless_kind(cells, self.kinds[name], self.mark or ".", markers)
        if name in self.layout.computed and kind in ("float", "text"):
            cells = self._numbers(cells, name).cast(pa.string())
            kind = "float"
        elif name in self.layout.computed:
            cells = csv_values.cleaned(cells)
        self.kinds[name] = kind
        return cells

    def _refuse_totals(self) -> None:
        if (row := self.totals.closing_row(self.n_rows)) is not None:
            raise DataError(
                f"{self.file.path}, line {self._line_of(row)}: this row holds the totals or the "
                "averages of the rows above it. Remove it, and any like it."
            )

    def _find_mark(self, block: pa.RecordBatch) -> str | None:
        marks = (csv_values.decimal_mark(block.column(name)) for name in self.layout.numeric)
        return next(filter(None, marks), None)

    def _refuse_unclear_marks(self, block: pa.RecordBatch) -> None:
        """Where the mark may also group thousands, another column's use of it proves little."""
        mark = self.mark or "."
        if self.settings.decimal or (mark == "." and self.layout.separator != ";"):
            return
        for name in (name for name in self.layout.numeric if name not in self.marked):
            cells = csv_values.cleaned(block.column(name))
            unclear = csv_values.matching(cells, csv_values.AMBIGUOUS % mark)
            if csv_values.decimal_mark(cells) == mark:
                self.marked.add(name)
            elif unclear.any() and (
                self.mark in (None, self.delimiter)
                or csv_values.matching(cells, r"^[-+]?\d{2,3}$").any()
            ):
                row = int(unclear.argmax())
                raise _BadCellsError(name, row, cells[row].as_py())

    def _explain(self, error: _BadCellsError, rest: Iterator[pa.RecordBatch]) -> DataError:
        value = error.value
        line = self._line_of(self.n_rows + error.row)
        place = f"{self.file.path}, line {line}, column `{error.name}`"
        if re.match(csv_values.AMBIGUOUS % ".,", value):
            return DataError(
                f"{place}: {value!r} could be a decimal or a number of thousands. "
                'Set `csv.decimal` under `input` to "." or ",".'
            )
        if value == error.name:
            return DataError(f"{place}: the header is repeated here. Remove that line.")
        if not _is_word(value):
            return DataError(
                f"{place}: {value!r} is not a number with {self.mark or '.'!r} as its decimal "
                "mark. Correct it, list it in `null_values` if it means a missing value, or leave "
                "the column out."
            )
        words = self._words(value, rest)
        return UnstatedError(
            f"{place}: {value!r} is not a number. If the words among the numbers all mean a "
            f"missing value, list them in `null_values`: {json.dumps(words, ensure_ascii=False)}.",
            "null_values",
            words,
            f"{listed(words)} among numbers",
        )

    def _words(self, first: str, blocks: Iterator[pa.RecordBatch]) -> list[str]:
        """All that stand in for numbers, so that one run finds them."""
        words = {first: None}
        with suppress(DataError):  # any other fault waits for its turn
            for block, name in ((block, name) for block in blocks for name in self.layout.numeric):
                cells = csv_values.cleaned(block.column(name), self._markers(name))
                found = cells.filter(to_arrow(~csv_values.matching(cells, _NUMERAL))).unique()
                words |= dict.fromkeys(filter(None, found[:_MOST_WORDS].to_pylist()))
                if len(words) >= _MOST_WORDS:
                    break
        return list(words)

    def _markers(self, name: str) -> list[str]:
        return [*csv_values.MARKERS, *self.needs.codes(name)]

    def _within_limit(self, number: int, line: str) -> str:
        if len(line.encode()) >= MAX_ROW_BYTES:
            raise row_too_long(self.file.path, number)
        return line

    def _line_of(self, row: int) -> int | str:
        with closing(self._lines()) as lines:
            return next(islice(lines, row, None), "?")

    def _count_rows(self) -> int:
        """Raises for the first malformed row."""
        return sum(1 for _ in self._lines())

    def _lines(self) -> Generator[int]:
        """The line that each row starts on. Slow, and so used only to explain a failure."""
        width = len(self.layout.names)
        with _long_cells(), self.text.open(self.layout.separator) as text:
            line = self.layout.header_lines + 1
            lines = enumerate(iter(lambda: text.readline(MAX_ROW_BYTES), ""), 1)
            body = starmap(self._within_limit, islice(lines, self.layout.header_lines, None))
            reader = csv.reader(body, delimiter=self.delimiter, strict=True)
            try:
                for cells in reader:
                    if len(cells) != width and "".join(cells).strip():
                        raise DataError(
                            f"{self.file.path}, line {line}: {len(cells)} cells, but the header "
                            f"has {width}. Remove any note or total there, and put quotes around "
                            "values that contain the separator. If the table has no header, set "
                            "`csv.header: false`."
                        )
                    if len(cells) == width and any(cells):
                        yield line
                    line = self.layout.header_lines + reader.line_num + 1
            except csv.Error as error:
                raise DataError(
                    f"{self.file.path}, line {line}: a quote is not closed properly ({error}). "
                    "Close it, and double any quote inside a value."
                ) from None


def _is_word(cell: str) -> bool:
    return not re.search(_NUMERAL, cell)
