"""The output's columns: those carried from the input, and those added."""

import math
import re
from collections.abc import Iterator
from functools import cache

import numpy as np
import pyarrow as pa

from mahalpipe.errors import DataError, JobError
from mahalpipe.formats.arrow import filtered, text_array, to_arrow
from mahalpipe.job.schema import Output
from mahalpipe.model.distances import class_distances, euclidean_distance, score_rows
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.scores import Note
from mahalpipe.model.spec import FitSpec
from mahalpipe.model.verdicts import Verdict
from mahalpipe.scoring.scorer import Scorer
from mahalpipe.sources.batches import Batch
from mahalpipe.sources.catalog import Catalog
from mahalpipe.stats.arrays import Floats, Mask
from mahalpipe.stats.reasons import Reasons

SCORE_COLUMNS = ("mahalanobis", "p_value", "is_outlier", "score_note")


def carried_names(catalog: Catalog, output: Output, spec: FitSpec) -> list[str]:
    """In the order asked for. Partition keys are not among them: they stay in folder names."""
    names = catalog.all_names if output.keep == "all" else list(dict.fromkeys(output.keep))
    for name in names:
        catalog.require(name, "output.keep", everywhere=False)

    added = {*SCORE_COLUMNS, *output.extra} - {"components"}
    if spec.time:
        added |= {"smoothed_mahalanobis", "event"}
    if spec.classify:
        added.add("predicted_class")
        if spec.method != "minimum_distance":
            added.add(_confidence_name(spec.method))
    for name in (*names, *catalog.partition_columns):
        bare = name.removeprefix(output.prefix) if name.startswith(output.prefix) else ""
        if bare in added or ("components" in output.extra and re.fullmatch(r"pc[1-9]\d*", bare)):
            raise JobError(
                f"The input already has a column `{name}`, which would be overwritten. Set "
                "`output.prefix` (such as `new_`), or leave the column out of `output.keep`."
            )
    return [name for name in names if name not in catalog.partition_columns]


def carried_schema(catalog: Catalog, names: list[str]) -> pa.Schema:
    return pa.schema([(name, catalog.carried_type(name)) for name in names])


def carried_columns(batch: Batch, schema: pa.Schema) -> Iterator[pa.Array]:
    for name, kind in zip(schema.names, schema.types, strict=True):
        array = batch.stored(name)
        if array.type == kind:
            yield array
            continue
        try:
            yield pa.nulls(len(array), kind) if array.type == pa.null() else array.cast(kind)
        except pa.ArrowException as error:
            raise DataError(
                f"{batch.locate(0)[0]}: `{name}` is {array.type}, and cannot take the {kind} of "
                f"the other files without loss ({error}). Rewrite the files with one type, or "
                "leave the column out of `output.keep`."
            ) from None


def result_batch(
    scorer: Scorer, batch: Batch, verdict: Verdict, carried: pa.Schema, output: Output
) -> pa.RecordBatch:
    added = added_columns(scorer, verdict, output)
    arrays = [*carried_columns(batch, carried), *added.values()]
    result = pa.RecordBatch.from_arrays(arrays, names=[*carried.names, *added])
    written = verdict.written(output.rows)
    return result if isinstance(written, slice) else filtered(result, written)


def added_schema(scorer: Scorer, output: Output) -> pa.Schema:
    columns = scorer.model.gaussians.mean[:1].T
    scores = score_rows(scorer.model, columns, posteriors=scorer.posteriors)
    flags = np.ones(1, bool)
    verdict = Verdict(
        scorer.model,
        columns,
        scores,
        ~flags,
        distance=scores.squared,
        p_value=scores.squared,
        is_outlier=flags,
        scored=None,
        smoothed=scores.squared,
        event=np.zeros(1, np.int64),
    )
    return pa.schema(
        [(name, each.type) for name, each in added_columns(scorer, verdict, output).items()]
    )


