"""The training rows as an estimator sees them: their moments, a sample, and further passes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from mahalpipe.cache import Cache
from mahalpipe.encoding import digest
from mahalpipe.engine import Engine, passes
from mahalpipe.engine.core import PROCESS_BYTES
from mahalpipe.errors import DataError, listed
from mahalpipe.fitting.rows import Selection, Selector
from mahalpipe.fitting.survey import BatchCensus, Census, KeyLimit, UnitCensus, stack_bytes
from mahalpipe.job import Settings
from mahalpipe.job.schema import DEFAULT_LANDMARKS
from mahalpipe.model.fitted import Feature, Key, key_name
from mahalpipe.sources.arrow import is_number, is_text, text_array, value_type
from mahalpipe.sources.batches import Batch, Reader
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.features import resolve_features
from mahalpipe.sources.units import Unit
from mahalpipe.stats.arrays import Floats, Ints, select, stacked
from mahalpipe.stats.moments import Moments
from mahalpipe.version import NUMERICS

S = TypeVar("S")
RBF_SAMPLE_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class TrainingPlan:
    """What can be checked and decided from the columns alone."""

    job: Settings
    dataset: Dataset[Unit]
    features: tuple[Feature, ...]
    selector: Selector
    reader: Reader
    label_type: pa.DataType | None

    @classmethod
    def make(cls, job: Settings, dataset: Dataset[Unit]) -> "TrainingPlan":
        catalog, weights = dataset.catalog, job.model.weights
        label = job.classify.label if job.classify else None
        for name in job.group_by:
            catalog.require_key(name, "group_by")
        if weights:
            catalog.require_number(weights, "model.weights")
        label_type = None
        if label:
            catalog.require_key(label, "classify.label")
            label_type = value_type(catalog.type_of(label))
            if pa.types.is_decimal(label_type) or not (
                is_text(label_type) or is_number(label_type)
            ):
                raise DataError(
                    f"The label `{label}` is {label_type} in {dataset.label}. Labels must be text, "
                    "integers or booleans, and some must not be null."
                )

        features = resolve_features(job.features, catalog, {label, weights, *job.group_by})
        selector = Selector.for_job(job, [feature.name for feature in features])
        others = [weights] if weights else []
        reader = Reader.for_catalog(
            catalog,
            features,
            [job.training.null_values],
            dataset.where,
            selector.key_columns,
            others,
        )
        return cls(job, dataset, features, selector, reader, label_type)

    def unit_census(self, engine: Engine, cache: Cache | None) -> UnitCensus:
        selector, reader = self.selector, passes.tuned(self.reader, engine, len(self.dataset.units))
        spare = engine.limit_bytes - PROCESS_BYTES - self.unit_bytes
        limit = KeyLimit(selector.key_columns, bool(selector.label), len(self.features), spare)
        fold = passes.Fold(reader, BatchCensus(selector, limit))
        return UnitCensus(fold, limit, cache, self.moments_key if cache else "")

    @cached_property
    def unit_bytes(self) -> int:
        return passes.unit_bytes(self.dataset, self.reader)

    @property
    def solver_bytes(self) -> int:
        """For a search or a solver that works on a sample in memory."""
        svm, n_features = self.job.classify.svm if self.job.classify else None, len(self.features)
        if svm and svm.kernel == "rbf":
            return (
                12
                * 8
                * min(self.dataset.n_rows, RBF_SAMPLE_ROWS)
                * (svm.landmarks or DEFAULT_LANDMARKS)
            )
        if svm or self.job.model.estimator == "mcd":
            return min(
                110_000_000 + 3200 * n_features**2, 150 * self.dataset.n_rows * (n_features + 4)
            )
        return 0

    @cached_property
    def moments_key(self) -> str:
        """Of the settings that a unit's moments depend on."""
        types = [str(self.dataset.catalog.type_of(name)) for name in self.selector.key_columns]
        return digest(NUMERICS, self.reader.fingerprint, self.selector, types)


class Sample(NamedTuple):
    values: Floats  # (n_features, n_rows)
    codes: Ints
    weights: Floats  # each row's own weight, over its chance of being drawn
    chances: Floats


