"""Where the score files go in a commit: their names, and what becomes of those they replace."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mahalpipe.output.folder import STAGING
from mahalpipe.output.manifest import Entry

SUPERSEDED = "superseded"


class Arrangement(NamedTuple):
    """The score files after a commit, and the steps that lead there."""

    entries: list[Entry]  # of the next manifest
    moves: list[tuple[str, str]]
    deletions: list[str]


def staged_name(key: str) -> str:
    return f"{STAGING}/{key}.parquet"


def arrange(
    finished: Sequence[Entry],
    history: Sequence[Entry],
    existing: Sequence[Entry],
    renumber: bool,
    precious: Sequence[Entry] = (),
) -> Arrangement:
    """Files are numbered in the input's order within each folder. A name also holds the entry's
    key, so a move never lands on a different file. `precious` entries are moved aside rather than
    deleted."""
    numbers = Counter[str]()
    settled = [*history, *([] if renumber else finished)]
    for entry in settled:
        if entry.path:
            number = entry.path.rpartition("/")[2].removeprefix("part-").partition("-")[0]
            following = int(number) + 1 if number.isdigit() else 0
            numbers[entry.partition] = max(numbers[entry.partition], following)

    entries = list(history)
    moves = []
    for entry in finished:
        if entry.size and (renumber or entry.path is None):
            name = f"part-{numbers[entry.partition]:06}-{entry.key}.parquet"
            path = f"{entry.partition}/{name}".lstrip("/")
            numbers[entry.partition] += 1
            if path != entry.path:
                source = f"scores/{entry.path}" if entry.path else staged_name(entry.key)
                moves.append((source, f"scores/{path}"))
            entry = replace(entry, path=path)
        entries.append(entry)
    moves += [(f"scores/{entry.path}", f"{SUPERSEDED}/{entry.path}") for entry in precious]
    staying = {f"scores/{entry.path}" for entry in entries} | {source for source, _ in moves}
    old = (f"scores/{entry.path}" for entry in existing if entry.path)
    return Arrangement(entries, moves, [path for path in old if path not in staying])


def irreplaceable(finished: Sequence[Entry], replaced: Sequence[Entry]) -> list[Entry]:
    """The history that the new scores of the same folders or files do not make up for."""
    successors: dict[str, list[Entry]] = {}
    for entry in finished:
        for scope in entry.scopes:
            successors.setdefault(scope, []).append(entry)
    by_scopes: dict[tuple[str, ...], list[Entry]] = {}
    for entry in replaced:
        by_scopes.setdefault(tuple(entry.scopes), []).append(entry)

    current = {entry.key for entry in finished}
    lost = []
    for scopes, old in by_scopes.items():
        if not _makes_up_for([new for scope in scopes for new in successors[scope]], old):
            lost += [entry for entry in old if entry.path and entry.key not in current]
    return lost


def _makes_up_for(new: Sequence[Entry], old: Sequence[Entry]) -> bool:
    def gain(name: str) -> int:
        return sum(getattr(e, name) for e in new) - sum(getattr(e, name) for e in old)

    if all(entry.scopes.items() <= old[0].scopes.items() for entry in new):
        return True  # the very same files
    same_rows = not gain("rows") and not gain("checksum") % 2**64
    gone = Counter(n for e in old for n in e.files) - Counter(n for e in new for n in e.files)
    grown = gain("rows") > 0 and not gone and new[0].origin == old[0].origin
    # Ten more than half, so that the chance outliers of a quiet folder do not count.
    absorbed = -gain("outliers") > sum(entry.outliers for entry in new) + 10
    return (same_rows or grown) and not absorbed
