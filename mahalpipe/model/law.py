"""From distances to p-values: by a Gaussian law where the training rows follow it, and otherwise by
the training rows themselves."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mahalpipe.model.scores import Scores
from mahalpipe.stats.arrays import Floats, Ints, Mask
from mahalpipe.stats.curves import Curves
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.pooling import Sharpness
from mahalpipe.stats.tails import Studentiser, chi2_tail, hotelling_tail, squared_at

EXACT_BELOW_ROWS_PER_FEATURE = 1_000

_ONE_PERCENT = 2.326  # as a normal score
_MOST_LEVERAGE = 0.9  # sparse features give many rows a direction of their own, and a leverage of 1
_UNSEEN_BREAK_P_VALUE = 1e-4
_FINGERPRINT_SHIFT = 22  # keeps nine digits of a squared distance, of which rounding spares more
_SIEVE_BITS = 22


@dataclass(frozen=True, eq=False)
class GaussianLaw:
    """The law that distances have if the rows are Gaussian. Arrays have one entry per stratum."""

    exact: Mask  # where it allows for the size of the fit, rather than being chi-square
    count: Floats
    sharpness: Sharpness

    @classmethod
    def of(
        cls, gaussians: Gaussians, exact: Mask | bool, sharpness: Sharpness | None = None
    ) -> GaussianLaw:
        """Exact where that is asked for and there are rows enough."""
        shape = gaussians.count.shape
        dof = np.broadcast_to(gaussians.dof, shape)
        sharpness = sharpness or Sharpness(dof, dof, np.ones(shape), np.ones(shape))
        possible = np.isfinite(sharpness.dof) & (sharpness.dof > gaussians.factor.rank)
        return cls(possible & exact, gaussians.count, sharpness)

    @cached_property
    def _studentiser(self) -> Studentiser:
        return Studentiser.of(self.count, *self.sharpness[1:])

    def tail(self, scores: Scores, fitted: Mask, log: bool) -> Floats:
        if not self.exact.any():
            return chi2_tail(scores.squared, scores.rank, log)
        if self.exact.all():
            return self._exact_tail(scores, fitted, log)
        tail = chi2_tail(scores.squared, scores.rank, log)
        rows = np.flatnonzero(self.exact[scores.codes])
        tail[rows] = self._exact_tail(scores.take(rows), fitted[rows], log)
        return tail

    def _codes(self, scores: Scores) -> Ints:
        return scores.codes if len(self.count) > 1 else np.zeros(1, int)

    def _exact_tail(self, scores: Scores, fitted: Mask, log: bool) -> Floats:
        codes = self._codes(scores)
        squared = self._studentiser(scores.squared, codes, fitted)
        return hotelling_tail(squared, scores.rank, self.sharpness.dof[codes] - fitted, log)

    def levels(self, scores: Scores, fitted: Mask, leverage: float = _MOST_LEVERAGE) -> Floats:
        """The logarithm of each squared distance over about its 1% point. On that scale rows
        compare across strata, ranks and fits. A fitted row is as if left out, up to `leverage`."""
        codes = self._codes(scores)
        squared = scores.squared
        if self.exact.any():
            exact = self._studentiser(squared, codes, fitted, leverage)
            squared = exact if self.exact.all() else np.where(self.exact[codes], exact, squared)
        dof = np.where(self.exact, self.sharpness.dof, np.inf)
        if isinstance(scores.rank, int):
            scale = squared_at(_ONE_PERCENT, np.array([scores.rank]), dof)[codes]
        else:
            scale = squared_at(_ONE_PERCENT, scores.rank, dof[codes])
        with np.errstate(divide="ignore"):
            return np.log(squared / scale)


@dataclass(frozen=True, eq=False)
class Trend:
    """What the training rows showed of the moving average of their levels."""

    start: float  # where a new series' average begins
    new: Curves
    fitted: Curves | None = None


def log_odds_of(levels: Floats, codes: Ints, fitted: Mask, by: Calibration | Trend) -> Floats:
    if by.fitted is None or not fitted.any():
        return by.new.log_odds_at(levels, codes)
    log_odds = by.fitted.log_odds_at(levels, codes)
    new = np.flatnonzero(~fitted)
    log_odds[new] = by.new.log_odds_at(levels[new], codes[new])
    return log_odds


@dataclass(frozen=True, eq=False)
class Calibration:
    """What the training rows showed of their own distances."""

    law: GaussianLaw
    holds: bool  # the training rows follow that law
    reason: str  # why, for people
    new: Curves  # for rows that the fit has not seen
    fitted: Curves | None = None  # for its own rows, where they lie differently
    log_scale: Floats | None = None  # (n_strata,): how widely each lies, under a shared covariance
    break_share: float = 0.0  # of held-out training rows that break a constraint
    n_rows: int = 0  # behind it
    fingerprints: bytes | None = None  # of the fitted rows' distances, if the fit was small
    trend: Trend | None = None

    def levels(self, scores: Scores, fitted: Mask) -> Floats:
        levels = self.law.levels(scores, fitted)
        return levels if self.log_scale is None else levels - self.log_scale[scores.codes]

    def log_odds(self, scores: Scores, fitted: Mask) -> Floats:
        return log_odds_of(self.levels(scores, fitted), scores.codes, fitted, self)

    @cached_property
    def _known(self) -> tuple[Ints, Mask]:
        """The fingerprints with their neighbours, and a sieve that most other rows fail."""
        stored = np.frombuffer(self.fingerprints or b"", "<u4")
        known = np.sort(np.concatenate([stored - 1, stored, stored + 1]))
        sieve = np.zeros(1 << min(_SIEVE_BITS, (16 * len(known)).bit_length()), bool)
        sieve[known & np.uint32(len(sieve) - 1)] = True
        return known, sieve

    def recognises(self, scores: Scores) -> Mask:
        """Which rows were fitted on: those at the very distance that a fitted row has."""
        known, sieve = self._known
        prints = fingerprints(scores)
        fitted = sieve[prints & np.uint32(len(sieve) - 1)]
        likely = prints[fitted]
        fitted[fitted] = known.take(known.searchsorted(likely), mode="clip") == likely
        return fitted


def fingerprints(scores: Scores) -> Ints:
    bits = scores.squared.view(np.int64) >> _FINGERPRINT_SHIFT
    return (bits + scores.codes * 0x9E3779B1).astype("<u4")


@dataclass(frozen=True, eq=False)
class Law:
    """The law that one model judges distances by, under its decision."""

    gaussian: GaussianLaw
    calibration: Calibration | None
    calibrated: bool  # the decision leaves the p-values to the calibration
    empirical: bool
    reference: Floats | None = None  # format 1 ranked rows among these, the -log p of training rows

    @classmethod
    def choose(cls, setting: str, gaussians: Gaussians, calibration: Calibration | None) -> Law:
        if setting in ("chi2", "exact") or calibration is None:
            return cls(GaussianLaw.of(gaussians, setting == "exact"), calibration, False, False)
        empirical = setting == "empirical" or not calibration.holds
        return cls(calibration.law, calibration, True, empirical)

    @property
    def name(self) -> str:
        return "empirical" if self.empirical else "exact" if self.gaussian.exact.any() else "chi2"

    @property
    def tells_fitted_rows_apart(self) -> bool:
        two_curves = (
            self.calibration
            and self.calibration.fitted
            and (self.empirical or self.calibration.trend)
        )
        return bool(two_curves or self.gaussian.exact.any())

    @property
    def recognises_rows(self) -> bool:
        """Whether it knows the fitted rows by their distances."""
        return self.calibration is not None and self.calibration.fingerprints is not None

    @property
    def must_be_told(self) -> bool:
        """Whether it needs to hear which rows were fitted."""
        return self.tells_fitted_rows_apart and not self.recognises_rows

    @property
    def flags_every_break(self) -> bool:
        return not (self.calibrated and self.calibration and self.calibration.break_share)

    def fitted_rows(self, scores: Scores, told: Mask | None = None) -> Mask:
        if self.calibration and self.recognises_rows and self.tells_fitted_rows_apart:
            return self.calibration.recognises(scores)
        return np.zeros(len(scores.squared), bool) if told is None else told

    def p_values(self, scores: Scores, fitted: Mask, log: bool = False) -> Floats:
        """`log` is the natural logarithm, which stays finite where the p-value underflows."""
        with np.errstate(all="ignore"):
            p_values = self._within_kept_directions(scores, fitted, log)
            if scores.broken is not None and scores.broken.any():
                rows = np.flatnonzero(scores.broken)
                log_p = self._with_break(p_values[rows] if log else np.log(p_values[rows]))
                p_values[rows] = log_p if log else np.exp(log_p)
        return p_values

    def _within_kept_directions(self, scores: Scores, fitted: Mask, log: bool) -> Floats:
        if not (self.empirical and self.calibration):
            return self.gaussian.tail(scores, fitted, log)
        log_odds = self.calibration.log_odds(scores, fitted)
        return -np.logaddexp(0.0, log_odds) if log else 1 / (1 + np.exp(log_odds))

    def _with_break(self, log_p: Floats) -> Floats:
        """At most the share of held-out rows that break a constraint, and still falling with the
        distance: the odds against the two add up."""
        if not (self.calibrated and self.calibration):
            return np.full(len(log_p), -np.inf)
        unseen = min(1 / (self.calibration.n_rows + 1), _UNSEEN_BREAK_P_VALUE)
        share = self.calibration.break_share or unseen
        return -np.logaddexp(-log_p, np.log(1 / share - 1))


class FirstLaw(Law):
    """The law of a format-1 model, whose `empirical` was a rank among Gaussian p-values."""

    def _within_kept_directions(self, scores: Scores, fitted: Mask, log: bool) -> Floats:
        if self.reference is None:
            return self.gaussian.tail(scores, fitted, log)
        surprise = -self.gaussian.tail(scores, fitted, log=True)
        as_large = len(self.reference) - self.reference.searchsorted(surprise)
        p_values = np.where(np.isnan(surprise), np.nan, (as_large + 1) / (len(self.reference) + 1))
        return np.log(p_values) if log else p_values
