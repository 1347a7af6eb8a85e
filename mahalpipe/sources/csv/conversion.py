"""Streaming a CSV file into Parquet once, so that every pass has one reader."""

import csv
import json
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import islice

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from mahalpipe.encoding import digest
from mahalpipe.errors import DataError
from mahalpipe.job.schema import Csv
from mahalpipe.sources.arrow import filtered
from mahalpipe.sources.csv import values as csv_values
from mahalpipe.sources.csv.layout import Needs, find_layout, open_bytes, open_text, wrong_encoding
from mahalpipe.sources.csv.totals import Totals
from mahalpipe.sources.files.footers import check_unchanged, end_checksum, reading
from mahalpipe.sources.files.listing import SourceFile

_BLOCK_BYTES = 1 << 21  # the reader keeps a few dozen blocks in hand
_ROW_GROUP_BYTES = 1 << 26
_LIMIT_LOCK = threading.Lock()


def convert_csv(
    file: SourceFile,
    target: str,
    needs: Needs,
    settings: Csv,
    between_blocks: Callable[[], None] = lambda: None,
    max_blocks: int | None = None,
) -> None:
    """Features become float64. Other columns stay text, and the footer says what they could be."""
    with reading(file):
        conversion = _Conversion(file, needs, settings)
        with pq.ParquetWriter(
            target,
            conversion.schema,
            compression="none",
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
        ) as writer:
            pending: list[pa.RecordBatch] = []
            for block in _read_ahead(islice(conversion.blocks(), max_blocks)):
                between_blocks()
                pending.append(conversion.convert(block))
                if len(pending) * _BLOCK_BYTES >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(pending))
                    pending = []
            if pending:
                writer.write_table(pa.Table.from_batches(pending))
            conversion.refuse_totals()
            source = [end_checksum(file), digest(needs, settings.model_dump())]
            notes = {"mahalpipe.csv": conversion.notes(), "mahalpipe.source": source}
            writer.add_key_value_metadata({key: json.dumps(each) for key, each in notes.items()})
    check_unchanged(file)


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


class _Conversion:
    """One file on its way to Parquet, with what its rows have shown so far."""

    def __init__(self, file: SourceFile, needs: Needs, settings: Csv) -> None:
        self.file = file
        self.needs = needs
        self.settings = settings
        self.layout = layout = find_layout(file, needs, settings)
        wanted = {*needs.names, *layout.numeric}
        names = [name for name in layout.names if needs.keep_all or name in wanted]
        features = set(layout.numeric) - set(layout.computed)
        self.kinds = {name: "empty" for name in names if name not in features}
        self.schema = pa.schema(
            (n, pa.string() if n in self.kinds else pa.float64()) for n in names
        )
        self.mark: str | None = settings.decimal
        self.n_rows = self.blank_rows = self.marked_labels = 0
        self.totals = Totals(layout.numeric)

    def notes(self) -> dict[str, object]:
        return {
            "kinds": self.kinds,
            "unused": [name for name in self.layout.unnamed if self.kinds.get(name) == "empty"],
            "blank": self.blank_rows,
            "marked_labels": self.marked_labels,
        }

    def blocks(self) -> Iterator[pa.RecordBatch]:
        """The rows that are not blank, as text."""
        layout = self.layout
        last = None

        def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
            return "error" if row.text.replace(layout.separator, "").strip() else "skip"

        try:
            with open_bytes(self.file) as stream:
                for block in pyarrow.csv.open_csv(
                    stream,
                    pyarrow.csv.ReadOptions(
                        block_size=_BLOCK_BYTES,
                        skip_rows=layout.header_lines,
                        column_names=layout.names,
                        encoding=self.settings.encoding,
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=layout.separator,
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
            raise wrong_encoding(self.file, self.settings.encoding) from None
        except pa.ArrowInvalid as error:
            if self._count_rows():  # a header alone is a table with no rows
                raise DataError(f"{self.file.path} cannot be read as CSV: {error}.") from None
        # A quote left open in the last column swallows the rows after it without complaint.
        if last and ("\n" in last or "\r" in last):
            self._count_rows()

    def convert(self, block: pa.RecordBatch) -> pa.RecordBatch:
        self.mark = self.mark or self._find_mark(block)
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
            raise self._bad_cell(cells, name, error.row) from None

    def _text(self, cells: pa.Array, name: str) -> pa.Array:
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

    def refuse_totals(self) -> None:
        if (row := self.totals.closing_row(self.n_rows)) is not None:
            raise DataError(
                f"{self.file.path}, line {self._line_of(row)}: this row holds the totals or the "
                "averages of the rows above it. Remove it, and any like it."
            )

    def _find_mark(self, block: pa.RecordBatch) -> str | None:
        columns = {name: block.column(name) for name in self.layout.numeric}
        if mark := next(filter(None, map(csv_values.decimal_mark, columns.values())), None):
            return mark
        if self.layout.separator == ";":  # where a point often groups thousands
            for name, cells in columns.items():
                unclear = csv_values.matching(csv_values.cleaned(cells), csv_values.AMBIGUOUS % ".")
                if unclear.any():
                    raise self._bad_cell(cells, name, int(unclear.argmax()))
        return None

    def _bad_cell(self, cells: pa.Array, name: str, row: int) -> DataError:
        line = self._line_of(self.n_rows + row)
        value = cells[row].as_py()
        place = f"{self.file.path}, line {line}, column `{name}`"
        if csv_values.matching(
            csv_values.cleaned(cells[row : row + 1]), csv_values.AMBIGUOUS % ".,"
        )[0]:
            return DataError(
                f"{place}: {value!r} could be a decimal or a number of thousands. "
                'Set `csv.decimal` under `input` to "." or ",".'
            )
        return DataError(
            f"{place}: {value!r} is not a number with {self.mark or '.'!r} as its decimal mark. "
            "Correct it, or list it in `null_values` if it means a missing value."
        )

    def _line_of(self, row: int) -> int | str:
        with closing(self._lines()) as lines:
            return next(islice(lines, row, None), "?")

    def _count_rows(self) -> int:
        """Raises for the first malformed row."""
        return sum(1 for _ in self._lines())

    def _lines(self) -> Generator[int, None, None]:
        """The line that each row starts on. Slow, and so used only to explain a failure."""
        width = len(self.layout.names)
        with _long_cells(), open_text(self.file, self.settings.encoding) as text:
            line = self.layout.header_lines + 1
            body = islice(text, self.layout.header_lines, None)
            reader = csv.reader(body, delimiter=self.layout.separator, strict=True)
            try:
                for cells in reader:
                    if len(cells) != width and "".join(cells).strip():
                        raise DataError(
                            f"{self.file.path}, line {line}: {len(cells)} cells, but the header "
                            f"has {width}. Remove any note or total there, and put quotes around "
                            f"values that contain {self.layout.separator!r}."
                        )
                    if len(cells) == width and any(cells):
                        yield line
                    line = self.layout.header_lines + reader.line_num + 1
            except csv.Error as error:
                raise DataError(
                    f"{self.file.path}, line {line}: a quote is not closed properly ({error}). "
                    "Close it, and double any quote inside a value."
                ) from None
