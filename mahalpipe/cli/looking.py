"""What `init` finds by looking at the first rows of some data."""

import tempfile
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mahalpipe.cache import Cache
from mahalpipe.cli import shapes
from mahalpipe.engine import Engine
from mahalpipe.errors import DataError
from mahalpipe.formats.arrow import is_text
from mahalpipe.formats.conversion import convert
from mahalpipe.formats.csv.layout import find_layout
from mahalpipe.formats.csv.needs import Needs
from mahalpipe.formats.csv.text import Text, UnstatedError
from mahalpipe.formats.files.listing import SourceFile, list_files
from mahalpipe.formats.files.parquet import ReadRequest
from mahalpipe.job import Settings, Source
from mahalpipe.job.schema import Csv, Pivot
from mahalpipe.scoring.columns import SCORE_COLUMNS
from mahalpipe.sources import roles
from mahalpipe.sources.copies import Copies, csv_needs
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.features import excluded_columns
from mahalpipe.sources.null_codes import is_code
from mahalpipe.sources.open import Opener
from mahalpipe.sources.pivot.widening import RepeatedReadingsError
from mahalpipe.sources.units import Unit
from mahalpipe.stats.arrays import Floats
from mahalpipe.stats.no_data import no_data_codes
from mahalpipe.storage import Store
lazy from mahalpipe.sources.sql.text import proven_date_format

_FILES_TRIED = 20
_READ_WHOLE_BYTES = 1 << 28  # long rows may be sorted by tag, and then the first show only one


@dataclass
class Findings:
    """The keys that a source needs, and what each of its columns is good for."""

    csv: dict[str, Any]
    null_values: list[str] | dict[str, list[str]]
    reasons: dict[str, str] = field(default_factory=dict)  # by key: why it was set
    columns: dict[str, str] = field(default_factory=dict)  # why each is no feature, or ""
    samples: dict[str, Floats] = field(default_factory=dict)  # of the features
    pivot: Pivot | None = None
    time: str | None = None
    machine: str | None = None

    def applied_to(self, source: Source) -> Source:
        stated = {
            "csv": Csv(**self.csv),
            "null_values": self.null_values or None,
            "pivot": self.pivot,
        }
        return source.model_copy(update=stated)

    def codes_of(self, name: str) -> list[str]:
        codes = self.null_values
        return codes if isinstance(codes, list) else codes.get(name, [])

    def explain(self, key: str, reason: str) -> None:
        self.reasons[key] = "; ".join(filter(None, [self.reasons.get(key), reason]))


