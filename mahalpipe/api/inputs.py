"""The arguments of a call, as a job and an opened source."""

import inspect
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from mahalpipe.api.frames import to_polars
from mahalpipe.cache import Cache
from mahalpipe.engine import Engine
from mahalpipe.errors import JobError, warn_of
from mahalpipe.job import Settings, Source, settings_from
from mahalpipe.model.fitted import FittedModel
from mahalpipe.pipeline.failures import explained
from mahalpipe.sources.bad_files import without_bad_files
from mahalpipe.sources.copies import Copies, csv_needs
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.memory import array_columns, is_array, is_lazy, kind_of
from mahalpipe.sources.open import Opener, is_path
from mahalpipe.sources.pivot.columns import after_pivot
from mahalpipe.sources.spill import Spill, parts_of, spill_part
from mahalpipe.sources.units import Unit
from mahalpipe.storage import Store
lazy from mahalpipe.engine.partitions import each_partition

Section = Mapping[str, Any]  # a section of a job, such as {"alpha": 0.001}


def explaining_keywords[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """A keyword that the function lacks gets the message that it would get in a job."""
    known = inspect.signature(function).parameters.keys()

    @wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        if unknown := keywords.keys() - known:
            settings_for(None, {name: keywords[name] for name in unknown})
            raise JobError(
                f"`{min(unknown)}` is no setting of `{function.__name__}`. Leave it out."
            )
        return function(*arguments, **keywords)

    return checked


def settings_for(data: Any, sections: Mapping[str, Any]) -> Settings:
    """The job that has `data` as its input, and those of the sections that are not None."""
    sections = {name: value for name, value in sections.items() if value is not None}
    section = sections.get("input") or {}
    if not isinstance(section, Mapping) or "path" in section:
        raise JobError("`data` is the input. `input` takes its other keys, such as `where`.")
    if is_path(data):
        sections["input"] = {**section, "path": data}
    settings = settings_from(sections)
    for_files = settings.output.model_fields_set & {"path", "rescore", "report"}
    unusable = settings.model_fields_set & {"alerts", "schedule"}
    unusable |= {f"output.{name}" for name in for_files}
    if unusable:
        raise JobError(f"`{min(unusable)}` applies to jobs that write files. Use `mahalpipe.run`.")
    return settings


def wide_input(data: Any, job: Settings, saved: FittedModel) -> tuple[Any, Settings]:
    """A long table as the wide one that its scores join, in the same library, and the job for
    that. Anything else is returned as it is."""
    if is_path(data) or is_lazy(data) or not job.input.pivot:
        return data, job
    copies = Copies(Engine(job.engine), Cache(Store(), ""), csv_needs(job, saved))
    wide, warnings = Opener(copies).wide_table(data, job.input, "input")
    warn_of(warnings)
    if kind_of(data) != "pyarrow":
        wide = wide.to_pandas() if kind_of(data) == "pandas" else to_polars(wide)
    return wide, job.model_copy(update={"input": after_pivot(job.input)})


def names_for_array(model: FittedModel, row_shape: tuple[int, ...]) -> list[str]:
    """Those that the fit gave an array this wide, or else the features."""
    names = model.provenance.array_columns
    return names if names and (len(names),) == row_shape else model.feature_names


def spilled(data: Any, folder: str, array_names: Sequence[str] | None) -> Spill:
    """Reads a lazy table, once."""
    if is_array(data):
        array_names = array_columns(data.shape, array_names)
    keep = partial(spill_part, folder, array_names)
    if kind_of(data) != "dask":
        return Spill.of(map(keep, parts_of(data)))
    return Spill.of(each_partition(data, keep))


def with_dataset[T](
    work: Callable[[Dataset[Unit], Engine], T],
    data: Any,
    job: Settings,
    source: Source,
    saved: FittedModel | None,
    array_names: Sequence[str] | None,
) -> T:
    """What `work` makes of the opened data, on a started engine."""
    with explained(job), ExitStack() as stack:
        settings = job.engine
        scratch = ""
        if is_path(data) or is_lazy(data):
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="mahalpipe-"))
        if is_lazy(data):
            data = spilled(data, scratch, array_names).dataset(source)
        if not is_path(data) and settings.scheduler is None:
            # A table is already here, so a cluster that merely happens to be active is passed over.
            settings = settings.model_copy(update={"scheduler": "threads"})
        engine = stack.enter_context(Engine(settings))
        opener = Opener(Copies(engine, Cache(Store(), f"{scratch}/csv"), csv_needs(job, saved)))
        section = "input" if source is job.input else "train"

        def attempt() -> T:
            return work(opener.open(data, source, section, array_names), engine)

        return without_bad_files(attempt, opener.bad_files)
