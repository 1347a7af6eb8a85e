"""The Python API."""

from collections.abc import Sequence

from mahalpipe.api.distances import distance
from mahalpipe.api.models import Model, compare, fit, load
from mahalpipe.api.reports import Report
from mahalpipe.errors import warn_of
from mahalpipe.job import Job, load_job
from mahalpipe.job.loading import JobLike
from mahalpipe.report.summary import RunSummary
lazy from mahalpipe.pipeline.stages import delivered, execute

__all__ = ["Job", "Model", "Report", "compare", "distance", "fit", "load", "load_job", "run"]


def run(job: JobLike, *, overrides: Sequence[str] = (), force: bool = False) -> RunSummary:
    """Fit, then score, as `mahalpipe run` does, and return the summary.

    `job` is a path, a dict or a Job. Each override is `key.path=value`, as for `--set`.
    """
    loaded = load_job(job, overrides)
    summary = execute(loaded, "run", force)
    warn_of(summary["warnings"])
    delivered(loaded, summary)
    return summary
