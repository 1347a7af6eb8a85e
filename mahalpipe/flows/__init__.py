"""Prefect flows. Each takes a job's path, so that nothing secret becomes a flow parameter."""

import os

# Prefect reads these when it is first imported. It reports usage to its makers unless told not to.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",  # only Prefect's own default profile says so
    # On two cores the temporary server needs about the 20 s that it is given by default.
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "120",
}.items():
    os.environ.setdefault(_name, _value)

from mahalpipe.flows.announcing import ALERT_EVENT  # noqa: E402
from mahalpipe.flows.jobs import fit_job, run_job, score_job  # noqa: E402
from mahalpipe.flows.tasks import fit, plan, publish, score  # noqa: E402

__all__ = ["ALERT_EVENT", "fit", "fit_job", "plan", "publish", "run_job", "score", "score_job"]
