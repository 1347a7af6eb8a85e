"""One run per output folder at a time. A run that dies does not leave the lock stuck."""

import errno
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

lazy import psutil

from mahalpipe.errors import JobError, RunError
from mahalpipe.storage import ObjectStore, Store

LEASE_SECONDS = 120
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)


@contextmanager
def locked(store: Store, folder: str) -> Iterator[Callable[[], None]]:
    """Locks `folder`, which is the output's `_state`. Gives a check that the lock is still held."""
    holder = {
        "pid": os.getpid(),
        "host": socket.gethostname(),
        "since": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    if isinstance(store, ObjectStore):
        with _lease(store, folder, holder) as check:
            yield check
    else:
        with _file_lock(Path(folder), holder):
            yield lambda: None


def _held(folder: object, holder: dict[str, Any]) -> RunError:
    who = "process {pid} on {host}, since {since}".format(**holder) if holder else "just starting"
    return RunError(
        f"Another run holds the lock on {str(folder).removesuffix('/_state')}: {who}. "
        "Wait for it to end, or stop it."
    )


@contextmanager
def _file_lock(folder: Path, holder: dict[str, Any]) -> Iterator[None]:
    """The system releases it when the process ends, however that happens."""
    folder.mkdir(parents=True, exist_ok=True)
    note = folder / "lock-holder"
    with (folder / "lock").open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.1)  # lets a run that started at the same moment say who it is
            other: dict[str, Any] = {}
            with suppress(OSError, ValueError):
                other = json.loads(note.read_bytes())
            raise _held(folder, other) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise JobError(
                f"{folder.parent} is on a mount without file locks ({error.strerror}), so two "
                "runs could write to it at once. Mount it with locks, or set `output` to a local "
                "disk or an s3:// URL."
            ) from None
        if not os.fstat(file.fileno()).st_nlink:  # its last holder removed the unused folder
            raise _held(folder, {})
        try:
            note.write_text(json.dumps(holder))
            yield
        finally:
            note.unlink(missing_ok=True)


@contextmanager
def _lease(store: ObjectStore, folder: str, holder: dict[str, Any]) -> Iterator[Callable[[], None]]:
    """Locks are numbered, and only one run can create the next, so a takeover cannot race.

    The highest is never deleted, or its number could be won twice.
    """

    def path(number: int) -> str:
        return f"{folder}/lock-{number}"

    def latest() -> int:
        return max((int(n[5:]) for n in store.names(folder) if n.startswith("lock-")), default=0)

    def record(number: int) -> dict[str, Any]:
        with suppress(ValueError):
            return json.loads(store.read(path(number)) or "")
        return {}

    def lease(seconds: float) -> bytes:
        return json.dumps(holder | {"expires": time.time() + seconds}).encode()

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            with suppress(Exception):  # the next attempt may work, and `check` has the last word
                store.write(path(mine), lease(LEASE_SECONDS))

    def check() -> None:
        if (number := latest()) != mine:
            raise _held(folder, record(number))

    holder = holder | {"token": uuid.uuid4().hex, "processes": _process_space()}
    mine = latest() + 1
    if mine > 1 and _is_live(previous := record(mine - 1)):
        raise _held(folder, previous)
    create = partial(store.create, path(mine), lease(LEASE_SECONDS))
    # If the answer to our own write was lost, the client's retry finds the lock taken.
    if not create() and (winner := record(mine)).get("token") != holder["token"]:
        raise _held(folder, winner)
    _, overwrites, _ = store.together(check, create, partial(store.delete, path(mine - 1)))
    if overwrites:
        store.delete(path(mine))
        raise JobError(
            f"The store of {folder.removesuffix('/_state')} ignores conditional writes, so two "
            "runs could write there at once. Upgrade it, or choose another `output`."
        )
    released = threading.Event()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield check
    finally:
        released.set()
        renewer.join()
        with suppress(Exception):  # it expires by itself
            store.write(path(mine), lease(-LEASE_SECONDS))


def _is_live(holder: dict[str, Any]) -> bool:
    if holder.get("expires", 0) < time.time():
        return False
    if holder.get("processes") != _process_space():
        return True
    return bool(psutil.pid_exists(holder["pid"]))


def _process_space() -> str:
    """Equal where a process id means the same. Containers may share a host's name."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"