def look_at(job: Settings) -> Findings:
    source = job.input
    stated = source.csv.model_dump(exclude_unset=True) if source.csv else {}
    found = Findings(stated, source.null_values or [])

    def needs(source: Source) -> Needs:
        return replace(csv_needs(job, None)(source), exploring=True)

    with Engine(job.engine) as engine, tempfile.TemporaryDirectory() as scratch:
        texts = [file for file in list_files(source).files if file.is_text]
        for file in texts[:: len(texts) // _FILES_TRIED + 1]:
            while not _reads(file, needs(found.applied_to(source)), found, f"{scratch}/trial"):
                pass
        if texts and "separator" not in found.csv:
            _state_separator(texts, needs(found.applied_to(source)), found)
        cache = Cache(Store(), scratch)
        opener = Opener(Copies(engine, cache, needs, previews=cache))
        dataset: Dataset[Unit] = opener.open_files(found.applied_to(source), "input")
        if "date_format" not in found.csv:
            _find_date_format(dataset, found)
        first = shapes.first_rows(dataset)
        date_format = found.csv.get("date_format")
        if long := shapes.long_layout(first, date_format):
            files = list_files(source).files
            if sum(file.stat.size for file in files) <= _READ_WHOLE_BYTES:
                opener = Opener(Copies(engine, Cache(Store(), f"{scratch}/whole"), needs))
            dataset = _pivoted(opener, source, long, found)
            first = shapes.first_rows(dataset)
        _find_features(dataset, job, found)
        found.time, why = shapes.time_of(first, found.columns, date_format)
        found.explain("time", why)
        found.machine = shapes.machine_of(first, found.time)
        if found.pivot:
            found.columns |= dict.fromkeys(found.pivot.index, "in `pivot.index`")
            found.samples = {n: v for n, v in found.samples.items() if not found.columns[n]}
    return found


def _pivoted(opener: Opener, source: Source, pivot: Pivot, found: Findings) -> Dataset[Unit]:
    """Adds the pivot to the findings, with `every` if the tags are not sampled together."""
    found.explain("pivot", f"each row is one reading, of the tag in {pivot.names}")

    def opened(pivot: Pivot) -> Dataset[Unit]:
        found.pivot = pivot
        while True:
            try:
                return opener.open_files(found.applied_to(source), "input")
            except UnstatedError as error:
                _state(error, found)

    # The finest step averages only readings that repeat, which would otherwise be refused.
    finest = opened(pivot.model_copy(update={"every": "0.001ms"}))
    every = shapes.common_step(shapes.first_rows(finest), pivot)
    if every is None:
        try:
            return opened(pivot)
        except RepeatedReadingsError:
            found.explain("every", "some readings repeat, and are averaged")
            every = shapes.common_step(shapes.first_rows(finest), pivot, always=True)
    else:
        found.explain("every", "the tags are not sampled together")
    return opened(pivot.model_copy(update={"every": every}))


def _state(error: UnstatedError, found: Findings) -> None:
    value: Any = error.value
    if error.key != "null_values":
        found.csv[error.key] = value
    elif isinstance(found.null_values, list) and not set(value) <= set(found.null_values):
        found.null_values = list(dict.fromkeys([*found.null_values, *value]))
    else:
        raise error
    found.explain(error.key, error.reason)


def _reads(file: SourceFile, needs: Needs, found: Findings, scratch: str) -> bool:
    """If not, the key that the file asked for has been added."""
    try:
        convert(file, scratch, needs, Csv(**found.csv), preview=True)
    except UnstatedError as error:
        _state(error, found)
        return False
    except DataError:  # opening the source reports it, with those of the other files
        pass
    return True


def _state_separator(files: list[SourceFile], needs: Needs, found: Findings) -> None:
    settings = Csv(**found.csv)
    try:
        texts = (Text.of(file, settings) for file in files[:: len(files) // _FILES_TRIED + 1])
        separators = {find_layout(text, needs, settings).separator for text in texts}
    except DataError, OSError:
        return
    if len(separators) == 1 and separators != {","}:
        found.csv["separator"] = separators.pop()


def _find_features(dataset: Dataset[Unit], job: Settings, found: Findings) -> None:
    found.columns = roles.unusable_columns(dataset)
    excluded = dict.fromkeys(excluded_columns(job.exclude, dataset.catalog), "excluded")
    found.columns |= excluded
    samples = roles.first_values(dataset, [name for name, why in found.columns.items() if not why])
    for name, values in samples.items():
        values[is_code(values, found.codes_of(name), dataset.catalog.type_of(name))] = np.nan
    codes = _no_data(samples)
    for name, values in samples.items():
        values[np.isin(values, codes[name])] = np.nan
        reason = "a score" if name in SCORE_COLUMNS else roles.why_no_feature(name, values)
        found.columns[name] = reason
    found.samples = {name: values for name, values in samples.items() if not found.columns[name]}
    nested = [name for name in roles.nested_measurements(dataset) if name not in excluded]
    for name in nested:
        found.columns.pop(dataset.catalog.column_of(name), None)
    found.columns |= dict.fromkeys(nested, "")
    spelled = {name: [f"{code:.15g}" for code in codes[name]] for name in found.samples}
    if distinct := sorted({code for each in spelled.values() for code in each}):
        stated = found.null_values if isinstance(found.null_values, dict) else {}
        merged = {name: [*found.codes_of(name), *own] for name, own in spelled.items()}
        if found.pivot and not stated and found.null_values:
            stated = {found.pivot.values: found.codes_of(found.pivot.values)}
            merged = spelled
        found.null_values = stated | {name: own for name, own in merged.items() if own}
        found.explain("null_values", f"{', '.join(distinct)}: repeated, and far from all the rest")


def _no_data(samples: dict[str, Floats]) -> dict[str, list[float]]:
    """A code that one column shows is also a code in any column that is mostly that value."""
    if not any(map(len, samples.values())):
        return {name: [] for name in samples}
    values = np.array(list(samples.values()))
    own = no_data_codes(values, np.zeros(values.shape[1], np.intp), are_classes=False)
    shown = {code for codes in own for code in codes}
    return {
        name: sorted({*codes, *(code for code in shown if np.mean(column == code) > 0.5)})
        for name, column, codes in zip(samples, values, own, strict=True)
    }


def _find_date_format(dataset: Dataset[Unit], found: Findings) -> None:
    """Only where the first rows prove the order of day and month."""
    catalog = dataset.catalog
    names = [
        name
        for name in catalog.names
        if name not in catalog.partition_columns and any(map(is_text, catalog.stored_types(name)))
    ]
    request = ReadRequest(tuple(names), 1 << 14)
    batch = next(iter(dataset.units[0].read(request)), None) if names and dataset.units else None
    proofs = filter(None, map(proven_date_format, batch.columns if batch else ()))
    if len(formats := dict(proofs)) == 1:
        [(found.csv["date_format"], example)] = formats.items()
        found.explain("date_format", f"as {example} shows")
