"""From a file or a dict, with overrides, to a valid job whose paths are absolute."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from mahalpipe.errors import JobError, nearest
from mahalpipe.job import yaml_text
from mahalpipe.job.combinations import refusal
from mahalpipe.job.schema import RULES, Job, Settings
from mahalpipe.job.yaml_text import KeyPath
from mahalpipe.storage import is_url
from mahalpipe.storage.clients import SCHEMES

JobLike = str | os.PathLike[str] | Mapping[str, Any] | Job

# Sections that may be written as just the value of this key.
_MAIN_KEYS: dict[KeyPath, str] = {
    ("input",): "path",
    ("train",): "path",
    ("output",): "path",
    ("time",): "column",
    ("model", "pca"): "components",
}


def load_job(job: JobLike, overrides: Sequence[str] = ()) -> Job:
    """Each override is `key.path=value`, with a YAML value and paths from the current folder."""
    origin = "the job"
    lines = dict[KeyPath, int]()
    if isinstance(job, Job):
        origin = job.origin
        tree = _plain(job)
    elif isinstance(job, Mapping):
        tree = _plain(job)
        model = job.get("model")
        if isinstance(model, Mapping) and any(hasattr(v, "to_numpy") for v in model.values()):
            raise JobError(
                "A job's `model` is matched to `features` by position, and would lose its labels. "
                "State it in lists or arrays, in the order of `features`."
            )
    else:
        origin = os.fspath(job)
        tree, lines = _read(Path(job))
        tree.setdefault("name", Path(job).stem)
    folder = Path() if isinstance(job, Job | Mapping) else Path(job).parent

    places = {path: f"{origin}, line {line}" for path, line in lines.items()}
    overridden = [_override(tree, text) for text in overrides]
    for path in overridden:
        places = {key: place for key, place in places.items() if key[: len(path)] != path}
        places[path] = "--set"
    _resolve(tree, folder, origin, {path[0] for path in overridden if path[1:] in ((), ("path",))})
    loaded = _validate(Job, tree, origin, places)

    needed = {
        "input": loaded.input.path,
        "features": loaded.features or loaded.model.path,
        "output": loaded.output.path,
    }
    for key, value in needed.items():
        if not value:
            raise JobError(
                f"{origin}: `{key}` is missing. A job needs `input`, `features` and `output`; "
                "`mahalpipe init DATA` prints one to start from."
            )
    return loaded


def settings_from(keywords: Mapping[str, Any]) -> Settings:
    tree = _plain(keywords)
    _resolve(tree, Path(), "the call", set())
    return _validate(Settings, tree, "the call", {})


def _read(path: Path) -> tuple[dict[str, Any], dict[KeyPath, int]]:
    try:
        with path.open("rb") as file:
            text = file.read(yaml_text.MAX_BYTES + 1)
    except OSError as error:
        raise JobError(f"Cannot read the job file {path}: {error.strerror}.") from None
    tree, lines = yaml_text.parse(text, str(path))
    if not isinstance(tree, dict):
        raise JobError(
            f"{path} is not a job: expected lines such as `input: data/`, with a space after the "
            "colon. `mahalpipe init DATA` prints one to start from."
        )
    return _plain(tree), lines


def _plain(value: Any) -> Any:
    """A deep copy in plain containers, so that editing it touches no alias and no caller's dict."""
    if isinstance(value, BaseModel):
        value = {name: getattr(value, name) for name in value.model_fields_set}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "to_numpy"):
        value = value.to_numpy()
    return value.tolist() if hasattr(value, "tolist") else value


def _override(tree: dict[str, Any], text: str) -> KeyPath:
    key, equals, value_text = text.partition("=")
    if not equals or not key:
        raise JobError("--set takes key.path=value, such as --set outliers.alpha=0.001.")
    value = yaml_text.parse(value_text, f"--set {key}")[0]
    path = tuple(key.strip().split("."))
    if path in _MAIN_KEYS and value is not None and not isinstance(value, dict):
        path = (*path, _MAIN_KEYS[path])  # the section's other settings stay
    section = tree
    for depth, name in enumerate(path[:-1], 1):
        if not isinstance(current := section.get(name), dict):
            main = _MAIN_KEYS.get(path[:depth])
            if current is not None and main is None:
                raise JobError(f"--set {key}: `{name}` has no keys. Set it as a whole.")
            section[name] = {} if current is None else {main: current}
        section = section[name]
    if path[0] == "outliers" and path[-1] in RULES and value is not None:
        for rule in RULES:
            section.pop(rule, None)
    section[path[-1]] = value
    return path


