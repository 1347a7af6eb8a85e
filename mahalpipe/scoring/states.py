"""What the rows of each series leave for those that follow them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mahalpipe.model.strata import Stratum
from mahalpipe.stats import events
from mahalpipe.stats.arrays import Floats

# The columns of a state: any open event, and then these. All are NaN for a series not yet seen.
EVENT = slice(events.WIDTH)
LAST_TIME, LEVEL, LOG_SQUARED = range(events.WIDTH, events.WIDTH + 3)
LAST_ROW = slice(LOG_SQUARED + 1, None)  # its features and context, if the next row needs them


@dataclass(frozen=True, eq=False)
class States:
    """The state of each of some series."""

    layout: str  # a hash of the settings that give the columns their meaning
    names: list[Stratum]
    table: Floats  # (n_series, width)

    @cached_property
    def _places(self) -> dict[Stratum, int]:
        return {name: place for place, name in enumerate(self.names)}

    def of(self, names: list[Stratum]) -> Floats:
        places = np.array([self._places.get(name, -1) for name in names], np.intp)
        found = np.full((len(names), self.table.shape[1]), np.nan)
        found[places >= 0] = self.table[places[places >= 0]]
        return found

    def then(self, later: States) -> States:
        """With the series of `later` as they are there. Under other settings they start afresh."""
        if later.layout != self.layout:
            return self
        earlier = [name for name in self.names if name not in later._places]
        table = np.vstack([self.of(earlier), later.table])
        return replace(self, names=earlier + later.names, table=table)

    def agrees_with(self, expected: States, exactly: bool) -> bool:
        """Whether rows scored from `expected` stand. Unless `exactly`, averages may differ."""
        if expected.layout != self.layout:
            return True
        columns = slice(None if exactly else LEVEL)
        found = self.of(expected.names)[:, columns]
        wanted = expected.table[:, columns]
        exact = [events.ID, events.START, events.END, LAST_TIME]
        return np.array_equal(found[:, exact], wanted[:, exact], equal_nan=True) and np.allclose(
            found, wanted, rtol=1e-9, atol=1e-12, equal_nan=True
        )
