"""Fit a candidate classifier, and promote it only if its holdout accuracy is no worse.

Copy and edit. The job needs `classify.holdout`. Scoring jobs name `promoted` as `model.path`.
"""

from typing import Any

import mahalpipe
from mahalpipe.flows import fit_job

# isort: split
# After mahalpipe, which turns Prefect's telemetry off before Prefect loads.
from prefect import flow, get_run_logger, task

from mahalpipe.storage import store_for


@task
def promote_if_no_worse(job: str, promoted: str) -> dict[str, Any]:
    settings = mahalpipe.load_job(job)
    source = settings.training
    options = settings.output_storage_options
    candidate = mahalpipe.load(f"{settings.output.path}/model.json", options)
    evaluation = candidate.summary.get("evaluation")
    if not evaluation or evaluation["on"] != "holdout":
        raise mahalpipe.JobError(f"{job} gives no holdout to judge by. Set `classify.holdout`.")

    to_beat = None
    store = store_for(promoted, options)
    if store.stat(promoted) or store.stat(f"{promoted}/model.json"):
        current = mahalpipe.load(promoted, options)
        for key in ("classify.holdout", "model.seed"):
            if current.summary["settings"].get(key) != candidate.summary["settings"][key]:
                raise mahalpipe.JobError(
                    f"{promoted} was fitted with another `{key}`, so the two models have no "
                    "holdout in common. Restore that setting, or remove the promoted model."
                )
        # Both are judged on today's holdout, which neither was fitted on.
        others = {
            key: getattr(source, key) for key in ("where", "window", "csv", "storage_options")
        }
        to_beat = (current.holdout_evaluation(source.path, input=others) or {}).get("accuracy")

    wins = to_beat is None or evaluation["accuracy"] >= to_beat
    if wins:
        candidate.save(promoted, options)
    get_run_logger().info(
        "Candidate %s, current %s, promoted: %s", evaluation["accuracy"], to_beat, wins
    )
    return {"promoted": wins, "candidate": evaluation["accuracy"], "current": to_beat}


@flow(name="retraining")
def retraining(job: str, promoted: str) -> dict[str, Any]:
    fit_job(job)
    return promote_if_no_worse(job, promoted)
