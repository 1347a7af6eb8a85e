"""The rows of a fit as they are stored, and the passes over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from mahalpipe.cache import Cache
from mahalpipe.encoding import digest
from mahalpipe.engine import Demand, Engine, budget, passes
from mahalpipe.engine.passes import Mergeable
from mahalpipe.fitting.baseline import Baseline
from mahalpipe.fitting.sample import sample_size
from mahalpipe.fitting.survey import StrataLimit, Survey, Surveyor
from mahalpipe.formats.arrow import value_type
from mahalpipe.model.spec import Feature, FitSpec
from mahalpipe.model.strata import Strata
from mahalpipe.sources.batches import Batch, Reader, name_hash
from mahalpipe.sources.bundles import Stored, bundled
from mahalpipe.sources.dataset import Dataset, file_names
from mahalpipe.sources.selection import Selection, Selector
from mahalpipe.sources.units import Unit
from mahalpipe.stats.arrays import Ints, complete_rows
from mahalpipe.version import NUMERICS


@dataclass(frozen=True, eq=False, repr=False)
class TrainingRows:
    """A dataset, and how to read the rows of a fit from it."""

    dataset: Dataset[Unit]
    reader: Reader
    selector: Selector

    @classmethod
    def make(
        cls,
        dataset: Dataset[Unit],
        features: Sequence[Feature],
        spec: FitSpec,
        refuse_missing: bool,
    ) -> TrainingRows:
        catalog = dataset.catalog
        division = spec.division
        for name in division.columns:
            catalog.require_plain(name, division.setting)
        weights = [spec.weights] if spec.weights else []
        for name in weights:
            catalog.require_number(name, "model.weights")
        reader = Reader.for_catalog(
            catalog,
            features,
            [spec.null_values],
            dataset.where,
            division.columns,
            weights,
            spec=spec,
        )
        selector = Selector.of(spec, [feature.name for feature in features], refuse_missing)
        return cls(dataset, reader, selector)

    @property
    def label_type(self) -> pa.DataType | None:
        label = self.selector.division.label
        return value_type(self.dataset.catalog.type_of(label)) if label else None

    @cached_property
    def unit_bytes(self) -> int:
        return budget.unit_bytes(self.in_bundles, self.reader)

    @cached_property
    def in_bundles(self) -> Dataset[Unit]:
        if self.selector.quarantine:  # which goes by each unit's partition
            return self.dataset
        return replace(self.dataset, units=bundled(self.dataset.units, self.reader))

    @cached_property
    def key(self) -> str:
        """Of the settings that a unit's survey depends on."""
        types = [str(self.dataset.catalog.type_of(n)) for n in self.selector.division.columns]
        return digest(NUMERICS, self.reader.fingerprint, self.selector, types)

    def selecting(self, **changes: Any) -> TrainingRows:
        return replace(self, selector=replace(self.selector, **changes))

    def describe_places(self, places: Ints) -> list[str]:
        """For a message, from a sample's `places`."""
        names = {name_hash(name): name for name in file_names(self.dataset.units)}
        return [
            f"{names.get(name, 'an earlier file')}, row {number + 1:,}"
            for name, number in places.T.tolist()
        ]


@dataclass(frozen=True, eq=False, repr=False)
class Passes:
    """Makes the passes of one fit, and keeps a record of what they read."""

    engine: Engine
    cache: Cache | None = None
    seed: int = 0
    driver_bytes: int = 0
    sample_gain: int = 1
    baseline: Baseline | None = None
    files_read: set[str] = field(default_factory=set)
    cache_keys: set[str] = field(default_factory=set)  # of the surveys that a refit can use

    def survey(self, rows: TrainingRows) -> Survey:
        """Pass 1."""
        size = sample_size(len(rows.reader.features)) * self.sample_gain
        survey = self._run(
            rows, "Fitting", self._surveyor(rows, size / max(rows.dataset.n_rows, 1))
        )
        rate = min(size / max(survey.n_eligible, 1), 1.0)
        if survey.sample.rate < rate:  # the eligible rows lie together, in a few of the units
            survey = self._run(rows, "Sampling", self._surveyor(rows, rate))
        survey = replace(survey, sample=survey.sample.thinned(rate))
        if self.baseline:
            survey = self.baseline.completing(survey, rows.key)
        return replace(survey, sample=survey.sample.in_time_order())

    def survey_again(
        self, rows: TrainingRows, first: TrainingRows, unaffected: Callable[[Survey], bool]
    ) -> Survey:
        """The moments of `rows`, which leave out more than `first` did. A unit is read only if
        its first survey is not `unaffected`."""
        reuse = partial(_reusable, self._surveyor(first, 0.0), unaffected)
        survey = self._run(rows, "Refitting", replace(self._surveyor(rows, 0.0), unaffected=reuse))
        return self.baseline.completing(survey, first.key, False) if self.baseline else survey

    def _surveyor(self, rows: TrainingRows, rate: float) -> Surveyor:
        n_features = len(rows.reader.features)
        spare_bytes = self.engine.budget.spare_bytes(rows.unit_bytes)
        limit = StrataLimit(rows.selector.division, n_features, spare_bytes)
        reader = passes.tuned(rows.reader, self.engine, len(rows.dataset.units))
        key = digest(rows.key, self.seed) if self.cache else ""
        return Surveyor(reader, rows.selector, limit, self.seed, min(rate, 1.0), self.cache, key)

    def _run(self, rows: TrainingRows, title: str, surveyor: Surveyor) -> Survey:
        survey = None
        if units := rows.in_bundles.units:
            demand = Demand(rows.unit_bytes, 0, self.driver_bytes)
            survey = self.engine.map_reduce(title, units, surveyor, surveyor.limit.merge, demand)
        survey = survey or Survey.empty(surveyor.limit.n_features)
        self.files_read.update(survey.files_read)
        on_disk = (unit for unit in units if isinstance(unit, Stored) and self.cache)
        self.cache_keys.update(map(surveyor.key_of, on_disk))
        return survey

    def sweep[S: Mergeable](
        self,
        rows: TrainingRows,
        strata: Strata,
        title: str,
        summarise: Callable[[Selection], S],
        has_gaps: bool,
    ) -> S | None:
        """A pass over the complete rows, with their codes into `strata`."""
        self.files_read.update(file_names(rows.dataset.units))
        step = partial(_sweep_batch, rows.selector, strata, has_gaps, summarise)
        shared_bytes = budget.strata_bytes(
            len(strata), len(rows.reader.features), budget.SWEEPING_COPIES
        )
        return passes.run_pass(
            self.engine, title, rows.in_bundles, rows.reader, step, shared_bytes, self.driver_bytes
        )


def _reusable(first: Surveyor, unaffected: Callable[[Survey], bool], unit: Stored) -> Survey | None:
    survey = first.cached(unit)
    return survey if survey and unaffected(survey) else None


@np.errstate(over="ignore", invalid="ignore")
def _sweep_batch[S: Mergeable](
    selector: Selector,
    strata: Strata,
    has_gaps: bool,
    summarise: Callable[[Selection], S],
    batch: Batch,
) -> S | None:
    candidates = selector.candidates(batch)
    rows = candidates.selection(complete_rows(candidates.columns) if has_gaps else None)
    if not len(rows):
        return None
    return summarise(
        replace(rows, codes=np.maximum(strata.codes_of(candidates.strata), 0)[rows.codes])
    )
