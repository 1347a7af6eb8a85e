"""Pass 2: score each unit into a staged file, unless that is done already, and tally them all."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from mahalpipe.cache import Cache
from mahalpipe.encoding import digest, field_values
from mahalpipe.engine import Engine, check_cancelled, passes
from mahalpipe.job import Settings
from mahalpipe.job.schema import Output
from mahalpipe.model.fitted import FittedModel
from mahalpipe.output.arrangement import staged_name
from mahalpipe.output.folder import OutputFolder
from mahalpipe.output.manifest import Entry
from mahalpipe.output.reconcile import Reconciled
from mahalpipe.scoring import columns
from mahalpipe.scoring.scorer import Scorer
from mahalpipe.scoring.tallier import Tallier
from mahalpipe.scoring.tally import Tally
from mahalpipe.scoring.writer import write_scores
from mahalpipe.sources.batches import Batch
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.units import FileUnit, scope_places, scope_versions
from mahalpipe.storage import Store
from mahalpipe.version import NUMERICS


class Work(NamedTuple):
    unit: FileUnit
    entry: Entry
    published: Entry | None  # the same scores, if the output holds them already

    @property
    def n_rows(self) -> int:
        return 0 if self.published else self.unit.n_rows


class Finished(NamedTuple):
    entry: Entry  # without a path while its file is only staged
    files_read: list[str]
    leaders: list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Outcome:
    units: list[Finished]
    tally: Tally

    def merge(self, later: "Outcome") -> "Outcome":
        return Outcome(self.units + later.units, self.tally.merge(later.tally))


@dataclass(frozen=True, eq=False)
class ScoringPlan:
    job: Settings
    dataset: Dataset[FileUnit]
    scorer: Scorer
    carried: pa.Schema
    schema: pa.Schema
    settings_key: str
    wanted: list[Entry]  # one per unit

    @classmethod
    def make(
        cls, job: Settings, model: FittedModel, dataset: Dataset[FileUnit], trained: dict[str, str]
    ) -> "ScoringPlan":
        names = columns.carried_names(dataset.catalog, job)
        carried = columns.carried_schema(dataset.catalog, names)
        scorer = Scorer.make(job, model, dataset, names, trained)
        fields = [*carried, *columns.added_schema(scorer, job.output)]
        schema = pa.schema(fields, {"model_id": model.model_id})

        judging = (scorer.rule, job.outliers.p_values, scorer.missing, scorer.reject, scorer.label)
        layout = (job.output.rows, [(field.name, str(field.type)) for field in fields])
        settings_key = digest(
            judging, layout, scorer.reader.fingerprint, job.input.model_dump(include={"csv"})
        )
        slack = scorer.model.gaussians.slack if model.gaussians.constraints else None
        # A cutoff that spans the whole input ties each unit's scores to every other unit.
        spanning = [unit.key for unit in dataset.units if scorer.rule.kind in ("top", "fdr")]
        run_key = digest(NUMERICS, settings_key, model.model_id, slack, spanning)

        versions, origin, wanted = scope_versions(dataset.units), digest(job.input.path), []
        for unit in dataset.units:
            fitted = [trained.get(piece.identity) for piece in unit.pieces if scorer.membership]
            key = digest(run_key, unit.key, unit.partition, fitted if any(fitted) else None)
            scopes = {scope: versions[scope] for scope in unit.scopes}
            files = [
                p.source.file.member for p in unit.pieces if unit.partition and not p.first_row
            ]
            places = scope_places([unit])
            entry = Entry(key, settings_key, model.model_id, unit.partition, scopes)
            wanted.append(replace(entry, files=files, origin=origin, places=places))
        return cls(job, dataset, scorer, carried, schema, settings_key, wanted)

    @property
    def added_columns(self) -> int:
        return sum(max(kind.num_fields, 1) for kind in self.schema.types[len(self.carried) :])

    def run(self, engine: Engine, folder: OutputFolder, due: Reconciled, force: bool) -> Outcome:
        keys = {entry.key for entry in due.due}
        work = [
            Work(unit, entry, due.published.get(entry.key))
            for unit, entry in zip(self.dataset.units, self.wanted, strict=True)
            if entry.key in keys
        ]
        if not work:
            return Outcome([], Tally.empty())
        scorer = self.scorer.with_cutoff(engine, self.dataset)
        scorer = replace(scorer, reader=passes.tuned(scorer.reader, engine, len(work)))
        n_rows = sum(each.unit.n_rows for each in work)
        tallier = Tallier.make(scorer, self.carried, n_rows, self.job.output.rescore == "new")
        tallies = folder.cache("tallies", trusted=not force)
        task = _ScoreUnit(
            tallier, self.job.output, self.carried, self.schema, folder.store, folder.path, tallies
        )
        unit_bytes = passes.unit_bytes(self.dataset, scorer.reader, self.added_columns)
        return engine.map_reduce(
            "Scoring", work, task, passes.merge, unit_bytes, scorer.shared_bytes
        )

    def stage_empty_file(self, folder: OutputFolder) -> Entry:
        """So that readers of a result with no rows still find its columns."""
        model_id = self.scorer.model.model_id
        entry = Entry(digest(self.settings_key, model_id), self.settings_key, model_id, "", {})
        path = folder.at(staged_name(entry.key))
        write_scores(
            folder.store, path, self.schema, [], 0, entry.footer_metadata, even_if_empty=True
        )
        stat = folder.store.stat(path)
        return replace(entry, size=stat.size if stat else 0)


@dataclass(frozen=True, eq=False, repr=False)
class _ScoreUnit:
    tallier: Tallier
    output: Output
    carried: pa.Schema
    schema: pa.Schema
    store: Store
    folder: str
    tallies: Cache

    def __call__(self, work: Work) -> Outcome:
        """A unit's record is written after its file, so it also marks the unit as finished."""
        entry, path = work.entry, f"{self.folder}/{staged_name(work.entry.key)}"
        record, files_read = self.tallies.get(entry.key), []
        published = work.published if record else None
        if record and (
            published
            or record["stat"] is None
            or record["stat"] == [*(self.store.stat(path) or ())]
        ):
            tally = Tally.from_stored(record["tally"])
        else:
            tally, written = self._score(work, path)
            record = {
                "tally": field_values(tally),
                "stat": self.store.stat(path) if written else None,
            }
            self.tallies.put(entry.key, record)
            files_read = [piece.name for piece in work.unit.pieces]
        size = published.size if published else (record["stat"] or [0])[0]
        entry = replace(
            _counted(entry, tally), size=size, path=published.path if published else None
        )
        return Outcome([Finished(entry, files_read, [] if published else tally.leaders[:3])], tally)

    def _score(self, work: Work, path: str) -> tuple[Tally, bool]:
        scorer, tally = self.tallier.scorer, Tally.empty()

        def result(batch: Batch) -> pa.RecordBatch:
            nonlocal tally
            check_cancelled()
            verdict = scorer.judge(batch)
            tally = self.tallier.add(tally, batch, verdict)
            return columns.result_batch(scorer, batch, verdict, self.carried, self.output)

        def metadata() -> dict[str, str]:
            return _counted(work.entry, tally).footer_metadata()

        results = map(result, scorer.reader.batches(work.unit))
        written = write_scores(self.store, path, self.schema, results, len(self.carried), metadata)
        return tally, written


def _counted(entry: Entry, tally: Tally) -> Entry:
    rows, scored, outliers = (
        int(c.counts.sum()) for c in (tally.notes, tally.scored, tally.outliers)
    )
    return replace(entry, rows=rows, scored=scored, outliers=outliers, checksum=tally.checksum)
