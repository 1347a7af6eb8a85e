"""Scoring a bundle: its units share their batches and a tally, and each gets its own file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mahalpipe.cancellation import check_cancelled
from mahalpipe.encoding import digest
from mahalpipe.scoring import columns
from mahalpipe.scoring.identity import marked_hashes
from mahalpipe.scoring.tally import Tally, farthest
from mahalpipe.scoring.units import (
    LEADERS_OF_A_UNIT,
    Finished,
    Outcome,
    UnitScorer,
    Work,
    tally_key,
)
from mahalpipe.scoring.writer import SmallFiles
from mahalpipe.sources.batches import Reader
from mahalpipe.sources.bundles import Bundle, bundled
from mahalpipe.stats.hashing import RowHashes
from mahalpipe.stats.series import Order


class BundleWork(NamedTuple):
    """A bundle to score, with the work of each member."""

    bundle: Bundle
    works: Sequence[Work]

    @property
    def n_rows(self) -> int:
        return sum(work.n_rows for work in self.works)


def in_bundles(works: Sequence[Work], reader: Reader) -> list[Work | BundleWork]:
    rest = iter(works)
    return [
        BundleWork(unit, [next(rest) for _ in unit.members])
        if isinstance(unit, Bundle)
        else next(rest)
        for unit in bundled([work.unit for work in works], reader)
    ]


@dataclass(frozen=True, eq=False, repr=False)
class BundleScorer:
    """Scores a bundle or a lone unit. Only a bundle's unpublished members are written."""

    units: UnitScorer

    def __call__(self, work: Work | BundleWork) -> Outcome:
        if isinstance(work, Work):
            return self.units(work)
        units = self.units
        key = digest([tally_key(each.entry, units.output) for each in work.works])
        published = [each.published for each in work.works]
        tally = units.tallies.get(Tally, key) if all(published) else None
        if tally:
            return Outcome([Finished(entry, [], []) for entry in published if entry], tally, [key])
        tally, finished = self._score(work)
        units.tallies.put(key, tally)
        return Outcome(finished, tally, [key])

    def _score(self, work: BundleWork) -> tuple[Tally, list[Finished]]:
        units = self.units
        scorer = units.tallier.scorer
        starts = np.cumsum([0, *(each.unit.n_rows for each in work.works)])
        parts = [_Part([], [], []) for _ in work.works]
        counts = np.zeros((len(parts), 3), int)
        tally = Tally.empty()
        for batch in scorer.reader.batches(work.bundle):
            check_cancelled()
            verdict = scorer.judge(batch)
            tally = units.tallier.add(tally, batch, verdict)
            owner = starts.searchsorted(batch.positions(), "right") - 1
            for place, rows in enumerate(
                (owner, owner[verdict.scores.scored], owner[verdict.is_outlier])
            ):
                counts[:, place] += np.bincount(rows, minlength=len(parts))

            flagged = np.flatnonzero(verdict.is_outlier)
            order = Order.of(owner[flagged], -verdict.distance[flagged])
            rows = flagged[order.rows[order.depths < LEADERS_OF_A_UNIT]]
            for at, leader in zip(
                owner[rows], units.tallier.describe(batch, verdict, rows), strict=True
            ):
                parts[at].leaders.append(leader)

            written = verdict.written(units.output.rows)
            result = columns.result_batch(scorer, batch, verdict, units.carried, units.output)
            hashes = marked_hashes(batch, verdict, units.carried)[written] if units.hashes else None
            bounds = owner[written].searchsorted(np.arange(len(parts) + 1)).tolist()
            for part, start, stop in zip(parts, bounds, bounds[1:], strict=False):
                part.results.append(result[start:stop])
                part.hashes.append(None if hashes is None else hashes[start:stop])

        example = next((each for part in parts for each in part.results if len(each)), None)
        files = SmallFiles(units.schema, example, len(units.carried))

        def finish(at: int) -> Finished:
            unit, entry, published = work.works[at]
            if published:
                return Finished(published, [], [])
            rows, scored, outliers = counts[at].tolist()
            entry = replace(entry, rows=rows, scored=scored, outliers=outliers)
            if units.hashes or any(map(len, parts[at].results)):
                contents = files.encoded(parts[at].results, entry.footer_metadata())
                units.store.write_in_place(units.path_of(entry), contents)
                entry = replace(entry, size=len(contents))
            if units.hashes:
                units.hashes.put(entry.key, RowHashes.of(parts[at].hashes))
            leaders = farthest(parts[at].leaders, LEADERS_OF_A_UNIT)
            names = [piece.name for piece in unit.pieces]
            return Finished(entry, names, leaders)

        return tally, units.store.each(finish, range(len(parts)))


class _Part(NamedTuple):
    """What the batches give for one member."""

    results: list[Any]
    hashes: list[Any]
    leaders: list[dict[str, Any]]
