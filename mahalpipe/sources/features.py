"""From the job's `features` to the input's columns."""

import glob
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

import numpy as np
import pyarrow as pa

from mahalpipe.errors import DataError, JobError, listed
from mahalpipe.formats.arrow import is_number, stored_in
from mahalpipe.formats.files.parquet import ReadRequest
from mahalpipe.job import Settings
from mahalpipe.job.schema import MAX_FEATURES
from mahalpipe.model.spec import Feature
from mahalpipe.sources.catalog import Catalog
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.units import Unit
from mahalpipe.sources.vectors import element_names, lengths_of
from mahalpipe.stats.arrays import Ints

_PROBE_ROWS = 256


def is_pattern(text: str) -> bool:
    return any(character in text for character in "*?[")


def resolve_features(
    job: Settings, dataset: Dataset[Unit], reserved: Collection[str | None]
) -> tuple[Feature, ...]:
    """Patterns take numeric columns in the input's order, but never the `reserved` ones."""
    entries = job.features
    catalog = dataset.catalog
    passed_over = {*reserved, *excluded_columns(job.exclude, catalog)}
    stated = [entry if isinstance(entry, str) else next(iter(entry)) for entry in entries]
    if repeated := [name for name, times in Counter(stated).items() if times > 1]:
        raise JobError(f"`features` names `{repeated[0]}` twice. Remove one.")
    features: dict[str, Feature] = {}
    for entry, name in zip(entries, stated, strict=True):
        if isinstance(entry, dict):
            features[name] = Feature(name, entry[name])
        elif name in catalog or not is_pattern(name):
            if name in reserved:
                raise JobError(
                    f"`{name}` is the label, a group, the weight, a context or the time. Remove it "
                    "from `features`."
                )
            features |= {each: Feature(each) for each in _numbers_in(name, dataset, passed_over)}
        else:
            matches = _matches(name, catalog, passed_over)
            for each in (n for match in matches for n in _numbers_in(match, dataset, passed_over)):
                features.setdefault(each, Feature(each))
    if len(features) > MAX_FEATURES:
        raise JobError(
            f"`features` takes {len(features):,} columns, and the limit is {MAX_FEATURES:,}. "
            "Narrow the patterns."
        )
    return tuple(features.values())


def excluded_columns(entries: Sequence[str], catalog: Catalog) -> Iterator[str]:
    for entry in entries:
        if entry in catalog or not is_pattern(entry):
            catalog.require(entry, "exclude", everywhere=False)
            yield entry
        else:
            yield from (
                name for name in (*catalog.names, *catalog.field_names) if fnmatchcase(name, entry)
            )


def _numbers_in(
    name: str, dataset: Dataset[Unit], passed_over: Collection[str | None]
) -> list[str]:
    """A list's elements, a struct's fields, or the column itself."""
    catalog = dataset.catalog
    if catalog.is_vector(name):
        if not len(lengths := first_lengths(dataset, name)):
            raise DataError(f"`{name}` has only empty lists in {dataset.title}. Leave it out.")
        elements = element_names(name, int(np.bincount(lengths).argmax()))
        return [each for each in elements if each not in passed_over]
    if name in catalog and any(map(pa.types.is_struct, catalog.stored_types(name))):
        return _matches(f"{glob.escape(name)}.*", catalog, passed_over)
    return [name]


def first_lengths(dataset: Dataset[Unit], name: str) -> Ints:
    """Of the first lists of a column that are not empty."""
    request = ReadRequest((dataset.catalog.column_of(name),), _PROBE_ROWS, vectors={name: 0})
    for batch in (batch for unit in dataset.units for batch in unit.read(request)):
        if (lengths := lengths_of(stored_in(batch, name))).any():
            return lengths[lengths > 0]
    return np.zeros(0, int)


def _matches(pattern: str, catalog: Catalog, reserved: Collection[str | None]) -> list[str]:
    """Columns of numbers, with fields if the pattern has a dot. Lists if there are none."""
    names = [
        name
        for name in (*catalog.names, *catalog.field_names * ("." in pattern))
        if fnmatchcase(name, pattern)
        and name not in reserved
        and not name.startswith("__index_level_")  # pandas' row index
    ]
    # Numeric in any file: one that holds it as text is then an error, not a lost feature.
    matches = [name for name in names if any(map(is_number, catalog.stored_types(name)))]
    matches = matches or [name for name in names if catalog.is_vector(name) and pattern != "*"]
    if not matches:
        raise DataError(
            f"`{pattern}` in `features` matches no numeric column of {catalog.schemas[0][0]} "
            "that is free to be a feature. "
            f"Its columns are: {listed(catalog.names, 12)}."
        )
    return matches
