"""The last stage: the model, the summary, the report and the scores go out in one commit."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import cast

from mahalpipe.encoding import digest, indented, plain
from mahalpipe.errors import InputChangedError, JobError, listed
from mahalpipe.formats.files.footers import OR_SKIP
from mahalpipe.formats.files.listing import OF_TABLE
from mahalpipe.model.document import model_files
from mahalpipe.model.fitted import FittedModel
from mahalpipe.output import alerts, history
from mahalpipe.output.arrangement import SUPERSEDED, Arrangement, arrange
from mahalpipe.output.folder import JOURNAL, MANIFEST, STAGING, OutputFolder
from mahalpipe.output.manifest import Entry, Manifest
from mahalpipe.pipeline import findings
from mahalpipe.pipeline.plan import Due, RunPlan
from mahalpipe.report import summary as summaries
from mahalpipe.report.summary import RunSummary
from mahalpipe.scoring.chain import LINKS, link_files, stored_events
from mahalpipe.scoring.events import EVENTS, latest, write_events
from mahalpipe.scoring.units import Outcome
from mahalpipe.sources.clock import Clock
from mahalpipe.sources.dataset import file_names
lazy from mahalpipe.report import page


@dataclass(frozen=True, repr=False)
class Staged:
    """Scores that wait in the output's staging folder."""

    due: Due
    outcome: Outcome | None  # None if the output has them all already


def publish_run(
    plan: RunPlan, model: FittedModel, staged: Staged | None, folder: OutputFolder
) -> RunSummary:
    if staged and staged.due.scoring.scorer.model.model_id != model.model_id:
        raise JobError("The staged scores are another model's. Publish the model that gave them.")
    if summary := _committed_already(plan, model, staged, folder):
        return summary
    if staged and staged.outcome:
        summary = _commit_scores(plan, model, staged.due, staged.outcome, folder)
    elif summary := _last_summary(plan, model, staged, folder):
        summary = summary | {"partitions": [], "alerts": []}
        raised = _add_silence(summary, plan, folder)
        summary = _finished(summary, plan, model, folder)
        if raised:
            files = {"summary.json": _json(summary)} | alerts.files_raising(folder, raised)
            folder.commit(plan.contents.manifest, files, [], [])
        else:
            folder.store.write(folder.at("summary.json"), _json(summary))
    else:
        summary = _commit_model(plan, model, folder)
    with suppress(OSError):  # the result stands, and the next run tidies again
        _tidy(plan, model, staged, folder)
    return summary


def _committed_already(
    plan: RunPlan, model: FittedModel, staged: Staged | None, folder: OutputFolder
) -> RunSummary | None:
    """The summary, if an earlier attempt at this stage got as far as its journal."""
    if folder.stats(MANIFEST, JOURNAL) == [plan.contents.version, None]:
        return None
    folder.finish_commit()
    manifest = folder.contents().manifest
    result_key = staged.due.result_key if staged else None
    if (manifest.model_id, manifest.result_key) != (model.model_id, result_key):
        raise InputChangedError(
            f"Another run has changed {folder.path} since the plan. Plan again."
        )
    return cast(RunSummary | None, folder.summary())


def _last_summary(
    plan: RunPlan, model: FittedModel, staged: Staged | None, folder: OutputFolder
) -> RunSummary | None:
    """The summary in the output, if this run has nothing to add to it."""
    if staged is None:
        stored = folder.store.read(folder.at("model.json"))
        if model is not plan.model or plan.skipped or stored != model_files(model)["model.json"]:
            return None
    return cast(RunSummary | None, folder.summary())


def _commit_model(plan: RunPlan, model: FittedModel, folder: OutputFolder) -> RunSummary:
    manifest = plan.contents.manifest
    summary = summaries.describe_fit(plan.job.name, model)
    if any(entry.model_id != model.model_id for entry in manifest.entries):
        summary["warnings"].append("scores/ is from an earlier model until `score` is run.")
    summary["alerts"] = raised = _bad_file_alerts(plan)
    summary = _finished(summary, plan, model, folder)
    files = model_files(model) | {"summary.json": _json(summary)}
    names = [*files, *(name for name in manifest.files if name in ("report.html", EVENTS))]
    following = Manifest(manifest.entries, names, plan.fit_key_of(model), model.model_id)
    files |= alerts.files_raising(folder, raised)
    folder.commit(following, files, [], [name for name in manifest.files if name not in names])
    return summary


