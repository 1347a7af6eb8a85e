"""Scoring under `time`: unit after unit, each from the states that those before it left.

Each score file has a link, which holds the states that it started from and those that it left. So
a late file is followed by scoring again only until the states are what they were.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from mahalpipe.cache import Cache
from mahalpipe.encoding import digest
from mahalpipe.engine import Demand, Engine, budget
from mahalpipe.engine.passes import ReadAhead
from mahalpipe.errors import DataError, JobError
from mahalpipe.formats.files.partitions import partition_order
from mahalpipe.model.verdicts import Verdict
from mahalpipe.output.manifest import Entry
from mahalpipe.output.reconcile import Reconciled
from mahalpipe.scoring.events import Events
from mahalpipe.scoring.states import LAST_TIME, States
from mahalpipe.scoring.tally import Tally
from mahalpipe.scoring.tracker import OutOfOrderError, Prepared, Tracker, no_states
from mahalpipe.scoring.units import Outcome, Record, UnitScorer, Work
from mahalpipe.sources.batches import Batch
from mahalpipe.sources.units import Unit

LINKS = "series"  # the folder of `_state`


@dataclass(frozen=True, eq=False)
class Link:
    """The states of a unit's series, before its rows and after them."""

    before: States
    after: States
    together: str | None = None  # a hash of the units that it was sorted with


def link_files(entries: Iterable[Entry]) -> set[str]:
    return {
        name for entry in entries if entry.link for name in (entry.link, f"{entry.link}.events")
    }


def stored_events(entries: Sequence[Entry], links: Cache) -> Iterator[Events]:
    found = (links.get(Events, f"{entry.link}.events") for entry in entries if entry.link)
    return filter(None, found)


class _Expired(NamedTuple):
    """History whose input has gone, and the states that it left."""

    name: str
    after: States


class _Step(NamedTuple):
    """Units to score as one stretch of time: one that is in order, or a folder that is not."""

    works: list[Work]
    states: States
    together: str | None
    following: Unit | None = None  # the unit that will probably be scored next


@dataclass(eq=False)
class Chain:
    """One run's way through the input."""

    scorer: UnitScorer
    engine: Engine
    links: Cache
    due: Reconciled
    demand: Demand
    event_rows: int | None  # from which an event alerts
    _history: dict[str, list[Entry]] = field(default_factory=dict)  # by scope
    _following: dict[str, Unit] = field(default_factory=dict)  # by the key of the entry before
    _ahead: ReadAhead[Prepared] | None = None  # if it can be shared between steps

    def score(self, works: list[Work]) -> Outcome:
        """`works` has every unit of the input."""
        with closing(_read_ahead(self.scorer)) as ahead:
            if self.engine.in_process:
                self._ahead = ahead
                due = {entry.key for entry in self.due.due} - self.due.published.keys()
                self._following = {
                    a.entry.key: b.unit for a, b in pairwise(works) if b.entry.key in due
                }
            return self._score(works)

    def _score(self, works: list[Work]) -> Outcome:
        current = {scope for work in works for scope in work.entry.scopes}
        gone: dict[str, list[Entry]] = {}
        for entry in self.due.history:
            for scope in entry.scopes.keys() & current:
                self._history.setdefault(scope, []).append(entry)
            if current.isdisjoint(entry.scopes):
                gone.setdefault(entry.partition, []).append(entry)
        folders = {name: list(each) for name, each in groupby(works, lambda w: w.unit.partition)}
        states = no_states(self.scorer.tallier.scorer.model)
        outcome = Outcome([], Tally.empty())
        self.engine.progress.start("Scoring", sum(work.unit.n_rows for work in works))
        for partition in sorted(folders | gone, key=partition_order):
            expired = [
                _Expired(min(entry.scopes, default=""), link.after)
                for entry in gone.get(partition, ())
                if (link := self._link(entry))
            ]
            expired.sort(key=lambda each: each.after.table[:, LAST_TIME].max(initial=0))
            parts, states = self._folder(folders.get(partition, []), states, expired)
            outcome = reduce(Outcome.merge, parts, outcome)
        self.engine.progress.finish()
        return outcome

    def _folder(
        self, works: list[Work], start: States, expired: list[_Expired]
    ) -> tuple[list[Outcome], States]:
        """An expired file leads up to those after it, unless they turn out to overlap it."""
        is_sorted = True
        while True:
            states = reduce(States.then, (each.after for each in expired), start)
            if kept := self._kept(works, states):
                return kept
            try:
                if is_sorted:
                    return self._in_order(works, start, expired)
                self._require_memory(works)
                return self._scored(_Step(works, states, _signature(works)))
            except OutOfOrderError as error:
                if error.precedes(start):
                    raise DataError(str(error)) from None
                earlier = [each for each in expired if not error.precedes(each.after)]
                is_sorted &= len(earlier) < len(expired)
                expired = earlier

    def _in_order(
        self, works: list[Work], states: States, expired: list[_Expired]
    ) -> tuple[list[Outcome], States]:
        outcomes = []
        for block in _by_scope(works):
            name = min(block[0].entry.scopes)
            states = reduce(States.then, (e.after for e in expired if e.name < name), states)
            expired = [each for each in expired if each.name >= name]
            kept = self._kept(block, states)
            if kept:
                outcomes += kept[0]
                states = kept[1]
            for work in () if kept else block:
                parts, states = self._scored(
                    _Step([work], states, None, self._following.get(work.entry.key))
                )
                outcomes += parts
        return outcomes, states

    def _link(self, entry: Entry) -> Link | None:
        return self.links.get(Link, entry.link) if entry.link else None

    def _kept(self, works: list[Work], states: States) -> tuple[list[Outcome], States] | None:
        """What the output holds of these units, if it follows from these states."""
        outcomes = []
        entries: dict[str, Entry] = {}
        for work in works:
            published = self.due.published.get(work.entry.key)
            earlier = [e for scope in work.entry.scopes for e in self._history.get(scope, ())]
            if published and (record := self.scorer.record_of(published)):
                outcomes.append(self.scorer.finished(work._replace(published=published), record))
                earlier = [published]
            if not earlier:
                return None
            entries |= {entry.key: entry for entry in earlier}
        model_id = self.scorer.tallier.scorer.model.model_id
        for entry in (entry for entry in entries.values() if entry.link):
            link = self._link(entry)
            if not (
                link
                and link.together in (None, _signature(works))
                and self.links.has(f"{entry.link}.events")
                and states.agrees_with(link.before, exactly=entry.model_id == model_id)
            ):
                return None
            states = states.then(link.after)
        self.engine.progress.advance(sum(work.unit.n_rows for work in works))
        return outcomes, states

    def _scored(self, step: _Step) -> tuple[list[Outcome], States]:
        task = partial(_score_step, self.scorer, self.links, self.event_rows, self._ahead)
        outcomes, after = self.engine.run_one(task, step, self.demand)
        self.engine.progress.advance(sum(work.unit.n_rows for work in step.works))
        return outcomes, step.states.then(after)

    def _require_memory(self, works: list[Work]) -> None:
        reader = self.scorer.tallier.scorer.reader
        n_bytes = budget.sorting_bytes([work.unit for work in works], reader)
        try:
            self.engine.allot(1, replace(self.demand, unit_bytes=self.demand.unit_bytes + n_bytes))
        except JobError:
            raise DataError(
                f"The rows of {works[0].unit.partition or 'the input'} are not in time order, and "
                f"sorting them takes about {n_bytes / 1e6:,.0f} MB. Sort them, split them into "
                "partition folders by time, or raise `engine.memory`."
            ) from None


