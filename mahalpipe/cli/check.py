"""`mahalpipe check`: the plan of a run, from footers alone."""

import tempfile
from typing import Any

from mahalpipe.cache import Cache
from mahalpipe.engine import Engine
from mahalpipe.job import Job
from mahalpipe.pipeline.failures import explained
from mahalpipe.pipeline.plan import make_plan, output_folder
from mahalpipe.sources.dataset import file_names
from mahalpipe.storage import Store


def check_job(job: Job) -> dict[str, Any]:
    """Changes nothing."""
    with explained(job), Engine(job.engine) as engine, tempfile.TemporaryDirectory() as scratch:
        folder = output_folder(job)
        folder.check_ownership()
        plan = make_plan(job, "run", False, folder, engine, previews=Cache(Store(), scratch))
        assert plan.input is not None
        units = plan.input.units
        to_score = file_names(plan.units_to_score)
        return {
            "name": job.name,
            "files": len(file_names(units)),
            "rows": None if plan.previewed else plan.input.n_rows,
            "units": len(units),
            "partitions": len({unit.partition for unit in units} - {""}),
            "features": plan.feature_names,
            "training_files": len(file_names(plan.fit.rows.dataset.units)) if plan.fit else 0,
            "passes": list(plan.passes),
            "projected_memory_bytes": plan.peak_bytes(engine),
            "up_to_date": {"model": plan.model is not None, "scores": not to_score},
            "files_to_score": len(to_score),
            "commit_pending": plan.contents.pending,
            "warnings": plan.input.warnings,
        }
