"""Mahalanobis distances, p-values and class labels for tables larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mahalpipe.errors import DataError, DataWarning, JobError, MahalpipeError, RunError, UserError
from mahalpipe.version import VERSION as __version__

if TYPE_CHECKING:
    from mahalpipe.api import Job, Model, Report, compare, distance, fit, load, load_job, run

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


def __getattr__(name: str) -> Any:
    """The API loads on first use, so that `mahalpipe --help` need not wait for NumPy."""
    if name in __all__:
        return getattr(import_module("mahalpipe.api"), name)
    raise AttributeError(f"module 'mahalpipe' has no attribute {name!r}")
