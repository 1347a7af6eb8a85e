"""Files on a disk or in an object store, behind one interface."""

from collections.abc import Mapping
from typing import Any

from mahalpipe.storage.local import Stat, Store, check_utf8, has_expired, is_url, start_flushing
from mahalpipe.storage.objects import ObjectStore, refusal

__all__ = [
    "ObjectStore",
    "Stat",
    "Store",
    "check_utf8",
    "has_expired",
    "is_url",
    "refusal",
    "start_flushing",
    "store_for",
]


def store_for(location: str, options: Mapping[str, Any] | None = None) -> Store:
    return ObjectStore(options or {}) if is_url(location) else Store()
