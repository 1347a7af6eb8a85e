"""The plan of a run: every file listed and every footer read, once, before any pass."""

from dataclasses import dataclass
from typing import NamedTuple

from mahalpipe.errors import JobError
from mahalpipe.fitting.training import TrainingPlan
from mahalpipe.job import Job, Settings
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.spec import adopt
from mahalpipe.output.folder import OutputFolder
from mahalpipe.scoring.columns import carried_names, carried_schema
from mahalpipe.sources.batches import Reader
from mahalpipe.sources.dataset import Converter, Dataset, Planner
from mahalpipe.sources.files.listing import Listing, list_files, overlapping_path
from mahalpipe.sources.units import FileUnit


class Listings(NamedTuple):
    input: Listing | None
    train: Listing | None


@dataclass(frozen=True, repr=False)
class Plan:
    job: Settings  # with the fit settings of any saved model
    input: Dataset[FileUnit] | None
    training: TrainingPlan | None


def list_sources(job: Job, folder: OutputFolder, scoring: bool, fitting: bool) -> Listings:
    """Touches nothing."""
    output = folder.store.canonical(folder.path)
    for key, source in {"input": job.input, "train": job.training}.items():
        if path := overlapping_path(source, output):
            raise JobError(
                f"The output {folder.path} overlaps `{key}` ({path}), so scores would be read back "
                "as data or written among it. Choose an output folder apart from the input."
            )
    folder.check_ownership()
    scored = list_files(job.input) if scoring else None
    same = scored and all(
        getattr(job.training, key) == getattr(job.input, key) for key in ("path", "storage_options")
    )
    return Listings(scored, (scored if same else list_files(job.training)) if fitting else None)


def plan_job(job: Job, listings: Listings, saved: FittedModel | None, convert: Converter) -> Plan:
    planner, dataset, training = Planner(convert), None, None
    settings: Settings = job
    if listings.input:
        # Under `rescore: new` a score file must not mix rows that can expire apart.
        dataset = planner.plan(listings.input, job.input, "input", job.output.rescore != "new")
    if listings.train:
        reuse = dataset if job.train is None and job.output.rescore != "new" else None
        key = "train" if job.train else "input"
        training = TrainingPlan.make(job, reuse or planner.plan(listings.train, job.training, key))
    if saved:
        path = job.model.path or f"{job.output.path}/model.json"
        settings = adopt(job, saved, path, dataset.catalog if dataset else None)

    model = training or saved
    if dataset and model:  # what would stop the scoring pass should stop the run before the fit
        catalog = dataset.catalog
        Reader.for_catalog(catalog, model.features)
        carried_schema(catalog, carried_names(catalog, settings))
        for name in settings.group_by:
            catalog.require_key(name, "group_by")
    return Plan(settings, dataset, training)
