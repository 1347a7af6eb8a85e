"""Pass 1: the moments of every stratum and a sample of the rows, cached per unit."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

import numpy as np

from mahalpipe.cache import Cache
from mahalpipe.encoding import TRANSIENT, digest
from mahalpipe.engine import budget, passes
from mahalpipe.errors import DataError, listed
from mahalpipe.fitting.sample import HEADROOM, Sample
from mahalpipe.model.strata import Division, Stratum, name_bytes
from mahalpipe.sources.batches import Batch, Reader
from mahalpipe.sources.bundles import Stored
from mahalpipe.sources.selection import Candidates, Selector, both, missing_value
from mahalpipe.sources.units import Unit
from mahalpipe.stats.arrays import Columns, Floats, Ints, Mask, sums_by
from mahalpipe.stats.factor import PERFECT, correlation
from mahalpipe.stats.moments import Moments

MAX_STRATA = {"whole": 1, "groups": 1_000_000, "classes": 1_000}
WILD_EXAMPLES = 5


@dataclass(frozen=True, eq=False)
class Survey:
    """What pass 1 finds in some rows."""

    strata: list[Stratum]
    moments: Moments  # of the complete rows
    n_gapped: Floats  # (n_strata,): the weight of the rows that have only some features
    sample: Sample
    n_read: int  # rows that passed `where`
    n_eligible: int
    n_complete: int
    n_missing: Ints  # (n_features,)
    bounds: Floats  # (2, n_features): least and greatest, of the batches that looked wild
    codes_seen: tuple[str, ...] = ()  # of `null_values`
    n_wild: int = 0
    wild_places: tuple[str, ...] = ()  # of the first few
    files_read: frozenset[str] = field(default=frozenset(), metadata=TRANSIENT)  # not cached

    @classmethod
    def empty(cls, n_features: int) -> Survey:
        moments = Moments.empty(0, n_features)
        no_gaps = np.zeros(n_features, int)
        sample = Sample.empty(n_features)
        return cls([], moments, np.zeros(0), sample, 0, 0, 0, no_gaps, _no_bounds(n_features))

    def placed(self, strata: list[Stratum], codes: Ints) -> Survey:
        """With its strata at these codes among `strata`. Those at -1 are dropped."""
        kept = np.flatnonzero(codes >= 0)
        moments = self.moments if len(kept) == len(codes) else self.moments.take(kept)
        return replace(
            self,
            strata=strata,
            moments=moments.placed(codes[kept], len(strata)),
            n_gapped=sums_by(codes[kept], self.n_gapped[kept], len(strata)),
            sample=self.sample.recoded(codes),
        )

    def merge(self, later: Survey) -> Survey:
        earlier = self
        if later.strata != self.strata:
            known = dict(zip(self.strata, range(len(self.strata)), strict=True))
            moved = np.array([known.setdefault(each, len(known)) for each in later.strata], np.intp)
            earlier = self.placed(list(known), np.arange(len(self.strata)))
            later = later.placed(earlier.strata, moved)
        low, high = zip(earlier.bounds, later.bounds, strict=True)
        with np.errstate(all="ignore"):
            moments = earlier.moments.merge(later.moments)
        return Survey(
            earlier.strata,
            moments,
            earlier.n_gapped + later.n_gapped,
            earlier.sample.merge(later.sample),
            earlier.n_read + later.n_read,
            earlier.n_eligible + later.n_eligible,
            earlier.n_complete + later.n_complete,
            earlier.n_missing + later.n_missing,
            np.array([np.minimum(*low), np.maximum(*high)]),
            tuple(sorted({*earlier.codes_seen, *later.codes_seen})),
            earlier.n_wild + later.n_wild,
            (earlier.wild_places + later.wild_places)[:WILD_EXAMPLES],
            earlier.files_read | later.files_read,
        )


@dataclass(frozen=True)
class StrataLimit:
    """Stops a pass as soon as it has met more groups or classes than it can hold."""

    division: Division
    n_features: int
    spare_bytes: int  # of memory, for them all

    def check(self, strata: Collection[Stratum]) -> None:
        n_strata = len(strata)
        if n_strata < 2:
            return
        stated = MAX_STRATA[self.division.kind]
        needed = budget.strata_bytes(
            n_strata, self.n_features, budget.FITTING_COPIES, name_bytes(strata)
        )
        fitting = max(n_strata * self.spare_bytes // needed, 1)
        if n_strata <= min(stated, fitting):
            return
        limit = f"the limit is {stated:,}"
        if fitting < stated:
            limit = f"memory (`engine.memory`) holds {fitting:,} with {self.n_features} features"
        raise DataError(
            f"`{self.division.setting}` ({listed(self.division.columns)}) gives at least "
            f"{n_strata:,} {self.division.kind}, and {limit}. Check that it is not an id or a "
            "measurement, or split the job."
        )

    def merge(self, earlier: Survey | None, later: Survey | None) -> Survey | None:
        if earlier and later and earlier.strata != later.strata:
            self.check({*earlier.strata, *later.strata})
        return passes.merge(earlier, later)


@dataclass(frozen=True, repr=False)
class Surveyor:
    """Surveys a unit, unless the cache has its survey already."""

    reader: Reader
    selector: Selector
    limit: StrataLimit
    seed: int
    rate: float  # the least share of its rows that a unit's sample must have
    cache: Cache | None
    settings_key: str
    # For a second look: gives a unit's first survey, if that is cached and needs no correction.
    unaffected: Callable[[Stored], Survey | None] | None = None

    def __call__(self, unit: Unit) -> Survey | None:
        if self.cache is None or not isinstance(unit, Stored):
            return self._read(unit)
        if survey := self.cached(unit) or (self.unaffected and self.unaffected(unit)):
            self.limit.check(survey.strata)
            rate = self._drawing_rate(unit.n_rows, survey.n_eligible)
            return replace(survey, sample=survey.sample.thinned(rate))
        survey = self._read(unit)
        # Moments near the size of the rows themselves are not worth their space.
        worthwhile = max(sum(piece.n_bytes for piece in unit.pieces) // 10, 1 << 16)
        if survey.moments.scatter.nbytes <= worthwhile:
            self.cache.put(self.key_of(unit), survey)
        return survey

    def key_of(self, unit: Stored) -> str:
        return digest(self.settings_key, unit.key, self.selector.quarantine.get(unit.partition))

    def cached(self, unit: Stored) -> Survey | None:
        survey = self.cache.get(Survey, self.key_of(unit)) if self.cache else None
        return survey if survey and survey.sample.rate >= self.rate else None

    def _drawing_rate(self, n_rows: int, n_eligible: int) -> float:
        """Higher where few rows are eligible, since the whole is then likely to have few too."""
        return min(HEADROOM * self.rate * n_rows / max(n_eligible, 1), 1.0) if n_eligible else 1.0

    def _read(self, unit: Unit) -> Survey:
        fold = passes.Fold(self.reader, self._survey_batch, self.limit.merge)
        survey = fold(unit) or Survey.empty(self.limit.n_features)
        return replace(survey, files_read=frozenset(piece.name for piece in unit.pieces))

    @np.errstate(all="ignore")  # an overflow is reported once, from the totals
    def _survey_batch(self, batch: Batch) -> Survey:
        candidates = self.selector.candidates(batch)
        n_strata = len(candidates.strata)
        self.limit.check(candidates.strata)
        n_missing = np.zeros(len(candidates.columns), int)
        n_gapped: Floats = np.zeros(n_strata)
        # Most batches have no gaps, and any gap shows in the moments, so look only then.
        moments = None
        if not batch.has_nulls:
            rows = candidates.selection(None)
            moments = Moments.of(rows.columns, rows.codes, n_strata, rows.weights)
        if moments is None or not np.isfinite(moments.mean).all():
            complete, usable = self._gaps(candidates, n_missing)
            candidates = replace(candidates, eligible=both(candidates.eligible, usable))
            rows = candidates.selection(complete)
            moments = Moments.of(rows.columns, rows.codes, n_strata, rows.weights)
            gapped = candidates.selection(~complete)
            n_gapped = sums_by(gapped.codes, gapped.weights, n_strata)
        eligible = candidates.eligible
        n_eligible = len(batch) if eligible is None else int(np.count_nonzero(eligible))
        return Survey(
            candidates.strata,
            moments,
            n_gapped,
            Sample.draw(
                candidates, self.seed, self._drawing_rate(batch.n_before_where, n_eligible)
            ),
            len(batch),
            n_eligible,
            len(rows),
            n_missing,
            _bounds(rows.columns, moments),
            tuple(sorted(batch.codes_seen)),
            len(candidates.wild),
            tuple(map(batch.place, candidates.wild[:WILD_EXAMPLES])),
        )

    def _gaps(self, candidates: Candidates, n_missing: Ints) -> tuple[Mask, Mask]:
        """Which rows have every feature, and which have any. Counts the gaps into `n_missing`."""
        complete = np.ones(len(candidates.batch), bool)
        usable = np.zeros(len(complete), bool)
        for feature, present in enumerate(map(np.isfinite, candidates.columns)):
            n_missing[feature] = len(complete) - np.count_nonzero(present)
            complete &= present
            usable |= present
        if self.selector.refuse_missing and not self.selector.no_data and n_missing.any():
            raise missing_value(candidates.batch, self.selector.feature_names)
        return complete, usable


def _no_bounds(n_features: int) -> Floats:
    return np.repeat([[np.inf], [-np.inf]], n_features, axis=1)


def _bounds(columns: Columns, moments: Moments) -> Floats:
    """Found only where a wild value may lie: it overflows, makes features perfectly correlated,
    or has the batch to itself."""
    if len(columns[0]):
        related = np.abs(correlation(moments.total().scatter[0]))
        if not np.isfinite(related).all() or np.count_nonzero(related > PERFECT) != len(related):
            return np.array([(c.min(), c.max()) for c in columns], np.float64).T
    return _no_bounds(len(columns))
