"""Scoring a single row."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mahalpipe.api.in_memory import score_table
from mahalpipe.api.inputs import names_for_array
from mahalpipe.errors import DataError
from mahalpipe.job import Settings
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.one_row import RowScorer
from mahalpipe.scoring.columns import SCORE_COLUMNS
from mahalpipe.sources.memory import arrow_table, kind_of
from mahalpipe.stats.arrays import Floats


@dataclass(frozen=True, eq=False, repr=False)
class OneRow:
    """Scores a row by the short way where there is one, and otherwise as a table of one row."""

    job: Settings
    model: FittedModel
    features: list[str]
    scorer: RowScorer | None
    vectors_are_features: bool  # a vector of their length holds them in their order

    @classmethod
    def of(cls, job: Settings, model: FittedModel) -> OneRow:
        features = model.feature_names
        scorer = None if job.output.extra or job.output.prefix else RowScorer.of(model)
        in_order = names_for_array(model, (len(features),)) == features
        return cls(job, model, features, scorer, in_order)

    def score(self, row: Any) -> dict[str, Any]:
        if not isinstance(row, dict | list | tuple | np.ndarray) and kind_of(row) == "pandas":
            row = self._from_pandas(row)
        values = self._values(row)
        if self.scorer and values is not None and (found := self.scorer.score(values)):
            return dict(zip(SCORE_COLUMNS, (*found, None), strict=True))
        return score_table(self._table(row), self.job, self.model, None).to_pylist()[0]

    def _from_pandas(self, row: Any) -> Any:
        """A Series goes by its labels, unless they are mere positions."""
        if row.ndim != 1:
            raise DataError("`score_one` takes one row. Use `score` on a table.")
        is_named = any(isinstance(label, str) or str(label) in self.features for label in row.index)
        values = row.astype(object).where(row.notna(), None).tolist()
        return dict(zip(row.index, values, strict=True)) if is_named else values

    def _values(self, row: Any) -> Floats | None:
        """None unless the row has a number for each feature."""
        try:
            if type(row) is dict:  # a subclass may make up values for missing keys
                row = [row[name] for name in self.features]
            elif not (self.vectors_are_features and type(row) in (np.ndarray, list, tuple)):
                return None
            elif type(row) is np.ndarray:
                is_real = row.dtype.kind in "fiub" and row.itemsize <= 8
                return row if is_real and row.shape == (len(self.features),) else None
            values = np.frombuffer(array("d", row))  # which, unlike NumPy, refuses text
        except KeyError, TypeError, OverflowError:
            return None
        return values if len(values) == len(self.features) else None

    def _table(self, row: Any) -> pa.Table:
        try:
            if isinstance(row, Mapping):
                return pa.table({str(name): _cell(value) for name, value in row.items()})
            vector = np.asanyarray(row)
        except ValueError as error:
            raise DataError(f"`score_one` takes a dict or a vector of numbers ({error}).") from None
        if vector.ndim != 1:
            raise DataError(
                f"`score_one` takes a dict or a vector, not {type(row).__name__} of shape "
                f"{vector.shape}. Use `score` on a table."
            )
        return arrow_table(vector[None], names_for_array(self.model, vector.shape))


def _cell(value: Any) -> pa.Array:
    try:
        return pa.array([value], from_pandas=True)
    except pa.ArrowException, OverflowError:  # fine to pass by, and no use as a feature
        return pa.array([str(value)])
