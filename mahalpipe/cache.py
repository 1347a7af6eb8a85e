"""Small results kept between runs."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from mahalpipe.encoding import seal, unseal
from mahalpipe.storage import Store

T = TypeVar("T")


@dataclass(frozen=True)
class Cache:
    """A folder of results, each named by a key: a hash of all that it depends on. One that fails
    its checksum counts as absent."""

    store: Store = field(repr=False)
    folder: str
    trusted: bool = True  # False under --force: results are written but not read

    def get(self, kind: type[T], key: str) -> T | None:
        return unseal(kind, self.store.read(f"{self.folder}/{key}"), key) if self.trusted else None

    def has(self, key: str) -> bool:
        return self.store.stat(f"{self.folder}/{key}") is not None

    def put(self, key: str, value: Any) -> None:
        self.store.write(f"{self.folder}/{key}", seal(value, key))