def _resolve(tree: dict[str, Any], folder: Path, origin: str, from_here: set[Any]) -> None:
    """Read the environment and make paths absolute, in place. The schema checks the types."""

    def expand(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: expand(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        try:
            value = re.sub(r"\$\{(\w+)\}", lambda match: os.environ[match[1]], value)
        except KeyError as error:
            raise JobError(
                f"{origin} uses ${{{error.args[0]}}}, which is not set in the environment. Set it."
            ) from None
        if re.match(r"\w+://[^/]*@|\w+://[^/]*:[^@]*@", value):
            raise JobError(
                f"{origin} has a URL with a user or password in it, which would reach logs. Give "
                "credentials as `key` and `secret` under `storage_options`."
            )
        return value

    def locate(value: Any, base: Path) -> Any:
        if isinstance(value, list):
            return [locate(item, base) for item in value]
        if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
            return value
        text = re.sub("^file://(?=/)", "", expand(str(value)))
        if not is_url(text):
            return Path(os.path.normpath(base.resolve() / Path(text).expanduser())).as_posix()
        scheme, _, rest = text.partition("://")
        if scheme not in SCHEMES:
            raise JobError(f"{origin}: {scheme}:// is not a path, or an s3:// or az:// URL.")
        return f"{scheme}://{re.sub('/{2,}', '/', rest).rstrip('/')}"

    for name in ("input", "train", "output", "model", "engine"):
        section = tree.get(name)
        base = Path() if name in from_here else folder
        if isinstance(section, dict):
            if "path" in section:
                section["path"] = locate(section["path"], base)
            for key in section.keys() & {"storage_options", "scheduler"}:
                section[key] = expand(section[key])
        elif section is None:
            tree.pop(name, None)
        elif (name,) in _MAIN_KEYS:
            tree[name] = locate(section, base)


def _validate[S: Settings](
    kind: type[S], tree: dict[str, Any], origin: str, places: dict[KeyPath, str]
) -> S:
    def place(path: KeyPath) -> str:
        known = (places.get(path[:depth]) for depth in range(len(path), 0, -1))
        return next(filter(None, known), origin)

    # A heading whose lines are all commented out says nothing.
    tree = {k: v for k, v in tree.items() if v is not None or k not in kind.model_fields}
    try:
        settings = kind.model_validate(tree)
    except ValidationError as error:
        # A mistyped key also shows as a missing one, and a union fails once per branch.
        problem = max(error.errors(), key=lambda e: (e["type"] == "extra_forbidden", len(e["loc"])))
        path, complaint = _describe(kind, problem)
        raise JobError(f"{place(path)}: {complaint}") from None
    if refused := refusal(settings):
        raise JobError(f"{place(tuple(refused[0].split('.')))}: {refused[1]}")
    settings._origin = origin
    return settings


def _describe(section: type[BaseModel], problem: Any) -> tuple[KeyPath, str]:
    """Where in the job a validation error lies, and what to say of it."""
    path: KeyPath = ()
    for part in problem["loc"]:
        if problem["type"] == "extra_forbidden" and part not in section.model_fields:
            name, colon, _ = str(part).partition(":")  # what follows may be a secret
            advice = "Put a space after the colon." if colon else _suggest(section, name)
            return (*path, part), f"unknown key `{'.'.join(map(str, (*path, name)))}`. {advice}"
        if part in section.model_fields:
            path = (*path, part)
            section = _section_of(section, part) or section
    key = ".".join(map(str, path))
    if problem["type"] == "missing":
        return path, f"`{key}` is missing. Add it."
    expected = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    expected = re.sub(r"a valid dictionary.*", "a section of `key: value` lines", expected)
    found = problem["input"]
    shown = "" if isinstance(found, dict) or "storage_options" in path else f" is {found!r:.60}"
    return path, f"`{key}`{shown}: {expected[0].lower()}{expected[1:]}."


def _section_of(section: type[BaseModel], name: str) -> type[BaseModel] | None:
    annotation = section.model_fields[name].annotation
    kinds = (annotation, *get_args(annotation))
    return next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None)


def _suggest(section: type[BaseModel], key: str) -> str:
    for name in Job.model_fields:
        home = _section_of(Job, name)
        if home is not None and key in home.model_fields and key != "path":
            return f"It belongs under `{name}`."
    return nearest(key, section.model_fields)
