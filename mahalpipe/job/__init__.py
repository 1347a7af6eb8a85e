"""The job: its schema, how it is read from YAML, and which settings cannot be combined."""

from mahalpipe.job.loading import load_job, settings_from
from mahalpipe.job.schema import Job, Settings, Source

__all__ = ["Job", "Settings", "Source", "load_job", "settings_from"]
