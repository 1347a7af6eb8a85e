"""The plan of an input: its columns and its units, frozen once for every pass."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Generic, TypeVar

import pyarrow as pa

from mahalpipe.errors import JobError, nearest
from mahalpipe.job import Source
from mahalpipe.sources.batches import bind
from mahalpipe.sources.catalog import Catalog
from mahalpipe.sources.csv import values as csv_values
from mahalpipe.sources.files.footers import ParquetSource, read_footer
from mahalpipe.sources.files.listing import Listing, SourceFile
from mahalpipe.sources.files.partitions import partition_values, window_values
from mahalpipe.sources.units import FileUnit, Unit, split_into_units

if TYPE_CHECKING:
    from mahalpipe.sources.expressions import Expression

U = TypeVar("U", bound=Unit, covariant=True)
# Gives the Parquet copy of each CSV file.
Converter = Callable[[list[SourceFile], Source], list[SourceFile]]
_CSV_WARNINGS = {
    "blank": "{:,} CSV rows with every cell empty were taken as blank lines.",
    "marked_labels": "{:,} CSV labels such as NA or null were taken as missing. If that is a "
    "class, list the label under `input.null_values` with its own codes, or with [].",
}


@dataclass(frozen=True, repr=False)
class Dataset(Generic[U]):
    label: str  # for messages
    catalog: Catalog
    units: Sequence[U]
    where: "Expression | None" = None
    warnings: list[str] = field(default_factory=list)

    @property
    def n_rows(self) -> int:
        """Before `where`."""
        return sum(unit.n_rows for unit in self.units)

    def under(self, source: Source, key: str) -> "Dataset[U]":
        """With the source's `where`, once the columns that it names are known to be there."""
        for name in source.null_values if isinstance(source.null_values, dict) else ():
            self.catalog.require(name, "null_values", everywhere=False)
        return self.filtered_by(source.where, key)

    def filtered_by(self, where: str | None, key: str) -> "Dataset[U]":
        """With this condition in place of any other. `key` is `input` or `train`."""
        bound = bind(where, f"{key}.where", self.catalog, condition=True) if where else None
        return replace(self, where=bound)


def file_names(units: Sequence[Unit]) -> set[str]:
    return {piece.name for unit in units for piece in unit.pieces}


class Planner:
    """Plans the inputs of one run, reading each footer once."""

    def __init__(self, convert: Converter) -> None:
        self._convert = convert
        self._footers: dict[tuple[str, str], tuple[ParquetSource, pa.Schema]] = {}
        self._schemas: dict[bytes, pa.Schema] = {}

    def plan(
        self, listing: Listing, source: Source, key: str, across_scopes: bool = True
    ) -> Dataset[FileUnit]:
        """`key` is the job key of the source: `input` or `train`."""
        files, keys = listing.files, listing.partition_keys
        if source.where and keys:
            files = self._prune(files, source, key)
        if source.window and files:
            name = source.window.partition
            if name not in keys:
                hint = nearest(name, keys) if keys else "It has no `key=value` folders."
                raise JobError(f"`{key}.window`: {listing.label} has no partition `{name}`. {hint}")
            values = [partition_values(file.partition)[name] for file in files]
            chosen = window_values(source.window, {value for value in values if value is not None})
            files = [file for file, value in zip(files, values, strict=True) if value in chosen]

        # With every folder pruned, one file still gives the columns of the empty result.
        footers = self._read(files or listing.files[-1:], source)
        catalog, csv_types, warnings = _catalog(footers, keys)
        sources = [found for found, _ in footers] if files else []
        units = split_into_units(sources, csv_types, across_scopes)
        dataset = Dataset(listing.label, catalog, units, None, listing.warnings + warnings)
        return dataset.under(source, key)

    def _prune(self, files: list[SourceFile], source: Source, key: str) -> list[SourceFile]:
        from mahalpipe.sources.expressions import prunable_partitions

        partitions = list(dict.fromkeys(file.partition for file in files))
        values = [partition_values(partition) for partition in partitions]
        pruned = prunable_partitions(source.where or "", f"{key}.where", values, source.null_values)
        gone = {partition for partition, drop in zip(partitions, pruned, strict=True) if drop}
        return [file for file in files if file.partition not in gone]

    def _read(
        self, files: list[SourceFile], source: Source
    ) -> list[tuple[ParquetSource, pa.Schema]]:
        text = [file for file in files if file.is_csv]
        copies = dict(zip(text, self._convert(text, source), strict=True)) if text else {}

        def read(file: SourceFile) -> tuple[ParquetSource, pa.Schema]:
            stored = copies[file] if file.is_csv else file
            if (stored.path, file.name) not in self._footers:
                found, schema = read_footer(file, stored)
                # Thousands of files share a few schemas, which are held once each.
                schema = self._schemas.setdefault(schema.serialize().to_pybytes(), schema)
                self._footers[stored.path, file.name] = found, schema
            return self._footers[stored.path, file.name]

        if not any(file.store.remote for file in files):
            return list(map(read, files))
        pool = ThreadPoolExecutor(16)  # the time goes in waiting for replies
        try:
            return list(pool.map(read, files))
        finally:
            pool.shutdown(cancel_futures=True)


def _catalog(
    footers: list[tuple[ParquetSource, pa.Schema]], partition_keys: list[str]
) -> tuple[Catalog, dict[str, pa.DataType], list[str]]:
    # A file with no rows may have any columns, or none.
    filled = [each for each in footers if any(rows for rows, _ in each[0].row_groups)] or footers
    distinct = {id(schema): (source.file.path, schema) for source, schema in reversed(filled)}
    order = dict.fromkeys(id(schema) for _, schema in filled)

    notes = {
        id(schema): json.loads(schema.metadata[b"mahalpipe.csv"])
        for source, schema in filled
        if source.file.is_csv
    }
    kinds: dict[str, str] = {}
    for note in notes.values():
        for name, kind in note["kinds"].items():
            kinds[name] = csv_values.widest(kind, kinds.get(name, kind))
    csv_types = {name: csv_values.KINDS[kind] for name, kind in kinds.items()}

    schemas = []
    for path, schema in (distinct[each] for each in order):
        if note := notes.get(id(schema)):
            schema = pa.schema(
                (each.name, csv_types[each.name]) if each.name in note["kinds"] else each
                for each in schema
                if each.name not in note["unused"]
            )
        schemas.append((path, schema))
    warnings = []
    for key, text in _CSV_WARNINGS.items():
        if count := sum(notes[id(schema)][key] for source, schema in filled if source.file.is_csv):
            warnings.append(text.format(count))
    return Catalog(schemas, partition_keys), csv_types, warnings