def _commit_scores(
    plan: RunPlan, model: FittedModel, due: Due, outcome: Outcome, folder: OutputFolder
) -> RunSummary:
    job = plan.job
    summary = summaries.describe_fit(job.name, model)
    entries, moves, deletions = _arrange(plan, due, outcome, summary["warnings"], folder)
    summary["warnings"] += due.scoring.dataset.warnings + due.reconciled.warnings
    summary = summaries.with_scores(summary, job, due.scoring, entries, outcome.tally)
    fresh = [unit for unit in outcome.units if unit.entry.key not in due.reconciled.published]
    summary = summaries.with_new_work(summary, fresh, entries)
    files_scored = len({name for unit in outcome.units for name in unit.files_read})
    summary["alerts"] = _untold(findings.alerts_on(plan, due, fresh), folder) + _bad_file_alerts(
        plan
    )
    raised = _add_silence(summary, plan, folder)
    names = []
    if clock := due.scoring.scorer.reader.clock:
        targets = {target for _, target in moves}
        if old := [
            e for e in plan.contents.manifest.entries if f"{SUPERSEDED}/{e.path}" in targets
        ]:
            name = f"_events-{digest(old)}.parquet"  # readers of the folder pass over such names
            _stage_events(old, clock, folder, name)
            moves.append((f"{STAGING}/{name}", f"{SUPERSEDED}/{name}"))
        summary |= _stage_events(entries, clock, folder, EVENTS)
        moves.append((f"{STAGING}/{EVENTS}", EVENTS))
        names.append(EVENTS)
        written = link_files(unit.entry for unit in fresh)
        folder.store.flush(folder.at(f"_state/{LINKS}/{name}") for name in (*written, ""))
    summary = _finished(summary, plan, model, folder, files_scored)
    files = model_files(model) | _report(plan, model, summary, outcome, entries)
    summary["seconds"] = round(time.time() - plan.started, 3)
    files["summary.json"] = _json(summary)
    names += files
    deletions += [name for name in plan.contents.manifest.files if name not in names]
    following = Manifest(entries, names, plan.fit_key_of(model), model.model_id, due.result_key)
    folder.commit(following, files | alerts.files_raising(folder, raised), moves, deletions)
    return summary


def _untold(found: list[alerts.Alert], folder: OutputFolder) -> list[alerts.Alert]:
    """Without what has been accepted, or an event that its partition has already told of."""
    if not found:
        return []
    told = [each for each in alerts.recorded(folder) if each["kind"] == "event"]
    ids = {alert["id"] for alert in (*told, *alerts.accepted(folder))}
    return [alert for alert in found if alert["id"] not in ids]


def _stage_events(
    entries: list[Entry], clock: Clock, folder: OutputFolder, name: str
) -> RunSummary:
    links = folder.cache(LINKS)
    with folder.store.writing(folder.at(f"{STAGING}/{name}")) as draft:
        count, leading = write_events(draft, latest(lambda: stored_events(entries, links)), clock)
    return {"events": count, "leading_events": leading}


def _add_silence(summary: RunSummary, plan: RunPlan, folder: OutputFolder) -> list[alerts.Alert]:
    """Gives all the alerts that the summary then has."""
    if plan.job.alerts and plan.job.alerts.silence and plan.input:
        since = findings.last_input(plan, (folder.summary() or {}).get("last_input"))
        summary["last_input"] = since
        summary["alerts"] += findings.silence_alerts(plan, since)
    return summary["alerts"]


def _arrange(
    plan: RunPlan, due: Due, outcome: Outcome, warnings: list[str], folder: OutputFolder
) -> Arrangement:
    reconciled = due.reconciled
    existing = plan.contents.manifest.entries
    finished = [unit.entry for unit in outcome.units]
    renumber = plan.job.output.rescore != "new"
    if renumber:
        found = history.Fates([], _of_skipped_files(plan, finished))
    else:
        current = {scope for entry in due.scoring.wanted for scope in entry.scopes}
        gone = [entry for entry in reconciled.history if current.isdisjoint(entry.scopes)]
        expired = [entry for entry in gone if not entry.partition]
        fresh = [entry for entry in finished if entry.key not in reconciled.published]
        hashes = folder.cache("rows")
        found = history.fates(
            reconciled.replaced,
            expired if fresh else [],
            finished if reconciled.replaced else fresh,
            hashes,
        )
        of_table = [e for e in gone if e.partition and e.files and e.files[0].startswith(OF_TABLE)]
        if of_table and fresh:
            hashed = set(folder.store.names(hashes.folder))
            just_gone = [entry for entry in of_table if entry.path and entry.key in hashed]
            found.precious.extend(history.relocated(just_gone, fresh, hashes))
    if found.precious:
        scopes = (name for entry in found.precious for name in entry.scopes or [str(entry.path)])
        names = {name.removeprefix(OF_TABLE) for name in scopes}
        warnings.append(
            f"The earlier scores of {listed(sorted(names), 3)} were moved to {SUPERSEDED}/: the "
            "new ones are not shown to have all their rows and outliers in the same place."
        )
    leaving = {entry.path for entry in (*found.repeated, *found.precious)}
    staying = [entry for entry in reconciled.history if entry.path not in leaving]
    if not any(entry.size for entry in (*finished, *staying)):
        finished.append(due.scoring.stage_empty_file(folder))
    return arrange(finished, staying, existing, renumber, found.precious)


