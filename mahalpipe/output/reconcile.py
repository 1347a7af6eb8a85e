"""Which published scores stay and which units must be scored: the rules of `output.rescore`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mahalpipe.errors import JobError, listed
from mahalpipe.formats.files.listing import OF_TABLE, SourceFile
from mahalpipe.formats.files.partitions import partition_values
from mahalpipe.output.manifest import Entry
from mahalpipe.storage import Stat


@dataclass(frozen=True)
class Reconciled:
    """The wanted scores, set against those that the output holds."""

    due: list[Entry]  # the wanted entries that the output must hold, new or not
    published: dict[str, Entry]  # those of them that it holds already, by key
    history: list[Entry]  # older entries that stay as they are
    replaced: list[Entry]  # under `new`: those of the folders and files that are scored again
    warnings: list[str]

    def with_redone(self, redone: Sequence[Entry]) -> Reconciled:
        """Once these have been scored, although their own files may not have changed."""
        keys = {entry.key for entry in redone}
        scopes = {scope for entry in redone for scope in entry.scopes}
        return Reconciled(
            [*(entry for entry in self.due if entry.key not in keys), *redone],
            {key: entry for key, entry in self.published.items() if key not in keys},
            [entry for entry in self.history if scopes.isdisjoint(entry.scopes)],
            self.replaced + [e for e in self.history if e.path and e.scopes.keys() & scopes],
            self.warnings,
        )


def refuse_removal(existing: Sequence[Entry], files: Sequence[SourceFile]) -> None:
    """For a job that has not set `rescore`. `files` is all that the input has, before `where`
    and `window` narrow it: what they leave out can be scored again. A table replaces its files
    as it pleases, so only its partitions count."""
    written = [entry for entry in existing if entry.path]
    gone = {scope for entry in written for scope in entry.scopes} - {file.scope for file in files}
    members = Counter(name for e in written if gone.isdisjoint(e.scopes) for name in e.files)
    gone |= set(members - Counter(file.member for file in files))
    if any(file.live for file in files):
        gone = {name for name in gone if not name.startswith(OF_TABLE)}
    if gone:
        raise JobError(
            f"The output holds scores whose input is gone: {listed(sorted(gone), 4)}. Set "
            "`output.rescore: all` to remove them, or `new` to keep them (--force chooses `all`)."
        )


def _require_one_layout(entries: Sequence[Entry]) -> None:
    layouts = {tuple(partition_values(entry.partition)): entry.partition for entry in entries}
    if len(layouts) > 1:
        old, *_, new = (f"`{folder}/`" if folder else "none" for folder in layouts.values())
        raise JobError(
            f"The input's partition folders ({new}) have other keys than those of the scores that "
            f"`rescore: new` keeps ({old}), so rows would appear twice. Choose a new `output`."
        )


def _is_intact(entry: Entry, present: Mapping[str, Stat]) -> bool:
    return entry.path is None or (entry.path in present and not entry.damaged)


def following_moves(
    existing: Sequence[Entry], versions: Mapping[str, str], places: Mapping[str, str]
) -> list[Entry]:
    """A file outside partition folders keeps its scores when its path within the input changes,
    as they all do when a list of paths grows. It is known by its full path, or by its version."""
    known = {scope for entry in existing for scope in entry.scopes}
    arrived = {version: scope for scope, version in versions.items() if scope not in known}
    by_place = {place: scope for scope, place in places.items()}

    def current_name(entry: Entry, scope: str) -> str:
        if (place := entry.places.get(scope)) in by_place:
            return by_place[place]
        return scope if scope in versions else arrived.get(entry.scopes[scope], scope)

    def followed(entry: Entry) -> Entry:
        scopes = {current_name(entry, scope): version for scope, version in entry.scopes.items()}
        known_at = {scope: places.get(scope) or entry.places.get(scope, "") for scope in scopes}
        return replace(entry, scopes=scopes, places=known_at)

    return [entry if entry.partition else followed(entry) for entry in existing]


def changed_scopes(
    existing: Sequence[Entry], versions: Mapping[str, str], present: Mapping[str, Stat], force: bool
) -> set[str]:
    """What `rescore: new` must score. `versions` has every scope of the input."""
    redo = set(versions) if force else set(versions) - {s for e in existing for s in e.scopes}
    models = {scope: entry.model_id for entry in existing for scope in entry.scopes}
    for entry in existing:
        changed = any(versions.get(s, v) != v for s, v in entry.scopes.items())
        doubled = any(models[scope] != entry.model_id for scope in entry.scopes)
        if changed or doubled or not _is_intact(entry, present):
            redo |= entry.scopes.keys() & versions.keys()
    # The rows of a file that a table has dropped may live on in any of its other files.
    dropped: set[str] = set()
    if any(scope.startswith(OF_TABLE) for scope in versions):
        dropped = {scope for scope in models.keys() - versions.keys() if scope.startswith(OF_TABLE)}
    redo |= dropped
    # A file written under `all` may pack several input files, and goes or stays whole.
    for entry in (entry for entry in existing if not redo.isdisjoint(entry.scopes)):
        if lost := entry.scopes.keys() - versions.keys() - dropped:
            raise JobError(
                f"scores/{entry.path} was written under `rescore: all` and packs files that "
                f"changed with files that are gone ({listed(sorted(lost), 3)}). Move it out of the "
                "output to keep it, then run once with `rescore: all`."
            )
        redo |= entry.scopes.keys()
    return redo


def reconcile(
    wanted: Sequence[Entry],
    existing: Sequence[Entry],
    present: Mapping[str, Stat],
    rescore: str | None,
    force: bool,
) -> Reconciled:
    published = {} if force else {e.key: e for e in existing if _is_intact(e, present)}
    if rescore != "new":
        return Reconciled(list(wanted), published, [], [], [])

    versions = {scope: version for entry in wanted for scope, version in entry.scopes.items()}
    _require_one_layout([*(e for e in existing if e.scopes and e.path in present), *wanted[:1]])
    places = {scope: place for entry in wanted for scope, place in entry.places.items()}
    existing = following_moves(existing, versions, places)
    redo = changed_scopes(existing, versions, present, force)
    due = [e for e in wanted if e.key in published or not redo.isdisjoint(e.scopes)]
    current = {entry.key for entry in due}
    older = [e for e in existing if e.scopes and redo.isdisjoint(e.scopes) and e.key not in current]
    history = [entry for entry in older if entry.path is None or entry.path in present]
    warnings = []
    if damaged := [entry.path for entry in older if not _is_intact(entry, present)]:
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
            f"`rescore: new` kept scores made under other settings, or with other columns or "
            f"types: {listed(sorted(stale), 3)}. Use --force to redo those whose input remains."
        )
    replaced = [
        entry
        for entry in existing
        if entry.path in present
        and (entry.scopes.keys() & redo or (entry.damaged and not entry.scopes))
    ]
    return Reconciled(due, published, history, replaced, warnings)
