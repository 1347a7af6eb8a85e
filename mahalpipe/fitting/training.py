"""The training rows as an estimator sees them: their moments, a sample, and further passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from mahalpipe.cache import Cache
from mahalpipe.encoding import digest
from mahalpipe.engine import Demand, Engine, budget, passes
from mahalpipe.engine.passes import Mergeable, Parts
from mahalpipe.errors import DataError, listed
from mahalpipe.fitting.survey import StrataLimit, Survey, Surveyor, survey_key
from mahalpipe.model.spec import Feature, FitSpec
from mahalpipe.model.strata import Strata, Stratum, stratum_name
from mahalpipe.sources.arrow import text_array, value_type
from mahalpipe.sources.batches import Batch, Reader
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.selection import Selection, Selector
from mahalpipe.sources.units import FileUnit, Unit
from mahalpipe.stats.arrays import Floats, Ints, Mask, select, stacked
from mahalpipe.stats.moments import Moments
from mahalpipe.version import NUMERICS

S = TypeVar("S", bound=Mergeable)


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
    ) -> "TrainingRows":
        catalog = dataset.catalog
        division = spec.division
        for name in division.columns:
            catalog.require_plain(name, division.setting)
        weights = [spec.weights] if spec.weights else []
        for name in weights:
            catalog.require_number(name, "model.weights")
        reader = Reader.for_catalog(
            catalog, features, [spec.null_values], dataset.where, division.columns, weights
        )
        selector = Selector.of(spec, [feature.name for feature in features], refuse_missing)
        return cls(dataset, reader, selector)

    @property
    def label_type(self) -> pa.DataType | None:
        label = self.selector.division.label
        return value_type(self.dataset.catalog.type_of(label)) if label else None

    @cached_property
    def unit_bytes(self) -> int:
        return budget.unit_bytes(self.dataset, self.reader)

    @cached_property
    def key(self) -> str:
        """Of the settings that a unit's survey depends on."""
        types = [str(self.dataset.catalog.type_of(n)) for n in self.selector.division.columns]
        return digest(NUMERICS, self.reader.fingerprint, self.selector, types)

    @property
    def survey_keys(self) -> set[str]:
        """What a fit on these rows may look for in the cache."""
        return {survey_key(self.key, u) for u in self.dataset.units if isinstance(u, FileUnit)}

    def survey(self, engine: Engine, cache: Cache | None, driver_bytes: int) -> Survey | None:
        """Run pass 1."""
        if not (units := self.dataset.units):
            return None
        n_features = len(self.reader.features)
        fitting = engine.budget.most_strata(n_features, self.unit_bytes)
        limit = StrataLimit(self.selector.division, n_features, fitting)
        reader = passes.tuned(self.reader, engine, len(units))
        surveyor = Surveyor(reader, self.selector, limit, cache, self.key if cache else "")
        demand = Demand(self.unit_bytes, 0, driver_bytes)
        return engine.map_reduce("Fitting", units, surveyor, limit.merge, demand)


class Sample(NamedTuple):
    """Training rows drawn at random."""

    values: Floats  # (n_features, n_rows)
    codes: Ints
    weights: Floats  # each row's own weight, over its chance of being drawn
    chances: Floats


