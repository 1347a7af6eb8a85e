"""One run's stages, and what each leaves for the next."""

import json
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from mahalpipe.encoding import digest, plain
from mahalpipe.engine import Engine
from mahalpipe.errors import DataError, JobError
from mahalpipe.job import Job
from mahalpipe.model.files import load_model, model_files
from mahalpipe.model.fitted import FittedModel
from mahalpipe.sources.dataset import Converter, file_names
from mahalpipe.sources.units import FileUnit
from mahalpipe.stages import summary as summaries
from mahalpipe.stages.csv_copies import CsvCopies, csv_needs
from mahalpipe.stages.fit_settings import fit_settings, reference_size
from mahalpipe.stages.fitting import fit_model
from mahalpipe.stages.planning import Plan, list_sources, plan_job
from mahalpipe.stages.scoring import Outcome, ScoringPlan
from mahalpipe.stages.summary import Summary
from mahalpipe.state.folder import SUCCESS, OutputFolder
from mahalpipe.state.manifest import Entry, Manifest
from mahalpipe.state.reconcile import arrange, reconcile, refuse_removal
from mahalpipe.storage import store_for
from mahalpipe.version import FORMAT_VERSION, NUMERICS, VERSION

_ALWAYS_EVALUATE_ROWS = 1_000_000


