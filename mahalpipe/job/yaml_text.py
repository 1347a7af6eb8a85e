"""YAML as a job file needs it: bounded, free of duplicate keys, and with a line for each key."""

import re
from typing import Any, ClassVar

import yaml

from mahalpipe.errors import JobError

MAX_BYTES = 8_000_000
MAX_DEPTH = 20
MAX_VALUES = 1_000_000  # with aliases expanded

KeyPath = tuple[str | int, ...]


class _Loader(yaml.CSafeLoader):
    """Leaves `no`, `007`, `1.10` and dates as text: the schema knows which are names."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


for _tag, _pattern in {
    "null": r"(~|null|Null|NULL|)$",
    "bool": r"(true|True|TRUE|false|False|FALSE)$",
    "int": r"(0|-?[1-9][0-9]{0,18})$",
    "merge": r"<<$",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(_pattern), None)


def parse(text: bytes | str, origin: str) -> tuple[Any, dict[KeyPath, int]]:
    """The document, and the line of each key in it."""
    if len(text) > MAX_BYTES:
        raise JobError(
            f"{origin} is over the {MAX_BYTES // 10**6} MB limit for a job. Is it a data file? "
            "A large stated model belongs in a saved one, under `model.path`."
        )
    try:
        _check_bounds(text, origin)
        loader = _Loader(text)
        node = loader.get_single_node()
        lines: dict[KeyPath, int] = {}
        _index(node, (), lines, origin)
        return (None if node is None else loader.construct_document(node)), lines
    # The library's own message quotes the line, which may hold a secret.
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise JobError(
            f"{origin}{line}: not valid YAML: {error.problem}. Indent with plain spaces, "
            "not tabs or no-break spaces, and put quotes around values that contain * : # or {."
        ) from None
    except yaml.reader.ReaderError as error:
        raise JobError(
            f"{origin}, byte {error.position}: not UTF-8 text ({error.reason}). Save it as UTF-8."
        ) from None


def _check_bounds(text: bytes | str, origin: str) -> None:
    """Works on the event stream, before anything is built or expanded."""
    total = 0
    sizes = dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES + 1  # an alias from inside it would be endless
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH or total > MAX_VALUES:
            raise JobError(
                f"{origin} is past the limits for a job: {MAX_DEPTH} levels of nesting, and "
                f"{MAX_VALUES:,} values with aliases expanded. Simplify it."
            )


def _index(node: yaml.Node | None, path: KeyPath, lines: dict[KeyPath, int], origin: str) -> None:
    if isinstance(node, yaml.SequenceNode):
        for place, item in enumerate(node.value):
            if len(path) < 3:
                lines[(*path, place)] = item.start_mark.line + 1
            _index(item, (*path, place), lines, origin)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            child = (*path, str(key.value))
            line = key.start_mark.line + 1
            if child in lines:
                raise JobError(
                    f"{origin}, line {line}: `{key.value}` is already set on line {lines[child]}. "
                    "Keep one."
                )
            lines[child] = line
            _index(value, child, lines, origin)
