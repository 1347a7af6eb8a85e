"""summary.json: what a run did and found."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import numpy as np

from mahalpipe.encoding import plain
from mahalpipe.errors import listed
from mahalpipe.formats.files.partitions import partition_order
from mahalpipe.job import Settings
from mahalpipe.model.evaluation import evaluation
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.scores import Note, Scores
from mahalpipe.output.manifest import Entry
from mahalpipe.scoring.scorer import Scorer
from mahalpipe.scoring.staging import ScoringPlan
from mahalpipe.scoring.tally import Tally, farthest
from mahalpipe.scoring.units import Finished
from mahalpipe.stats.arrays import ratio
from mahalpipe.version import FORMAT_VERSION

Facts = dict[str, Any]
_WORST_GROUPS = 20
_TRAINING_FACTS = (
    *("rows_read", "rows_total", "files", "partitions", "first_partition", "last_partition"),
    *("where", "window", "missing"),
)


class RunSummary(TypedDict, total=False):
    """What a run returns, and writes as summary.json. `docs/outputs.md` describes each part."""

    format_version: int
    name: str
    model_id: str
    estimator: str
    features: list[str]
    rank: int
    training: Facts
    snapshots: dict[str, Facts]
    groups: Facts
    classes: dict[str, float]
    method: str | None
    evaluation: Facts | None
    clusters: int
    svm: Facts
    pca: Facts
    rows: dict[str, int]
    outliers: int | None
    outlier_rate: float | None
    expected_outlier_rate: float | None
    rule: dict[str, float]
    p_values: str
    p_values_reason: str
    clear_outliers: int
    left_out: Facts | None
    scored_own_rows: bool
    notes: dict[str, int]
    leading_outliers: list[Facts]
    worst_groups: list[Facts]
    partitions: list[Facts]
    alerts: list[Facts]
    last_input: str
    events: int
    leading_events: list[Facts]
    wandering: list[str]
    warnings: list[str]
    files: dict[str, int]
    output: str
    finished: str
    seconds: float


def describe_model(model: FittedModel) -> RunSummary:
    provenance = model.provenance
    strata = model.strata
    summary: RunSummary = {
        "model_id": model.model_id,
        "estimator": "stated" if model.spec.stated else model.spec.estimator,
        "features": model.feature_names,
        "rank": model.rank,
        "training": {name: getattr(provenance, name) for name in _TRAINING_FACTS},
        "left_out": plain(provenance.left_out),
        "warnings": list(provenance.warnings),
    }
    if strata.group_by:
        small = 0 if strata.small is None else int(strata.small.sum())
        summary["groups"] = {"by": strata.group_by, "total": len(strata), "small": small}
    if strata.label:
        summary["classes"] = dict(zip(strata.names, model.gaussians.count, strict=True))
        summary["method"] = model.spec.method
        summary["evaluation"] = provenance.evaluation
    if model.adjustment and model.spec.time and model.spec.time.wandering:
        chosen = np.flatnonzero(model.adjustment.wandering)
        summary["wandering"] = [model.feature_names[place] for place in chosen]
    if model.mixture:
        summary["clusters"] = int(np.count_nonzero(model.mixture.weight))
    if provenance.svm:
        summary["svm"] = provenance.svm
    if model.pca is not None:
        summary["pca"] = {
            "components": len(model.pca.variance),
            "explained_variance": model.pca.variance,
            "explained_variance_ratio": model.pca.variance_ratio,
        }
    return summary


def describe_fit(name: str, model: FittedModel) -> RunSummary:
    """The summary of a run that has scored nothing."""
    summary: RunSummary = {
        "format_version": FORMAT_VERSION,
        "name": name,
        "rows": {"fitted": model.provenance.rows, "scored": 0, "skipped": 0},
        "outliers": None,
        "alerts": [],
    }
    return summary | describe_model(model)


def by_partition(entries: Sequence[Entry]) -> dict[str, Facts]:
    """In natural order. An input without partition folders is the one partition ""."""
    totals: dict[str, Facts] = {}
    for entry in entries:
        total = totals.setdefault(entry.partition, {"rows": 0, "scored": 0, "outliers": 0})
        for key in total:
            total[key] += getattr(entry, key)
    return {
        name: {
            "partition": name,
            **total,
            "outlier_rate": _rate(total["outliers"], total["scored"]),
        }
        for name, total in sorted(totals.items(), key=lambda item: partition_order(item[0]))
    }


def with_scores(
    summary: RunSummary, job: Settings, scoring: ScoringPlan, entries: Sequence[Entry], tally: Tally
) -> RunSummary:
    """Totals cover all of `entries`; the rest, the rows in `tally`."""
    model = scoring.scorer.model
    law = model.law
    decision = model.decision
    rows = sum(entry.rows for entry in entries)
    scored = sum(entry.scored for entry in entries)
    outliers = sum(entry.outliers for entry in entries)
    expected = decision.limit if decision.rule == "alpha" else None
    if decision.rule == "distance" and not model.mixture:
        expected = _share_beyond(model, decision.limit)
    own_rows = job.train is None and not job.model.path and not model.spec.stated
    notes = zip(tally.notes.values, tally.notes.counts, strict=True)
    summary = summary | {
        "rows": {"fitted": model.provenance.rows, "scored": scored, "skipped": rows - scored},
        "outliers": outliers,
        "outlier_rate": _rate(outliers, scored),
        "expected_outlier_rate": expected,
        "rule": {decision.rule: decision.limit},
        "p_values": law.name,
        "p_values_reason": _law_reason(model),
        "clear_outliers": _n_clear(model, tally, own_rows),
        "scored_own_rows": own_rows,
        "notes": {Note(note).name: count for note, count in notes if note},
        "leading_outliers": list(map(_public, tally.leaders)),
    }
    if model.strata.group_by:
        summary["worst_groups"] = _worst_groups(model, tally)
    if len(tally.confusion.values) and (job.model.path or not model.spec.holdout):
        summary["evaluation"] = evaluation(
            model.strata, tally.confusion, *_evaluated_on(job, scoring)
        )
    return summary | {
        "warnings": [*summary["warnings"], *_warnings(job, scoring.scorer, tally, summary)]
    }


def _n_clear(model: FittedModel, tally: Tally, own_rows: bool) -> int:
    """The outliers that chance does not explain. A wild row is one, however heavy the tail."""
    n_clear = tally.small_p_values.n_discoveries()
    left_out = model.provenance.left_out
    if left_out and own_rows and tally.notes.counts.sum() == model.provenance.rows_read:
        n_clear = max(n_clear, left_out.wild_rows)
    return min(n_clear, int(tally.outliers.counts.sum()))


def _share_beyond(model: FittedModel, distance: float) -> float:
    """The share of ordinary new rows that lie further out."""
    codes = np.arange(len(model.strata))
    ranks = model.gaussians.factor.rank[model.gaussians.entries(codes)]
    nothing = np.zeros(len(codes), np.uint8)
    p_values = model.law.p_values(
        Scores(np.full(len(codes), distance**2), ranks, codes, nothing), nothing > 0
    )
    return float(np.average(p_values, weights=np.minimum(model.gaussians.count, 1e300)))


def _law_reason(model: FittedModel) -> str:
    """Why the p-values follow the law that they do, in words that follow "because"."""
    if model.decision.p_values != "auto":
        return "`outliers.p_values` says so"
    if model.calibration is None:
        return "the model holds no training distances to check it by"
    return model.calibration.reason


def _evaluated_on(job: Settings, scoring: ScoringPlan) -> tuple[str, bool]:
    """What the input's labels amount to (`input` or `training`), and whether they flatter."""
    if job.train is None and not job.model.path:
        return "training", True
    provenance = scoring.scorer.model.provenance
    pieces = (piece for unit in scoring.dataset.units for piece in unit.pieces)
    overlaps = not {piece.identity for piece in pieces}.isdisjoint(provenance.identities)
    disjoint = job.input.where and job.input.where != provenance.where
    return "input", overlaps and not disjoint


