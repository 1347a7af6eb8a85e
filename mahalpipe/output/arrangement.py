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
