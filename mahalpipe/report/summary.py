"""summary.json: what a run did and found."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mahalpipe.errors import listed
from mahalpipe.fitting.evaluation import evaluation
from mahalpipe.job import Settings
from mahalpipe.model.distances import Note
from mahalpipe.model.fitted import FittedModel
from mahalpipe.output.manifest import Entry
from mahalpipe.scoring.scorer import Scorer
from mahalpipe.scoring.staging import Finished
from mahalpipe.scoring.tally import Tally, farthest
from mahalpipe.sources.files.partitions import natural_order
from mahalpipe.stats.arrays import ratio
from mahalpipe.stats.tails import chi2_tail

Summary = dict[str, Any]
_WORST_GROUPS = 20


def describe_model(model: FittedModel) -> Summary:
    hidden = ("evaluation", "svm", "rows")
    summary: Summary = {
        "model_id": model.model_id,
        "estimator": "stated"
        if model.settings["model.mean"]
        else model.settings["model.estimator"],
        "features": model.feature_names,
        "rank": model.rank,
        "training": {key: value for key, value in model.training.items() if key not in hidden},
    }
    if model.group_by:
        summary["groups"] = {
            "by": model.group_by,
            "total": len(model.keys),
            "small": model.small.sum(),
        }
    if model.label:
        names = map(model.key_name, range(len(model.keys)))
        summary["classes"] = dict(zip(names, model.gaussians.count, strict=True))
        summary["method"] = model.settings["classify.method"]
        summary["evaluation"] = model.training.get("evaluation")
    if "svm" in model.training:
        summary["svm"] = model.training["svm"]
    if model.pca is not None:
        summary["pca"] = {
            "components": len(model.pca.variance),
            "explained_variance": model.pca.variance,
            "explained_variance_ratio": model.pca.variance_ratio,
        }
    return summary


def by_partition(entries: Sequence[Entry]) -> dict[str, Summary]:
    """In natural order. An input without partition folders is the one partition ""."""
    totals: dict[str, Summary] = {}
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
        for name, total in sorted(totals.items(), key=lambda item: natural_order(item[0]))
    }


def describe_scores(
    job: Settings,
    scorer: Scorer,
    entries: Sequence[Entry],
    tally: Tally,
    evaluated: tuple[str, bool],
) -> tuple[Summary, list[str]]:
    """Totals cover all of `entries`; the rest, the rows in `tally`. `evaluated` is what the
    input's labels amount to (`input` or `training`), and whether that flatters the model."""
    model, [(kind, limit)] = scorer.model, job.outliers.rules.items()
    rows, scored, outliers = (
        sum(getattr(e, key) for e in entries) for key in ("rows", "scored", "outliers")
    )
    expected = limit if kind == "alpha" else None
    if kind == "distance" and scorer.law.reference is None:
        expected = float(chi2_tail(np.array([limit**2]), model.rank)[0])
    notes = zip(tally.notes.values, tally.notes.counts, strict=True)
    summary: Summary = {
        "rows": {"scored": scored, "skipped": rows - scored},
        "outliers": outliers,
        "outlier_rate": _rate(outliers, scored),
        "expected_outlier_rate": expected,
        "rule": {kind: limit},
        "p_values": scorer.law.name,
        "notes": {Note(note).name: count for note, count in notes if note},
        "leading_outliers": list(map(_public, tally.leaders)),
    }
    if model.group_by:
        summary["worst_groups"] = _worst_groups(model, tally)
    if len(tally.confusion.values) and not (
        job.classify and job.classify.holdout and not job.model.path
    ):
        summary["evaluation"] = evaluation(model, tally.confusion, *evaluated)
    return summary, list(_warnings(job, scorer, tally, summary))


