"""Mahalanobis distances, p-values and class labels for tables larger than memory."""

from mahalpipe.errors import DataError, DataWarning, JobError, MahalpipeError, RunError, UserError
from mahalpipe.version import VERSION as __version__

# Loaded on first use, so that `mahalpipe --help` need not wait for NumPy.
lazy from mahalpipe.api import Job, Model, Report, compare, distance, fit, load, load_job, run

__all__ = [
    "DataError",
    "DataWarning",
    "Job",
    "JobError",
    "MahalpipeError",
    "Model",
    "Report",
    "RunError",
    "UserError",
    "__version__",
    "compare",
    "distance",
    "fit",
    "load",
    "load_job",
    "run",
]
