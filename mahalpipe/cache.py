"""Small results kept between runs."""

from dataclasses import dataclass, field
from typing import Any

from mahalpipe.encoding import seal, unseal
from mahalpipe.storage import Store


@dataclass(frozen=True)
class Cache:
    """A folder of results, each named by a key: a hash of all that it depends on. One that fails
    its checksum counts as absent."""

    store: Store = field(repr=False)
    folder: str
    trusted: bool = True  # False under --force: results are written but not read
    # Where asking is slow: the keys that it had at the start, and those put here since.
    listed: set[str] | None = field(default=None, repr=False)

    def get[T](self, kind: type[T], key: str) -> T | None:
        if not self.trusted or (self.listed is not None and key not in self.listed):
            return None
        return unseal(kind, self.store.read(f"{self.folder}/{key}"), key)

    def has(self, key: str) -> bool:
        if self.listed is not None and key in self.listed:
            return True
        return self.store.stat(f"{self.folder}/{key}") is not None

    def put(self, key: str, value: Any) -> None:
        self.store.write(f"{self.folder}/{key}", seal(value, key))
        if self.listed is not None:
            self.listed.add(key)
