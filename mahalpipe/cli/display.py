"""What the commands print."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mahalpipe.errors import listed
from mahalpipe.report import text
from mahalpipe.report.text import number, percent

Result = Mapping[str, Any]
_TABLE_ROWS = 12


def say(message: str, stream: Any = None) -> None:
    """Names from the data must not reach a terminal as control codes."""
    stream = stream or sys.stdout
    safe = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], message)
    encoding = stream.encoding or "utf-8"
    print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def warn(message: str) -> None:
    say(message, sys.stderr)


def _facts(facts: Iterable[tuple[str, str]]) -> Iterator[str]:
    return (f"{name:<10}{value}" for name, value in facts)


def _table(
    header: Sequence[str], rows: Sequence[Sequence[str]], limit: int = _TABLE_ROWS
) -> Iterator[str]:
    def width(cell: str) -> int:
        return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in cell)

    shown = [header, *rows[:limit]]
    widths = [max(map(width, column)) for column in zip(*shown, strict=True)]
    yield ""
    for first, *rest in shown:
        cells = (
            " " * (size - width(cell)) + cell for size, cell in zip(widths[1:], rest, strict=True)
        )
        yield "  ".join([first + " " * (widths[0] - width(first)), *cells])
    if len(rows) > limit:
        yield f"and {len(rows) - limit:,} more; --json has them all"


def summary_lines(summary: Result) -> Iterator[str]:
    output = summary["output"]
    if "://" not in output:
        output = min(output, os.path.relpath(output), key=len)
    yield from _facts([*text.summary_facts(summary), ("Output", output)])
    if evaluation := summary.get("evaluation"):
        rows = [
            [name, f"{each['rows']:,}", percent(each["precision"]), percent(each["recall"])]
            for name, each in evaluation["classes"].items()
        ]
        yield from _table(["class", "rows", "precision", "recall"], rows)


def notices(summary: Result, quiet: bool) -> Iterator[str]:
    yield from (f"Warning: {warning}" for warning in summary["warnings"] if not quiet)
    yield from (f"Alert: {text.alert_text(alert)}" for alert in summary["alerts"][-_TABLE_ROWS:])
    if len(summary["alerts"]) > _TABLE_ROWS:
        yield f"Alert: {len(summary['alerts']) - _TABLE_ROWS:,} more: see `mahalpipe alerts`."


def alert_lines(alerts: Sequence[Result]) -> Iterator[str]:
    for alert in alerts:
        raised = alert["raised"][:16].replace("T", " ")
        yield (
            f"{alert['id']}  {raised} UTC  {text.alert_text(alert)}"
            + " Accepted." * alert["accepted"]
        )
    if not alerts:
        yield "No alerts."


def check_lines(found: Result) -> Iterator[str]:
    current = found["up_to_date"]
    rows = "not known until the CSV is read" if found["rows"] is None else f"{found['rows']:,}"
    yield f"{found['name']} is valid."
    yield from _facts(
        [
            (
                "Files",
                f"{found['files']:,} in {text.counted(max(found['partitions'], 1), 'partition')}",
            ),
            ("Rows", rows),
            ("Features", f"{len(found['features']):,}: {listed(found['features'])}"),
            (
                "Passes",
                ", ".join(found["passes"]) + ", in a run from nothing" * any(current.values()),
            ),
            ("Memory", f"about {found['projected_memory_bytes'] / 1e6:,.0f} MB at the peak"),
            ("Model", "up to date" if current["model"] else "to be fitted"),
            (
                "Scores",
                "up to date"
                if current["scores"]
                else f"{text.counted(found['files_to_score'], 'file')} to score",
            ),
        ]
    )
    if found["commit_pending"]:
        yield "A commit is pending: a run is making it, or the next run will finish it."
    yield from (f"Warning: {warning}" for warning in found["warnings"])


def model_lines(model: Result) -> Iterator[str]:
    yield from _facts(text.model_facts(model, model["rows"]))
    if first := model["training"].get("first_partition"):
        yield from _facts([("Trained", f"{first} to {model['training']['last_partition']}")])
    columns = zip(model["features"], model["mean"], model["sd"], strict=True)
    rows = [[name, number(mean), number(sd)] for name, mean, sd in columns]
    yield from _table(["feature", "mean", "sd"], rows, 40)
    yield from (f"Warning: {warning}" for warning in model["warnings"])


def comparison_lines(found: Result) -> Iterator[str]:
    t_squared, p_value = (number(found["hotelling"][key]) for key in ("t_squared", "p_value"))
    yield f"Mahalanobis distance between the means  {number(found['mahalanobis'])}"
    yield f"Hotelling's T-squared                   {t_squared}, p = {p_value}"
    spread = found["spread"]
    yield (
        f"Box's M, for a change of spread         {number(spread['box_m'])}, p = "
        f"{number(spread['p_value'])}; most in {spread['feature']}"
    )
    yield f"Bhattacharyya distance                  {number(found['bhattacharyya'])}"
    rows = [
        [
            each["feature"],
            *(
                number(each[key])
                for key in ("first_mean", "second_mean", "shift", "share", "sd_ratio")
            ),
        ]
        for each in found["features"]
    ]
    yield from _table(
        ["feature", "first mean", "second mean", "shift in sd", "share", "sd ratio"], rows
    )
    if rows := [
        [
            each["group"],
            number(each["mahalanobis"]),
            number(each["p_value"]),
            each["features"][0],
            number(each["spread"]["p_value"]),
        ]
        for each in found["groups"]
    ]:
        yield from _table(["group", "distance", "p", "moved most", "p of spread"], rows)
