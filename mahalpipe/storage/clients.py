"""From a URL's scheme and `storage_options` to a client."""

import json
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

lazy from pyarrow.fs import resolve_s3_region

from mahalpipe.errors import JobError, missing_extra

SCHEMES = ("s3", "az")
# The names that s3fs and boto3 give them. Any other option goes to the client as it is.
_S3_NAMES = {
    "key": "access_key_id",
    "username": "access_key_id",
    "aws_access_key_id": "access_key_id",
    "secret": "secret_access_key",
    "password": "secret_access_key",
    "aws_secret_access_key": "secret_access_key",
    "token": "session_token",
    "aws_session_token": "session_token",
    "anon": "skip_signature",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "requester_pays": "request_payer",
    "ServerSideEncryption": "aws_server_side_encryption",
    "SSEKMSKeyId": "aws_sse_kms_key_id",
}
# These tuned s3fs, and change no result.
_TUNING = {
    *("default_block_size", "default_fill_cache", "default_cache_type", "max_concurrency"),
    *("use_listings_cache", "skip_instance_cache", "cache_regions", "version_aware", "use_ssl"),
    *("max_pool_connections", "retries", "connect_timeout", "read_timeout", "signature_version"),
}
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SECTIONS = ("client_kwargs", "config_kwargs", "s3_additional_kwargs", "s3")
_RETRIES = {"max_retries": 6, "retry_timeout": timedelta(minutes=2)}
_clients: dict[str, Any] = {}
_lock = threading.Lock()


def client_for(bucket: str, options: Mapping[str, Any]) -> Any:
    """`bucket` is a URL such as s3://lake. Each process keeps its clients."""
    settings = sorted(each for each in os.environ.items() if each[0].startswith(("AWS_", "AZURE_")))
    key = json.dumps([bucket, options, settings], default=str)
    with _lock:
        if key not in _clients:
            _clients[key] = _connect(bucket, options)
        return _clients[key]


def _connect(bucket: str, options: Mapping[str, Any]) -> Any:
    scheme, _, name = bucket.partition("://")
    try:
        from obstore.exceptions import BaseError
        from obstore.store import from_url
    except ImportError:
        raise missing_extra(f"{scheme}:// paths", scheme) from None
    config: Any = native_options(bucket, options)
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[!-~]*)?", config.get("endpoint", "http://none")):
        raise JobError("`storage_options`: the endpoint must be a URL, such as https://host:9000.")
    secrets = {name: os.environ[name] for name in _SECRET_VARIABLES if name in os.environ}
    for setting, value in (secrets | config).items():
        if not value.isprintable():  # the client would panic
            raise JobError(f"`{setting}` for {bucket} has a line break or the like. Remove it.")
    verify = config.pop("verify", os.environ.get("AWS_CA_BUNDLE", True))
    transport: dict[str, Any] = {"allow_http": True, "timeout": "10min", "read_timeout": "60s"}
    if str(verify).lower() == "false":
        transport["allow_invalid_certificates"] = True
    elif str(verify).lower() != "true":
        transport["root_certificate"] = Path(verify).read_bytes()
    others: dict[str, Any] = {"client_options": transport, "retry_config": _RETRIES}
    if scheme == "s3" and not _has_keys(config):
        others["credential_provider"] = _Credentials(config.pop("profile", None))
    if scheme == "s3" and "region" not in config and "endpoint" not in config:
        with suppress(OSError):
            config["region"] = resolve_s3_region(name)
    try:
        return from_url(bucket, config=config, **others)
    except (BaseError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise JobError(f"`storage_options` for {bucket}: {reason} Correct them.") from None


def native_options(bucket: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Under the names that the client gives them."""
    if not bucket.startswith("s3://"):
        return {name: _text(value) for name, value in options.items()}
    config = {_S3_NAMES.get(name, name): _text(value) for name, value in _flattened(options)}
    if config.pop("addressing_style", None) == "virtual" and "endpoint" in config:
        config["virtual_hosted_style_request"] = "true"
        config["endpoint"] = config["endpoint"].replace("://", f"://{bucket[5:]}.", 1)
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        config.setdefault("endpoint", endpoint)
    return config


def _flattened(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if name in _SECTIONS and isinstance(value, Mapping):
            yield from _flattened(value)
        elif name not in _TUNING and value is not None:
            yield name, value


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _has_keys(config: Mapping[str, Any]) -> bool:
    if "access_key_id" in config or config.get("skip_signature") == "true":
        return True
    return "profile" not in config and "AWS_ACCESS_KEY_ID" in os.environ


class _Credentials:
    """From wherever AWS's own tools would look: profiles, single sign-on, roles."""

    def __init__(self, profile: str | None) -> None:
        try:
            from botocore.session import Session
        except ImportError:
            raise missing_extra("AWS profiles and roles", "s3") from None
        self._found = Session(profile=profile).get_credentials()
        if self._found is None:
            raise JobError(
                "No AWS credentials were found. Set `key` and `secret`, or `anon: true`, under "
                "`storage_options`."
            )

    def __call__(self) -> dict[str, Any]:
        now = self._found.get_frozen_credentials()
        return {
            "access_key_id": now.access_key,
            "secret_access_key": now.secret_key,
            "token": now.token,
            "expires_at": datetime.now(UTC) + timedelta(minutes=10),
        }
