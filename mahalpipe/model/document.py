"""model.json, and the .npz file beside it that holds the arrays of a large model."""

import io
import json
import zipfile
from dataclasses import is_dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from mahalpipe.encoding import field_values, indented, plain
from mahalpipe.errors import DataError
from mahalpipe.model.classifiers import GaussianClassifier, SvmClassifier
from mahalpipe.model.fitted import Feature, FittedModel
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.pca import Pca
from mahalpipe.storage import Store
from mahalpipe.version import FORMAT_VERSION, VERSION

_INLINE_NUMBERS = 10_000


def model_files(model: FittedModel, name: str = "model.json") -> dict[str, bytes]:
    """Each file's name and contents, in the order to write them."""
    large: dict[str, np.ndarray] = {}

    def encode(value: Any, path: str) -> Any:
        if is_dataclass(value):
            return {key: encode(item, f"{path}.{key}") for key, item in field_values(value).items()}
        if isinstance(value, np.ndarray) and value.size > _INLINE_NUMBERS:
            large[path] = value
            return {"array": path}
        return plain(value)

    body = {key: encode(value, key) for key, value in field_values(model).items() if key != "keys"}
    body["features"] = model.feature_entries
    arrays = f"{PurePosixPath(name).stem}-{model.model_id}.npz" if large else None
    document = {
        "format": "mahalpipe-model",
        "format_version": FORMAT_VERSION,
        "written_by": VERSION,
        "model_id": model.model_id,
        "arrays": arrays,
        **body,
        "keys": model.keys,
    }
    files = {}
    if arrays:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **large)
        files[arrays] = buffer.getvalue()
    return files | {name: indented(document, 1).encode() + b"\n"}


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
        if document["format_version"] > FORMAT_VERSION:
            raise DataError(
                f"{path} has format version {document['format_version']}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade mahalpipe."
            )
        large: Any = {}
        if document["arrays"]:
            beside = f"{path.rpartition('/')[0]}/{PurePosixPath(document['arrays']).name}"
            if (contents := store.read(beside)) is None:
                raise DataError(f"{path} needs {beside}. Copy the two files together.")
            large = np.load(io.BytesIO(contents), allow_pickle=False)
        model = _decode(document, large)
        if model.model_id != document["model_id"]:
            raise ValueError("its contents do not match its model_id")
    except (ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        raise DataError(
            f"{path} is not a mahalpipe model, or is damaged ({type(error).__name__}: {error}). "
            "A model is what `mahalpipe fit` or `run` writes: name that, or fit again."
        ) from None
    return model


def _file_path(store: Store, path: str) -> str:
    return f"{path}/model.json" if store.is_folder(path) else path


def _decode(document: dict[str, Any], large: Any) -> FittedModel:
    def array(value: Any, dtype: type = np.float64) -> Any:
        if isinstance(value, dict):
            return large[value["array"]]
        return np.array(value, dtype) if isinstance(value, list) else value

    def build(kind: type, values: dict[str, Any] | None) -> Any:
        return values and kind(**{key: array(value) for key, value in values.items()})

    classifier = document["classifier"]
    if classifier and "gaussians" in classifier:
        gaussians = build(Gaussians, classifier["gaussians"])
        log_prior = array(classifier["log_prior"])
        classifier = GaussianClassifier(gaussians, log_prior, classifier["has_posterior"])
    else:
        classifier = build(SvmClassifier, classifier)
    return FittedModel(
        features=tuple(
            Feature(each) if isinstance(each, str) else Feature(*each.popitem())
            for each in document["features"]
        ),
        settings=document["settings"],
        keys=tuple(map(tuple, document["keys"])),
        label_type=document["label_type"],
        gaussians=build(Gaussians, document["gaussians"]),
        small=array(document["small"], bool),
        overall=build(Gaussians, document["overall"]),
        pca=build(Pca, document["pca"]),
        classifier=classifier,
        reference=array(document["reference"]),
        training=document["training"],
        warnings=tuple(document["warnings"]),
    )
