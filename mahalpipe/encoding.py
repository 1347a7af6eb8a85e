"""Exact, pickle-free encodings of trees of dataclasses, containers and arrays."""

import base64
import hashlib
import json
import math
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

_compact = json.JSONEncoder(ensure_ascii=False).encode


def field_values(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}


def to_bytes(tree: Any) -> bytes:
    """JSON that keeps every bit of each array. Dataclasses become dicts, and tuples lists."""

    def encode(value: Any) -> Any:
        if is_dataclass(value):
            return field_values(value)
        if isinstance(value, np.generic):
            return value.item()
        data = base64.b64encode(value.tobytes()).decode()
        return {"$array": data, "dtype": value.dtype.str, "shape": value.shape}

    return json.dumps(tree, default=encode, separators=(",", ":")).encode()


def from_bytes(data: bytes) -> Any:
    def decode(value: dict[str, Any]) -> Any:
        if value.keys() != {"$array", "dtype", "shape"}:
            return value
        flat = np.frombuffer(base64.b64decode(value["$array"]), value["dtype"])
        return flat.reshape(value["shape"])

    return json.loads(data, object_hook=decode)


def digest(*parts: Any) -> str:
    """Sixteen hex digits that change whenever any of the parts does."""
    hasher = hashlib.sha256()

    def encode(value: Any) -> Any:
        if is_dataclass(value):
            return field_values(value)
        if isinstance(value, np.generic):
            return value.item()
        hasher.update(np.ascontiguousarray(value).data)
        return value.shape

    hasher.update(json.dumps(parts, default=encode).encode())
    return hasher.hexdigest()[:16]


def indented(tree: Any, levels: int, margin: str = "\n") -> str:
    """JSON with a line per item of the outer `levels`. Python's own indenting is many times
    slower, and gives each number of a matrix a line."""
    if not (levels and tree and isinstance(tree, dict | list)):
        return _compact(tree)
    inner = margin + " "
    if isinstance(tree, list):
        return f"[{','.join(inner + indented(each, levels - 1, inner) for each in tree)}{margin}]"
    items = (f"{inner}{_compact(k)}: {indented(v, levels - 1, inner)}" for k, v in tree.items())
    return f"{{{','.join(items)}{margin}}}"


def plain(tree: Any) -> Any:
    """The tree in strict JSON's types: infinities become "inf" and "-inf", and NaN None."""
    if isinstance(tree, float):
        return float(tree) if math.isfinite(tree) else None if math.isnan(tree) else str(tree)
    if isinstance(tree, dict):
        return {key: plain(value) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        return [plain(value) for value in tree]
    return plain(tree.tolist()) if isinstance(tree, (np.ndarray, np.generic)) else tree
