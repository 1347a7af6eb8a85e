"""The plan of a run: every file listed and every footer read, once, before any pass."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from mahalpipe.cache import Cache
from mahalpipe.encoding import digest
from mahalpipe.engine import Demand, Engine, budget
from mahalpipe.errors import DataError, JobError
from mahalpipe.fitting.plan import FitPlan
from mahalpipe.formats.files.listing import SourceFile, overlapping_path
from mahalpipe.job import Job
from mahalpipe.model.adoption import adopted, require_features
from mahalpipe.model.decision import Decision
from mahalpipe.model.document import load_model
from mahalpipe.model.fitted import FittedModel
from mahalpipe.output.folder import Contents, OutputFolder
from mahalpipe.output.reconcile import (
    Reconciled,
    changed_scopes,
    following_moves,
    reconcile,
    refuse_removal,
)
from mahalpipe.pipeline.alerting import exclusions, is_rolling
from mahalpipe.scoring import columns, scorer
from mahalpipe.scoring.staging import ScoringPlan
from mahalpipe.sources.batches import Reader
from mahalpipe.sources.copies import Copies, csv_needs
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.features import resolve_features
from mahalpipe.sources.open import Opener
from mahalpipe.sources.units import FileUnit, scope_places, scope_versions
from mahalpipe.storage import store_for
from mahalpipe.version import VERSION

Mode = Literal["run", "fit", "score"]

_ALWAYS_EVALUATE_ROWS = 1_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Due:
    """The scores that one model owes the output."""

    scoring: ScoringPlan
    reconciled: Reconciled
    result_key: str  # of all that summary.json and the report would describe


@dataclass(frozen=True, eq=False, repr=False)
class RunPlan:
    """All that a run knows before its first pass. `mahalpipe check` prints it."""

    job: Job
    force: bool
    contents: Contents  # of the output
    input: Dataset[FileUnit] | None  # None if nothing is to be scored
    fit: FitPlan | None  # None if the run uses a saved model
    fit_key: str | None
    model: FittedModel | None  # the saved one, unless a fit would now give another
    copies: frozenset[str]  # the converted text files that it uses
    previewed: bool  # some text file is known only by its first rows
    skipped: dict[SourceFile, str]  # the bad input files that it leaves out, each with its fault
    started: float

    @property
    def passes(self) -> tuple[str, ...]:
        """Those of a run from nothing."""
        fitting = self.fit.passes if self.fit else ()
        scoring = ("cutoff", "score") if self._outline.decision.spans_input else ("score",)
        return fitting + (scoring if self.input else ())

    @property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self._outline.features]

    @property
    def _outline(self) -> FitPlan | FittedModel:
        """Whichever gives the features, the spec and the decision."""
        outline = self.fit or self.model
        assert outline is not None
        return outline

    @cached_property
    def due(self) -> Due | None:
        """None until the model is known."""
        return self._due(self.model) if self.model and self.input else None

    def fit_key_of(self, model: FittedModel) -> str | None:
        """None for a model that the caller brought, which no later run may take for the job's."""
        own = model is self.model or model.provenance.fit_key == self.fit_key
        return self.fit_key if own else None

    def due_from(self, model: FittedModel) -> Due:
        return self.due if self.due and model is self.model else self._due(model)

    def _due(self, model: FittedModel) -> Due:
        if self.input is None:
            raise JobError('This plan is for a fit alone. To score, plan with mode="run".')
        scoring = ScoringPlan.make(self.job, model, self.input)
        existing = self.contents.manifest.entries
        rescore = self.job.output.rescore
        reconciled = reconcile(scoring.wanted, existing, self.contents.present, rescore, self.force)
        kept = [(entry.key, entry.scopes) for entry in (*reconciled.due, *reconciled.history)]
        shown = self.job.model_dump(mode="json", exclude={"engine", "schedule"})
        described = (model.model_id, sorted(kept, key=str), shown, self.input.warnings)
        return Due(scoring, reconciled, digest(VERSION, described, *self.input.snapshots.items()))

    @property
    def units_to_score(self) -> list[FileUnit]:
        units = list(self.input.units) if self.input else []
        if self.due:
            reconciled = self.due.reconciled
            keys = {entry.key for entry in reconciled.due} - reconciled.published.keys()
            wanted = zip(units, self.due.scoring.wanted, strict=True)
            return [unit for unit, entry in wanted if entry.key in keys]
        if self.job.output.rescore != "new":
            return units
        versions = scope_versions(units)
        existing = following_moves(self.contents.manifest.entries, versions, scope_places(units))
        changed = changed_scopes(existing, versions, self.contents.present, self.force)
        return [unit for unit in units if not changed.isdisjoint(unit.scopes)]

    def scoring_demand(self, due: Due | None) -> Demand:
        """Until there is a model, it assumes one stratum."""
        driver_bytes = self.fit.driver_bytes if self.fit else 0
        if due:
            return replace(due.scoring.demand, driver_bytes=driver_bytes)
        assert self.input is not None
        outline = self._outline
        output = self.job.output
        catalog = self.input.catalog
        carried = columns.carried_names(catalog, output, outline.spec)
        columns.carried_schema(catalog, carried)
        for name in outline.spec.group_by:
            catalog.require_plain(name, "group_by")
        reader = Reader.for_catalog(
            catalog, outline.features, where=self.input.where, carried=carried
        )
        added = len(columns.SCORE_COLUMNS) + len(output.extra)
        shared_bytes = scorer.shared_bytes(outline.decision, 1, len(outline.features))
        return Demand(budget.unit_bytes(self.input, reader, added), shared_bytes, driver_bytes)

    def peak_bytes(self, engine: Engine) -> int:
        """Of the hungriest pass. Raises for whatever would stop a pass from starting."""
        peaks = []
        if self.fit:
            demand = self.fit.demand(len(self.model.strata) if self.model else 1)
            peaks.append(engine.allot(len(self.fit.rows.dataset.units), demand).peak_bytes)
        if self.input:
            peaks.append(
                engine.allot(len(self.input.units), self.scoring_demand(self.due)).peak_bytes
            )
        return max(peaks)


