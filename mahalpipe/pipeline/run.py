"""A run's stages up to scoring, and what each leaves for the next."""

import time

from mahalpipe.encoding import digest
from mahalpipe.engine import Engine
from mahalpipe.errors import DataError, JobError
from mahalpipe.fitting.models import fit_model
from mahalpipe.job import Job
from mahalpipe.model.document import load_model
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.spec import fit_settings, reference_size
from mahalpipe.output.folder import SUCCESS, OutputFolder
from mahalpipe.output.reconcile import reconcile, refuse_removal
from mahalpipe.pipeline.plan import Plan, list_sources, plan_job
from mahalpipe.report.summary import Summary
from mahalpipe.scoring.staging import Outcome, ScoringPlan
from mahalpipe.sources.csv.copies import CsvCopies, csv_needs
from mahalpipe.sources.dataset import Converter
from mahalpipe.sources.units import FileUnit
from mahalpipe.storage import store_for
from mahalpipe.version import NUMERICS, VERSION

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
        self.refitted, self.files_read_for_fit = False, 0
        self.owed_alerts: list[Summary] = []
        self.outcome: Outcome | None = None  # stays None when the scores are up to date

    def list_files(self) -> None:
        self.listings = list_sources(self.job, self.folder, self.scoring, self.fitting)

    def plan(self) -> None:
        if self.folder.finish_commit():  # the run that it belongs to never got to raise its alerts
            self.owed_alerts = (self.folder.summary() or {}).get("alerts", [])
        firsts = [listing.files[0] for listing in self.listings if listing]
        paths = [(file.store, file.path) for file in firsts]
        self.engine.work_on([*paths, (self.folder.store, self.folder.at("_state"))])
        self.read_state()
        self.copies = self.csv_copies()
        self.plan_with(self.copies)

    def read_state(self) -> None:
        """Reads the output and any saved model."""
        job = self.job
        self.manifest, self.present = self.folder.published()
        if self.listings.input and job.output.rescore is None and not self.force:
            refuse_removal(self.manifest.entries, self.listings.input.files)
        if not self.fitting:
            path = job.model.path or self.folder.at("model.json")
            self.model = load_model(store_for(path, job.output_storage_options), path)

    def csv_copies(self) -> CsvCopies:
        needs = csv_needs(self.job, None if self.fitting else self.model)
        return CsvCopies(self.engine, self.folder.cache("csv", not self.force), needs)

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
                training.dataset.warnings,
            )

    def evaluates_training(self) -> bool:
        """Whether the fit should measure its own accuracy, in case scoring finds no labels."""
        training, dataset = self.planned.training, self.planned.input
        if not (training and self.job.classify):
            return False
        if dataset is not None and self.job.train is None:  # scoring covers the same rows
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
            self.planned.training, self.engine, cache, self.evaluates_training()
        )
        self.refitted = True

    def plan_scoring(self) -> None:
        job, dataset = self.planned.job, self.planned.input
        assert dataset is not None
        self.scores = ScoringPlan.make(job, self.model, dataset, self.trained)
        self.due = reconcile(
            self.scores.wanted, self.manifest.entries, self.present, job.output.rescore, self.force
        )
        kept = [(entry.key, entry.scopes) for entry in (*self.due.due, *self.due.history)]
        shown = self.job.model_dump(mode="json", exclude={"engine", "schedule"})
        self.result_key = digest(
            VERSION, self.model.model_id, sorted(kept, key=str), shown, dataset.warnings
        )

    def score(self) -> None:
        self.plan_scoring()
        if not self._up_to_date():
            self.outcome = self.scores.run(self.engine, self.folder, self.due, self.force)

    def _up_to_date(self) -> bool:
        manifest, folder = self.manifest, self.folder
        return (
            not self.refitted
            and manifest.result_key == self.result_key
            and all(entry.key in self.due.published for entry in manifest.entries)
            and all(folder.store.stat(folder.at(name)) for name in (*manifest.files, SUCCESS))
            and folder.summary() is not None
        )
