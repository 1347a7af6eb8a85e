"""Pass 2: score each unit into a staged file, unless that is done already, and tally them all."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from mahalpipe.cache import Cache
from mahalpipe.cancellation import check_cancelled
from mahalpipe.encoding import digest
from mahalpipe.engine import Demand, Engine, budget, passes
from mahalpipe.job import Settings
from mahalpipe.job.schema import Output
from mahalpipe.model.fitted import FittedModel
from mahalpipe.output.arrangement import staged_name
from mahalpipe.output.folder import OutputFolder
from mahalpipe.output.inventory import is_whole
from mahalpipe.output.manifest import Entry
from mahalpipe.output.reconcile import Reconciled
from mahalpipe.scoring import columns
from mahalpipe.scoring.identity import marked_hashes
from mahalpipe.scoring.scorer import Scorer
from mahalpipe.scoring.tallier import Tallier
from mahalpipe.scoring.tally import Tally
from mahalpipe.scoring.writer import write_scores
from mahalpipe.sources.batches import Batch
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.units import FileUnit, scope_places, scope_versions
from mahalpipe.stats.hashing import RowHashes
from mahalpipe.storage import Stat, Store
from mahalpipe.version import NUMERICS


class Work(NamedTuple):
    """A unit to score, with the entry that its scores will have."""

    unit: FileUnit
    entry: Entry
    published: Entry | None  # the same scores, if the output holds them already

    @property
    def n_rows(self) -> int:
        return 0 if self.published else self.unit.n_rows


class Finished(NamedTuple):
    """A scored unit."""

    entry: Entry  # without a path while its file is only staged
    files_read: list[str]
    leaders: list[dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Outcome:
    """What the scoring pass gives."""

    units: list[Finished]
    tally: Tally

    def merge(self, later: "Outcome") -> "Outcome":
        return Outcome(self.units + later.units, self.tally.merge(later.tally))


@dataclass(frozen=True, eq=False)
class ScoringPlan:
    """A scoring pass that is ready to run."""

    output: Output
    dataset: Dataset[FileUnit]
    scorer: Scorer
    carried: pa.Schema
    schema: pa.Schema
    settings_key: str
    wanted: list[Entry]  # one per unit

    @classmethod
    def make(cls, job: Settings, model: FittedModel, dataset: Dataset[FileUnit]) -> "ScoringPlan":
        names = columns.carried_names(dataset.catalog, job.output, model.spec)
        carried = columns.carried_schema(dataset.catalog, names)
        scorer = Scorer.make(job, model, dataset, names)
        fields = [*carried, *columns.added_schema(scorer, job.output)]
        schema = pa.schema(fields, {"model_id": model.model_id})
        layout = (job.output.rows, [(field.name, str(field.type)) for field in fields])
        reading = (scorer.label, scorer.reader.fingerprint, job.input.csv)
        settings_key = digest(model.decision, layout, reading)
        slack = scorer.model.gaussians.slack if model.gaussians.constraints else None
        # A cutoff that spans the whole input ties each unit's scores to every other unit.
        spanning = [unit.key for unit in dataset.units if model.decision.spans_input]
        run_key = digest(NUMERICS, settings_key, model.model_id, slack, spanning)
        trained = scorer.membership.identities if scorer.membership else frozenset()
        versions = scope_versions(dataset.units)

        def entry_for(unit: FileUnit) -> Entry:
            fitted = [piece.identity in trained for piece in unit.pieces]
            whole_files = (p.source.file for p in unit.pieces if unit.partition and not p.first_row)
            return Entry(
                key=digest(run_key, unit.key, unit.partition, fitted),
                settings=settings_key,
                model_id=model.model_id,
                partition=unit.partition,
                scopes={scope: versions[scope] for scope in unit.scopes},
                files=[file.member for file in whole_files],
                places=scope_places([unit]),
            )

        wanted = list(map(entry_for, dataset.units))
        return cls(job.output, dataset, scorer, carried, schema, settings_key, wanted)

    @property
    def added_columns(self) -> int:
        return sum(max(kind.num_fields, 1) for kind in self.schema.types[len(self.carried) :])

    @property
    def demand(self) -> Demand:
        unit_bytes = budget.unit_bytes(self.dataset, self.scorer.reader, self.added_columns)
        return Demand(unit_bytes, self.scorer.shared_bytes)

    def tally_key(self, entry: Entry) -> str:
        return _tally_key(entry, self.output)

    def run(
        self, engine: Engine, folder: OutputFolder, due: Reconciled, force: bool, demand: Demand
    ) -> Outcome:
        keys = {entry.key for entry in due.due}
        work = [
            Work(unit, entry, due.published.get(entry.key))
            for unit, entry in zip(self.dataset.units, self.wanted, strict=True)
            if entry.key in keys
        ]
        # What a killed run has left must not take the room that this one needs.
        folder.tidy("staging", () if force else {f"{key}.parquet" for key in keys})
        if not work:
            return Outcome([], Tally.empty())
        scorer = self.scorer.with_cutoff(engine, self.dataset)
        scorer = replace(scorer, reader=passes.tuned(scorer.reader, engine, len(work)))
        n_rows = sum(each.unit.n_rows for each in work)
        tallier = Tallier.make(scorer, self.carried, n_rows)
        tallies = folder.cache("tallies", trusted=not force)
        hashes = folder.cache("rows") if self.output.rescore == "new" else None
        task = _ScoreUnit(
            tallier,
            self.output,
            self.carried,
            self.schema,
            folder.store,
            folder.path,
            tallies,
            hashes,
        )
        return engine.map_reduce("Scoring", work, task, Outcome.merge, demand)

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


@dataclass(frozen=True, eq=False)
class _Record:
    """What is cached of a scored unit. Written after its file, it marks the unit as finished."""

    tally: Tally
    stat: Stat | None  # of the staged file; None if there were no rows to write


def _tally_key(entry: Entry, output: Output) -> str:
    """Only under `rescore: new` does a unit leave hashes of its rows."""
    return digest(entry.key, output.rescore == "new")


@dataclass(frozen=True, eq=False, repr=False)
class _ScoreUnit:
    """Scores a unit into a staged file, unless that is done already."""

    tallier: Tallier
    output: Output
    carried: pa.Schema
    schema: pa.Schema
    store: Store
    folder: str
    tallies: Cache
    hashes: Cache | None  # for the rows of each file, where scores are history

    def __call__(self, work: Work) -> Outcome:
        path = f"{self.folder}/{staged_name(work.entry.key)}"
        key = _tally_key(work.entry, self.output)
        record = self.tallies.get(_Record, key)
        published = work.published if record else None
        files_read = []
        if record is None or not (published or self._is_staged(path, record.stat)):
            tally, written = self._score(work, path)
            record = _Record(tally, self.store.stat(path) if written else None)
            self.tallies.put(key, record)
            files_read = [piece.name for piece in work.unit.pieces]
        entry = replace(
            _counted(work.entry, record.tally), size=record.stat.size if record.stat else 0
        )
        if published and (published.path or not files_read):
            entry = replace(entry, size=published.size, path=published.path)
        leaders = [] if published else record.tally.leaders[:3]
        return Outcome([Finished(entry, files_read, leaders)], record.tally)

    def _is_staged(self, path: str, stat: Stat | None) -> bool:
        """An earlier run may have lost power before the file reached the disk."""
        return stat is None or (stat == self.store.stat(path) and is_whole(self.store, path))

    def _score(self, work: Work, path: str) -> tuple[Tally, bool]:
        scorer = self.tallier.scorer
        tally = Tally.empty()
        hashes = []

        def result(batch: Batch) -> pa.RecordBatch:
            nonlocal tally
            check_cancelled()
            verdict = scorer.judge(batch)
            tally = self.tallier.add(tally, batch, verdict)
            if self.hashes:
                written = verdict.noteworthy if self.output.rows == "outliers" else slice(None)
                hashes.append(marked_hashes(batch, verdict, self.carried)[written])
            return columns.result_batch(scorer, batch, verdict, self.carried, self.output)

        def metadata() -> dict[str, str]:
            return _counted(work.entry, tally).footer_metadata()

        results = map(result, scorer.reader.batches(work.unit))
        # As history, even a unit with no rows to write leaves a file, to say that it was scored.
        written = write_scores(
            self.store,
            path,
            self.schema,
            results,
            len(self.carried),
            metadata,
            even_if_empty=bool(self.hashes),
        )
        if self.hashes:
            self.hashes.put(work.entry.key, RowHashes.of(hashes))
        return tally, written


def _counted(entry: Entry, tally: Tally) -> Entry:
    rows, scored, outliers = (
        int(c.counts.sum()) for c in (tally.notes, tally.scored, tally.outliers)
    )
    return replace(entry, rows=rows, scored=scored, outliers=outliers)
