"""How distances become verdicts. A model saves this, and a job or a call may override it."""

from dataclasses import dataclass, replace

from mahalpipe.job import Settings
from mahalpipe.job.schema import RULES


@dataclass(frozen=True)
class Decision:
    """The rule that flags rows, the law of their p-values, and what gaps and outliers get."""

    rule: str  # alpha, distance, fdr or top
    limit: float
    p_values: str
    missing: str
    reject: bool

    @classmethod
    def from_job(cls, job: Settings) -> Decision:
        outliers = job.outliers
        [(rule, limit)] = outliers.rules.items()
        reject = bool(job.classify and job.classify.reject)
        return cls(rule, limit, outliers.p_values, job.missing, reject)

    def overridden_by(self, job: Settings) -> Decision:
        """With those of its parts replaced that the job states."""
        wanted = Decision.from_job(job)
        names = job.outliers.model_fields_set & {"p_values", "missing"}
        if any(getattr(job.outliers, rule) is not None for rule in RULES):
            names |= {"rule", "limit"}
        if job.classify and "reject" in job.classify.model_fields_set:
            names |= {"reject"}
        return replace(self, **{name: getattr(wanted, name) for name in names})

    @property
    def spans_input(self) -> bool:
        """Whether a row's verdict depends on all the other rows, which takes a pass of its own."""
        return self.rule in ("top", "fdr")
