"""An output folder: its layout, its ownership, and the journalled commit."""

import json
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mahalpipe.cache import Cache
from mahalpipe.encoding import seal, unseal
from mahalpipe.errors import InputChangedError, JobError, RunError, UserError, listed
from mahalpipe.job import Settings
from mahalpipe.output import inventory
from mahalpipe.output.lock import locked
from mahalpipe.output.manifest import Manifest
from mahalpipe.storage import Stat, store_for

MANIFEST = "_state/manifest.json"
JOURNAL = "_state/journal.json"
STAGING = "_state/staging"
SUCCESS = "scores/_SUCCESS"
COMMIT = "_COMMIT"  # absent while scores/ changes, and never the same twice
_CLUTTER = {"thumbs.db", "desktop.ini", "lost+found"}
_SUMMARY_KEYS = {"format_version", "model_id", "estimator", "rank", "files"}  # tell it for ours


@dataclass(frozen=True)
class Journal:
    """The steps of a commit."""

    moves: list[tuple[str, ...]]  # source and target
    deletions: list[str]
    complete: bool  # scores/ will then hold a whole result


@dataclass(frozen=True, repr=False)
class Contents:
    """What an output folder holds at one moment."""

    manifest: Manifest
    present: dict[str, Stat]  # the files that really are in scores/
    version: Stat | None  # of the manifest, which every commit replaces
    pending: bool = False  # a commit was interrupted, and this is what it will leave
    reread: bool = False  # some files had to be checked, and will be again until the next commit


