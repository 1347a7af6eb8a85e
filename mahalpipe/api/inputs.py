"""The `data` argument: a path, or a table in memory."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from mahalpipe.cache import Cache
from mahalpipe.engine import Engine
from mahalpipe.errors import JobError
from mahalpipe.job import Settings, Source, settings_from
from mahalpipe.model.fitted import FittedModel
from mahalpipe.pipeline.failures import explained
from mahalpipe.sources.csv.copies import CsvCopies, csv_needs
from mahalpipe.sources.dataset import Dataset, Planner
from mahalpipe.sources.files.listing import list_files
from mahalpipe.sources.memory import table_dataset
from mahalpipe.sources.units import Unit
from mahalpipe.storage import Store


def is_path(data: Any) -> bool:
    paths = data if isinstance(data, list | tuple) and data else [data]
    return isinstance(paths[0], str | os.PathLike)


def settings_for(data: Any, keywords: Mapping[str, Any]) -> Settings:
    """Job keys as keywords, with `data` as the input."""
    section = keywords.get("input") or {}
    if not isinstance(section, Mapping) or "path" in section:
        raise JobError("`data` is the input. `input` takes its other keys, such as `where`.")
    if is_path(data):
        keywords = {**keywords, "input": {**section, "path": data}}
    settings = settings_from(keywords)
    unusable = settings.model_fields_set & {"alerts", "schedule"}
    unusable |= {
        f"output.{key}" for key in settings.output.model_fields_set & {"path", "rescore", "report"}
    }
    if unusable:
        raise JobError(f"`{min(unusable)}` applies to jobs that write files. Use `mahalpipe.run`.")
    return settings


@contextmanager
def opened(
    data: Any,
    job: Settings,
    source: Source,
    saved: FittedModel | None,
    array_names: Sequence[str] | None,
) -> Iterator[tuple[Dataset[Unit], Engine]]:
    key = "input" if source is job.input else "train"
    if not is_path(data):
        # A table is already here, so a cluster that merely happens to be active is passed over.
        scheduler = job.engine.scheduler or "threads"
        settings = job.engine.model_copy(update={"scheduler": scheduler})
        with explained(job), Engine(settings) as engine:
            yield table_dataset(data, source, key, array_names), engine
        return
    scratch = tempfile.TemporaryDirectory(prefix="mahalpipe-")
    with explained(job), scratch as folder, Engine(job.engine) as engine:
        listing = list_files(source)
        paths = [(listing.files[0].store, listing.files[0].path)]
        if any(file.is_csv for file in listing.files):
            paths.append((Store(), folder))
        engine.work_on(paths)
        copies = CsvCopies(engine, Cache(Store(), folder), csv_needs(job, saved))
        yield Planner(copies).plan(listing, source, key), engine
