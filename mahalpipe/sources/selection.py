"""Which rows of a batch a model is fitted on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from mahalpipe.encoding import TRANSIENT
from mahalpipe.errors import DataError
from mahalpipe.model.spec import FitSpec
from mahalpipe.model.strata import WHOLE, Division, Stratum, stratum_name
from mahalpipe.sources.batches import Batch
from mahalpipe.stats import sampling
from mahalpipe.stats.arrays import Columns, Floats, Ints, Mask, complete_rows, masked, select


@dataclass(frozen=True, eq=False)
class Selection:
    """Rows that a fit uses, none with a gap."""

    columns: Columns
    codes: Ints  # each row's stratum
    weights: Floats | None
    draws: Callable[[str, int], Floats]  # a fixed number in [0, 1) per row, by purpose and seed

    def __len__(self) -> int:
        return len(self.columns[0])


@dataclass(frozen=True, eq=False)
class Candidates:
    """The rows of a batch that a fit may use, with gaps or without."""

    batch: Batch
    columns: Columns  # of the whole batch
    strata: list[Stratum]  # each has a row in the batch, though perhaps none that may be used
    codes: Ints  # into `strata`, for the whole batch
    weights: Floats | None
    eligible: Mask | None  # None if every row is
    wild: Ints  # the rows that would be eligible but for the fence
    looks_back: bool = False  # the fit needs the row before each

    def selection(self, complete: Mask | None) -> Selection:
        chosen = both(self.eligible, complete)
        rows: Ints | slice = slice(None) if chosen is None else np.flatnonzero(chosen)
        weights = None if self.weights is None else self.weights[rows]

        def draws(purpose: str, seed: int) -> Floats:
            return self.batch.draws(purpose, seed)[rows]

        return Selection(select(self.columns, rows), self.codes[rows], weights, draws)


def both(first: Mask | None, second: Mask | None) -> Mask | None:
    """None stands for all rows."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


@dataclass(frozen=True, eq=False)
class Fence:
    """Bounds beyond which a row is wild, for the strata that have any."""

    strata: tuple[Stratum, ...]
    low: Floats  # (n_strata, n_features + n_axes)
    high: Floats
    axes: Floats  # (n_axes, n_features): combinations of features that are bounded too

    def outside(self, columns: Columns, strata: Sequence[Stratum], codes: Ints) -> Mask:
        """`codes` are into `strata`."""
        own = {stratum: place for place, stratum in enumerate(self.strata)}
        places = np.array([own.get(stratum, -1) for stratum in strata])
        outside = np.zeros(len(codes), bool)
        for place in np.flatnonzero(np.isfinite(self.low).any(axis=0)).tolist():
            if place < len(columns):
                values = columns[place]
            else:
                values = sum(
                    w * c for w, c in zip(self.axes[place - len(columns)], columns, strict=True)
                )
            low = np.append(self.low[:, place], -np.inf)[places]
            high = np.append(self.high[:, place], np.inf)[places]
            at = codes if len(strata) > 1 else 0
            outside |= ((values < low[at]) | (values > high[at])) & np.isfinite(values)
        return outside


class Held(NamedTuple):
    """Rows of a partition that stay out of a rolling baseline."""

    group: str | None  # None for all
    span: list[float] | None = None  # the first and the last time, unless it is all of them

    def covers(self, batch: Batch, strata: list[Stratum], codes: Ints) -> Mask:
        covered = np.array([self.group in (None, stratum_name(each)) for each in strata])[codes]
        if self.span and batch.reader.clock:
            covered &= (batch.times >= self.span[0]) & (batch.times <= self.span[1])
        return covered


