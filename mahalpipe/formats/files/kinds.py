"""Which format a file holds, and which of a folder's files are its table."""

import posixpath
from collections import Counter
from enum import Enum

from mahalpipe.errors import DataError
from mahalpipe.storage import Stat, Store


class Format(Enum):
    """A kind of file that can be read."""

    PARQUET = "Parquet"
    TEXT = "CSV"
    WORKBOOK = "Excel"
    JSON_LINES = "JSON Lines"
    FEATHER = "Feather"


COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
_USUAL = dict.fromkeys([".parquet", ".parq", ".pq"], Format.PARQUET)
_USUAL |= dict.fromkeys([".csv", ".tsv"], Format.TEXT)
_SUFFIXES = _USUAL | dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], Format.WORKBOOK)
_SUFFIXES |= dict.fromkeys([".jsonl", ".ndjson"], Format.JSON_LINES)
_SUFFIXES |= dict.fromkeys([".feather", ".arrow"], Format.FEATHER)
# The formats that are not read, each with its suffixes and the bytes that it starts with.
_OTHERS: dict[str, tuple[str, bytes | None]] = {
    "ORC": (".orc", None),
    "Avro": (".avro", b"Obj\x01"),
    "HDF5": (".h5 .hdf5 .hdf", b"\x89HDF"),
    "NetCDF": (".nc", b"CDF\x01"),
    "MATLAB": (".mat", b"MATLAB 5"),
    "NumPy": (".npy .npz", b"\x93NUMPY"),
    "pickle": (".pkl .pickle .joblib", None),
    "SQLite": (".sqlite .sqlite3", b"SQLite format"),
    "DuckDB": (".duckdb", None),
    "JSON": (".json .geojson", None),
    "XML or HTML": (".xml .html .htm", b"<?xml"),
    "YAML": (".yaml .yml", None),
    "Markdown": (".md", None),
    "ARFF": (".arff", None),
    "R": (".rds .rda .rdata", None),
    "SAS, SPSS or Stata": (".sas7bdat .xpt .sav .dta", None),
    "PDF": (".pdf", b"%PDF"),
    "Word": (".doc .docx", None),
    "an image": (".png .jpg .jpeg .tif .tiff", b"\x89PNG"),
    "an archive": (".tar .tgz .7z .rar", None),
}


def compression_of(path: str) -> str | None:
    return COMPRESSIONS.get(posixpath.splitext(path.lower())[1])


def suffix_of(path: str) -> str:
    """In lower case, and under any compression."""
    stem, suffix = posixpath.splitext(path.lower())
    return posixpath.splitext(stem)[1] if suffix in COMPRESSIONS else suffix


def formats_of(store: Store, files: dict[str, Stat]) -> dict[str, Format]:
    """Of the files that make up the table, by path: any Parquet and CSV files, or else those
    with the suffix that holds the most bytes. The others are notes or exports beside them."""
    found = {path: _format(store, path, stat) for path, stat in files.items()}
    readable = {path: kind for path, kind in found.items() if isinstance(kind, Format)}
    usual = {
        path: kind
        for path, kind in readable.items()
        if kind is Format.PARQUET or suffix_of(path) in _USUAL
    }
    if found and not readable:
        path = max(files, key=files.__getitem__)
        raise DataError(
            f"{path} is {found[path]}, which is not read. Save the table as Parquet, CSV, Excel, "
            "JSON Lines (.jsonl) or Feather."
        )
    if usual or not readable:
        return usual
    sizes: Counter[str] = Counter()
    for path in readable:
        sizes[_family(path)] += files[path].size
    [(family, _)] = sizes.most_common(1)
    return {path: kind for path, kind in readable.items() if _family(path) == family}


def _family(path: str) -> str:
    """Loggers number their files in the suffix."""
    return suffix_of(path).rstrip(".0123456789")


def _format(store: Store, path: str, stat: Stat) -> Format | str:
    """The name of a format that is not read."""
    suffix = suffix_of(path)
    if suffix in _SUFFIXES and not compression_of(path):
        return _SUFFIXES[suffix]
    if _SUFFIXES.get(suffix) in (Format.TEXT, Format.JSON_LINES):
        return _SUFFIXES[suffix]
    start = b""
    if stat.size:
        with store.open(path) as file:
            start = file.read(16)
    if start.startswith(b"PAR1"):  # Hive and Athena write Parquet with no suffix
        return Format.PARQUET
    if suffix in _SUFFIXES:
        return f"compressed {_SUFFIXES[suffix].value}"
    for name, (suffixes, magic) in _OTHERS.items():
        if suffix in suffixes.split() or (magic and start.startswith(magic)):
            return name if name.startswith("an ") else f"in {name} format"
    return Format.TEXT