def added_columns(scorer: Scorer, verdict: Verdict, output: Output) -> dict[str, pa.Array]:
    model = scorer.model
    scores = verdict.scores
    scored = verdict.scored
    columns = {
        "mahalanobis": to_arrow(verdict.distance, scored),
        "p_value": to_arrow(verdict.p_value, scored),
        "is_outlier": to_arrow(verdict.is_outlier, scored),
        "score_note": pa.nulls(len(scores.notes), pa.string()),
    }
    if scores.notes.any():
        columns["score_note"] = _note_names().take(to_arrow(scores.notes, scores.notes > 0))
    if model.spec.time:
        assert verdict.smoothed is not None and verdict.event is not None
        columns["smoothed_mahalanobis"] = to_arrow(verdict.smoothed, scored)
        columns["event"] = to_arrow(verdict.event, verdict.is_outlier)
    if model.classifier is not None:
        accepted = scores.scored & ~verdict.is_outlier if model.decision.reject else scored
        columns["predicted_class"] = class_values(model).take(to_arrow(scores.codes, accepted))
        if scores.confidence is not None:
            name = _confidence_name(model.spec.method)
            columns[name] = to_arrow(scores.confidence, accepted)
    with np.errstate(all="ignore"):
        for extra in output.extra:
            columns |= _extra(extra, scorer, verdict)
    return {output.prefix + name: array for name, array in columns.items()}


def _confidence_name(method: str | None) -> str:
    return "margin" if method == "svm" else "class_probability"


def class_values(model: FittedModel) -> pa.Array:
    return text_array([stratum[0] for stratum in model.strata.values]).cast(
        pa.type_for_alias(model.strata.label_type)
    )


@cache
def _note_names() -> pa.Array:
    return text_array([note.name for note in Note])


def _extra(name: str, scorer: Scorer, verdict: Verdict) -> dict[str, pa.Array]:
    model = scorer.model
    scores = verdict.scores
    scored = verdict.scored
    values = verdict.columns
    match name:
        case "mahalanobis_sq":
            return {name: to_arrow(scores.reported, scored)}
        case "cluster":
            assert scores.cluster is not None
            return {name: to_arrow(scores.cluster, scored)}
        case "log10_p_value":
            log_p = verdict.p_values(log=True)
            return {name: to_arrow(log_p / math.log(10), scored)}
        case "euclidean":
            return {name: to_arrow(euclidean_distance(model, values, scores.codes), scored)}
        case "components":
            assert model.pca is not None
            components = enumerate(model.pca.project(values), 1)
            return {f"pc{n}": to_arrow(each, np.isfinite(each)) for n, each in components}
        case "class_distances":
            table = class_distances(model, values, model.decision.missing == "partial")
            return {name: _by_class(model, table, scored)}
        case "class_probabilities":
            assert scores.posteriors is not None
            return {name: _by_class(model, scores.posteriors, scored)}
    return {name: _reasons(model, verdict)}


def _by_class(model: FittedModel, table: Floats, scored: Mask | None) -> pa.Array:
    names = model.strata.names
    mask = None if scored is None else to_arrow(~scored)
    return pa.StructArray.from_arrays([to_arrow(row, scored) for row in table], names, mask=mask)


def _reasons(model: FittedModel, verdict: Verdict) -> pa.Array:
    rows = np.flatnonzero(verdict.is_outlier)
    reasons = verdict.reasons(rows)
    return reasons_column(reasons, model.feature_names, verdict.is_outlier)


def reasons_column(reasons: Reasons, names: list[str], explained: Mask) -> pa.Array:
    """Null but for the `explained` rows, which `reasons` are of."""
    present = np.isfinite(reasons.value)
    fields = [text_array(names).take(to_arrow(reasons.feature[present]))]
    fields += [to_arrow(each[present]) for each in reasons[1:]]
    lengths = np.zeros(len(explained) + 1, np.int32)
    lengths[1:][explained] = present.sum(axis=1)
    return pa.ListArray.from_arrays(
        to_arrow(np.cumsum(lengths, dtype=np.int32)),
        pa.StructArray.from_arrays(fields, reasons._fields),
        mask=to_arrow(~explained),
    )