def with_new_work(
    summary: RunSummary, fresh: Sequence[Finished], entries: Sequence[Entry]
) -> RunSummary:
    """The partitions scored in this run."""
    leaders: dict[str, list[Facts]] = {}
    for unit in fresh:
        leaders.setdefault(unit.entry.partition, []).extend(unit.leaders)
    # Without partition folders, new files stand alone: old ones must not dilute their rate.
    scope = [e for e in entries if e.partition in leaders and e.partition]
    totals = by_partition(scope + [unit.entry for unit in fresh if not unit.entry.partition])
    partitions: list[Facts] = [
        total | {"leading_outliers": list(map(_public, farthest(leaders[name], 3)))}
        for name, total in totals.items()
    ]
    return summary | {"partitions": partitions}


def _rate(outliers: int, scored: int) -> float | None:
    return outliers / scored if scored else None


def _public(leader: Facts) -> Facts:
    return {key: value for key, value in leader.items() if key != "point"}


def _worst_groups(model: FittedModel, tally: Tally) -> list[Facts]:
    scored, outliers = (
        counts.dense(len(model.strata)) for counts in (tally.scored, tally.outliers)
    )
    # By the rate's lower bound, so that one outlier in a tiny group does not lead.
    order = np.argsort(-ratio(outliers - np.sqrt(outliers), scored), kind="stable")
    return [
        {
            "group": model.strata.name(code),
            "scored": scored[code],
            "outliers": outliers[code],
            "outlier_rate": outliers[code] / scored[code],
        }
        for code in order[outliers[order] > 0][:_WORST_GROUPS]
    ]


