"""Which rows of a batch a model is fitted on."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mahalpipe.errors import DataError
from mahalpipe.job import Settings
from mahalpipe.model.fitted import Key
from mahalpipe.sources.batches import Batch
from mahalpipe.stats.arrays import Columns, Floats, Ints, Mask, complete_rows, select


@dataclass(frozen=True, eq=False)
class Selection:
    batch: Batch
    rows: Ints | slice  # of the batch
    columns: Columns
    keys: list[Key]  # each had a row in the batch, though perhaps none that was selected
    codes: Ints | None  # into `keys`; None for a plain fit
    weights: Floats | None
    n_missing: Ints  # (n_features,), over the whole batch

    def __len__(self) -> int:
        return len(self.columns[0])


@dataclass(frozen=True)
class Selector:
    """Takes complete rows that have a label, a positive weight, and no place in the holdout."""

    feature_names: tuple[str, ...]
    group_by: tuple[str, ...]
    label: str | None
    weights: str | None
    holdout: float
    seed: int  # zero when there is no holdout, so that it does not disturb the cache
    refuse_missing: bool

    @classmethod
    def for_job(cls, job: Settings, feature_names: list[str]) -> "Selector":
        holdout = job.classify.holdout if job.classify else 0.0
        return cls(
            tuple(feature_names),
            tuple(job.group_by),
            job.classify.label if job.classify else None,
            job.model.weights,
            holdout,
            job.model.seed if holdout else 0,
            job.outliers.missing == "error",
        )

    @property
    def key_columns(self) -> tuple[str, ...]:
        return (self.label,) if self.label else self.group_by

    def select(self, batch: Batch, held_out: bool = False, complete: bool = False) -> Selection:
        """`complete` says that no value is missing, and so spares the search for any."""
        columns = batch.features
        keys: list[Key] = [()]
        codes = None
        if self.key_columns:
            keys, codes = _present(*batch.keys(self.key_columns))
        if self.weights:
            _check_weights(batch, self.weights)
        chosen = self.eligible(batch, held_out)
        if self.label and (None,) in keys:
            assert codes is not None
            null = keys.index((None,))
            chosen = chosen & (codes != null)
            keys, codes = keys[:null] + keys[null + 1 :], codes - (codes > null)

        n_missing = np.zeros(len(columns), int)
        for feature, present in enumerate(() if complete else map(np.isfinite, columns)):
            if gaps := len(batch) - np.count_nonzero(present):
                if self.refuse_missing:
                    raise missing_value(batch, self.feature_names)
                n_missing[feature], chosen = gaps, chosen & present

        rows: Ints | slice = slice(None) if np.all(chosen) else np.flatnonzero(chosen)
        selected = select(columns, rows)
        weights = batch.numbers(self.weights)[rows].astype(np.float64) if self.weights else None
        codes = None if codes is None else codes[rows]
        return Selection(batch, rows, selected, keys, codes, weights, n_missing)

    def eligible(
        self, batch: Batch, held_out: bool = False, names: Mapping[str, str] | None = None
    ) -> Mask:
        """By weight and holdout alone. A single True when neither applies."""
        chosen = batch.numbers(self.weights) > 0 if self.weights else np.ones(1, bool)
        if self.holdout:
            chosen = chosen & ((batch.lots("holdout", self.seed, names) < self.holdout) == held_out)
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


def _present(keys: list[Key], codes: Ints) -> tuple[list[Key], Ints]:
    """A file's dictionary can hold values that no row has."""
    used = np.bincount(codes, minlength=len(keys)) > 0
    if used.all():
        return keys, codes
    return [keys[code] for code in np.flatnonzero(used).tolist()], (np.cumsum(used) - 1)[codes]