def _read_ahead(units: UnitScorer) -> ReadAhead[Prepared]:
    scorer = units.tallier.scorer
    return ReadAhead(lambda unit: map(partial(Prepared.of, scorer), scorer.reader.batches(unit)))


def _signature(works: list[Work]) -> str:
    return digest([work.unit.key for work in works])


def _by_scope(works: list[Work]) -> Iterator[list[Work]]:
    block: list[Work] = []
    for work in works:
        if block and block[-1].entry.scopes.keys().isdisjoint(work.entry.scopes):
            yield block
            block = []
        block.append(work)
    yield block


def _score_step(
    units: UnitScorer,
    links: Cache,
    event_rows: int | None,
    shared: ReadAhead[Prepared] | None,
    step: _Step,
) -> tuple[list[Outcome], States]:
    scorer = units.tallier.scorer
    tracker = Tracker(scorer, step.states)

    def judged(part: Prepared) -> tuple[Batch, Verdict]:
        return part.batch, tracker.judge([part])[0]

    # The name changes with the states, so a link that a commit refers to is never written over.
    start = digest(step.states, step.together)
    works = [
        w._replace(entry=replace(w.entry, link=digest(w.entry.key, start))) for w in step.works
    ]
    records: list[Record] = []
    with nullcontext(shared) if shared else closing(_read_ahead(units)) as ahead:
        if step.together:
            parts = [list(ahead.items(work.unit)) for work in works]
            verdicts = iter(tracker.judge([part for own in parts for part in own]))
            for work, own in zip(works, parts, strict=True):
                records.append(units.stage(work.entry, [(p.batch, next(verdicts)) for p in own]))
        else:
            in_order = map(judged, ahead.items(works[0].unit, step.following))
            records.append(units.stage(works[0].entry, in_order))

    # Units that were sorted together keep their states and events with the last of them.
    events = tracker.events
    nothing = no_states(scorer.model)
    for work in works:
        is_last = work is works[-1]
        before, after = (tracker.before, tracker.after) if is_last else (nothing, nothing)
        links.put(f"{work.entry.link}.events", events.take(np.full(len(events.table), is_last)))
        links.put(str(work.entry.link), Link(before, after, step.together))
    if event_rows and (watch := next((r.watch for r in records if r.watch), None)):
        watch.events.extend(events.leading(event_rows, tracker.before))
    return list(map(units.finished, works, records, strict=True)), tracker.after
