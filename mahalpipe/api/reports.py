"""The report of a run, for a model and a table in hand."""

import html
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from mahalpipe.api.in_memory import are_fitted_rows, over_verdicts, recognising
from mahalpipe.encoding import plain
from mahalpipe.engine import Engine
from mahalpipe.engine.passes import Parts
from mahalpipe.job import Settings
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.verdicts import Verdict
from mahalpipe.output.manifest import Entry
from mahalpipe.report import summary as summaries
from mahalpipe.report.summary import RunSummary
from mahalpipe.scoring import columns
from mahalpipe.scoring.events import Events
from mahalpipe.scoring.scorer import Scorer
from mahalpipe.scoring.staging import ScoringPlan
from mahalpipe.scoring.tallier import Tallier
from mahalpipe.scoring.tally import Tally
from mahalpipe.sources.batches import Batch
from mahalpipe.sources.dataset import Dataset
lazy from mahalpipe.report import page

_LEADING_EVENTS = 20


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """A page of findings, and the summary that it was drawn from."""

    html: str
    summary: RunSummary

    def __repr__(self) -> str:
        n_rows = self.summary["rows"]["scored"]
        return f"<Report: {self.summary['outliers']:,} outliers in {n_rows:,} rows>"

    def _repr_html_(self) -> str:
        """In a frame, so that its styles and the notebook's stay apart."""
        return (
            f'<iframe sandbox title="mahalpipe report" srcdoc="{html.escape(self.html)}" '
            'style="width:100%;height:720px;border:0"></iframe>'
        )


@dataclass(frozen=True, eq=False)
class _Findings:
    """The tally of some batches, and the totals of each."""

    tally: Tally
    entries: Parts[Entry]

    def merge(self, later: _Findings) -> _Findings:
        return _Findings(self.tally.merge(later.tally), self.entries.merge(later.entries))


def report_on(job: Settings, model: FittedModel, dataset: Dataset[Any], engine: Engine) -> Report:
    stated = _settings(job, model)
    if are_fitted_rows(model, dataset, engine):  # then it is the job that fits and scores them
        job = job.model_copy(update={"model": job.model.model_copy(update={"path": None})})
    model = recognising(model, dataset, engine)
    catalog = dataset.catalog
    kept = catalog.all_names if job.output.keep == "all" else job.output.keep
    names = [name for name in catalog.all_names if name in kept]
    names = [name for name in names if name not in catalog.partition_columns]
    carried = columns.carried_schema(catalog, names)
    scorer = Scorer.make(job, model, dataset, names).with_cutoff(engine, dataset)
    tallier = Tallier.make(scorer, carried, job.output, dataset.n_rows)
    found, events = over_verdicts(scorer, dataset, engine, partial(_findings, tallier))
    tally = found.tally if found else Tally.empty()
    entries = found.entries.items if found else ()

    summary = summaries.describe_fit(f"Model {model.model_id}", model)
    summary["warnings"] += dataset.warnings
    scoring = ScoringPlan(job.output, dataset, scorer, carried, carried, "", [], None)
    summary = summaries.with_scores(summary, job, scoring, entries, tally)
    if events:
        summary |= _event_facts(events)
    summary["finished"] = datetime.now(UTC).isoformat(timespec="seconds")
    facts = plain(summary)
    partitions = list(summaries.by_partition(entries).values())
    return Report(page.render(job, model, facts, tally, partitions, stated).decode(), facts)


def _findings(tallier: Tallier, batch: Batch, verdict: Verdict) -> _Findings:
    entry = Entry(
        "",
        "",
        tallier.scorer.model.model_id,
        batch.unit.partition,
        {},
        rows=len(batch),
        scored=int(verdict.scores.scored.sum()),
        outliers=int(verdict.is_outlier.sum()),
    )
    return _Findings(tallier.add(Tally.empty(), batch, verdict), Parts((entry,)))


def _event_facts(events: Events) -> RunSummary:
    largest = sorted(events.described(), key=lambda each: (-each["rows"], -each["mahalanobis"]))
    return {"events": len(largest), "leading_events": largest[:_LEADING_EVENTS]}


def _settings(job: Settings, model: FittedModel) -> dict[str, Any]:
    """Those of the fit and of this call, laid out as in a job."""
    decision = model.decision
    settings: dict[str, Any] = {"features": model.feature_entries}
    flat = model.spec.by_setting() | {
        "train.where": model.provenance.where,
        "train.null_values": model.spec.null_values,
        "null_values": None,
        "model.mean": None,  # of which the model keeps only a hash
        f"outliers.{decision.rule}": decision.limit,
        "outliers.p_values": decision.p_values,
        "outliers.missing": decision.missing,
        "classify.reject": decision.reject,
        "input": job.input.model_dump(mode="json", exclude_unset=True),
    }
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        if value:
            (settings.setdefault(section, {}) if section else settings)[name] = value
    return plain(settings)
