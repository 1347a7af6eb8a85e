"""Which columns look like measurements, and which like ids, indexes or the truth."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from mahalpipe.formats.arrow import is_number, numbers
from mahalpipe.formats.files.parquet import ReadRequest
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.features import first_lengths
from mahalpipe.sources.units import Unit
from mahalpipe.stats.arrays import Floats

NOT_NUMERIC = "not numeric"
LABEL = "looks like a label"
TIME = "looks like a time"
_ID = r"id|uuid|guid|key|index|idx|serial|zip|zipcode|postcode"
_TIME = r"time|timestamp|ts|date|datetime|epoch"
_LABEL = r"labels?|class(es)?|target|outlier|diagnosis"
_TRUTH = (
    r"labels?|class|target|truth|outliers?|anomal(y|ies|ous)|fraud(ulent)?|faults?|faulty"
    r"|fail(ure|ed)?|attack|defect(ive)?|abnormal|change_?point"
)
_UNNAMED = r"(Unnamed: \d+|\.\.\.1|_c0|__index_level_\d+__)?"
_SAMPLED_UNITS = 8
_SAMPLED_VALUES = 1 << 21


def has_word(name: str, words: str) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(re.search(rf"(^|[\W_])({words})($|[\W_])", spaced))


def looks_like_id(name: str) -> bool:
    return has_word(name, _ID) or bool(re.search("编号|序号", name))


def looks_like_label(name: str) -> bool:
    return bool(re.fullmatch(_LABEL, name, re.IGNORECASE))


def first_values(dataset: Dataset[Unit], names: Collection[str]) -> dict[str, Floats]:
    """The numbers in the first rows of a few units, from the input's start to its end."""
    units = dataset.units[:: max(len(dataset.units) // _SAMPLED_UNITS, 1)]
    n_rows = min(max(_SAMPLED_VALUES // max(len(names) * len(units), 1), 256), 1 << 14)
    request = ReadRequest(tuple(names), n_rows)
    firsts = [next(iter(unit.read(request)), None) for unit in units] if names else []
    batches = [batch for batch in firsts if batch is not None]

    def values(name: str) -> Floats:
        parts = (
            numbers(batch.column(batch.schema.get_field_index(name)))
            if name in batch.schema.names
            else np.full(len(batch), np.nan)
            for batch in batches
        )
        return np.concatenate([np.zeros(0), *parts])

    return {name: values(name) for name in names}


def nested_measurements(dataset: Dataset[Unit]) -> list[str]:
    """Lists of floats that have one length, and the fields of structs that are floats."""
    catalog = dataset.catalog

    def is_measured(name: str) -> bool:
        kinds = catalog.stored_types(name)
        if not catalog.is_vector(name):
            return name not in catalog.names and any(map(pa.types.is_floating, kinds))
        floats = any(pa.types.is_floating(kind.value_type) for kind in kinds)
        return floats and len(np.unique(first_lengths(dataset, name))) == 1

    return list(filter(is_measured, [*catalog.names, *catalog.field_names]))


def unusable_columns(dataset: Dataset[Unit]) -> dict[str, str]:
    """Why each column cannot be a feature, or "" if it can."""
    catalog = dataset.catalog
    reasons = {}
    for name in catalog.names:
        kinds = catalog.stored_types(name)
        if name in catalog.partition_columns or not kinds or not all(map(is_number, kinds)):
            reasons[name] = NOT_NUMERIC
        elif any(len(schema.get_all_field_indices(name)) != 1 for _, schema in catalog.schemas):
            reasons[name] = "not in every file"
        else:
            reasons[name] = ""
    return reasons


def why_no_feature(name: str, values: Floats) -> str:
    """For a column of numbers. "" if it looks like a measurement."""
    known = values[np.isfinite(values)]
    if 2 * len(known) < len(values):
        return "mostly missing"
    if looks_like_label(name):
        return LABEL
    steps = np.diff(known)
    rises = len(known) > 9 and bool((steps >= 0).all() and steps.any())
    if rises and has_word(name, _TIME):
        return TIME
    if (known != np.rint(known)).any():
        return ""
    distinct = len(np.unique(known)) == len(known)
    # A heat index is a measurement, and a machine's id repeats too.
    if looks_like_id(name) and (distinct or not has_word(name, "key|index")):
        return "looks like an id"
    if has_word(name, _TRUTH) and (np.abs(known) <= 1).all():
        return LABEL
    if len(known) > 9 and np.count_nonzero(steps != 1) <= min(_SAMPLED_UNITS * 2, len(known) // 50):
        return "looks like a row number"
    if re.fullmatch(_UNNAMED, name):
        return "looks like an index"
    if name == "column_1" and distinct and rises:
        return "looks like an index"
    return ""