def describe_new_work(
    job: Settings, fresh: Sequence[Finished], entries: Sequence[Entry]
) -> Summary:
    """The partitions scored in this run, and the alerts on them."""
    leaders: dict[str, list[Summary]] = {}
    for unit in fresh:
        leaders.setdefault(unit.entry.partition, []).extend(unit.leaders)
    # Without partition folders, new files stand alone: old ones must not dilute their rate.
    scope = [e for e in entries if e.partition in leaders and e.partition]
    totals = by_partition(scope + [unit.entry for unit in fresh if not unit.entry.partition])
    partitions: list[Summary] = [
        total | {"leading_outliers": list(map(_public, farthest(leaders[name], 3)))}
        for name, total in totals.items()
    ]
    limit = job.alerts.outlier_rate if job.alerts else math.inf
    alerts = [
        {"partition": each["partition"], "outlier_rate": each["outlier_rate"], "limit": limit}
        for each in partitions
        if (each["outlier_rate"] or 0) > limit
    ]
    return {"partitions": partitions, "alerts": alerts}


def _rate(outliers: int, scored: int) -> float | None:
    return outliers / scored if scored else None


def _public(leader: Summary) -> Summary:
    return {key: value for key, value in leader.items() if key != "point"}


def _worst_groups(model: FittedModel, tally: Tally) -> list[Summary]:
    scored, outliers = (counts.dense(len(model.keys)) for counts in (tally.scored, tally.outliers))
    # By the rate's lower bound, so that one outlier in a tiny group does not lead.
    order = np.argsort(-ratio(outliers - np.sqrt(outliers), scored), kind="stable")
    return [
        {
            "group": model.key_name(code),
            "scored": scored[code],
            "outliers": outliers[code],
            "outlier_rate": outliers[code] / scored[code],
        }
        for code in order[outliers[order] > 0][:_WORST_GROUPS]
    ]


def _warnings(job: Settings, scorer: Scorer, tally: Tally, summary: Summary) -> Iterator[str]:
    model, law, notes = scorer.model, scorer.law, summary["notes"]
    if not any(summary["rows"].values()):
        yield "The input has no rows" + " that meet `input.where`" * bool(job.input.where) + "."
    if missing := notes.get("missing"):
        advice = (
            ""
            if scorer.missing == "partial"
            else " `outliers.missing: partial` scores what they have."
        )
        yield f"Rows not scored because they lack a feature: {missing:,}.{advice}"
    if unknown := notes.get("unknown_group"):
        yield f"Rows not scored because the model has not seen their group: {unknown:,}."
    if model.group_by and len(tally.notes.values):
        silent = np.flatnonzero(tally.scored.dense(len(model.keys)) == 0)
        if len(silent):
            yield f"Groups with no scored rows: {listed(map(model.key_name, silent.tolist()))}."
    if unknown := (summary.get("evaluation") or {}).get("unknown_labels"):
        yield f"Rows counted as errors because the model has not seen their label: {unknown:,}."

    # Judged without any history, which earlier models scored.
    scored, outliers = int(tally.scored.counts.sum()), int(tally.outliers.counts.sum())
    expected = summary["expected_outlier_rate"]
    if scored and expected and law.reference is None:
        outliers -= notes.get("breaks_constraint", 0)  # flagged under any law
        observed, noise = outliers / scored, math.sqrt(expected / scored)
        surprising = abs(observed - expected) > 4 * noise and outliers != 1
        # Where classes overlap, a row far from its own class is near another, so few are flagged.
        least = 0 if model.label else expected / 2
        if surprising and not least <= observed < expected * 2:
            yield (
                f"{observed:.2%} of the rows are outliers, where Gaussian data would give "
                f"{expected:.2%}. If the data is skewed rather than faulty, set "
                "`outliers.p_values: empirical`."
            )
    if law.reference is not None and expected and expected * (len(law.reference) + 1) <= 1:
        yield (
            f"With {len(law.reference):,} training distances, no empirical p-value can fall below "
            f"alpha ({expected:g}). Raise alpha, or train on more rows."
        )
    if law.reference is not None and job.outliers.fdr:
        needed = scored / (job.outliers.fdr * (len(law.reference) + 1))
        if needed > max(outliers, 1):
            yield (
                f"Empirical p-values have a floor, so `fdr` flags no row here unless {needed:,.0f} "
                "or more lie beyond every training row. Use `alpha` or `top`."
            )
    if job.outliers.p_values == "exact" and model.settings["model.estimator"] != "sample":
        yield "The `exact` law assumes a sample covariance. For this estimator it is approximate."
