"""The column types that the converted copies of an input's text files agree on."""

import json
from collections.abc import Sequence

import pyarrow as pa

from mahalpipe.formats.csv import values as csv_values
from mahalpipe.formats.files.footers import ParquetSource

_WARNINGS = {
    "blank": "{:,} CSV rows with every cell empty were taken as blank lines.",
    "marked_labels": "{:,} CSV labels such as NA or null were taken as missing. If that is a "
    "class, list the label under `input.null_values` with its own codes, or with [].",
}


def agreed_columns(
    footers: Sequence[tuple[ParquetSource, pa.Schema]],
) -> tuple[list[tuple[str, pa.Schema]], dict[str, pa.DataType], list[str]]:
    """Each distinct schema with a file that has it, the types of text columns, and any warnings.

    Equal schemas must be the same object.
    """
    distinct: dict[int, tuple[str, pa.Schema]] = {}
    for source, schema in footers:
        distinct.setdefault(id(schema), (source.file.path, schema))
    converted = [schema for source, schema in footers if source.file.is_text]
    notes = {id(schema): json.loads(schema.metadata[b"mahalpipe.csv"]) for schema in converted}
    kinds: dict[str, str] = {}
    for note in notes.values():
        for name, kind in note["kinds"].items():
            kinds[name] = csv_values.widest(kind, kinds.get(name, kind))
    types = {name: csv_values.KINDS[kind] for name, kind in kinds.items()}
    schemas = []
    for path, schema in distinct.values():
        if note := notes.get(id(schema)):
            schema = pa.schema(
                (each.name, types[each.name]) if each.name in note["kinds"] else each
                for each in schema
                if each.name not in note["unused"]
            )
        schemas.append((path, schema))
    counts = {name: sum(notes[id(schema)][name] for schema in converted) for name in _WARNINGS}
    return schemas, types, [_WARNINGS[name].format(n) for name, n in counts.items() if n]
