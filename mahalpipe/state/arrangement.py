"""Where the score files go in a commit: their names, and what becomes of those they replace."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mahalpipe.state.folder import STAGING
from mahalpipe.state.manifest import Entry

SUPERSEDED = "superseded"


class Arrangement(NamedTuple):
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

    entries, moves = list(history), []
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


def irreplaceable(
    finished: Sequence[Entry], replaced: Sequence[Entry], other_input: bool
) -> list[Entry]:
    """The history that new scores for the same folders or files would not make up for: they have
    fewer rows, have lost most of the outliers, or come from another input."""
    rows, outliers = Counter[str](), Counter[str]()
    for entry in finished:
        for scope in entry.scopes:
            rows[scope] += entry.rows
            outliers[scope] += entry.outliers
    by_scopes: dict[tuple[str, ...], list[Entry]] = {}
    for entry in replaced:
        by_scopes.setdefault(tuple(entry.scopes), []).append(entry)

    current, lost = {entry.key for entry in finished}, []
    for scopes, old in by_scopes.items():
        shrunk = sum(rows[scope] for scope in scopes) < sum(entry.rows for entry in old)
        # Ten more, so that the chance outliers of a quiet folder do not count.
        calmed = 2 * sum(outliers[s] for s in scopes) + 10 < sum(entry.outliers for entry in old)
        if scopes and (shrunk or calmed or other_input):
            lost += [entry for entry in old if entry.path and entry.key not in current]
    return lost
