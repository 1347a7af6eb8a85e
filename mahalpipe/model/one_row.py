"""One row at a time in plain floats, for callers to whom each NumPy call is a cost."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
lazy from scipy.special import chdtrc, fdtrc

from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.law import _FINGERPRINT_SHIFT, _MOST_LEVERAGE
from mahalpipe.model.scores import Scores
from mahalpipe.stats.arrays import Floats

_BELOW_ONE = 1 - 2.0**-52
_LARGEST_EXPONENT = 709.0


@dataclass(frozen=True, eq=False)
class RowScorer:
    """The scalar form of `score_rows` and `Verdict.of`, for an ordinary row under one Gaussian."""

    model: FittedModel
    mean: Floats
    whitener: Floats
    no_data: list[tuple[int, list[float]]]  # by the feature's place
    fingerprints: frozenset[int]  # of the fitted rows, where the law tells them apart
    gains: tuple[float, float, float] | None  # the `Studentiser`, if the law is exact
    level_at_one: float  # of a studentised squared distance of one
    chi2_tail: Callable[[float, float], float]
    f_tail: Callable[[float, float, float], float]

    @classmethod
    def of(cls, model: FittedModel) -> RowScorer | None:
        """None for a model that needs more than that."""
        spec = model.spec
        if (
            spec.division.columns
            or spec.time
            or spec.null_values
            or model.mixture
            or model.adjustment
            or model.gaussians.constraints
            or model.decision.spans_input
            or model.provenance.format_version == 1
            or any(feature.expression for feature in model.features)
        ):
            return None
        law = model.law
        gains = None
        if law.gaussian.exact[0]:
            new, own, leverage = (float(each[0]) for each in law.gaussian._studentiser)
            gains = (new, own, leverage)
        known: frozenset[int] = frozenset()
        level_at_one = 0.0
        if calibration := law.calibration:
            squared = np.array([1 / gains[0] if gains else 1.0])
            unit = Scores(squared, model.rank, np.zeros(1, np.intp), np.zeros(1, np.uint8))
            level_at_one = float(calibration.levels(unit, np.zeros(1, bool))[0])
            if law.recognises_rows and law.tells_fitted_rows_apart:
                known = frozenset(calibration._known[0].tolist())
        codes = (model.no_data or {}).items()
        no_data = [(model.feature_names.index(name), each) for name, each in codes]
        whitener = np.ascontiguousarray(model.gaussians.factor.whitener[0])
        mean = model.gaussians.mean[0]
        return cls(model, mean, whitener, no_data, known, gains, level_at_one, chdtrc, fdtrc)

    @np.errstate(all="ignore")
    def score(self, values: Floats) -> tuple[float, float, bool] | None:
        """The distance, p-value and flag. None for a row that needs the general path."""
        whitened = self.whitener.dot(values - self.mean)
        squared = float(whitened.dot(whitened))
        if not 1e-300 < squared < 1e300:
            return None
        for place, codes in self.no_data:
            if values[place] in codes:
                return None
        distance = math.sqrt(squared)
        p_value = self._p_value(squared)
        decision = self.model.decision
        flagged = (
            p_value < decision.limit if decision.rule == "alpha" else distance > decision.limit
        )
        return distance, p_value, flagged

    def _p_value(self, squared: float) -> float:
        law = self.model.law
        bits = int.from_bytes(struct.pack(">d", squared))
        fitted = (bits >> _FINGERPRINT_SHIFT) & 0xFFFFFFFF in self.fingerprints
        if self.gains:
            new, own, leverage = self.gains
            most = _MOST_LEVERAGE if law.empirical else _BELOW_ONE
            squared *= own / (1 - min(squared * leverage, most)) if fitted else new
        if law.empirical and (calibration := law.calibration):
            curves = (fitted and calibration.fitted) or calibration.new
            level = math.log(squared) + self.level_at_one
            log_odds = np.interp(level, curves.levels, curves.log_odds)
            return 1 / (1 + math.exp(log_odds)) if log_odds < _LARGEST_EXPONENT else 0.0
        rank = float(len(self.mean))
        if not self.gains:
            return float(self.chi2_tail(rank, squared))
        dof = float(law.gaussian.sharpness.dof[0]) - fitted
        spare = dof - rank + 1
        return float(self.f_tail(rank, spare, squared / dof * spare / rank))
