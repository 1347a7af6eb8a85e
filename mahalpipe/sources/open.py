"""The one way in: from a path or a table to a dataset."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from mahalpipe.job import Source
from mahalpipe.sources.catalog import Catalog
from mahalpipe.sources.csv.columns import agreed_columns
from mahalpipe.sources.csv.copies import CsvCopies
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.files.footers import ParquetSource, read_footer
from mahalpipe.sources.files.listing import Listing, SourceFile, list_files
from mahalpipe.sources.files.partitions import partition_values, within_window
from mahalpipe.sources.memory import table_dataset
from mahalpipe.sources.units import FileUnit, Unit, split_into_units

Footer = tuple[ParquetSource, pa.Schema]


def is_path(data: Any) -> bool:
    """Whether `data` is a path or a list of them, rather than a table."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    return isinstance(paths[0], str | os.PathLike)


@dataclass(frozen=True, repr=False)
class Opener:
    """Opens the sources of one run, listing each path and reading each footer once.

    A `section` is the part of the job that describes a source: `input` or `train`.
    """

    copies: CsvCopies
    _listings: dict[tuple[str, ...], Listing] = field(default_factory=dict)
    _footers: dict[tuple[str, str], Footer] = field(default_factory=dict)
    _schemas: dict[bytes, pa.Schema] = field(default_factory=dict)

    def open(
        self, data: Any, source: Source, section: str, array_names: Sequence[str] | None = None
    ) -> Dataset[Unit]:
        """The source's files if it has a path, and otherwise the table `data`."""
        if is_path(data):
            return self.open_files(source, section)
        return table_dataset(data, source, section, array_names)

    def listing(self, source: Source) -> Listing:
        """All that the source's paths hold, before `where` and `window` narrow it."""
        paths = (*(source.path or ()), repr(source.storage_options))
        if paths not in self._listings:
            self._listings[paths] = list_files(source)
        return self._listings[paths]

    def open_files(
        self, source: Source, section: str, pack_scopes: bool = True
    ) -> Dataset[FileUnit]:
        """`pack_scopes` lets one unit hold several files that lie outside partition folders."""
        listing = self.listing(source)
        self.copies.workers.work_on([(listing.files[0].store, listing.files[0].path)])
        files = _chosen(listing, source, section)
        # With every folder pruned, one file still gives the columns of the empty result.
        footers = self._read(files or listing.files[-1:], source)
        # A file with no rows may have any columns, or none.
        filled = [footer for footer in footers if footer[0].n_rows] or footers
        schemas, csv_types, warnings = agreed_columns(filled)
        sources = [found for found, _ in footers] if files else []
        dataset = Dataset(
            listing.title,
            Catalog(schemas, listing.partition_columns, source.date_format),
            split_into_units(sources, csv_types, pack_scopes),
            warnings=listing.warnings + warnings,
        )
        return dataset.under(source, section)

    def _read(self, files: list[SourceFile], source: Source) -> list[Footer]:
        text = [file for file in files if file.is_csv]
        copies = dict(zip(text, self.copies.of(text, source), strict=True)) if text else {}

        def read(file: SourceFile) -> Footer:
            stored = copies[file] if file.is_csv else file
            if (stored.path, file.name) not in self._footers:
                found, schema = read_footer(file, stored)
                # Thousands of files share a few schemas, which are held once each.
                schema = self._schemas.setdefault(schema.serialize().to_pybytes(), schema)
                self._footers[stored.path, file.name] = (found, schema)
            return self._footers[stored.path, file.name]

        if not any(file.store.remote for file in files):
            return list(map(read, files))
        pool = ThreadPoolExecutor(16)  # the time goes in waiting for replies
        try:
            return list(pool.map(read, files))
        finally:
            pool.shutdown(cancel_futures=True)


def _chosen(listing: Listing, source: Source, section: str) -> list[SourceFile]:
    """The files in the partition folders that `where` and `window` leave."""
    partitions = list(dict.fromkeys(file.partition for file in listing.files))
    if source.where and listing.partition_columns:
        from mahalpipe.sources.sql.expressions import prunable_partitions

        values = list(map(partition_values, partitions))
        pruned = prunable_partitions(source, f"{section}.where", values)
        partitions = [each for each, gone in zip(partitions, pruned, strict=True) if not gone]
    if source.window and partitions:
        partitions = within_window(partitions, source.window, section, listing.title)
    kept = set(partitions)
    return [file for file in listing.files if file.partition in kept]
