"""The one way in: from a path or a table to a dataset."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from mahalpipe.errors import BadFilesError, DataError, JobError, listed
from mahalpipe.formats.csv.columns import agreed_columns
from mahalpipe.formats.files.footers import ParquetSource, read_footer, without_empty_types
from mahalpipe.formats.files.listing import Listing, SourceFile, list_files
from mahalpipe.formats.files.partitions import partition_values, within_window
from mahalpipe.formats.tables.reading import Snapshots
from mahalpipe.job import Source
from mahalpipe.sources.bad_files import damage_within
from mahalpipe.sources.catalog import Catalog
from mahalpipe.sources.copies import Copies
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.memory import kind_of, table_dataset
from mahalpipe.sources.pivot.columns import after_pivot, wide_schema
from mahalpipe.sources.units import FileUnit, Unit, split_into_units
from mahalpipe.storage import Store
lazy from mahalpipe.sources.pivot.folders import wide_files, wide_footers
lazy from mahalpipe.sources.pivot.readings import Recipe
lazy from mahalpipe.sources.pivot.widening import widened
lazy from mahalpipe.sources.sql.expressions import prunable_partitions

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

    copies: Copies
    bad_files: dict[str, str] = field(default_factory=dict)  # by path: why each cannot be read
    eager: bool = False  # every file that it opens will be read in this process
    skipped: dict[SourceFile, str] = field(default_factory=dict)  # those of them that it left out
    _listings: dict[tuple[str, ...], Listing] = field(default_factory=dict)
    _snapshots: Snapshots = field(default_factory=Snapshots)
    _footers: dict[tuple[object, ...], Footer] = field(default_factory=dict)
    _schemas: dict[bytes, pa.Schema] = field(default_factory=dict)

    def open(
        self, data: Any, source: Source, section: str, array_names: Sequence[str] | None = None
    ) -> Dataset[Unit]:
        """The source's files if it has a path, and otherwise the table `data`."""
        if is_path(data):
            return self.open_files(source, section)
        if source.version is not None:
            raise JobError(f"`{section}.version` needs the path of a Delta or Iceberg table.")
        if source.pivot:
            data, warnings = self.wide_table(data, source, section)
            wide = table_dataset(data, after_pivot(source), section)
            return replace(wide, warnings=warnings, is_pivoted=True)
        return table_dataset(data, source, section, array_names)

    def wide_table(self, table: Any, source: Source, section: str) -> tuple[pa.Table, list[str]]:
        """A long table in memory under the source's `pivot`, and any warnings."""
        assert source.pivot is not None
        if kind_of(table) == "numpy":
            raise DataError("`pivot` needs a table with named columns, not an array.")
        unfiltered = source.model_copy(update={"where": None, "null_values": None})
        long = table_dataset(table, unfiltered, section, as_matrix=False)
        needs = self.copies.needs(source)
        recipe = Recipe.of(source.pivot, long.catalog, needs.null_values)
        batches = list(widened(long.units, recipe, long.title))
        schemas = [batch.schema for batch in batches]
        schema, warnings = wide_schema(schemas, source.pivot, needs, (), long.title)
        wide = pa.Table.from_batches(batches)
        columns = [
            wide[each.name] if each.name in wide.schema.names else pa.nulls(len(wide), each.type)
            for each in schema
        ]
        return pa.Table.from_arrays(columns, schema=schema), warnings

    def listing(self, source: Source) -> Listing:
        """All that the source's paths hold, before `where` and `window` narrow it. Under a
        `pivot`, one file stands for all that are pivoted together."""
        listing = self._stored(source)
        if not source.pivot:
            return listing
        return replace(listing, files=list(wide_files(listing.files, source.pivot)))

    def _stored(self, source: Source) -> Listing:
        paths = (*(source.path or ()), repr(source.storage_options), repr(source.version))
        if paths not in self._listings:
            self._listings[paths] = list_files(source, self._snapshots)
        return self._listings[paths]

    def open_files(
        self, source: Source, section: str, pack_scopes: bool = True
    ) -> Dataset[FileUnit]:
        """`pack_scopes` lets one unit hold several files that lie outside partition folders."""
        listing = self._stored(source)
        self.copies.workers.work_on([(listing.files[0].store, listing.files[0].path)])
        files = _chosen(listing, source, section)
        # With every folder pruned, one file still gives the columns of the empty result.
        wanted = files or listing.files[-1:]
        footers = self._read(wanted, source)
        skipped = self._skip_or_refuse(wanted, footers, source)
        # A file with no rows may have any columns, or none.
        filled = [footer for footer in footers if footer[0].n_rows] or footers
        schemas, csv_types, warnings = agreed_columns(without_empty_types(filled))
        catalog = Catalog(schemas, listing.partition_columns, source.date_format)
        sources = [found for found, _ in footers]
        if source.pivot:
            try:
                sources, catalog, more = self._pivoted(sources, csv_types, catalog, source)
            except BadFilesError as error:
                if error.faults.keys() <= self.bad_files.keys():
                    raise
                self.bad_files.update(error.faults)
                return self.open_files(source, section, pack_scopes)
            warnings += more
            if not (pack_scopes or catalog.partition_columns) and len(files) > 1:
                warnings.append(
                    "`pivot` takes files outside partition folders as one table, so a new file "
                    "has them all scored again. Put each day's files in a folder such as "
                    "day=2026-03-01/."
                )
        dataset = Dataset(
            listing.title,
            catalog,
            split_into_units(sources if files else [], csv_types, pack_scopes),
            warnings=listing.warnings + skipped + warnings,
            is_pivoted=source.pivot is not None,
            snapshots={section: listing.snapshot.facts} if listing.snapshot else {},
        )
        return dataset.under(after_pivot(source), section)

    def _pivoted(
        self,
        sources: list[ParquetSource],
        csv_types: dict[str, pa.DataType],
        catalog: Catalog,
        source: Source,
    ) -> tuple[list[ParquetSource], Catalog, list[str]]:
        """The wide copies of long files, their columns, and any warnings."""
        pivot = source.pivot
        assert pivot is not None
        title = self._stored(source).title
        needs = self.copies.needs(source)
        recipe = Recipe.of(pivot, catalog, needs.null_values)
        footers = wide_footers(sources, csv_types, recipe, self.copies, title)
        keys = [key for key in catalog.partition_columns if key != pivot.names]
        schemas = [schema for found, schema in footers if found.n_rows]
        previewed = bool(self.copies.previewed)
        schema, warnings = wide_schema(schemas, pivot, needs, keys, title, previewed)
        wide = Catalog([(f"{title}, once pivoted,", schema)], keys, source.date_format)
        return [found for found, _ in footers], wide, warnings

    def _read(self, files: list[SourceFile], source: Source) -> list[Footer]:
        """Of the files that can be read."""
        text = [file for file in files if file.is_converted and file.path not in self.bad_files]
        copies = dict(zip(text, self.copies.of(text, source), strict=True)) if text else {}

        require = self.copies.workers.require_footer

        def read(file: SourceFile) -> Footer | None:
            stored = copies.get(file, file)
            if isinstance(stored, BadFilesError):
                self.bad_files[file.path] = str(stored)
            if isinstance(stored, BadFilesError) or file.path in self.bad_files:
                return None
            key = (stored.path, file.name, file.live)
            if key not in self._footers:
                try:
                    found, schema = read_footer(file, stored, require, self.eager)
                except BadFilesError as error:
                    self.bad_files[file.path] = str(error)
                    return None
                # Thousands of files share a few schemas, which are held once each.
                schema = self._schemas.setdefault(schema.serialize().to_pybytes(), schema)
                self._footers[key] = (found, schema)
            return self._footers[key]

        store = max((file.store for file in files), key=lambda each: each.remote, default=Store())
        return list(filter(None, store.each(read, files)))

    def _skip_or_refuse(
        self, files: list[SourceFile], footers: list[Footer], source: Source
    ) -> list[str]:
        """Gives a warning for the files that are skipped."""
        bad = {file: self.bad_files[file.path] for file in files if file.path in self.bad_files}
        if not bad:
            return []
        if source.on_bad_file == "skip" and footers:
            self.skipped.update(bad)
            return [
                f"Skipped, because they cannot be read: {listed((file.path for file in bad), 20)}."
            ]
        faults = {file.path: fault for file, fault in bad.items()}
        raise DataError(str(BadFilesError(faults | damage_within([found for found, _ in footers]))))


def _chosen(listing: Listing, source: Source, section: str) -> list[SourceFile]:
    """The files in the partition folders that `where` and `window` leave."""
    partitions = list(dict.fromkeys(file.partition for file in listing.files))
    if source.where and listing.partition_columns:
        values = list(map(partition_values, partitions))
        pruned = prunable_partitions(source, f"{section}.where", values)
        partitions = [each for each, gone in zip(partitions, pruned, strict=True) if not gone]
    if source.window and partitions:
        partitions = within_window(partitions, source.window, section, listing.title)
    kept = set(partitions)
    return [file for file in listing.files if file.partition in kept]