class Run:
    model: FittedModel
    planned: Plan

    def __init__(self, job: Job, engine: Engine, fitting: bool, scoring: bool, force: bool) -> None:
        if job.model.path and not scoring:
            raise JobError(
                f"{job.origin} sets `model.path`, so there is nothing to fit. Use `score`."
            )
        self.job, self.engine, self.force, self.scoring = job, engine, force, scoring
        self.fitting = (fitting or job.model.mean is not None) and not job.model.path
        self.folder = OutputFolder(job.output.path or "", job.output_storage_options)
        self.started = time.perf_counter()
        self.files_read_for_fit = 0
        self.owed_alerts: list[Summary] = []
        self.outcome: Outcome | None = None  # stays None when the scores are up to date
        self.summary: Summary | None = None

    def list_files(self) -> None:
        self.listings = list_sources(self.job, self.folder, self.scoring, self.fitting)

    def plan(self) -> None:
        if self.folder.finish_commit():  # the run that it belongs to never got to raise its alerts
            self.owed_alerts = (self.folder.summary() or {}).get("alerts", [])
        firsts = [listing.files[0] for listing in self.listings if listing]
        paths = [(file.store, file.path) for file in firsts]
        self.engine.check_workers([*paths, (self.folder.store, self.folder.at("_state"))])
        self.copies = CsvCopies(
            self.engine, self.folder.cache("csv", not self.force), self.read_state()
        )
        self.plan_with(self.copies)

    def read_state(self) -> Any:
        """Reads the output and any saved model. Gives what the job needs of a CSV file."""
        job = self.job
        self.manifest, self.present = self.folder.published()
        if self.listings.input and job.output.rescore is None and not self.force:
            refuse_removal(
                self.manifest.entries, {file.scope for file in self.listings.input.files}
            )
        if not self.fitting:
            path = job.model.path or self.folder.at("model.json")
            self.model = load_model(store_for(path, job.output_storage_options), path)
        return csv_needs(job, None if self.fitting else self.model)

    def plan_with(self, convert: Converter) -> None:
        saved = None if self.fitting else self.model
        self.planned = plan_job(self.job, self.listings, saved, convert)
        own = saved and not self.job.model.path and saved.model_id == self.manifest.model_id
        self.fit_key, self.trained = (
            (self.manifest.fit_key, self.manifest.trained) if own else (None, {})
        )
        if training := self.planned.training:
            units = [unit for unit in training.dataset.units if isinstance(unit, FileUnit)]
            self.training_units, stated = units, self.job.model.mean is not None
            empirical = self.job.outliers.p_values == "empirical"
            self.trained = {p.identity: p.name for unit in units for p in unit.pieces if not stated}
            self.fit_key = digest(
                NUMERICS,
                fit_settings(self.job),
                training.moments_key,
                training.reader.resolution,
                [unit.key for unit in units if empirical or not stated],
                empirical and reference_size(self.job),
                self.job.training.model_dump(include={"where", "window"}),
                self._evaluates_training(),
            )

    def _evaluates_training(self) -> bool:
        """Whether the fit should measure its own accuracy, in case scoring finds no labels."""
        training, dataset = self.planned.training, self.planned.input
        if not (training and self.job.classify):
            return False
        unlabelled = dataset is not None and self.job.classify.label not in dataset.catalog
        return unlabelled or training.dataset.n_rows <= _ALWAYS_EVALUATE_ROWS

    def current_model(self) -> FittedModel | None:
        """The model in the output, if a fit would only give it again."""
        if self.force or self.manifest.fit_key != self.fit_key:
            return None
        try:
            model = load_model(self.folder.store, self.folder.at("model.json"))
        except DataError:
            return None
        return model if model.model_id == self.manifest.model_id else None

    def fit(self) -> None:
        assert self.planned.training is not None
        if model := self.current_model():
            self.model = model
            return
        cache = self.folder.cache("moments", not self.force)
        self.model, self.files_read_for_fit = fit_model(
            self.planned.training, self.engine, cache, self._evaluates_training()
        )
        self.manifest = replace(self.manifest, result_key=None)

    def plan_scoring(self) -> None:
        job, dataset = self.planned.job, self.planned.input
        assert dataset is not None
        self.scores = ScoringPlan.make(job, self.model, dataset, self.trained)
        self.due = reconcile(
            self.scores.wanted, self.manifest.entries, self.present, job.output.rescore, self.force
        )
        kept = [(entry.key, entry.scopes) for entry in (*self.due.due, *self.due.history)]
        shown = self.job.model_dump(mode="json", exclude={"engine", "schedule"})
        self.result_key = digest(VERSION, self.model.model_id, sorted(kept, key=str), shown)

    def score(self) -> None:
        self.plan_scoring()
        if not self._up_to_date():
            self.outcome = self.scores.run(self.engine, self.folder, self.due, self.force)

    def _up_to_date(self) -> bool:
        manifest, folder = self.manifest, self.folder
        return (
            manifest.result_key == self.result_key
            and all(entry.key in self.due.published for entry in manifest.entries)
            and all(folder.store.stat(folder.at(name)) for name in (*manifest.files, SUCCESS))
            and folder.summary() is not None
        )

    def publish(self) -> Summary:
        if self.summary is not None and self.folder.finish_commit():  # a retry of this stage
            return self.summary
        if self.scoring and self.outcome is None:
            nothing: Summary = {"partitions": [], "alerts": []}
            summary = self._finish((self.folder.summary() or {}) | nothing, 0)
            self.folder.store.write(self.folder.at("summary.json"), _json(summary))
        else:
            summary = self._commit()
        with suppress(OSError):  # the result stands, and the next run tidies again
            self._tidy()
        return summary

    def _commit(self) -> Summary:
        model, manifest = self.model, self.manifest
        files = model_files(model)
        summary: Summary = {
            "format_version": FORMAT_VERSION,
            "name": self.job.name,
            "rows": {"fitted": model.training["rows"], "scored": 0, "skipped": 0},
            "outliers": None,
            **summaries.describe_model(model),
            "warnings": list(model.warnings),
            "alerts": [],
        }
        entries, moves, deletions = manifest.entries, list[tuple[str, str]](), list[str]()
        if self.outcome is None:
            stay = [name for name in manifest.files if name == "report.html"]
            if any(entry.model_id != model.model_id for entry in entries):
                summary["warnings"].append("scores/ is from an earlier model until `score` is run.")
            summary = self._finish(summary, 0)
        else:
            stay, (entries, moves, deletions) = [], self._arrange(self.outcome)
            summary = self._describe_scores(summary, self.outcome, entries)
            files |= self._report(summary, self.outcome, entries)
        summary["seconds"] = round(time.perf_counter() - self.started, 3)
        files["summary.json"] = _json(summary)
        deletions += [name for name in manifest.files if name not in files and name not in stay]
        result_key = self.result_key if self.outcome else None
        following = Manifest(
            entries, [*files, *stay], self.fit_key, model.model_id, self.trained, result_key
        )
        self.summary = summary
        self.folder.commit(following, files, moves, deletions)
        return summary

    def _arrange(self, outcome: Outcome) -> tuple[list[Entry], list[tuple[str, str]], list[str]]:
        finished = [unit.entry for unit in outcome.units]
        if not any(entry.size for entry in (*finished, *self.due.history)):
            finished.append(self.scores.stage_empty_file(self.folder))
        renumber = self.job.output.rescore != "new"
        return arrange(finished, self.due.history, self.manifest.entries, renumber)

    def _describe_scores(self, summary: Summary, outcome: Outcome, entries: list[Entry]) -> Summary:
        job, dataset = self.job, self.scores.dataset
        overlaps = any(p.identity in self.trained for unit in dataset.units for p in unit.pieces)
        same_rows = job.train is None and not job.model.path
        disjoint = job.train and job.input.where and job.input.where != job.train.where
        evaluated = ("training", True) if same_rows else ("input", overlaps and not disjoint)
        scores, warnings = summaries.describe_scores(
            job, self.scores.scorer, entries, outcome.tally, evaluated
        )
        fresh = [unit for unit in outcome.units if unit.entry.key not in self.due.published]
        summary |= scores | summaries.describe_new_work(job, fresh, entries)
        summary["rows"] = {"fitted": self.model.training["rows"], **scores["rows"]}
        summary["warnings"] += dataset.warnings + self.due.warnings + warnings
        return self._finish(
            summary, len({name for unit in outcome.units for name in unit.files_read})
        )

    def _finish(self, summary: Summary, files_scored: int) -> Summary:
        """Adds what is true of this run rather than of the output."""
        dataset = self.planned.input or (self.planned.training and self.planned.training.dataset)
        total = len(file_names(dataset.units)) if dataset else 0
        owed = [alert for alert in self.owed_alerts if alert not in summary["alerts"]]
        return plain(
            summary
            | {
                "files": {
                    "total": total,
                    "read_for_fit": self.files_read_for_fit,
                    "scored": files_scored,
                },
                "warnings": list(dict.fromkeys(summary["warnings"])),
                "alerts": owed + summary["alerts"],
                "output": self.folder.path,
                "finished": datetime.now(UTC).isoformat(timespec="seconds"),
                "seconds": round(time.perf_counter() - self.started, 3),
            }
        )

    def _report(self, summary: Summary, outcome: Outcome, entries: list[Entry]) -> dict[str, bytes]:
        if not self.job.output.report:
            return {}
        try:
            from mahalpipe.report.page import render

            partitions = list(summaries.by_partition(entries).values())
            return {
                "report.html": render(
                    self.job, self.model, summary, outcome.tally, partitions
                ).encode()
            }
        except Exception as error:  # whatever went wrong, the scores are worth more
            summary["warnings"].append(
                f"The report could not be drawn ({type(error).__name__}: {error})."
            )
            return {}

    def _tidy(self) -> None:
        """Drops what no later run can use."""
        folder, training = self.folder, self.planned.training
        if self.scoring:
            folder.tidy("staging")
            folder.tidy("tallies", {entry.key for entry in self.due.due})
        if training and self.files_read_for_fit:
            census = training.unit_census(self.engine, folder.cache("moments"))
            folder.tidy("moments", set(map(census.cache_key, self.training_units)))
        if self.scoring and (self.fitting or self.job.model.path):
            folder.tidy("csv", self.copies.names)


def _json(summary: Summary) -> bytes:
    return (json.dumps(summary, indent=1, ensure_ascii=False) + "\n").encode(errors="replace")
