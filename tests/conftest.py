import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Before anything is imported or started: tests talk to loopback only.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_"))]:
    del os.environ[name]
_HOME = tempfile.TemporaryDirectory(prefix="mahalpipe-tests-")
os.environ |= {
    "DO_NOT_TRACK": "1",
    "PREFECT_HOME": _HOME.name,
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "NO_PROXY": "127.0.0.1,localhost",
}

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def site(tmp_path):
    from support import Site

    return Site(tmp_path)


@pytest.fixture
def textbook(site):
    """The site's jobs fit a sample covariance on complete rows, unless they say otherwise."""
    from support import TEXTBOOK

    site.defaults = TEXTBOOK
