"""The one serialiser: trees of dataclasses, containers and arrays, as JSON and without pickle.

A dataclass is written field by field, and read back by its annotations. A field that is None and
defaults to None is left out, so a new optional field changes nothing that is already stored.
"""

import base64
import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, cast, get_args, get_origin, get_type_hints

import numpy as np

FindArray = Callable[[dict[str, Any]], np.ndarray]
_Decoder = Callable[[Any, FindArray | None], Any]

# As a field's `metadata`: it describes this run, and is not stored.
TRANSIENT = {"transient": True}

_compact = json.JSONEncoder(ensure_ascii=False).encode
_SEAL_START = b'{"sha256":"%s","body":'
_CHECKSUM = slice(11, 75)
_BODY_START = 84


@cache
def _stored_fields(kind: Any) -> list[tuple[str, bool]]:
    """Each one's name, and whether it may be left out when it is None."""
    stored = (field for field in fields(kind) if field.metadata != TRANSIENT)
    return [(field.name, field.default is None) for field in stored]


def _simpler(value: Any) -> Any:
    """One step from a value that is no array toward JSON's types."""
    if is_dataclass(value):
        return {
            name: item
            for name, optional in _stored_fields(cast(Any, type(value)))
            if (item := getattr(value, name)) is not None or not optional
        }
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.model_dump()  # a section of a job


def _json(tree: Any, refer: Callable[[np.ndarray], Any]) -> bytes:
    def default(value: Any) -> Any:
        return refer(value) if isinstance(value, np.ndarray) else _simpler(value)

    return json.dumps(tree, default=default, separators=(",", ":")).encode()


def plain(tree: Any, refer: Callable[[np.ndarray], Any] = lambda _: None) -> Any:
    """The tree in strict JSON's types: infinities become "inf" and "-inf", and NaN None.

    An array becomes nested lists, unless `refer` gives a dict to stand for it.
    """
    if isinstance(tree, float):
        if math.isfinite(tree):
            return float(tree)
        return None if math.isnan(tree) else str(tree)
    if isinstance(tree, str | int | None):
        return tree
    if isinstance(tree, dict):
        return {name: plain(value, refer) for name, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [plain(value, refer) for value in tree]
    if isinstance(tree, np.ndarray):
        return refer(tree) or (tree.tolist() if np.isfinite(tree).all() else plain(tree.tolist()))
    return plain(_simpler(tree), refer)


def rebuilt[T](kind: type[T], tree: Any, find_array: FindArray | None = None) -> T:
    """The value of type `kind` that was written as `tree`."""
    return _decoder(cast(Any, kind))(tree, find_array)


def _as_written(tree: Any, _: FindArray | None) -> Any:
    return tree


@cache
def _decoder(kind: Any) -> _Decoder:
    origin = get_origin(kind)
    arguments = get_args(kind)
    if hasattr(origin, "__value__"):  # NumPy's NDArray is an alias in its later releases
        return _decoder(origin.__value__[arguments])
    if origin in (Union, UnionType):
        return _union_decoder([each for each in arguments if each is not NoneType])
    if origin is np.ndarray:
        return _array_decoder(get_args(arguments[1])[0])
    if origin is dict or origin is list or origin is tuple:
        return _container_decoder(origin, _decoder(arguments[origin is dict]))
    if kind is bytes:
        return lambda text, _: base64.b64decode(text)
    if hasattr(kind, "model_validate"):
        return lambda tree, _: kind.model_validate(tree)
    if is_dataclass(kind) or hasattr(kind, "_fields"):
        return _record_decoder(kind)
    return _as_written


def _union_decoder(members: list[Any]) -> _Decoder:
    """Dataclasses in a union are told apart by the fields that they require."""
    if len(members) > 1 and not all(map(is_dataclass, members)):
        return _as_written

    def fits(member: Any, tree: dict[str, Any]) -> bool:
        return all(f.name in tree for f in fields(member) if f.default is MISSING)

    def decode(tree: Any, find: FindArray | None) -> Any:
        if tree is None:
            return None
        member = next((each for each in members[:-1] if fits(each, tree)), members[-1])
        return _decoder(member)(tree, find)

    return decode


def _array_decoder(scalar: Any) -> _Decoder:
    dtype = {np.integer: np.int64, np.floating: np.float64}.get(get_origin(scalar), scalar)

    def decode(tree: Any, find: FindArray | None) -> np.ndarray:
        return find(tree) if find and isinstance(tree, dict) else np.array(tree, dtype)

    return decode


def _container_decoder(container: Any, item: _Decoder) -> _Decoder:
    """Its items are all of one type."""
    if item is _as_written:
        return lambda tree, _: container(tree)
    if container is dict:
        return lambda tree, find: {name: item(each, find) for name, each in tree.items()}
    return lambda tree, find: container(item(each, find) for each in tree)


def _record_decoder(kind: Any) -> _Decoder:
    decoders = {name: _decoder(hint) for name, hint in get_type_hints(kind).items()}

    def decode(tree: Any, find: FindArray | None) -> Any:
        items = tree.items() if isinstance(tree, dict) else zip(decoders, tree, strict=False)
        return kind(**{name: decoders[name](each, find) for name, each in items})

    return decode


def digest(*parts: Any) -> str:
    """Sixteen hex digits that change whenever any of the parts does."""
    hasher = hashlib.sha256()

    def hashed(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return _simpler(value)
        hasher.update(np.ascontiguousarray(value).data)
        return value.shape

    hasher.update(json.dumps(parts, default=hashed).encode())
    return hasher.hexdigest()[:16]


def seal(value: Any, purpose: str) -> bytes:
    """A line of JSON with a checksum, followed by the bytes of any arrays. The purpose is summed
    too, so that one record cannot pass for another."""
    arrays: list[Any] = []
    size = 0

    def refer(array: np.ndarray) -> dict[str, Any]:
        nonlocal size
        arrays.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        size += array.nbytes
        return {"at": size - array.nbytes, "dtype": array.dtype.str, "shape": array.shape}

    body = _json(value, refer)
    hasher = hashlib.sha256(purpose.encode() + body)
    for array in arrays:
        hasher.update(array)
    return b"".join([_SEAL_START % hasher.hexdigest().encode(), body, b"}\n", *arrays])


def unseal[T](kind: type[T], data: bytes | None, purpose: str) -> T | None:
    """None unless `data` is whole, and was sealed for this purpose."""
    if data is None:
        return None
    end = data.find(b"\n") if b"\n" in data else len(data)
    body = data[_BODY_START : end - 1]
    arrays = memoryview(data)[end + 1 :]
    hasher = hashlib.sha256(purpose.encode() + body)
    hasher.update(arrays)
    if hasher.hexdigest().encode() != data[_CHECKSUM]:
        return None

    def find(place: dict[str, Any]) -> np.ndarray:
        flat = np.frombuffer(arrays, place["dtype"], math.prod(place["shape"]), place["at"])
        return flat.reshape(place["shape"]).copy()  # aligned, as BLAS had it at first

    return rebuilt(kind, json.loads(body), find)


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