@dataclass(frozen=True, eq=False)
class Training:
    plan: TrainingPlan
    engine: Engine
    census: Census  # with only the keys that have rows, in order
    warnings: list[str]
    sweeps: list[str] = field(default_factory=list)  # the further passes made so far

    @classmethod
    def survey(cls, plan: TrainingPlan, engine: Engine, cache: Cache | None) -> "Training":
        """Run pass 1."""
        engine.reserved_bytes = plan.solver_bytes
        census, units = None, plan.dataset.units
        if units:
            summarise = plan.unit_census(engine, cache)
            census = engine.map_reduce("Fitting", units, summarise, passes.merge, plan.unit_bytes)
        census = _require_rows(plan, census)

        keys, counts = census.keys, census.moments.count.tolist()
        order = [code for code in _key_order(keys, plan.label_type) if counts[code]]
        warnings = []
        if unusable := [
            key_name(key) for key, count in zip(keys, counts, strict=True) if not count
        ]:
            kind = "classes" if plan.selector.label else "groups"
            warnings.append(
                f"These {kind} are not in the model, because each of their rows is incomplete, "
                f"weightless or held out: {listed(sorted(unusable))}."
            )
        moments = census.moments.take(np.array(order))
        census = replace(census, keys=[keys[code] for code in order], moments=moments)
        return cls(plan, engine, census, warnings)

    @property
    def moments(self) -> Moments:
        return self.census.moments

    def names(self, features: np.ndarray) -> str:
        """The features that a mask marks, for a message."""
        return listed(f"`{self.plan.features[place].name}`" for place in np.flatnonzero(features))

    def sweep(self, title: str, summarise: Callable[[Selection], S | None]) -> S | None:
        """Another pass over the rows of the fit, with their codes into `moments`.

        `summarise` must pickle, and give a list or a summary with a `merge` method.
        """
        self.sweeps.append(title)
        plan, keys = self.plan, self.census.keys
        codes = dict(zip(keys, range(len(keys)), strict=True))
        step = partial(
            _sweep_batch, plan.selector, codes, not self.census.n_missing.any(), summarise
        )
        shared = stack_bytes(len(keys), len(plan.features)) // 2
        return passes.run_pass(self.engine, title, plan.dataset, plan.reader, step, shared)

    def rates(self, size: int, per_class: bool = False) -> Floats:
        """Per group: the chance, per unit of weight, that gives about `size` rows in all.

        With `per_class`, a rare class is drawn more densely than a common one.
        """
        count = self.moments.count
        if self.census.n_fitted <= size:
            return np.full(len(count), np.inf)
        rate = np.full(len(count), size / count.sum())
        return np.maximum(rate, size / (5 * len(count) * count)) if per_class else rate

    def sample(self, size: int, per_class: bool = False) -> Sample:
        step = partial(_sample_batch, self.rates(size, per_class), self.plan.job.model.seed)
        parts = self.sweep("Sampling", step) or []
        return Sample(*(np.concatenate(column, axis=-1) for column in zip(*parts, strict=True)))


def draw(rates: Floats, seed: int, rows: Selection) -> Sample:
    assert rows.codes is not None
    chances = rates[rows.codes] if rows.weights is None else rates[rows.codes] * rows.weights
    drawn = np.flatnonzero(rows.batch.lots("sample", seed)[rows.rows] < chances)
    chances = np.minimum(chances[drawn], 1.0)
    weights = (1.0 if rows.weights is None else rows.weights[drawn]) / chances
    return Sample(stacked(select(rows.columns, drawn)), rows.codes[drawn], weights, chances)


def _sample_batch(rates: Floats, seed: int, rows: Selection) -> list[Sample]:
    return [draw(rates, seed, rows)]


def _sweep_batch(
    selector: Selector,
    known: dict[Key, int],
    complete: bool,
    summarise: Callable[[Selection], S | None],
    batch: Batch,
) -> S | None:
    rows = selector.select(batch, complete=complete)
    if not len(rows):
        return None
    codes = np.zeros(len(rows), np.intp)
    if rows.codes is not None:
        codes = np.array([known.get(key, 0) for key in rows.keys])[rows.codes]
    with np.errstate(over="ignore", invalid="ignore"):
        return summarise(replace(rows, codes=codes))


def _key_order(keys: list[Key], label_type: pa.DataType | None) -> list[int]:
    """Classes sort by value, and groups by their text, so the order of the files never matters."""
    if label_type is None:
        return sorted(range(len(keys)), key=lambda at: [(v is None, v or "") for v in keys[at]])
    values = text_array([key[0] for key in keys]).cast(label_type).to_pylist()
    return sorted(range(len(keys)), key=values.__getitem__)


def _require_rows(plan: TrainingPlan, census: Census | None) -> Census:
    source, names = plan.dataset.label, plan.selector.feature_names
    if census is None or not census.n_read:
        cause = "that meet `where`" if plan.dataset.where else "to fit on"
        raise DataError(f"{source} has no rows {cause}. Check the input.")
    if census.n_fitted:
        return census
    if census.n_missing.sum() < census.n_read:
        raise DataError(
            f"None of the {census.n_read:,} rows of {source} can be fitted on: that needs every "
            "feature, any label, a positive weight, and no place in the holdout. Check those."
        )
    gaps = [f"`{n}`: {count:,}" for n, count in zip(names, census.n_missing, strict=True) if count]
    raise DataError(
        f"None of the {census.n_read:,} rows of {source} has every feature. Missing values per "
        f"column: {listed(gaps, 20)}. Remove the emptiest features."
    )
