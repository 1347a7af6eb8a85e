"""Pass 1: the moments of every group or class, cached per unit."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mahalpipe.cache import Cache
from mahalpipe.encoding import digest, field_values
from mahalpipe.engine.passes import Fold
from mahalpipe.errors import DataError, listed
from mahalpipe.fitting.rows import Selection, Selector
from mahalpipe.model.fitted import Key
from mahalpipe.sources.batches import Batch
from mahalpipe.sources.units import FileUnit, Unit
from mahalpipe.stats.arrays import Floats, Ints
from mahalpipe.stats.factor import PERFECT, correlation
from mahalpipe.stats.moments import Moments

MAX_GROUPS = 1_000_000
MAX_CLASSES = 1_000
# Stacks of matrices alive at the peak of a fit: partial merges, covariances and their factors.
_COPIES = 12


def stack_bytes(n_groups: int, n_features: int) -> int:
    return n_groups * (_COPIES * 8 * n_features * (n_features + 1) + 400)


@dataclass(frozen=True)
class KeyLimit:
    """Stops a pass as soon as it has met more groups or classes than it can hold."""

    columns: tuple[str, ...]
    classes: bool
    n_features: int
    spare_bytes: int

    def check(self, n_keys: int) -> None:
        stated = MAX_CLASSES if self.classes else MAX_GROUPS
        fitting = max(self.spare_bytes // stack_bytes(1, self.n_features), 1)
        if n_keys > min(stated, fitting):
            kind, key = ("classes", "classify.label") if self.classes else ("groups", "group_by")
            limit = f"the limit is {stated:,}"
            if fitting < stated:
                limit = (
                    f"memory holds {fitting:,} with {self.n_features} features (`engine.memory`)"
                )
            raise DataError(
                f"`{key}` ({listed(self.columns)}) gives at least {n_keys:,} {kind}, and {limit}. "
                "Check that it is not an id or a measurement, or split the job."
            )


@dataclass(frozen=True, eq=False)
class Census:
    keys: list[Key]
    moments: Moments
    n_read: int  # rows that passed `where`
    n_fitted: int
    n_missing: Ints  # (n_features,)
    bounds: Floats  # (2, n_features): least and greatest, of the batches that looked wild
    limit: KeyLimit
    files_read: frozenset[str] = frozenset()  # in this run, rather than taken from the cache

    def merge(self, later: "Census") -> "Census":
        keys, mine, theirs = self.keys, self.moments, later.moments
        if later.keys != keys:
            places = dict(zip(keys, range(len(keys)), strict=True))
            moved = np.array([places.setdefault(key, len(places)) for key in later.keys], np.intp)
            self.limit.check(len(places))
            keys = list(places)
            mine = mine.placed(np.arange(len(self.keys)), len(keys))
            theirs = theirs.placed(moved, len(keys))
        low, high = zip(self.bounds, later.bounds, strict=True)
        with np.errstate(all="ignore"):
            moments = mine.merge(theirs)
        return Census(
            keys,
            moments,
            self.n_read + later.n_read,
            self.n_fitted + later.n_fitted,
            self.n_missing + later.n_missing,
            np.array([np.minimum(*low), np.maximum(*high)]),
            self.limit,
            self.files_read | later.files_read,
        )


@dataclass(frozen=True)
class BatchCensus:
    selector: Selector
    limit: KeyLimit

    def __call__(self, batch: Batch) -> Census:
        with np.errstate(all="ignore"):  # an overflow is reported once, from the totals
            # Most batches have no gaps, and any gap shows in the moments, so look only then.
            for complete in (False,) if batch.has_nulls else (True, False):
                rows = self.selector.select(batch, complete=complete)
                moments = self._moments(rows)
                if np.isfinite(moments.mean).all():
                    break
            bounds = _bounds(rows, moments)
        return Census(rows.keys, moments, len(batch), len(rows), rows.n_missing, bounds, self.limit)

    def _moments(self, rows: Selection) -> Moments:
        self.limit.check(len(rows.keys))
        if rows.codes is None or len(rows.keys) == 1:
            return Moments.from_columns(rows.columns, rows.weights)
        return Moments.from_groups(rows.columns, rows.codes, len(rows.keys), rows.weights)


def _no_bounds(n_features: int) -> Floats:
    return np.repeat([[np.inf], [-np.inf]], n_features, axis=1)


def _bounds(rows: Selection, moments: Moments) -> Floats:
    """Found only where a wild value may lie: it overflows, makes features perfectly correlated,
    or has the batch to itself."""
    if len(rows):
        related = np.abs(correlation(moments.total().scatter[0]))
        if not np.isfinite(related).all() or np.count_nonzero(related > PERFECT) != len(related):
            return np.array([(c.min(), c.max()) for c in rows.columns], np.float64).T
    return _no_bounds(len(rows.columns))


@dataclass(frozen=True, repr=False)
class UnitCensus:
    fold: Fold[Census]
    limit: KeyLimit
    cache: Cache | None
    settings_key: str

    def cache_key(self, unit: FileUnit) -> str:
        return digest(self.settings_key, unit.key)

    def __call__(self, unit: Unit) -> Census | None:
        if self.cache is None or not isinstance(unit, FileUnit):
            return self._read(unit)
        if stored := self.cache.get(self.cache_key(unit)):
            keys, moments = list(map(tuple, stored["keys"])), Moments(**stored["moments"])
            self.limit.check(len(keys))
            return Census(**stored | {"keys": keys, "moments": moments, "limit": self.limit})
        census = self._read(unit)
        # Moments near the size of the rows themselves are not worth their space.
        worthwhile = max(sum(piece.n_bytes for piece in unit.pieces) // 10, 1 << 16)
        if census and census.moments.scatter.nbytes <= worthwhile:
            values: dict[str, Any] = field_values(census)
            del values["limit"], values["files_read"]
            self.cache.put(self.cache_key(unit), values)
        return census

    def _read(self, unit: Unit) -> Census:
        n_features = self.limit.n_features
        bounds = _no_bounds(n_features)
        census = self.fold(unit) or Census(
            [], Moments.empty(0, n_features), 0, 0, np.zeros(n_features, int), bounds, self.limit
        )
        return replace(census, files_read=frozenset(piece.name for piece in unit.pieces))
