"""`mahalpipe init`: a commented job for some data, which runs as it is."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mahalpipe.cli.advice import suited_estimator
from mahalpipe.cli.looking import Findings, look_at
from mahalpipe.errors import DataError, JobError, listed
from mahalpipe.formats.files.listing import overlapping_path
from mahalpipe.job import Source, load_job
from mahalpipe.scoring.columns import SCORE_COLUMNS
from mahalpipe.sources import roles

_TEMPLATE = """\
# Run it with: mahalpipe run JOB.yaml. Relative paths start at this file's folder.
input:
  path: {path}
{stated}
  # where: "site <> 'test'"

features:
{features}

outliers:
  alpha: 0.01            # or one of: top: 100 | fdr: 0.05 | distance: 4.5

model:
  estimator: auto        # {advice}

{time}# group_by: [{machine}]    # one model per group
# classify: {{label: {label}, holdout: 0.2}}

output:
  path: {output}
  extra: [reasons]{prefix}
"""
_SETTABLE = r"input\.(csv|null_values)\b|exclude="


def starter_job(data: str, overrides: Sequence[str] = ()) -> str:
    """The overrides say how to read the data, and go into the job."""
    if others := [text for text in overrides if not re.match(_SETTABLE, text)]:
        raise JobError(
            f"--set {others[0].partition('=')[0]}: `init` takes `input.csv`, `input.null_values` "
            "and `exclude`. Write other keys into the job that it prints."
        )
    job = load_job({"input": data, "features": "*", "output": "."}, overrides)
    try:
        found = look_at(job)
    except DataError as error:
        if not (key := re.search(r"`(csv\.\w+|null_values)", str(error))):
            raise
        raise DataError(f"{error} For `init`, that is --set input.{key[1]}=VALUE.") from None
    if all(found.columns.values()):
        raise DataError(
            f"{data} has no numeric column to use as a feature. It has: "
            + listed(f"{name} ({reason})" for name, reason in found.columns.items())
        )
    path = (job.input.path or [data])[0]
    features = (
        f"  # - {_quoted(name)}  # {why}" if why else f"  - {_quoted(name)}"
        for name, why in found.columns.items()
    )
    labels = (
        n for n, why in found.columns.items() if why == roles.LABEL or roles.looks_like_label(n)
    )
    taken = {*SCORE_COLUMNS, "reasons"} & found.columns.keys()
    estimator, why = suited_estimator(list(found.samples.values()))
    return _TEMPLATE.format(
        advice=why if estimator == "auto" else f"try {estimator}: {why}",
        path=_quoted(path),
        stated="\n".join(_reading_keys(found)),
        features="\n".join(features),
        time=f"# time: {_quoted(found.time)}    # {found.reasons['time']}\n" if found.time else "",
        machine=_quoted(found.machine or "machine"),
        label=_quoted(next(labels, "state")),
        output=_quoted(_output_for(job.input, path).as_posix()),
        prefix="\n  prefix: new_" * bool(taken),
    )


def _reading_keys(found: Findings) -> Iterator[str]:
    def why(key: str) -> str:
        reason = "".join(c if c.isprintable() else " " for c in found.reasons.get(key, ""))
        return f"  # {reason}" if reason else ""

    def codes(texts: list[str]) -> str:
        spelled = (t if re.fullmatch(r"-?[1-9][\d.]*", t) else _quoted(t) for t in texts)
        return f"[{', '.join(spelled)}]"

    if pivot := found.pivot:
        yield f"  pivot:{why('pivot')}"
        yield f"    names: {_quoted(pivot.names)}"
        yield f"    values: {_quoted(pivot.values)}"
        yield f"    index: [{', '.join(map(_quoted, pivot.index))}]"
        if pivot.every:
            yield f"    every: {pivot.every}{why('every')}"
    if found.csv:
        yield "  csv:"
    for key, value in found.csv.items():
        text = _quoted(value) if isinstance(value, str) else json.dumps(value)
        yield f"    {key}: {text}{why(key)}"
    if not found.null_values:
        yield "  # null_values: [-9999]"
    elif isinstance(found.null_values, list):
        yield f"  null_values: {codes(found.null_values)}{why('null_values')}"
    else:
        yield f"  null_values:{why('null_values')}"
        yield from (f"    {_quoted(name)}: {codes(own)}" for name, own in found.null_values.items())


def _output_for(source: Source, path: str) -> Path:
    name = Path(re.split(r"[*?\[]", path)[0]).name
    stem = re.sub(r"[^\w-]+", "", name.partition(".")[0]) or "job"
    output = Path.cwd().resolve() / "out" / stem
    if overlapping_path(source, output.as_posix()):
        return Path.cwd().resolve().parent / f"{stem}-scores"
    return output


def _quoted(text: str) -> str:
    plain = re.fullmatch(r"[^\W\d][\w./-]*|/[\w./-]+", text) and text.lower() not in (
        "true",
        "false",
        "null",
    )
    return text if plain else json.dumps(text, ensure_ascii=not text.isprintable())
