"""From distances to p-values, by the law that the job asks for."""

from dataclasses import dataclass

import numpy as np

from mahalpipe.model.distances import Scores
from mahalpipe.model.fitted import FittedModel
from mahalpipe.stats.arrays import Floats, Mask
from mahalpipe.stats.tails import chi2_tail, exact_tail

EXACT_BELOW_ROWS_PER_FEATURE = 1_000


@dataclass(frozen=True, eq=False)
class Law:
    """The law that a model's distances are judged by."""

    exact: Mask  # (n_groups,): where the finite-sample law is used rather than chi-square
    count: Floats  # (n_groups,)
    dof: Floats  # (n_groups,)
    reference: Floats | None

    @classmethod
    def of(cls, model: FittedModel) -> "Law":
        setting = model.decision.p_values
        gaussians = model.gaussians
        count = gaussians.count
        dof = np.broadcast_to(gaussians.dof, gaussians.count.shape)
        exact = np.zeros(len(count), bool)
        plain = model.spec.estimator == "sample" and not model.spec.weights
        # Fitted rows lie nearer than new ones. Ranked by their exact p-values, they are alike.
        by_size = setting == "empirical" or (setting == "auto" and model.classifier is None)
        if setting == "exact" or (by_size and plain):
            exact = np.isfinite(dof) & (dof > gaussians.factor.rank)
        if by_size:
            exact &= count < EXACT_BELOW_ROWS_PER_FEATURE * len(model.features)
        return cls(exact, count, dof, model.reference if setting == "empirical" else None)

    @property
    def name(self) -> str:
        if self.reference is not None:
            return "empirical"
        return "exact" if self.exact.any() else "chi2"

    def p_values(self, scores: Scores, fitted: Mask | None, log: bool = False) -> Floats:
        """`fitted` marks the rows that the model was fitted on. `log` is the natural logarithm."""
        if self.reference is None:
            return self._tail(scores, fitted, log)
        surprise = self.surprise(scores, fitted)
        order = np.argsort(surprise)  # a search in order stays in the processor's cache
        as_large = np.empty(len(order))
        as_large[order] = len(self.reference) - np.searchsorted(self.reference, surprise[order])
        p_values = np.where(np.isinf(surprise), 0.0, (as_large + 1) / (len(self.reference) + 1))
        p_values[np.isnan(surprise)] = np.nan
        with np.errstate(divide="ignore"):
            return np.log(p_values) if log else p_values

    def surprise(self, scores: Scores, fitted: Mask | None) -> Floats:
        """-log p under the Gaussian law: it orders rows whose degrees of freedom differ."""
        return -self._tail(scores, fitted, log=True)

    def _tail(self, scores: Scores, fitted: Mask | None, log: bool) -> Floats:
        squared = scores.squared
        rank = scores.rank
        codes = scores.codes
        if not self.exact.any():
            return chi2_tail(squared, rank, log)
        if fitted is None:
            fitted = np.zeros(len(codes), bool)
        if self.exact.all():
            return exact_tail(squared, rank, self.count[codes], self.dof[codes], fitted, log)
        tail = chi2_tail(squared, rank, log)
        rows = np.flatnonzero(self.exact[codes])
        rank = rank if isinstance(rank, int) else rank[rows]
        codes = codes[rows]
        count = self.count[codes]
        dof = self.dof[codes]
        tail[rows] = exact_tail(squared[rows], rank, count, dof, fitted[rows], log)
        return tail
