"""The alerts of an output, for people."""

from pathlib import Path

from mahalpipe.errors import DataError
from mahalpipe.job import load_job
from mahalpipe.output import alerts
from mahalpipe.output.folder import OutputFolder
from mahalpipe.storage import is_url


def listed_alerts(location: str) -> list[alerts.Alert]:
    """Newest first. `location` is an output folder or a job file."""
    if not is_url(location) and Path(location).is_file():
        job = load_job(location)
        folder = OutputFolder(job.output.path or "", job.output_storage_options)
    else:
        folder = OutputFolder(location.rstrip("/"), None)
    found = alerts.recorded(folder)
    if not (found or folder.store.stat(folder.at("model.json"))):
        raise DataError(f"{folder.path} is no output of mahalpipe. Check the path, or run the job.")
    return found[::-1]
