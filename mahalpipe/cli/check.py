"""`mahalpipe check`: what a run would do, from footers alone."""

import tempfile
from collections.abc import Sequence
from typing import Any

from mahalpipe.engine import Engine
from mahalpipe.engine.passes import unit_bytes
from mahalpipe.fitting.survey import stack_bytes
from mahalpipe.job import Job, Settings
from mahalpipe.model.fitted import FittedModel
from mahalpipe.output.reconcile import changed_scopes, following_moves
from mahalpipe.pipeline.failures import explained
from mahalpipe.pipeline.run import Run
from mahalpipe.scoring.columns import SCORE_COLUMNS, carried_names
from mahalpipe.sources.batches import Reader
from mahalpipe.sources.csv.copies import CsvPreviews
from mahalpipe.sources.dataset import file_names
from mahalpipe.sources.units import FileUnit, scope_places, scope_versions


def check_job(job: Job) -> dict[str, Any]:
    """Changes nothing. A CSV file that no run has read is judged by its first rows."""
    with explained(job), Engine(job.engine) as engine, tempfile.TemporaryDirectory() as scratch:
        run = Run(job, engine, fitting=True, scoring=True, force=False)
        run.list_files()
        run.read_state()
        previews = CsvPreviews(run.csv_copies(), scratch)
        run.plan_with(previews)
        dataset, training = run.planned.input, run.planned.training
        assert dataset is not None

        model = run.current_model() if training else run.model
        to_score = file_names(_units_to_score(run, dataset.units, model))

        engine.reserved_bytes = training.solver_bytes if training else 0
        features = training.features if training else run.model.features
        stack = stack_bytes(len(model.keys) if model else 1, len(features))
        carried = carried_names(dataset.catalog, run.planned.job)
        reader = Reader.for_catalog(dataset.catalog, features, carried=carried)
        added = run.scores.added_columns if model else len(SCORE_COLUMNS) + len(job.output.extra)
        peaks = [engine.allot(len(dataset.units), unit_bytes(dataset, reader, added), stack // 3)]
        if training:
            peaks.append(engine.allot(len(training.dataset.units), training.unit_bytes, stack))
        return {
            "name": job.name,
            "files": len(file_names(dataset.units)),
            "rows": None if previews.used else dataset.n_rows,
            "units": len(dataset.units),
            "partitions": len({unit.partition for unit in dataset.units} - {""}),
            "features": [feature.name for feature in features],
            "training_files": len(file_names(training.dataset.units)) if training else 0,
            "passes": _passes(job, bool(training), run.evaluates_training()),
            "projected_memory_bytes": max(peak for _, peak in peaks),
            "up_to_date": {"model": model is not None, "scores": not to_score},
            "files_to_score": len(to_score),
            "warnings": dataset.warnings,
        }


def _units_to_score(
    run: Run, units: Sequence[FileUnit], model: FittedModel | None
) -> Sequence[FileUnit]:
    """`model` is None if the run would fit a new one."""
    if model:
        run.model = model
        run.plan_scoring()
        due = {entry.key for entry in run.due.due} - run.due.published.keys()
        return [u for u, entry in zip(units, run.scores.wanted, strict=True) if entry.key in due]
    if run.job.output.rescore != "new":
        return units
    versions = scope_versions(units)
    existing = following_moves(run.manifest.entries, versions, scope_places(units))
    changed = changed_scopes(existing, versions, run.present, force=False)
    return [unit for unit in units if not changed.isdisjoint(unit.scopes)]


def _passes(job: Settings, fitting: bool, evaluating: bool) -> list[str]:
    svm, estimator = job.classify and job.classify.svm, job.model.estimator
    empirical = job.outliers.p_values == "empirical"
    fit = {
        "moments": job.model.mean is None or empirical,
        "sample": estimator == "mcd" or svm,
        "reweight": estimator == "mcd",
        "shrink": estimator == "ledoit_wolf",
        "solve (usually 2 or 3)": svm and svm.kernel == "linear",
        "sample distances": empirical,
        "evaluate": evaluating or (job.classify and job.classify.holdout),
    }
    score = {"cutoff": job.outliers.top or job.outliers.fdr, "score": True}
    return [name for name, needed in ((fit if fitting else {}) | score).items() if needed]
