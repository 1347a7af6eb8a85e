"""Which published scores stay and which units must be scored: the rules of `output.rescore`."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from mahalpipe.errors import JobError, listed
from mahalpipe.state.folder import STAGING
from mahalpipe.state.manifest import Entry
from mahalpipe.storage import Stat


@dataclass(frozen=True)
class Reconciled:
    due: list[Entry]  # the wanted entries that the output must hold, new or not
    published: dict[str, Entry]  # those of them that it holds already, by key
    history: list[Entry]  # older entries that stay as they are
    warnings: list[str]


def refuse_removal(existing: Sequence[Entry], listed_scopes: Collection[str]) -> None:
    """For a job that has not set `rescore`. `listed_scopes` is all that the input has, before
    `where` and `window` narrow it: what they leave out can be scored again."""
    scopes = {scope for entry in existing if entry.path for scope in entry.scopes}
    if gone := scopes.difference(listed_scopes):
        raise JobError(
            f"The output holds scores whose input is gone: {listed(sorted(gone), 4)}. Set "
            "`output.rescore: all` to remove them, or `new` to keep them (--force chooses `all`)."
        )


def reconcile(
    wanted: Sequence[Entry],
    existing: Sequence[Entry],
    present: Mapping[str, Stat],
    rescore: str | None,
    force: bool,
) -> Reconciled:
    def is_intact(entry: Entry) -> bool:
        return entry.path is None or (
            entry.path in present and present[entry.path].size == entry.size
        )

    published = {} if force else {entry.key: entry for entry in existing if is_intact(entry)}
    if rescore != "new":
        return Reconciled(list(wanted), published, [], [])

    versions = {scope: version for entry in wanted for scope, version in entry.scopes.items()}
    redo = set(versions) if force else set(versions) - {s for e in existing for s in e.scopes}
    for entry in existing:
        if not is_intact(entry) or any(versions.get(s, v) != v for s, v in entry.scopes.items()):
            redo |= entry.scopes.keys() & versions.keys()
    # A file written under `all` may pack several input files, and goes or stays whole.
    for entry in (entry for entry in existing if not redo.isdisjoint(entry.scopes)):
        if lost := entry.scopes.keys() - versions.keys():
            raise JobError(
                f"scores/{entry.path} was written under `rescore: all` and packs files that "
                f"changed with files that are gone ({listed(sorted(lost), 3)}). Move it out of the "
                "output to keep it, then run once with `rescore: all`."
            )
        redo |= entry.scopes.keys()

    due = [e for e in wanted if e.key in published or not redo.isdisjoint(e.scopes)]
    current = {entry.key for entry in due}
    older = [e for e in existing if e.scopes and redo.isdisjoint(e.scopes) and e.key not in current]
    history = [entry for entry in older if entry.path is None or entry.path in present]
    warnings = []
    if damaged := [entry.path for entry in older if not is_intact(entry)]:
        warnings.append(
            f"Missing or damaged in scores/, with no input to rebuild from: {listed(damaged, 3)}."
        )
    if stale := {
        scope
        for entry in history
        for scope in entry.scopes.keys() & versions.keys()
        if entry.settings != wanted[0].settings
    }:
        warnings.append(
            f"`rescore: new` kept scores made under other settings: {listed(sorted(stale), 3)}. "
            "Use --force to redo them."
        )
    return Reconciled(due, published, history, warnings)


def staged_name(key: str) -> str:
    return f"{STAGING}/{key}.parquet"


def arrange(
    finished: Sequence[Entry], history: Sequence[Entry], existing: Sequence[Entry], renumber: bool
) -> tuple[list[Entry], list[tuple[str, str]], list[str]]:
    """The next manifest's entries, and the moves and deletions that lead to it.

    Files are numbered in the input's order within each folder. A name also holds the entry's key,
    so a move never lands on a different file.
    """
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
    staying = {f"scores/{entry.path}" for entry in entries} | {source for source, _ in moves}
    old = (f"scores/{entry.path}" for entry in existing if entry.path)
    return entries, moves, [path for path in old if path not in staying]
