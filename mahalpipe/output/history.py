"""Which old scores may be deleted under `rescore: new`: those that new ones are shown to repeat.

Each score file leaves a hash of every row that it holds. An old file goes only if all its rows are
in the new files, and the outliers that mattered are outliers still.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mahalpipe.cache import Cache
from mahalpipe.output.manifest import Entry
from mahalpipe.stats.arrays import Ints
from mahalpipe.stats.hashing import FAR_OUTLIER, MARKS, OUTLIER, RowHashes
from mahalpipe.stats.sampling import Bits

_ROWS_AT_ONCE = 1 << 21
_CHANCE_OUTLIERS = 10  # a quiet folder may lose these to another model, beyond half of its own


class Fates(NamedTuple):
    """What becomes of old score files."""

    repeated: list[Entry]  # the new scores make up for them
    precious: list[Entry]  # must leave scores/, but be kept


def fates(
    replaced: Sequence[Entry], expired: Sequence[Entry], new: Sequence[Entry], hashes: Cache
) -> Fates:
    """`replaced` are of the folders and files that were scored again. `expired` are of files that
    have gone from outside partition folders: they stay, unless their rows turn up in others."""
    keys = {entry.key for entry in new}
    old_by_partition: dict[str, list[Entry]] = {}
    for entry in (*replaced, *expired):
        if entry.path and entry.key not in keys:
            old_by_partition.setdefault(entry.partition, []).append(entry)
    new_by_partition: dict[str, list[Entry]] = {}
    for entry in new:
        new_by_partition.setdefault(entry.partition, []).append(entry)
    may_stay = {entry.key for entry in expired}
    found = Fates([], [])
    for partition, old in old_by_partition.items():
        overlaps = _overlaps(old, new_by_partition.get(partition, []), hashes)
        for entry, overlap in zip(old, overlaps, strict=True):
            if entry.key in may_stay and not (overlap and overlap.has_moved):
                continue
            made_up_for = overlap.is_whole if overlap else not entry.size
            (found.repeated if made_up_for else found.precious).append(entry)
    return found


def relocated(gone: Sequence[Entry], new: Sequence[Entry], hashes: Cache) -> list[Entry]:
    """Those whose rows turn up in other partitions, as when a table's key is updated."""
    overlaps = zip(gone, _overlaps(gone, new, hashes), strict=True)
    return [entry for entry, overlap in overlaps if overlap and overlap.has_moved]


class _Overlap(NamedTuple):
    """The rows of an old file, counted by what the new files say of them."""

    rows: int
    distinct: int
    missing: int
    outliers: int
    unflagged: int  # outliers that are so no longer
    far_unflagged: int

    @property
    def is_whole(self) -> bool:
        absorbed = self.far_unflagged or 2 * self.unflagged > self.outliers + _CHANCE_OUTLIERS
        return not (self.missing or absorbed)

    @property
    def has_moved(self) -> bool:
        """Rows that are all alike would turn up anywhere."""
        return 2 * self.missing < self.rows < 2 * self.distinct


def _overlaps(old: Sequence[Entry], new: Sequence[Entry], hashes: Cache) -> list[_Overlap | None]:
    """None for a file whose hashes are lost. Many rows are taken a range of hashes at a time."""
    known = [entry for entry in old if hashes.has(entry.key)]
    totals = {entry.key: np.zeros(len(_Overlap._fields), int) for entry in known}
    n_ranges = -(-sum(entry.rows for entry in (*known, *new)) // _ROWS_AT_ONCE) or 1
    for part in range(n_ranges if known else 0):

        def read(entry: Entry, part: int = part) -> Bits | None:
            stored = hashes.get(RowHashes, entry.key)
            return None if stored is None else stored.part(part, n_ranges)

        olds = {entry.key: rows for entry in known if (rows := read(entry)) is not None}
        earlier = RowHashes.of(list(olds.values())).values
        later = RowHashes.of([rows for entry in new if (rows := read(entry)) is not None]).values
        totals = {
            key: totals[key] + _overlap(olds[key], earlier, later) for key in totals.keys() & olds
        }
    return [_Overlap(*totals[entry.key]) if entry.key in totals else None for entry in old]


def _overlap(rows: Bits, earlier: Bits, later: Bits) -> _Overlap:
    """A row that the old files hold twice must be in the new ones twice."""
    plain = rows & ~MARKS
    marks = rows & MARKS

    def count(among: Bits, least_mark: np.uint64) -> Ints:
        return among.searchsorted(plain | MARKS, "right") - among.searchsorted(plain | least_mark)

    unflagged = (marks >= OUTLIER) & (count(later, OUTLIER) == 0)
    masks = (
        np.ones(len(rows), bool),
        np.diff(plain, prepend=MARKS) != 0,
        count(earlier, np.uint64(0)) > count(later, np.uint64(0)),
        marks >= OUTLIER,
        unflagged,
        unflagged & (marks == FAR_OUTLIER),
    )
    return _Overlap(*(int(mask.sum()) for mask in masks))