def output_folder(job: Job) -> OutputFolder:
    """Touches nothing."""
    folder = OutputFolder.of(job)
    output = folder.store.canonical(folder.path)
    for section, source in {"input": job.input, "train": job.train and job.training}.items():
        if source and (path := overlapping_path(source, output)):
            raise JobError(
                f"The output {folder.path} overlaps `{section}` ({path}), so scores would be read "
                "back as data or written among it. Choose an output folder apart from the input."
            )
    return folder


def make_plan(
    job: Job,
    mode: Mode,
    force: bool,
    folder: OutputFolder,
    engine: Engine,
    previews: Cache | None = None,
    bad_files: Mapping[str, str] | None = None,
) -> RunPlan:
    """With `previews` it changes nothing, and judges a CSV file by its first rows if no run has
    read it. Otherwise the caller must hold the folder's lock. `bad_files` are those that
    an earlier attempt could not read."""
    started = time.time()
    if job.model.path and mode == "fit":
        raise JobError(f"{job.origin} sets `model.path`, so there is nothing to fit. Use `score`.")
    if previews is None:
        folder.finish_commit()
        folder.clear_drafts()
        engine.work_on([(folder.store, folder.at("_state"))])
    contents = folder.contents(thorough=force and job.output.rescore == "new")
    fitting = (mode != "score" or job.model.mean is not None) and not job.model.path
    path = job.model.path or folder.at("model.json")
    model = None if fitting else _saved_model(job, path, contents)
    copies = Copies(engine, folder.cache("csv", not force), csv_needs(job, model), previews)
    is_first = force or not contents.manifest.entries
    opener = Opener(copies, dict(bad_files or {}), is_first and engine.in_process and not previews)
    scored = None
    if mode != "fit":
        if job.output.rescore is None and not force:
            refuse_removal(contents.manifest.entries, opener.listing(job.input).files)
        # Under `rescore: new` a score file must not mix rows that can expire apart.
        scored = opener.open_files(job.input, "input", pack_scopes=job.output.rescore != "new")
    fit = None
    fit_key = None
    if model is None:
        fit = _fit_plan(job, opener, scored)
        if is_rolling(job):
            window = {unit.partition for unit in fit.rows.dataset.units}
            unjudged = window & _unjudged(job, scored, contents)
            fit = fit.without(exclusions(folder, window, unjudged))
        fit_key = fit.key
        model = None if force else _current_model(fit.decision, fit_key, folder, contents)
    else:
        if job.features and scored:
            features = resolve_features(job, scored, model.spec.reserved_columns)
            require_features(model, features, path, borrowed=bool(job.model.path))
        if not job.model.path and model.model_id == contents.manifest.model_id:
            fit_key = contents.manifest.fit_key
    if scored and fit and fit.rows.dataset.snapshots.keys() - scored.snapshots.keys():
        scored = replace(scored, snapshots=scored.snapshots | fit.rows.dataset.snapshots)
    plan = RunPlan(
        job,
        force,
        contents,
        scored,
        fit,
        fit_key,
        model,
        frozenset(copies.names),
        bool(copies.previewed),
        opener.skipped,
        started,
    )
    plan.peak_bytes(engine)  # what would stop the scoring pass should stop the run before the fit
    return plan


def _unjudged(job: Job, scored: Dataset[FileUnit] | None, contents: Contents) -> set[str]:
    """The partitions that this run is the first to score, unless it is the first run."""
    known = {entry.partition for entry in contents.manifest.entries}
    if not (known and scored and job.training.path == job.input.path):
        return set()
    return {unit.partition for unit in scored.units} - known


def _saved_model(job: Job, path: str, contents: Contents) -> FittedModel:
    model = load_model(store_for(path, job.output_storage_options), path)
    manifest = contents.manifest
    if manifest.trained and manifest.model_id == model.model_id and not job.model.path:
        model = replace(
            model, provenance=replace(model.provenance, identities=(*manifest.trained,))
        )
    return adopted(model, job, path, borrowed=bool(job.model.path))


def _fit_plan(job: Job, opener: Opener, scored: Dataset[FileUnit] | None) -> FitPlan:
    if scored and job.train is None and job.output.rescore != "new":
        dataset = scored
    else:
        dataset = opener.open_files(job.training, "train" if job.train else "input")
    # The fit measures its own accuracy in case scoring will find no labels.
    evaluate = False
    if job.classify and (scored is None or job.train):
        unlabelled = scored is not None and job.classify.label not in scored.catalog
        evaluate = unlabelled or dataset.n_rows <= _ALWAYS_EVALUATE_ROWS
    return FitPlan.make(job, dataset, evaluate)


def _current_model(
    decision: Decision, fit_key: str, folder: OutputFolder, contents: Contents
) -> FittedModel | None:
    """The model in the output, if a fit would only give it again."""
    if contents.manifest.fit_key != fit_key:
        return None
    try:
        model = load_model(folder.store, folder.at("model.json"))
    except DataError:
        return None
    return model.deciding(decision) if model.model_id == contents.manifest.model_id else None
