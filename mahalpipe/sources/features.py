"""From the job's `features` to the input's columns."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from mahalpipe.errors import DataError, JobError, listed
from mahalpipe.job import Settings
from mahalpipe.job.schema import MAX_FEATURES
from mahalpipe.model.spec import Feature
from mahalpipe.sources.arrow import is_number
from mahalpipe.sources.catalog import Catalog


def is_pattern(text: str) -> bool:
    return any(character in text for character in "*?[")


def resolve_features(
    job: Settings, catalog: Catalog, reserved: Collection[str | None]
) -> tuple[Feature, ...]:
    """Patterns take numeric columns in the input's order, but never the `reserved` ones."""
    entries = job.features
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
            features[name] = Feature(name)
        else:
            for match in _matches(name, catalog, passed_over):
                features.setdefault(match, Feature(match))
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
            yield from (name for name in catalog.names if fnmatchcase(name, entry))


def _matches(pattern: str, catalog: Catalog, reserved: Collection[str | None]) -> list[str]:
    matches = [
        name
        for name in catalog.names
        if fnmatchcase(name, pattern)
        and name not in reserved
        and not name.startswith("__index_level_")  # pandas' row index
        # Numeric in any file: one that holds it as text is then an error, not a lost feature.
        and any(map(is_number, catalog.stored_types(name)))
    ]
    if not matches:
        raise DataError(
            f"`{pattern}` in `features` matches no numeric column of {catalog.schemas[0][0]} "
            "that is free to be a feature. "
            f"Its columns are: {listed(catalog.names, 12)}."
        )
    return matches
