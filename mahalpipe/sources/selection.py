"""Which rows of a batch a model is fitted on."""

from dataclasses import dataclass

import numpy as np

from mahalpipe.errors import DataError
from mahalpipe.model.spec import FitSpec
from mahalpipe.model.strata import Division, Stratum
from mahalpipe.sources.batches import Batch
from mahalpipe.stats.arrays import Columns, Floats, Ints, Mask, complete_rows, select


@dataclass(frozen=True, eq=False)
class Selection:
    """The rows of a batch that a fit uses."""

    batch: Batch
    rows: Ints | slice  # of the batch
    columns: Columns
    strata: list[Stratum]  # each had a row in the batch, though perhaps none that was selected
    codes: Ints | None  # into `strata`; None for a plain fit
    weights: Floats | None
    n_missing: Ints  # (n_features,), over the whole batch

    def __len__(self) -> int:
        return len(self.columns[0])

    def draws(self, purpose: str, seed: int) -> Floats:
        """A fixed number in [0, 1) for each row."""
        return self.batch.draws(purpose, seed)[self.rows]


@dataclass(frozen=True)
class Selector:
    """Takes complete rows that have a label, a positive weight, and no place in the holdout."""

    feature_names: tuple[str, ...]
    division: Division
    weights: str | None
    holdout: float
    seed: int  # zero when there is no holdout, so that it does not disturb the cache
    refuse_missing: bool

    @classmethod
    def of(cls, spec: FitSpec, feature_names: list[str], refuse_missing: bool) -> "Selector":
        seed = (spec.seed or 0) if spec.holdout else 0
        return cls(
            tuple(feature_names), spec.division, spec.weights, spec.holdout, seed, refuse_missing
        )

    def select(self, batch: Batch, held_out: bool = False, complete: bool = False) -> Selection:
        """`complete` says that no value is missing, and so spares the search for any."""
        columns = batch.features
        strata: list[Stratum] = [()]
        codes = None
        if self.division.columns:
            strata, codes = _present(*batch.strata(self.division.columns))
        if self.weights:
            _check_weights(batch, self.weights)
        chosen = self.eligible(batch, held_out)
        if self.division.label and (None,) in strata:
            assert codes is not None
            null = strata.index((None,))
            chosen = chosen & (codes != null)
            strata = strata[:null] + strata[null + 1 :]
            codes = codes - (codes > null)

        n_missing = np.zeros(len(columns), int)
        for feature, present in enumerate(() if complete else map(np.isfinite, columns)):
            if gaps := len(batch) - np.count_nonzero(present):
                if self.refuse_missing:
                    raise missing_value(batch, self.feature_names)
                n_missing[feature] = gaps
                chosen = chosen & present

        rows: Ints | slice = slice(None) if np.all(chosen) else np.flatnonzero(chosen)
        selected = select(columns, rows)
        weights = batch.numbers(self.weights)[rows].astype(np.float64) if self.weights else None
        codes = None if codes is None else codes[rows]
        return Selection(batch, rows, selected, strata, codes, weights, n_missing)

    def eligible(self, batch: Batch, held_out: bool = False) -> Mask:
        """By weight and holdout alone. A single True when neither applies."""
        chosen = batch.numbers(self.weights) > 0 if self.weights else np.ones(1, bool)
        if self.holdout:
            chosen = chosen & ((batch.draws("holdout", self.seed) < self.holdout) == held_out)
        return chosen


def _check_weights(batch: Batch, name: str) -> None:
    weights = batch.numbers(name)
    if (wrong := (weights < 0) | ~np.isfinite(weights)).any():
        row = int(wrong.argmax())
        found = "missing" if np.isnan(weights[row]) else f"{weights[row]:g}"
        raise DataError(
            f"{batch.place(row)}: the weight `{name}` is {found}. Weights must be zero or more. "
            "Correct it, or leave such rows out with `train.where`."
        )


def missing_value(batch: Batch, feature_names: tuple[str, ...]) -> DataError:
    row = int(complete_rows(batch.features).argmin())
    gaps = (
        name
        for name, c in zip(feature_names, batch.features, strict=True)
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
