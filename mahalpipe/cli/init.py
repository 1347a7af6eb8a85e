"""`mahalpipe init`: a commented job for some data, which runs as it is."""

import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from mahalpipe.cache import Cache
from mahalpipe.engine import Engine
from mahalpipe.errors import DataError, JobError, listed
from mahalpipe.job import load_job
from mahalpipe.scoring.columns import SCORE_COLUMNS
from mahalpipe.scoring.tallier import looks_like_id
from mahalpipe.sources.arrow import is_number, numbers
from mahalpipe.sources.csv.copies import CsvCopies, csv_needs
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.files.listing import overlapping_path
from mahalpipe.sources.files.parquet import ReadRequest
from mahalpipe.sources.open import Opener
from mahalpipe.sources.units import FileUnit
from mahalpipe.storage import Store

_LABELS = re.compile(r"label|class(es)?|target|outlier|diagnosis", re.IGNORECASE)
_TEMPLATE = """\
# Run it with: mahalpipe run JOB.yaml. Relative paths start at this file's folder.
input:
  path: {path}{stated}
  # where: "site <> 'test'"
  # null_values: [-9999]

features:
{features}

outliers:
  alpha: 0.01            # or one of: top: 100 | fdr: 0.05 | distance: 4.5

model:
  estimator: auto        # mcd resists clusters of bad rows

# group_by: [machine]    # one model per group
# classify: {{label: {label}, holdout: 0.2}}

output:
  path: {output}
  extra: [reasons]{prefix}
"""


def starter_job(data: str, overrides: Sequence[str] = ()) -> str:
    """The overrides are keys under `input`, and go into the job."""
    if others := [text for text in overrides if not re.match(r"input\.(csv|null_values)\b", text)]:
        raise JobError(
            f"--set {others[0].partition('=')[0]}: `init` takes `input.csv` and "
            "`input.null_values`. Write other keys into the job that it prints."
        )
    settings = load_job({"input": data, "features": "*", "output": "."}, overrides)
    source = settings.input
    with Engine(settings.engine) as engine, tempfile.TemporaryDirectory() as scratch:
        needs = replace(csv_needs(settings, None)(source), exploring=True)
        cache = Cache(Store(), scratch)
        copies = CsvCopies(engine, cache, lambda _: needs, previews=cache)
        try:
            dataset = Opener(copies).open_files(source, "input")
        except DataError as error:
            if not (key := re.search(r"`(csv\.\w+|null_values)", str(error))):
                raise
            raise DataError(f"{error} For `init`, that is --set input.{key[1]}=VALUE.") from None
        left_out = _survey(dataset)
    features = [name for name, reason in left_out.items() if not reason]
    if not features:
        raise DataError(
            f"{data} has no numeric column to use as a feature. It has: "
            + listed(f"{name} ({reason})" for name, reason in left_out.items())
        )

    path = (source.path or [data])[0]
    stem = (
        re.sub(r"[^\w-]+", "", Path(re.split(r"[*?\[]", path)[0]).name.partition(".")[0]) or "job"
    )
    output = Path.cwd().resolve() / "out" / stem
    if overlapping_path(source, output.as_posix()):
        output = Path.cwd().resolve().parent / f"{stem}-scores"
    lines = [
        f"  # - {_quoted(n)}  # {why}" if why else f"  - {_quoted(n)}"
        for n, why in left_out.items()
    ]
    taken = {*SCORE_COLUMNS, "reasons"} & set(dataset.catalog.names)
    stated = source.model_dump(exclude_unset=True, exclude={"path"})
    return _TEMPLATE.format(
        path=_quoted(path),
        stated="".join(f"\n  {key}: {json.dumps(value)}" for key, value in stated.items()),
        features="\n".join(lines),
        label=_quoted(next(filter(_LABELS.fullmatch, dataset.catalog.names), "state")),
        output=_quoted(output.as_posix()),
        prefix="\n  prefix: new_" * bool(taken),
    )


def _survey(dataset: Dataset[FileUnit]) -> dict[str, str]:
    """Why each column is no feature ("" if it is one)."""
    catalog = dataset.catalog
    reasons = {}
    for name in catalog.names:
        kinds = catalog.stored_types(name)
        if name in catalog.partition_columns or not kinds or not all(map(is_number, kinds)):
            reasons[name] = "not numeric"
        elif any(schema.names.count(name) != 1 for _, schema in catalog.schemas):
            reasons[name] = "not in every file"
        elif looks_like_id(name) or name.startswith("Unnamed: "):
            reasons[name] = "looks like an id"
        else:
            reasons[name] = (
                "looks like a label" if _LABELS.fullmatch(name) or name in SCORE_COLUMNS else ""
            )

    names = tuple(name for name, reason in reasons.items() if not reason)
    batches = (batch for unit in dataset.units for batch in unit.read(ReadRequest(names, 4096)))
    first = list(islice(batches, 4)) if names else []
    for name in names if first else ():
        values = np.concatenate([numbers(batch.column(name)) for batch in first])
        if np.isfinite(values).mean() < 0.5:
            reasons[name] = "mostly missing"
        elif len(values) > 9 and (np.diff(values) == 1).all():
            reasons[name] = "looks like a row number"
    return reasons


def _quoted(text: str) -> str:
    plain = re.fullmatch(r"[^\W\d][\w./-]*|/[\w./-]+", text) and text.lower() not in (
        "true",
        "false",
        "null",
    )
    return text if plain else json.dumps(text, ensure_ascii=not text.isprintable())