def _of_skipped_files(plan: RunPlan, finished: list[Entry]) -> list[Entry]:
    """The published scores of files that could not be read this time."""
    members = {file.member if file.partition else file.scope for file in plan.skipped}
    hit = [
        e for e in plan.contents.manifest.entries if not members.isdisjoint([*e.files, *e.scopes])
    ]
    scopes = {scope for entry in hit for scope in entry.scopes}
    wanted = {entry.key for entry in finished}
    return [
        entry
        for entry in plan.contents.manifest.entries
        if entry.path in plan.contents.present
        and entry.scopes.keys() & scopes
        and entry.key not in wanted
    ]


def _bad_file_alerts(plan: RunPlan) -> list[alerts.Alert]:
    return [
        alerts.new_alert(
            "bad_file",
            (file.path, file.stat),
            file.partition,
            file=file.path,
            fault=fault.replace(OR_SKIP, ""),
        )
        for file, fault in plan.skipped.items()
    ]


def _finished(
    summary: RunSummary,
    plan: RunPlan,
    model: FittedModel,
    folder: OutputFolder,
    files_scored: int = 0,
) -> RunSummary:
    """With what is true of this run rather than of the output."""
    dataset = plan.input or (plan.fit and plan.fit.rows.dataset)
    due = {alert["id"]: alert for alert in (*alerts.undelivered(folder), *summary["alerts"])}
    files = {
        "total": len(file_names(dataset.units)) if dataset else 0,
        "read_for_fit": 0 if model is plan.model else model.provenance.files_read,
        "scored": files_scored,
    }
    this_run = {
        "files": files,
        "warnings": list(dict.fromkeys(summary["warnings"])),
        "alerts": list(due.values()),
        "output": plan.job.output.path,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(time.time() - plan.started, 3),
    }
    snapshots = {"snapshots": dataset.snapshots} if dataset and dataset.snapshots else {}
    return plain({**summary, **this_run, **snapshots})


def _report(
    plan: RunPlan, model: FittedModel, summary: RunSummary, outcome: Outcome, entries: list[Entry]
) -> dict[str, bytes]:
    if not plan.job.output.report:
        return {}
    try:
        partitions = list(summaries.by_partition(entries).values())
        return {"report.html": page.render(plan.job, model, summary, outcome.tally, partitions)}
    except Exception as error:  # whatever went wrong, the scores are worth more
        summary["warnings"].append(
            f"The report could not be drawn ({type(error).__name__}: {error})."
        )
        return {}


def _tidy(plan: RunPlan, model: FittedModel, staged: Staged | None, folder: OutputFolder) -> None:
    """Drops what no later run can use."""
    kept: dict[str, Collection[str]] = {}
    if staged:
        reconciled = staged.due.reconciled
        kept["staging"] = ()
        current = {scope for entry in staged.due.scoring.wanted for scope in entry.scopes}
        entries = (*reconciled.due, *reconciled.history)
        if not plan.skipped:  # a skipped file may yet prove to repeat the rows of those that left
            kept["rows"] = {entry.key for entry in entries if entry.scopes.keys() <= current}
        if staged.outcome:
            kept["tallies"] = set(staged.outcome.tally_keys)
            kept[LINKS] = link_files(
                [*(u.entry for u in staged.outcome.units), *reconciled.history]
            )
        if plan.fit or plan.job.model.path:
            kept["csv"] = plan.copies
    if plan.fit and model is not plan.model:
        kept["baseline"] = {plan.fit.rows.key}
    if plan.fit and model.provenance.files_read:
        kept["moments"] = model.provenance.cache_keys
    folder.store.each(lambda name: folder.tidy(name, kept[name]), kept)


def _json(summary: RunSummary) -> bytes:
    return indented(summary, 2).encode(errors="replace") + b"\n"