def _warnings(job: Settings, scorer: Scorer, tally: Tally, summary: RunSummary) -> Iterator[str]:
    model = scorer.model
    notes = summary["notes"]
    if not (summary["rows"]["scored"] or summary["rows"]["skipped"]):
        yield "The input has no rows" + " that meet `input.where`" * bool(job.input.where) + "."
    if missing := notes.get("missing"):
        advice = (
            ""
            if model.decision.missing == "partial"
            else " `outliers.missing: partial` scores what they have."
        )
        lacking = "a feature" + " or their context" * bool(model.spec.context)
        yield f"Rows not scored because they lack {lacking}: {missing:,}.{advice}"
    if unknown := notes.get("unknown_group"):
        yield f"Rows not scored because the model has not seen their group: {unknown:,}."
    if model.strata.group_by and len(tally.notes.values):
        silent = np.flatnonzero(tally.scored.dense(len(model.strata)) == 0)
        if len(silent):
            yield f"Groups with no scored rows: {listed(map(model.strata.name, silent.tolist()))}."
    if unknown := (summary.get("evaluation") or {}).get("unknown_labels"):
        yield f"Rows counted as errors because the model has not seen their label: {unknown:,}."

    if not model.law.calibrated and not model.law.empirical:
        yield from _law_warnings(model, tally, summary)


def _law_warnings(model: FittedModel, tally: Tally, summary: RunSummary) -> Iterator[str]:
    """For a Gaussian law that was stated, or that nothing has checked."""
    # Judged without any history, which earlier models scored.
    scored = int(tally.scored.counts.sum())
    expected = summary["expected_outlier_rate"]
    if scored and expected:
        outliers = int(tally.outliers.counts.sum()) - summary["notes"].get("breaks_constraint", 0)
        observed = outliers / scored
        surprising = abs(observed - expected) > 4 * math.sqrt(expected / scored) and outliers != 1
        # Where classes overlap, a row far from its own class is near another, so few are flagged.
        least = 0 if model.strata.label else expected / 2
        if surprising and not least <= observed < expected * 2:
            setting = "auto" if model.calibration else "empirical"
            yield (
                f"{observed:.2%} of the rows are outliers, where Gaussian data would give "
                f"{expected:.2%}. If the data is skewed rather than faulty, set "
                f"`outliers.p_values: {setting}`."
            )
    if model.decision.p_values == "exact" and model.spec.estimator not in ("auto", "sample"):
        yield "The `exact` law assumes a sample covariance. For this estimator it is approximate."
