"""Score what is new, compare each new partition with the baseline, and raise events.

Copy and edit. The job should have partition folders and `output.rescore: new`.
"""

from typing import Any
from urllib.parse import unquote

import mahalpipe
from mahalpipe.flows import run_job

# isort: split
# After mahalpipe, which turns Prefect's telemetry off before Prefect loads.
from prefect import flow, get_run_logger, task
from prefect.events import emit_event

DRIFT_EVENT = "mahalpipe.drift"
FALSE_ALARMS = 0.001  # per partition: the mean of a few rows moves far by chance alone


def condition_for(partition: str) -> str:
    """SQL that selects one `key=value/...` folder."""
    terms = []
    for part in partition.split("/"):
        key, value = map(unquote, part.split("=", 1))
        text = "= '" + value.replace("'", "''") + "'"
        test = "IS NULL" if value == "__HIVE_DEFAULT_PARTITION__" else text
        terms.append('"' + key.replace('"', '""') + f'" {test}')
    return " AND ".join(terms)


@task(task_run_name="compare")
def compare_with_baseline(job: str, partition: str) -> dict[str, Any] | None:
    settings = mahalpipe.load_job(job)
    source = settings.input
    baseline = mahalpipe.load(f"{settings.output.path}/model.json", settings.output_storage_options)
    conditions = [
        f"({text})" for text in (source.where, partition and condition_for(partition)) if text
    ]
    fitted = baseline.summary["settings"]
    weights = fitted["model.weights"] if settings.training.path == source.path else None
    try:
        latest = mahalpipe.fit(
            source.path,
            features=baseline.feature_entries,
            group_by=fitted["group_by"],
            model={"estimator": fitted["model.estimator"], "weights": weights},
            input={
                "where": " AND ".join(conditions) or None,
                "null_values": fitted["null_values"],
                "csv": source.csv,
                "storage_options": source.storage_options,
            },
        )
    except mahalpipe.UserError as error:  # such as too few rows; its scores stand all the same
        get_run_logger().warning("%s was not compared: %s", partition, error)
        return None
    return mahalpipe.compare(baseline, latest)


def drifts(comparison: dict[str, Any], limit: float) -> list[dict[str, Any]]:
    """Group by group where there are groups, since a change in their mix is no drift."""
    whole = {
        "group": None,
        "mahalanobis": comparison["mahalanobis"],
        "p_value": comparison["hotelling"]["p_value"],
        "features": [each["feature"] for each in comparison["features"][:3]],
    }
    parts = comparison["groups"] or [whole]
    chance = FALSE_ALARMS / len(parts)
    return [
        each
        for each in parts
        if float(each["mahalanobis"]) > limit and float(each["p_value"] or 0) < chance
    ]


@flow(name="nightly-monitoring")
def nightly_monitoring(job: str, drift_limit: float = 0.5, newest: int = 50) -> dict[str, Any]:
    """`drift_limit` is a Mahalanobis distance between means. At most `newest` partitions are
    compared, which matters on the first night."""
    summary = run_job(job)  # emits mahalpipe.alert if the job's `alerts` limit is passed
    drifted = {}
    for scored in summary["partitions"][-newest:]:
        partition = scored["partition"]
        comparison = compare_with_baseline(job, partition)
        if comparison and (found := drifts(comparison, drift_limit)):
            drifted[partition] = found[:20]
            moved = ", ".join(found[0]["features"])
            get_run_logger().warning("%s has drifted, most in %s", partition, moved)
    if drifted:
        resource = {"prefect.resource.id": f"mahalpipe.job.{summary['name']}"}
        emit_event(DRIFT_EVENT, resource, payload={"partitions": drifted})
    return {"alerts": summary["alerts"], "drifted": drifted}
