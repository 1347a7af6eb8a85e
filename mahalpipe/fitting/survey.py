"""Pass 1: the moments of every stratum, cached per unit."""

from dataclasses import dataclass, field, replace

import numpy as np

from mahalpipe.cache import Cache
from mahalpipe.encoding import TRANSIENT, digest
from mahalpipe.engine import passes
from mahalpipe.errors import DataError, listed
from mahalpipe.model.strata import Division, Stratum
from mahalpipe.sources.batches import Batch, Reader
from mahalpipe.sources.selection import Selection, Selector
from mahalpipe.sources.units import FileUnit, Unit
from mahalpipe.stats.arrays import Floats, Ints
from mahalpipe.stats.factor import PERFECT, correlation
from mahalpipe.stats.moments import Moments

MAX_STRATA = {"whole": 1, "groups": 1_000_000, "classes": 1_000}


@dataclass(frozen=True, eq=False)
class Survey:
    """What pass 1 finds in some rows."""

    strata: list[Stratum]
    moments: Moments
    n_read: int  # rows that passed `where`
    n_fitted: int
    n_missing: Ints  # (n_features,)
    bounds: Floats  # (2, n_features): least and greatest, of the batches that looked wild
    files_read: frozenset[str] = field(default=frozenset(), metadata=TRANSIENT)  # not cached

    @classmethod
    def empty(cls, n_features: int) -> "Survey":
        no_gaps = np.zeros(n_features, int)
        return cls([], Moments.empty(0, n_features), 0, 0, no_gaps, _no_bounds(n_features))

    def merge(self, later: "Survey") -> "Survey":
        strata = self.strata
        mine = self.moments
        theirs = later.moments
        if later.strata != strata:
            codes = dict(zip(strata, range(len(strata)), strict=True))
            moved = np.array([codes.setdefault(each, len(codes)) for each in later.strata], np.intp)
            strata = list(codes)
            mine = mine.placed(np.arange(len(self.strata)), len(strata))
            theirs = theirs.placed(moved, len(strata))
        low, high = zip(self.bounds, later.bounds, strict=True)
        with np.errstate(all="ignore"):
            moments = mine.merge(theirs)
        return Survey(
            strata,
            moments,
            self.n_read + later.n_read,
            self.n_fitted + later.n_fitted,
            self.n_missing + later.n_missing,
            np.array([np.minimum(*low), np.maximum(*high)]),
            self.files_read | later.files_read,
        )


@dataclass(frozen=True)
class StrataLimit:
    """Stops a pass as soon as it has met more groups or classes than it can hold."""

    division: Division
    n_features: int
    fitting: int  # as many as memory holds

    def check(self, n_strata: int) -> None:
        stated = MAX_STRATA[self.division.kind]
        if n_strata <= min(stated, self.fitting):
            return
        limit = f"the limit is {stated:,}"
        if self.fitting < stated:
            limit = (
                f"memory holds {self.fitting:,} with {self.n_features} features (`engine.memory`)"
            )
        raise DataError(
            f"`{self.division.setting}` ({listed(self.division.columns)}) gives at least "
            f"{n_strata:,} {self.division.kind}, and {limit}. Check that it is not an id or a "
            "measurement, or split the job."
        )

    def merge(self, earlier: Survey | None, later: Survey | None) -> Survey | None:
        if earlier and later and earlier.strata != later.strata:
            self.check(len({*earlier.strata, *later.strata}))
        return passes.merge(earlier, later)


@dataclass(frozen=True, repr=False)
class Surveyor:
    """Surveys a unit, unless the cache has its survey already."""

    reader: Reader
    selector: Selector
    limit: StrataLimit
    cache: Cache | None
    settings_key: str

    def __call__(self, unit: Unit) -> Survey | None:
        if self.cache is None or not isinstance(unit, FileUnit):
            return self._read(unit)
        key = survey_key(self.settings_key, unit)
        if survey := self.cache.get(Survey, key):
            self.limit.check(len(survey.strata))
            return survey
        survey = self._read(unit)
        # Moments near the size of the rows themselves are not worth their space.
        worthwhile = max(sum(piece.n_bytes for piece in unit.pieces) // 10, 1 << 16)
        if survey.moments.scatter.nbytes <= worthwhile:
            self.cache.put(key, survey)
        return survey

    def _read(self, unit: Unit) -> Survey:
        fold = passes.Fold(self.reader, self._survey_batch, self.limit.merge)
        survey = fold(unit) or Survey.empty(self.limit.n_features)
        return replace(survey, files_read=frozenset(piece.name for piece in unit.pieces))

    def _survey_batch(self, batch: Batch) -> Survey:
        with np.errstate(all="ignore"):  # an overflow is reported once, from the totals
            # Most batches have no gaps, and any gap shows in the moments, so look only then.
            for complete in (False,) if batch.has_nulls else (True, False):
                rows = self.selector.select(batch, complete=complete)
                moments = self._moments(rows)
                if np.isfinite(moments.mean).all():
                    break
            bounds = _bounds(rows, moments)
        return Survey(rows.strata, moments, len(batch), len(rows), rows.n_missing, bounds)

    def _moments(self, rows: Selection) -> Moments:
        self.limit.check(len(rows.strata))
        if rows.codes is None or len(rows.strata) == 1:
            return Moments.from_columns(rows.columns, rows.weights)
        return Moments.from_groups(rows.columns, rows.codes, len(rows.strata), rows.weights)


def survey_key(settings_key: str, unit: FileUnit) -> str:
    return digest(settings_key, unit.key)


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
