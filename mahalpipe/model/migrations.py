"""Bringing the documents of released formats forward. Nothing here knows today's classes."""

from typing import Any

import numpy as np

from mahalpipe.encoding import digest

Document = dict[str, Any]
Arrays = dict[str, np.ndarray]


def migrate(body: Document, version: int, model_id: str, arrays: Arrays) -> Document:
    """The body of a stored model in today's format. Raises ValueError if it is damaged."""
    if version == 1:
        if _id_in_format_1(body, arrays) != model_id:
            raise ValueError("its contents do not match its model_id")
        body = _from_format_1(body)
    return body


def _id_in_format_1(body: Document, arrays: Arrays) -> str:
    """That format had no checksum but its id, a hash of these values in this order."""

    def numbers(value: Any, dtype: type = np.float64) -> Any:
        if isinstance(value, dict) and "array" in value:
            return arrays[value["array"]]
        if isinstance(value, dict):
            return {name: numbers(item) for name, item in value.items()}
        return np.array(value, dtype) if isinstance(value, list) else value

    features = [
        (f, None) if isinstance(f, str) else next(iter(f.items())) for f in body["features"]
    ]
    hashed = {"features": features}
    hashed |= {name: body[name] for name in ("settings", "keys", "label_type")}
    for name in ("gaussians", "small", "overall", "pca", "classifier", "reference"):
        hashed[name] = numbers(body[name], bool if name == "small" else np.float64)
    return digest(hashed | {"training": None, "warnings": None})


def _from_format_1(body: Document) -> Document:
    settings = body["settings"]
    label = settings["classify.label"]
    group_by = settings["group_by"]
    survey_mean = body["overall"]["mean"][0]
    classify = {
        name: settings[f"classify.{name}"]
        for name in ("label", "method", "priors", "holdout", "svm")
    }
    classify |= {"priors": classify["priors"] or "proportional", "holdout_by_place": True}
    return {
        "features": body["features"],
        "spec": {
            "estimator": settings["model.estimator"],
            "group_by": group_by,
            "classify": classify if label else None,
            "weights": settings["model.weights"],
            "pca": settings["model.pca"],
            "null_values": settings["null_values"],
            "stated": settings["model.mean"],
            "seed": settings.get("model.seed"),
        },
        # It saved no decision, and was scored by these defaults.
        "decision": {
            "rule": "alpha",
            "limit": 0.01,
            "p_values": "auto",
            "missing": "skip",
            "reject": False,
        },
        "strata": {
            "kind": "classes" if label else "groups" if group_by else "whole",
            "columns": [label] if label else group_by,
            "values": body["keys"],
            "label_type": body["label_type"],
            "small": body["small"],
        },
        "gaussians": body["gaussians"],
        "provenance": body["training"]
        | {"warnings": body["warnings"], "survey_mean": survey_mean, "format_version": 1},
        "unstratified": body["overall"],
        "pca": body["pca"],
        "classifier": body["classifier"],
        "reference": body["reference"],
    }