@dataclass(frozen=True, eq=False)
class Selector:
    """Takes the rows that have a label, a positive weight, and no place in the holdout."""

    feature_names: tuple[str, ...]
    division: Division
    weights: str | None
    holdout: float
    seed: int  # zero when there is no holdout, so that it does not disturb the cache
    refuse_missing: bool
    holdout_by_place: bool = False
    looks_back: bool = False
    # By partition: the rows that have alerted. A unit's survey is keyed by its own part of this.
    quarantine: Mapping[str, list[Held]] = field(default_factory=dict, metadata=TRANSIENT)
    # What a first survey has shown:
    never_held_out: tuple[str, ...] = ()
    no_data: dict[str, list[float]] | None = None
    fence: Fence | None = None

    @classmethod
    def of(cls, spec: FitSpec, feature_names: list[str], refuse_missing: bool) -> Selector:
        seed = (spec.seed or 0) if spec.holdout else 0
        classify = spec.classify
        return cls(
            tuple(feature_names),
            spec.division,
            spec.weights,
            spec.holdout,
            seed,
            refuse_missing,
            holdout_by_place=bool(classify and classify.holdout_by_place),
            looks_back=bool(spec.time and spec.time.wandering),
            never_held_out=(classify and classify.never_held_out) or (),
        )

    def candidates(self, batch: Batch, held_out: bool = False) -> Candidates:
        strata: list[Stratum] = [WHOLE]
        codes: Ints = np.broadcast_to(np.intp(0), len(batch))
        if self.division.columns:
            strata, codes = _present(*batch.strata(self.division.columns))
        weights = _checked_weights(batch, self.weights) if self.weights else None
        eligible = None if weights is None else weights > 0
        if self.holdout:
            spared = np.array([stratum[0] in self.never_held_out for stratum in strata])
            eligible = both(eligible, (self._is_held_out(batch) & ~spared[codes]) == held_out)
        if self.division.label and (None,) in strata:
            null = strata.index((None,))
            eligible = both(eligible, codes != null)
            strata = strata[:null] + strata[null + 1 :]
            codes = np.maximum(codes - (codes >= null), 0)
        for held in self.quarantine.get(batch.unit.partition, ()):
            eligible = both(eligible, ~held.covers(batch, strata, codes))
        columns = self.without_no_data(batch.features)
        wild = np.zeros(0, int)
        if self.fence and strata:
            outside = self.fence.outside(columns, strata, codes)
            wild = np.flatnonzero(outside if eligible is None else outside & eligible)
            eligible = both(eligible, ~outside)
        return Candidates(batch, columns, strata, codes, weights, eligible, wild, self.looks_back)

    def without_no_data(self, columns: Columns) -> Columns:
        codes = self.no_data
        return (
            masked(columns, [codes.get(name, []) for name in self.feature_names])
            if codes
            else columns
        )

    def _is_held_out(self, batch: Batch) -> Mask:
        """By its values, so that a repeated row is on one side, wherever it is stored."""
        if self.holdout_by_place:
            return batch.draws("holdout", self.seed) < self.holdout
        salts = [sampling.stream("holdout", self.seed, name) for name in self.feature_names]
        return sampling.uniform_by_value(batch.features, salts) < self.holdout


def _checked_weights(batch: Batch, name: str) -> Floats:
    weights = batch.numbers(name).astype(np.float64)
    if (wrong := (weights < 0) | ~np.isfinite(weights)).any():
        row = int(wrong.argmax())
        found = "missing" if np.isnan(weights[row]) else f"{weights[row]:g}"
        raise DataError(
            f"{batch.place(row)}: the weight `{name}` is {found}. Weights must be zero or more. "
            "Correct it, or leave such rows out with `train.where`."
        )
    return weights


def missing_value(batch: Batch, feature_names: tuple[str, ...]) -> DataError:
    columns = [*batch.features, *batch.context]
    row = int(complete_rows(columns).argmin())
    gaps = (
        name
        for name, c in zip(chain(feature_names, repeat("context")), columns, strict=False)
        if not np.isfinite(c[row])
    )
    return DataError(
        f"{batch.place(row)}: `{next(gaps)}` is missing, and `outliers.missing` is `error`. "
        "Fill it in, or choose `skip` or `partial`."
    )


def _present(strata: list[Stratum], codes: Ints) -> tuple[list[Stratum], Ints]:
    """A file's dictionary can hold values that no row has."""
    used = np.bincount(codes, minlength=len(strata)) > 0
    if used.all():
        return strata, codes
    return [strata[code] for code in np.flatnonzero(used).tolist()], (np.cumsum(used) - 1)[codes]
