"""An opened source: its columns and its units, frozen once for every pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from mahalpipe.job import Source
from mahalpipe.sources.batches import bind
from mahalpipe.sources.catalog import Catalog
from mahalpipe.sources.units import Unit

if TYPE_CHECKING:
    from mahalpipe.sources.sql.expressions import Expression


@dataclass(frozen=True, repr=False)
class Dataset[U: Unit]:
    """The rows of a source, as units of work under one catalog of columns."""

    title: str  # for messages
    catalog: Catalog
    units: Sequence[U]
    where: Expression | None = None
    warnings: list[str] = field(default_factory=list)
    is_pivoted: bool = False  # then `null_values` were taken out before any pass
    # What was read of each Delta or Iceberg table, by the section of the job that names it.
    snapshots: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def n_rows(self) -> int:
        """Before `where`."""
        return sum(unit.n_rows for unit in self.units)

    def under(self, source: Source, section: str) -> Dataset[U]:
        """With the source's `where`, once the columns that it names are known to be there."""
        for name in source.null_values if isinstance(source.null_values, dict) else ():
            self.catalog.require(name, "null_values", everywhere=False)
        return self.filtered_by(source.where, section)

    def filtered_by(self, where: str | None, section: str) -> Dataset[U]:
        """With this condition in place of any other. `section` is `input` or `train`."""
        bound = bind(where, f"{section}.where", self.catalog, condition=True) if where else None
        return replace(self, where=bound)


def file_names(units: Sequence[Unit]) -> set[str]:
    return {piece.name for unit in units for piece in unit.pieces}
