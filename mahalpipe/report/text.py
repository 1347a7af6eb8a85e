"""A run's result in a few lines of plain text, for a terminal or a log."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mahalpipe.errors import listed

Facts = Mapping[str, Any]  # a summary, or a part of one


def number(value: float | str | None) -> str:
    """`value` is as JSON has it: infinities are text, and NaN is None."""
    if value is None or isinstance(value, str):
        return value or "-"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:.2%}" if share >= 1e-3 or not share else f"{100 * share:.2g}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def rule_text(summary: Facts) -> str:
    [(kind, limit)] = summary["rule"].items()
    return f"{kind} {limit:,}"


def evaluation_text(evaluation: Facts) -> str:
    rows = {"holdout": "held-out", "input": "labelled input", "training": "training"}[
        evaluation["on"]
    ]
    flattered = " (optimistic: the model was fitted on such rows)" * evaluation["optimistic"]
    return (
        f"{percent(evaluation['accuracy'])}, {evaluation['correct']:,} of {evaluation['rows']:,} "
        f"{rows} rows, kappa {number(evaluation['kappa'])}{flattered}"
    )


def law_text(summary: Facts) -> str:
    laws = {
        "empirical": "From the training rows",
        "exact": "From the exact Gaussian law",
        "chi2": "From the chi-square law",
    }
    return f"{laws[summary['p_values']]}, because {summary['p_values_reason']}"


def clear_text(summary: Facts) -> str:
    clear = summary["clear_outliers"]
    text = f"{clear:,} stand{'s' * (clear == 1)} clear of the tail of ordinary rows"
    ranked = summary["p_values"] == "empirical" and summary["scored_own_rows"]
    if ranked and "alpha" in summary["rule"] and summary["outliers"] > clear:
        text += f"; the rest are its far end, about {summary['rule']['alpha'] * 100:g}% by design"
    return text


def left_out_text(left_out: Facts) -> str:
    parts = []
    if count := left_out["wild_rows"]:
        places = "; ".join(left_out["examples"][:3]) + "; ..." * (count > 3)
        parts.append(
            f"{counted(count, 'wild row')} in {listed(left_out['wild_features'], 4)} ({places})"
        )
    if codes := left_out["no_data"]:
        found = (
            f"{', '.join(f'{code:.10g}' for code in each)} in {name}"
            for name, each in codes.items()
        )
        parts.append(
            f"{counted(left_out['no_data_values'], 'value')} taken to mean no data "
            f"({listed(found, 4)})"
        )
    return " and ".join(parts)


def alert_text(alert: Facts) -> str:
    place = alert["partition"] or "the input"
    match alert["kind"]:
        case "bad_file":
            return f"A file was skipped: {alert['fault']}"
        case "silence":
            since = alert["since"][:16].replace("T", " ")
            return f"No new input since {since} UTC, which is longer than {alert['limit']}."
        case "event":
            return f"{event_text(alert)}."
        case "silent_group":
            finding = f"no rows in {place}"
        case "dead_sensor":
            finding = f"next to no readings of {listed(alert['features'])} in {place}"
        case "frozen_sensor":
            values = (f"{name} at {number(value)}" for name, value in alert["features"].items())
            finding = f"frozen throughout {place}: {listed(values)}"
        case _:
            finding = (
                f"{percent(alert['outlier_rate'])} of the rows in {place} are outliers, above the "
                f"limit of {percent(alert['limit'])}"
            )
            if features := alert.get("features"):
                finding += ": " + listed(f"{name} too {side}" for name, side in features.items())
            if "start" in alert:
                finding += f", {span_text(alert)}"
    owner = series_text(alert)
    return f"{owner}: {finding}." if owner else f"{finding[0].upper()}{finding[1:]}."


def series_text(facts: Facts) -> str:
    """Such as "pump 7"."""
    series = facts.get("series") or {}
    return ", ".join(
        f"{name} {'(null)' if value is None else value}" for name, value in series.items()
    )


def span_text(facts: Facts) -> str:
    day, _, clock = facts["end"].partition(" ")
    end = clock if clock and facts["start"].startswith(day) else facts["end"]
    return (
        f"at {facts['start']}"
        if facts["start"] == facts["end"]
        else f"from {facts['start']} to {end}"
    )


def event_text(event: Facts) -> str:
    reasons = listed(
        f"{each['feature']} too "
        f"{'high' if float(each['value']) > float(each['expected'] or 0) else 'low'} "
        f"({number(each['value'])}, expected {number(each['expected'])})"
        for each in telling_reasons(event["reasons"])
    )
    rows = counted(event["rows"], "flagged row")
    return f"{series_text(event) or 'An event'}, {span_text(event)}, {rows}: {reasons}"


def telling_reasons(reasons: Sequence[Facts]) -> Sequence[Facts]:
    """Those with at least a tenth of the first one's share."""
    shares = [float(reason["share"] or 0) for reason in reasons]
    return [each for each, share in zip(reasons, shares, strict=True) if share >= shares[0] / 10]


def model_facts(summary: Facts, rows: int) -> Iterator[tuple[str, str]]:
    features = summary["features"]
    yield "Features", f"{listed(features, 6)} (rank {summary['rank']})"
    origin = (
        "stated"
        if summary["estimator"] == "stated"
        else f"{summary['estimator']} fit of {counted(rows, 'row')}"
    )
    clusters = f", in {counted(summary['clusters'], 'cluster')}" if "clusters" in summary else ""
    yield "Model", f"{summary['model_id']}, {origin}{clusters}"
    if left_out := summary.get("left_out"):
        yield "Left out", left_out_text(left_out)
    if "wandering" in summary:
        yield "Wandering", listed(summary["wandering"]) or "no feature"
    if groups := summary.get("groups"):
        yield "Groups", f"{groups['total']:,} by {listed(groups['by'])}"
    if classes := summary.get("classes"):
        yield "Classes", f"{listed(classes, 6)} by {summary['method']}"
    if pca := summary.get("pca"):
        share = percent(sum(pca["explained_variance_ratio"]))
        yield "PCA", f"{counted(pca['components'], 'component')}, {share} of the variance"
    if evaluation := summary.get("evaluation"):
        yield "Accuracy", evaluation_text(evaluation)


def summary_facts(summary: Facts) -> Iterator[tuple[str, str]]:
    rows = summary["rows"]
    files = summary["files"]
    yield from model_facts(summary, rows["fitted"])
    if summary["outliers"] is not None:
        yield (
            "Scored",
            counted(rows["scored"], "row")
            + f", {rows['skipped']:,} skipped" * bool(rows["skipped"]),
        )
        expected = summary["expected_outlier_rate"]
        rate = percent(summary["outlier_rate"]) + (
            f"; {percent(expected)} expected" if expected else ""
        )
        yield "Outliers", f"{summary['outliers']:,} ({rate}) at {rule_text(summary)}"
        if "p_values_reason" in summary:
            yield "", clear_text(summary)
            yield "P-values", law_text(summary)
        if "events" in summary:
            largest = (f"; the largest: {event_text(each)}" for each in summary["leading_events"])
            yield "Events", f"{summary['events']:,}{next(largest, '')}"
    work = f"{files['read_for_fit']:,} read for the fit, {files['scored']:,} scored"
    idle = not (files["read_for_fit"] or files["scored"] or summary.get("partitions"))
    yield (
        "Files",
        f"{files['total']:,}: {'all up to date' if idle else work}, in {summary['seconds']:.1f} s",
    )
