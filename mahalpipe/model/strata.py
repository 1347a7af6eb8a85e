"""How a model divides rows: into groups, into classes, or not at all."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Literal

import numpy as np

from mahalpipe.errors import listed
from mahalpipe.stats.arrays import Ints, Mask

# A group or a class: one value per column, as text, so that it matches across column types.
Stratum = tuple[str | None, ...]
WHOLE: Stratum = ()


@dataclass(frozen=True)
class Division:
    """The columns that divide rows into strata. A row is measured from its own group, while
    classes compete for it."""

    kind: Literal["whole", "groups", "classes"]
    columns: tuple[str, ...]

    @classmethod
    def of(cls, group_by: Sequence[str], label: str | None) -> Division:
        if label:
            return cls("classes", (label,))
        return cls("groups" if group_by else "whole", tuple(group_by))

    @property
    def group_by(self) -> tuple[str, ...]:
        return self.columns if self.kind == "groups" else ()

    @property
    def label(self) -> str | None:
        return self.columns[0] if self.kind == "classes" else None

    @property
    def noun(self) -> str:
        """One stratum, in a message."""
        return "class" if self.kind == "classes" else "group"

    @property
    def setting(self) -> str:
        """The job's setting that names the columns."""
        return "classify.label" if self.kind == "classes" else "group_by"


@dataclass(frozen=True, eq=False)
class Strata(Division):
    """The strata that a fit found, in the order of the model's means. A stratum's place in that
    order is its code."""

    values: tuple[Stratum, ...]
    label_type: str | None = None  # the Arrow type of the classes
    small: Mask | None = None  # (n_strata,): leans on the pooled covariance
    single: Mask | None = None  # (n_strata,): was fitted on one row

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def _codes(self) -> dict[Stratum, int]:
        return {stratum: code for code, stratum in enumerate(self.values)}

    def codes_of(self, strata: Sequence[Stratum]) -> Ints:
        """-1 for one that the fit never saw."""
        known = self._codes
        return np.array([known.get(stratum, -1) for stratum in strata], np.intp)

    def name(self, code: int) -> str:
        return stratum_name(self.values[code])

    @property
    def names(self) -> list[str]:
        return list(map(stratum_name, self.values))

    def listed(self, chosen: Mask) -> str:
        """The strata that a mask marks, for a message."""
        return listed(map(self.name, np.flatnonzero(chosen).tolist()))


def stratum_name(stratum: Stratum) -> str:
    return "/".join("(null)" if value is None else value for value in stratum)


def name_bytes(strata: Collection[Stratum]) -> int:
    """About the length of all their values, judged by the first few."""
    few = list(islice(strata, 200))
    return (
        sum(len(value or "") for stratum in few for value in stratum)
        * len(strata)
        // max(len(few), 1)
    )
