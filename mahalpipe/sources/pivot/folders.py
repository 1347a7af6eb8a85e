"""Each partition folder is pivoted once, and the wide copy kept with those of text files."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import pyarrow as pa
import pyarrow.parquet as pq

from mahalpipe.encoding import digest
from mahalpipe.errors import BadFilesError
from mahalpipe.formats.files.footers import ParquetSource, read_footer
from mahalpipe.formats.files.kinds import Format
from mahalpipe.formats.files.listing import SourceFile
from mahalpipe.formats.files.partitions import partition_order, partition_values
from mahalpipe.job.schema import Pivot
from mahalpipe.sources.copies import Copies, Order
from mahalpipe.sources.pivot.readings import Recipe
from mahalpipe.sources.pivot.widening import widened
from mahalpipe.sources.units import FileUnit, split_into_units
from mahalpipe.storage import Stat
from mahalpipe.version import NUMERICS

_NAME = "pivoted"
_PREVIEWED_FOLDERS = 4
_PREVIEWED_READINGS = 1 << 22


def wide_files(files: Iterable[SourceFile], pivot: Pivot) -> dict[SourceFile, list[SourceFile]]:
    """The files that are pivoted together, under one that stands for them: those of a partition
    folder, of folders that differ only in their tag, or of an input with no such folders."""
    folders: dict[str, list[SourceFile]] = {}
    for file in files:
        kept = (p for p in file.partition.split("/") if pivot.names not in partition_values(p))
        folders.setdefault("/".join(kept), []).append(file)

    def standing_for(partition: str) -> SourceFile:
        newest = max(folders[partition], key=lambda file: file.stat.modified)
        name = f"{partition}/{_NAME}".lstrip("/")
        stat = Stat(sum(file.stat.size for file in folders[partition]), newest.stat.version)
        return SourceFile(name, name, partition, stat, Format.PARQUET, newest.store)

    return {standing_for(each): folders[each] for each in sorted(folders, key=partition_order)}


@dataclass(frozen=True, repr=False)
class _Folder:
    """The long rows behind one wide copy."""

    units: list[FileUnit]
    recipe: Recipe
    title: str
    previewed_readings: int

    def write(self, target: str, preview: bool) -> None:
        units = self.units
        if preview:
            before = accumulate((unit.n_rows for unit in units), initial=0)
            units = [u for u, n in zip(units, before, strict=False) if n < self.previewed_readings]
        batches = widened(units, self.recipe, self.title)
        first = next(batches, pa.RecordBatch.from_arrays([], []))
        with pq.ParquetWriter(
            target,
            first.schema,
            compression="none",
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
        ) as writer:
            for batch in filter(len, chain([first], batches)):
                writer.write_batch(batch)


def wide_footers(
    sources: Sequence[ParquetSource],
    csv_types: dict[str, pa.DataType],
    recipe: Recipe,
    copies: Copies,
    title: str,
) -> list[tuple[ParquetSource, pa.Schema]]:
    """Raises `BadFilesError` for long files that turn out to be damaged."""
    pivot = recipe.pivot
    by_file = {source.file: source for source in sources if source.n_rows}
    folders = wide_files(by_file, pivot)
    types = {name: kind for name, kind in csv_types.items() if name != pivot.names}
    settings = digest(NUMERICS, pivot, str(recipe.index), recipe.null_values, recipe.date_format)
    orders = []
    checksums = []
    for place, (wide, files) in enumerate(folders.items()):
        members = [by_file[file] for file in files]
        contents = digest(pivot, [(each.file.partition, each.identity) for each in members])
        checksums.append(zlib.crc32(contents.encode()))
        key = digest(settings, contents, [(each.file.path, each.conversion) for each in members])
        units = [unit for each in members for unit in split_into_units([each], types)]
        is_recent = place >= len(folders) - _PREVIEWED_FOLDERS
        folder = _Folder(units, recipe, wide.partition or title, _PREVIEWED_READINGS * is_recent)
        orders.append(Order(key, wide, folder.write, BadFilesError))
    made = copies.made(orders)
    if faults := [each for each in made if isinstance(each, BadFilesError)]:
        raise BadFilesError({path: why for each in faults for path, why in each.faults.items()})
    footers = []
    for wide, stored, checksum in zip(folders, made, checksums, strict=True):
        assert isinstance(stored, SourceFile)
        found, schema = read_footer(wide, stored, copies.workers.require_footer)
        footers.append((replace(found, checksum=checksum, conversion=settings), schema))
    return footers
