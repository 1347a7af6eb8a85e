"""A text table or a sheet as delimited text, so that one reader serves them all."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

lazy from python_calamine import CalamineError, CalamineWorkbook, PasswordError

from mahalpipe.errors import DataError, listed, nearest
from mahalpipe.formats.files.kinds import Format
from mahalpipe.formats.files.listing import SourceFile
from mahalpipe.formats.files.streams import ChunkStream, open_bytes
from mahalpipe.job.schema import WHITESPACE, Csv

_WORD = re.compile(r'"(?:[^"]|"")*"(?!\S)|\S+')
_CHUNK_CHARACTERS = 1 << 20


class UnstatedError(DataError):
    """A file needs a key that the job lacks. `init` states it, with `reason` as the comment."""

    def __init__(self, message: str, key: str, value: object, reason: str) -> None:
        super().__init__(message)
        self.key = key
        self.value = value
        self.reason = reason


@dataclass(frozen=True)
class Text:
    """Where a table's delimited text comes from."""

    file: SourceFile
    encoding: str
    sheet: bytes | None = None  # a workbook's cells, as CSV

    @classmethod
    def of(cls, file: SourceFile, settings: Csv) -> Text:
        if file.format is Format.WORKBOOK:
            return cls(file, "utf-8", _sheet_as_csv(file, settings.sheet))
        if settings.sheet:
            raise DataError(f"{file.path} is no workbook. Remove `csv.sheet`.")
        return cls(file, settings.encoding)

    @contextmanager
    def open_bytes(self, separator: str) -> Iterator[tuple[Any, str]]:
        """The stream and its encoding. Runs of white space, if they separate, become tabs."""
        if separator == WHITESPACE:
            with self.open() as text:
                chunks = iter(lambda: text.readlines(_CHUNK_CHARACTERS), [])
                encoded = ("".join(map(tabbed, lines)).encode() for lines in chunks)
                yield io.BufferedReader(ChunkStream(encoded)), "utf-8"
        elif self.sheet is None:
            with open_bytes(self.file) as stream:
                yield stream, self.encoding
        else:
            yield io.BytesIO(self.sheet), self.encoding

    @contextmanager
    def open(self, separator: str = ",") -> Iterator[io.TextIOWrapper]:
        try:
            with self.open_bytes(separator) as (stream, encoding):
                encoding = "utf-8-sig" if encoding == "utf-8" else encoding
                yield io.TextIOWrapper(stream, encoding, newline="")
        except UnicodeError:
            raise self.wrong_encoding() from None

    def wrong_encoding(self) -> DataError:
        return DataError(
            f"{self.file.path} is not {self.encoding} text. Set `csv.encoding` under `input` "
            "(such as cp1252, gbk or utf-16), or save the file as UTF-8."
        )


def delimiter_of(separator: str) -> str:
    return "\t" if separator == WHITESPACE else separator


def tabbed(line: str) -> str:
    return "\t".join(_WORD.findall(line) if '"' in line else line.split()) + "\n"


def _sheet_as_csv(file: SourceFile, name: str | None) -> bytes:
    try:
        with file.store.open(file.path, streaming=True) as handle:
            workbook = CalamineWorkbook.from_filelike(handle)
        names = workbook.sheet_names
        if name is not None and name not in names:
            raise DataError(f"{file.path} has no sheet `{name}`. {nearest(name, names)}")
        sheets = {
            each: workbook.get_sheet_by_name(each, load_merged_cells=False)
            for each in ([name] if name else names)
        }
    except PasswordError:
        raise DataError(f"{file.path} is encrypted. Save it without a password.") from None
    except CalamineError as error:
        raise DataError(
            f"{file.path} is damaged, encrypted or no workbook ({error}). Save it again."
        ) from None
    largest = max(sheets, key=lambda each: sheets[each].height * sheets[each].width)
    if len(filled := [each for each, sheet in sheets.items() if sheet.height]) > 1:
        raise UnstatedError(
            f"{file.path} has several sheets: {listed(filled)}. Set `csv.sheet` under `input`.",
            "sheet",
            largest,
            f"the largest of {listed(filled)}",
        )
    text = io.StringIO()
    rows = sheets[largest].to_python(skip_empty_area=False)
    csv.writer(text).writerows(map(_cell_text, row) for row in rows)
    return text.getvalue().encode()


def _cell_text(value: object) -> object:
    """A workbook stores whole numbers as floats."""
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return f"{value:.0f}" if whole else value