@dataclass(frozen=True, eq=False, repr=False)
class Training:
    """The surveyed rows of a fit."""

    rows: TrainingRows
    engine: Engine
    seed: int
    driver_bytes: int
    strata: Strata  # those that have rows, in order
    survey: Survey  # of those strata
    warnings: list[str]
    sweeps: list[str] = field(default_factory=list)  # the further passes made so far

    @classmethod
    def start(
        cls,
        rows: TrainingRows,
        engine: Engine,
        cache: Cache | None = None,
        seed: int = 0,
        driver_bytes: int = 0,
    ) -> "Training":
        survey = _require_rows(rows, rows.survey(engine, cache, driver_bytes))
        division = rows.selector.division
        counts = survey.moments.count.tolist()
        order = [code for code in _in_order(survey.strata, rows.label_type) if counts[code]]
        warnings = []
        if unusable := [each for each, n in zip(survey.strata, counts, strict=True) if not n]:
            warnings.append(
                f"These {division.kind} are not in the model, because each of their rows is "
                "incomplete, weightless or held out: "
                f"{listed(sorted(map(stratum_name, unusable)))}."
            )
        values = [survey.strata[code] for code in order]
        label_type = str(rows.label_type) if division.label else None
        strata = Strata(division.kind, division.columns, tuple(values), label_type)
        survey = replace(survey, strata=values, moments=survey.moments.take(np.array(order)))
        return cls(rows, engine, seed, driver_bytes, strata, survey, warnings)

    @property
    def moments(self) -> Moments:
        return self.survey.moments

    @property
    def resolution(self) -> Floats:
        return self.rows.reader.resolution

    @property
    def title(self) -> str:
        return self.rows.dataset.title

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.rows.selector.feature_names

    def listed_features(self, chosen: Mask) -> str:
        """The features that a mask marks, for a message."""
        return listed(f"`{self.feature_names[place]}`" for place in np.flatnonzero(chosen))

    def sweep(self, title: str, summarise: Callable[[Selection], S]) -> S:
        """Another pass over the rows of the fit, with their codes into `moments`. `summarise`
        must pickle."""
        self.sweeps.append(title)
        rows = self.rows
        complete = not self.survey.n_missing.any()
        step = partial(_sweep_batch, rows.selector, self.strata, complete, summarise)
        shared_bytes = budget.strata_bytes(
            len(self.strata), len(self.feature_names), budget.SWEEPING_COPIES
        )
        summary = passes.run_pass(
            self.engine, title, rows.dataset, rows.reader, step, shared_bytes, self.driver_bytes
        )
        assert summary is not None
        return summary

    def rates(self, size: int, per_class: bool = False) -> Floats:
        """Per stratum: the chance, per unit of weight, that gives about `size` rows in all.

        With `per_class`, a rare class is drawn more densely than a common one.
        """
        count = self.moments.count
        if self.survey.n_fitted <= size:
            return np.full(len(count), np.inf)
        rate = np.full(len(count), size / count.sum())
        return np.maximum(rate, size / (5 * len(count) * count)) if per_class else rate

    def sample(self, size: int, per_class: bool = False) -> Sample:
        step = partial(_sample_batch, self.rates(size, per_class), self.seed)
        parts = self.sweep("Sampling", step).items
        return Sample(*(np.concatenate(column, axis=-1) for column in zip(*parts, strict=True)))


def draw(rates: Floats, seed: int, rows: Selection) -> Sample:
    assert rows.codes is not None
    chances = rates[rows.codes] if rows.weights is None else rates[rows.codes] * rows.weights
    drawn = np.flatnonzero(rows.draws("sample", seed) < chances)
    chances = np.minimum(chances[drawn], 1.0)
    weights = (1.0 if rows.weights is None else rows.weights[drawn]) / chances
    return Sample(stacked(select(rows.columns, drawn)), rows.codes[drawn], weights, chances)


def _sample_batch(rates: Floats, seed: int, rows: Selection) -> Parts[Sample]:
    return Parts((draw(rates, seed, rows),))


def _sweep_batch(
    selector: Selector,
    strata: Strata,
    complete: bool,
    summarise: Callable[[Selection], S | None],
    batch: Batch,
) -> S | None:
    rows = selector.select(batch, complete=complete)
    if not len(rows):
        return None
    codes = np.zeros(len(rows), np.intp)
    if rows.codes is not None:
        codes = np.maximum(strata.codes_of(rows.strata), 0)[rows.codes]
    with np.errstate(over="ignore", invalid="ignore"):
        return summarise(replace(rows, codes=codes))


def _in_order(strata: list[Stratum], label_type: pa.DataType | None) -> list[int]:
    """Classes sort by value, and groups by their text, so the order of the files never matters."""
    if label_type is None:
        values = [[(value is None, value or "") for value in stratum] for stratum in strata]
    else:
        values = text_array([stratum[0] for stratum in strata]).cast(label_type).to_pylist()
    return sorted(range(len(strata)), key=values.__getitem__)


def _require_rows(rows: TrainingRows, survey: Survey | None) -> Survey:
    source = rows.dataset.title
    names = rows.selector.feature_names
    if survey is None or not survey.n_read:
        cause = "that meet `where`" if rows.dataset.where else "to fit on"
        raise DataError(f"{source} has no rows {cause}. Check the input.")
    if survey.n_fitted:
        return survey
    if survey.n_missing.sum() < survey.n_read:
        raise DataError(
            f"None of the {survey.n_read:,} rows of {source} can be fitted on: that needs every "
            "feature, any label, a positive weight, and no place in the holdout. Check those."
        )
    gaps = [f"`{n}`: {count:,}" for n, count in zip(names, survey.n_missing, strict=True) if count]
    raise DataError(
        f"None of the {survey.n_read:,} rows of {source} has every feature. Missing values per "
        f"column: {listed(gaps, 20)}. Remove the emptiest features."
    )
