"""A model as it is stored: model.json, and beside it an .npz file with any large arrays."""

import io
import json
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from mahalpipe.encoding import digest, indented, plain, rebuilt
from mahalpipe.errors import DataError
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.migrations import Arrays, Document, migrate
from mahalpipe.model.spec import Feature
from mahalpipe.storage import Store
from mahalpipe.version import FORMAT_VERSION, VERSION

_INLINE_NUMBERS = 10_000
_HEADER = ("format", "format_version", "written_by", "model_id", "checksum", "arrays")


def model_files(model: FittedModel, name: str = "model.json") -> dict[str, bytes]:
    """Each file's name and contents, in the order to write them."""
    arrays: Arrays = {}

    def set_apart(array: np.ndarray) -> dict[str, Any] | None:
        if array.ndim > 1 and not array.size:  # lists would lose its shape
            return {"empty": list(array.shape)}
        if array.size <= _INLINE_NUMBERS:
            return None
        array_name = f"array{len(arrays)}"
        arrays[array_name] = array
        return {"array": array_name}

    body = plain(model, set_apart) | {"features": model.feature_entries}
    arrays_name = f"{PurePosixPath(name).stem}-{model.model_id}.npz" if arrays else None
    checksum = _checksum(model.model_id, body, arrays)
    header = ("mahalpipe-model", FORMAT_VERSION, VERSION, model.model_id, checksum, arrays_name)
    document = dict(zip(_HEADER, header, strict=True)) | body
    files = {}
    if arrays_name:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        files[arrays_name] = buffer.getvalue()
    return files | {name: indented(document, 1).encode(errors="backslashreplace") + b"\n"}


def save_model(model: FittedModel, store: Store, path: str) -> None:
    folder, _, name = _file_path(store, path).rpartition("/")
    for file_name, contents in model_files(model, name).items():
        store.write(f"{folder}/{file_name}", contents)


def load_model(store: Store, path: str) -> FittedModel:
    """`path` is a model file, or an output folder."""
    path = _file_path(store, path)
    text = store.read(path)
    if text is None:
        raise DataError(f"There is no model at {path}. Check the path, or run `mahalpipe fit`.")
    try:
        document = json.loads(text)
        version = document["format_version"]
        if version > FORMAT_VERSION:
            raise DataError(
                f"{path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade mahalpipe."
            )
        arrays = _read_arrays(store, path, document["arrays"])
        body = {name: value for name, value in document.items() if name not in _HEADER}
        model_id = document["model_id"]
        if version > 1 and document["checksum"] != _checksum(model_id, body, arrays):
            raise ValueError("its contents do not match its checksum")
        body = migrate(body, version, model_id, arrays)
        verbatim = body["provenance"]["format_version"] == 1
        body["features"] = [Feature.from_entry(entry, verbatim) for entry in body["features"]]
        model = rebuilt(FittedModel, body, partial(_array, arrays))
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(
            f"{path} is not a mahalpipe model, or is damaged ({type(error).__name__}: {error}). "
            "A model is what `mahalpipe fit` or `run` writes: name that, or fit again."
        ) from None
    return replace(model, known_id=model_id)


def _array(arrays: Arrays, reference: dict[str, Any]) -> np.ndarray:
    return np.zeros(reference["empty"]) if "empty" in reference else arrays[reference["array"]]


def _checksum(model_id: str, body: Document, arrays: Arrays) -> str:
    """Of the document as written, whatever classes later releases read it into."""
    return digest(model_id, json.dumps(body, sort_keys=True), sorted(arrays.items()))


def _read_arrays(store: Store, path: str, name: str | None) -> Arrays:
    if name is None:
        return {}
    beside = f"{path.rpartition('/')[0]}/{PurePosixPath(name).name}"
    if (contents := store.read(beside)) is None:
        raise DataError(f"{path} needs {beside}. Copy the two files together.")
    return dict(np.load(io.BytesIO(contents), allow_pickle=False))


def _file_path(store: Store, path: str) -> str:
    return f"{path}/model.json" if store.is_folder(path) else path
