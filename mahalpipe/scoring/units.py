"""Scoring one unit into a staged file, unless that is done already."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Any, NamedTuple

import pyarrow as pa

from mahalpipe.cache import Cache
from mahalpipe.cancellation import check_cancelled
from mahalpipe.encoding import digest
from mahalpipe.engine import passes
from mahalpipe.job.schema import Output
from mahalpipe.model.verdicts import Verdict
from mahalpipe.output.arrangement import staged_name
from mahalpipe.output.inventory import is_whole
from mahalpipe.output.manifest import Entry
from mahalpipe.scoring import columns
from mahalpipe.scoring.identity import marked_hashes
from mahalpipe.scoring.tallier import Tallier
from mahalpipe.scoring.tally import Tally
from mahalpipe.scoring.watch import Watch
from mahalpipe.scoring.writer import write_scores
from mahalpipe.sources.batches import Batch
from mahalpipe.sources.units import FileUnit
from mahalpipe.stats.hashing import RowHashes
from mahalpipe.storage import Stat, Store

LEADERS_OF_A_UNIT = 3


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
    watch: Watch | None = None  # of new scores, if the job has alerts


@dataclass(frozen=True, eq=False)
class Outcome:
    """What the scoring pass gives."""

    units: list[Finished]
    tally: Tally
    tally_keys: list[str] = field(default_factory=list)  # of the cached records that it rests on

    def merge(self, later: Outcome) -> Outcome:
        return Outcome(
            self.units + later.units,
            self.tally.merge(later.tally),
            self.tally_keys + later.tally_keys,
        )


@dataclass(frozen=True, eq=False)
class Record:
    """What is cached of a scored unit. Written after its file, it marks the unit as finished."""

    tally: Tally
    stat: Stat | None  # of the staged file; None if there were no rows to write
    watch: Watch | None = None


def tally_key(entry: Entry, output: Output) -> str:
    """Only under `rescore: new` does a unit leave hashes of its rows."""
    return digest(entry.key, output.rescore == "new")


@dataclass(frozen=True, eq=False, repr=False)
class UnitScorer:
    """Scores a unit into a staged file, unless that is done already."""

    tallier: Tallier
    output: Output
    carried: pa.Schema
    schema: pa.Schema
    store: Store
    folder: str
    tallies: Cache
    hashes: Cache | None  # for the rows of each file, where scores are history
    watches: bool

    def __call__(self, work: Work) -> Outcome:
        record = self.record_of(work.entry)
        if record and (work.published or self._is_staged(work.entry, record)):
            return self.finished(work, record, is_read=False)
        scorer = self.tallier.scorer

        def judge(batch: Batch) -> tuple[Batch, Verdict]:
            return batch, scorer.judge(batch)

        judged = map(judge, scorer.reader.batches(work.unit))
        return self.finished(work._replace(published=None), self.stage(work.entry, judged))

    def record_of(self, entry: Entry) -> Record | None:
        return self.tallies.get(Record, tally_key(entry, self.output))

    def finished(self, work: Work, record: Record, is_read: bool = True) -> Outcome:
        entry = _counted(work.entry, record.tally)
        keys = [tally_key(entry, self.output)]
        if published := work.published:
            entry = replace(entry, size=published.size, path=published.path, link=published.link)
            return Outcome([Finished(entry, [], [])], record.tally, keys)
        entry = replace(entry, size=record.stat.size if record.stat else 0)
        files_read = [piece.name for piece in work.unit.pieces if is_read]
        unit = Finished(entry, files_read, record.tally.leaders[:LEADERS_OF_A_UNIT], record.watch)
        return Outcome([unit], record.tally, keys)

    def path_of(self, entry: Entry) -> str:
        return f"{self.folder}/{staged_name(entry.key)}"

    def _is_staged(self, entry: Entry, record: Record) -> bool:
        """An earlier run may have lost power before the file reached the disk."""
        if self.watches and record.watch is None:
            return False
        path = self.path_of(entry)
        stat = record.stat
        return stat is None or (stat == self.store.stat(path) and is_whole(self.store, path))

    def stage(self, entry: Entry, judged: Iterable[tuple[Batch, Verdict]]) -> Record:
        scorer = self.tallier.scorer
        tally = Tally.empty()
        watch = None
        hashes = []

        def result(batch: Batch, verdict: Verdict) -> pa.RecordBatch:
            nonlocal tally, watch
            check_cancelled()
            tally = self.tallier.add(tally, batch, verdict)
            if self.watches:
                watch = passes.merge(watch, Watch.of(batch, verdict))
            if self.hashes:
                written = verdict.written(self.output.rows)
                hashes.append(marked_hashes(batch, verdict, self.carried)[written])
            return columns.result_batch(scorer, batch, verdict, self.carried, self.output)

        def metadata() -> dict[str, str]:
            return _counted(entry, tally).footer_metadata()

        # As history, even a unit with no rows leaves a file, to say that it was scored.
        is_history = bool(self.hashes)
        path = self.path_of(entry)
        results = starmap(result, judged)
        written = write_scores(
            self.store, path, self.schema, results, len(self.carried), metadata, is_history
        )
        stat = self.store.stat_of_written(path) if written else None
        if self.hashes:
            self.hashes.put(entry.key, RowHashes.of(hashes))
        record = Record(tally, stat, watch)
        self.tallies.put(tally_key(entry, self.output), record)
        return record


def _counted(entry: Entry, tally: Tally) -> Entry:
    rows, scored, outliers = (
        int(c.counts.sum()) for c in (tally.notes, tally.scored, tally.outliers)
    )
    return replace(entry, rows=rows, scored=scored, outliers=outliers)
