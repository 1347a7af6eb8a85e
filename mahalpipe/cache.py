"""Small results kept between runs. An entry that fails its checksum counts as absent."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from mahalpipe.encoding import from_bytes, to_bytes
from mahalpipe.storage import Store


def seal(tree: Any, label: str) -> bytes:
    """JSON with a checksum. The label is summed too, so one entry cannot pass for another."""
    body = to_bytes(tree)
    checksum = hashlib.sha256(label.encode() + body).hexdigest()
    return b'{"sha256":"%s","body":%s}' % (checksum.encode(), body)


def unseal(data: bytes | None, label: str) -> Any:
    if data is None:
        return None
    checksum, body = data[11:75], data[84:-1]
    intact = hashlib.sha256(label.encode() + body).hexdigest().encode() == checksum
    return from_bytes(body) if intact else None


@dataclass(frozen=True)
class Cache:
    store: Store = field(repr=False)
    folder: str
    trusted: bool = True  # False under --force: entries are written but not read

    def get(self, key: str) -> Any:
        return unseal(self.store.read(f"{self.folder}/{key}"), key) if self.trusted else None

    def put(self, key: str, tree: Any) -> None:
        self.store.write(f"{self.folder}/{key}", seal(tree, key))
