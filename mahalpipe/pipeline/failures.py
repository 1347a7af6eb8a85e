"""What a caller is told when a run fails."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mahalpipe.errors import DataError, InputChangedError, JobError, MahalpipeError, RunError
from mahalpipe.job import Job, Settings
from mahalpipe.storage import check_utf8, has_expired, refusal


@contextmanager
def explained(job: Settings) -> Iterator[None]:
    """Any failure becomes one of ours, with no secret in its message."""
    try:
        yield
    except Exception as error:
        ours = isinstance(error, MahalpipeError)
        if isinstance(error, UnicodeEncodeError):
            check_utf8(error.object)
        if not ours and has_expired(error):
            raise RunError(
                "The object store's session token has expired. Renew the credentials, in the "
                "environment or in `storage_options`, and run it again."
            ) from None
        message = original = str(error) if ours else f"{type(error).__name__}: {error}"
        if isinstance(error, PermissionError) and not error.errno:
            message = f"The object store refused a request: {refusal(error)}"
        options = [
            job.input.storage_options,
            job.training.storage_options,
            job.output.storage_options,
        ]
        for secret in (text for each in options for text in _secrets(each or {})):
            message = message.replace(secret, "***")
        if message != original:
            kinds = (DataError, JobError, InputChangedError)
            other = JobError if isinstance(error, PermissionError) else RunError
            raise next((k for k in kinds if isinstance(error, k)), other)(message) from None
        if ours:
            raise
        kept = " Finished work is kept: remove the cause and run it again." * isinstance(job, Job)
        raise RunError(f"The run failed ({message}).{kept}") from error


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif len(text := str(value).strip()) > 5 and any(
            word in key.lower() for word in ("key", "secret", "token", "pass", "sas", "connection")
        ):
            yield text