class OutputFolder:
    """An output folder, on a disk or in an object store."""

    def __init__(self, path: str, storage_options: Mapping[str, Any] | None) -> None:
        self.path = path
        self.store = store_for(path, storage_options)
        self._check_lock: Callable[[], None] | None = None  # while the lock is held

    @classmethod
    def of(cls, job: Settings) -> OutputFolder:
        return cls(job.output.path or "", job.output_storage_options)

    def at(self, name: str) -> str:
        return f"{self.path}/{name}"

    def cache(self, name: str, trusted: bool = True, listed: bool = False) -> Cache:
        """`listed` is for one that will be asked about every unit."""
        folder = self.at(f"_state/{name}")
        names = set(self.store.names(folder)) if listed and trusted and self.store.remote else None
        return Cache(self.store, folder, trusted, names)

    def stats(self, *names: str) -> list[Stat | None]:
        return self.store.each(self.store.stat, map(self.at, names))

    def summary(self) -> dict[str, Any] | None:
        try:
            summary = json.loads(self.store.read(self.at("summary.json")) or "")
        except ValueError:
            return None
        return summary if isinstance(summary, dict) and summary.keys() >= _SUMMARY_KEYS else None

    def check_ownership(self) -> None:
        """The folder must be new, empty or ours. Reads only."""
        store = self.store
        is_file, names, state = store.together(
            partial(store.stat, self.path),
            partial(store.names, self.path),
            partial(store.names, self.at("_state")),
        )
        if is_file:
            raise JobError(f"The output {self.path} is a file. Name a folder for `output`.")
        others = [
            name for name in names if not name.startswith(".") and name.lower() not in _CLUTTER
        ]
        if not state or any(name.startswith("lock") for name in state):
            others = [name for name in others if name != "_state"]
        if not others or {"manifest.json", "journal.json"} & set(state) or self.summary():
            return
        if not any(map(inventory.is_score_file, self.store.walk(self.at("scores")))):
            raise self._foreign(sorted(others))

    def _foreign(self, names: list[str]) -> JobError:
        return JobError(
            f"The output folder {self.path} holds files that mahalpipe did not write: "
            f"{listed(names, 4)}. Move them, or choose a new or empty folder for `output`."
        )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the lock. A folder made for a job that proves to be wrong is removed again."""
        self.check_ownership()
        fresh = not (self.store.remote or self.store.names(self.at("_state")))
        existing = (
            "" if self.store.remote else next(filter(Path.exists, Path(self.at("_")).parents))
        )
        try:
            with locked(self.store, self.at("_state")) as self._check_lock:
                try:
                    yield
                except UserError:
                    if fresh:
                        shutil.rmtree(self.at("_state"), ignore_errors=True)
                        self.store.prune(self.path, str(existing))
                    raise
                finally:
                    self._check_lock = None
        except (PermissionError, NotADirectoryError) as error:
            raise JobError(
                f"Cannot write the output {self.path}: {error}. Change `output`."
            ) from None

    def contents(self, thorough: bool = False) -> Contents:
        """Reads only. A score file is checked for damage if it has been written to since its
        commit, or if `thorough`."""
        store = self.store
        folder = self.at("scores")
        version, journal, present, data = store.together(
            partial(store.stat, self.at(MANIFEST)),
            partial(store.stat, self.at(JOURNAL)),
            partial(inventory.parquet_files, store, folder),
            partial(store.read, self.at(MANIFEST)),
        )
        if journal:
            return self._contents_to_be(version)
        stored = Manifest.from_bytes(data, self.at(MANIFEST))
        manifest = inventory.with_unlisted(
            stored or Manifest([], ["report.html"]), store, folder, present
        )
        if foreign := present.keys() - {entry.path for entry in manifest.entries}:
            raise self._foreign([f"scores/{path}" for path in sorted(foreign)])
        suspects = set(present)
        if manifest is stored and not thorough:
            touched = store.changed_since(
                self.at(MANIFEST), (f"{folder}/{path}" for path in present)
            )
            suspects = {path[len(folder) + 1 :] for path in touched}
        manifest = inventory.with_damage_marked(manifest, store, folder, present, suspects)
        return Contents(manifest, present, version, reread=bool(suspects))

    def _contents_to_be(self, version: Stat | None) -> Contents:
        data = self.store.read(self.at(f"{STAGING}/manifest.json")) or self.store.read(
            self.at(MANIFEST)
        )
        manifest = Manifest.from_bytes(data, self.at(MANIFEST)) or Manifest()
        present = {entry.path: Stat(entry.size, "") for entry in manifest.entries if entry.path}
        return Contents(manifest, present, version, pending=True)

    def commit(
        self,
        manifest: Manifest,
        files: Mapping[str, bytes],
        moves: list[tuple[str, str]],
        deletions: list[str],
    ) -> None:
        """Until the journal is written nothing has changed; after that, the change will be made."""
        assert self._check_lock is not None
        _, names = self.store.together(
            self._check_lock, partial(self.store.names, self.at(STAGING))
        )
        staged = {f"{STAGING}/{name}" for name in names}
        if any(source.startswith(STAGING) and source not in staged for source, _ in moves):
            raise InputChangedError(f"Another run has changed {self.path}. Run the job again.")
        moves = list(moves)
        writes = []
        for name, contents in {**files, MANIFEST: manifest.to_bytes()}.items():
            draft = f"{STAGING}/{name.rpartition('/')[2]}"
            writes.append(partial(self.store.write, self.at(draft), contents))
            moves.append((draft, name))
        self.store.together(*writes)
        complete = any(entry.path for entry in manifest.entries)
        journal = Journal(list(moves), deletions, complete)
        self._flush([*(source for source, _ in moves if source.startswith(STAGING)), STAGING])
        self.store.write(self.at(JOURNAL), seal(journal, "journal"))
        self._flush([JOURNAL, "_state", "."])
        self._replay(journal)

    def finish_commit(self) -> None:
        """Completes any commit that was interrupted."""
        data = self.store.read(self.at(JOURNAL))
        if data is None:
            return
        if (journal := unseal(Journal, data, "journal")) is None:
            # Each score file says what it holds, so the manifest can be rebuilt from those.
            self.store.delete(*map(self.at, (COMMIT, SUCCESS, MANIFEST)))
            self.store.delete(self.at(JOURNAL))
            return
        self._replay(journal)

    def _replay(self, journal: Journal) -> None:
        """Every step can be repeated: no file is both deleted and moved to, or moved on."""
        store = self.store
        store.delete(self.at(COMMIT), self.at(SUCCESS))
        self._flush([".", "scores"])
        store.delete(*map(self.at, journal.deletions))
        if lost := store.move_all([(self.at(a), self.at(b)) for a, b in journal.moves]):
            store.delete(self.at(MANIFEST))
            store.delete(self.at(JOURNAL))
            raise RunError(
                f"{lost[0]} was removed before it could be published. Run the job again to "
                "rebuild it."
            )
        vacated = (*journal.deletions, *(source for source, _ in journal.moves))
        for folder in {name.rpartition("/")[0] for name in vacated if name.startswith("scores/")}:
            store.prune(self.at(folder), self.at("scores"))
        changed = (*vacated, *(target for _, target in journal.moves))
        self._flush({folder for name in changed for folder in _folders_above(name)})
        if journal.complete:
            store.together(
                partial(store.write, self.at(SUCCESS), b""),
                partial(store.write, self.at(COMMIT), f"{uuid.uuid4().hex}\n".encode()),
            )
        store.delete(self.at(JOURNAL))
        self._flush([COMMIT, "_state", "scores", "."])

    def _flush(self, names: Iterable[str]) -> None:
        self.store.flush(map(self.at, names))

    def clear_drafts(self) -> None:
        """Removes what a killed run was writing of its copies of text files."""
        if not self.store.remote:
            names = self.store.names(self.at("_state/csv"))
            self.tidy("csv", [name for name in names if name[0] != "."])

    def tidy(self, name: str, keep: Collection[str] = ()) -> None:
        """Empties a folder of `_state`, but for the files in `keep`."""
        folder = self.at(f"_state/{name}")
        unwanted = set(self.store.names(folder)).difference(keep)
        self.store.delete(*(f"{folder}/{file}" for file in unwanted))


def _folders_above(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition("/")[0]
        yield name or "."
