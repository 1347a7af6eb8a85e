"""Distances and classes for rows given as arrays. Files and in-memory tables both come here."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mahalpipe.model.classifiers import GaussianClassifier, SvmClassifier
from mahalpipe.model.fitted import FittedModel
from mahalpipe.stats.arrays import (
    Columns,
    Floats,
    Ints,
    Mask,
    complete_rows,
    select,
    spans,
    stacked,
    tiles,
)
from mahalpipe.stats.discriminant import Discriminant
from mahalpipe.stats.marginal import partial_distance


class Note(IntEnum):
    """Why a row is special. Of several that apply, the highest is given."""

    none = 0
    small_group = 1
    partial = 2
    rejected = 3
    breaks_constraint = 4
    missing = 5
    unknown_group = 6


@dataclass(frozen=True, eq=False)
class Scores:
    """The distances and classes of some rows, before any p-value."""

    squared: Floats  # NaN for a row that was not scored
    rank: Ints | int  # degrees of freedom, per row where they differ
    codes: Ints  # the row's group or predicted class; zero where it has none
    notes: NDArray[np.uint8]
    confidence: Floats | None  # the predicted class's posterior, or the SVM's margin
    posteriors: Floats | None  # (n_classes, n_rows), when asked for

    @property
    def scored(self) -> Mask:
        return self.notes < Note.missing


def score_rows(
    model: FittedModel,
    columns: Columns,
    groups: Ints | None = None,
    partial: bool = False,
    posteriors: bool = False,
) -> Scores:
    """`groups` holds each row's code under `group_by`, or -1 for a group that the model lacks."""
    n_rows = len(columns[0])
    gaussians = model.gaussians
    notes = np.zeros(n_rows, np.uint8)
    codes = np.zeros(n_rows, np.intp) if groups is None else np.maximum(groups, 0)
    confidence = table = squared = None
    # Missing values are left to spread through the arithmetic, and found afterwards.
    with np.errstate(all="ignore"):
        if model.classifier is not None:
            codes, confidence, table, squared = _classify(model, columns, partial, posteriors)
        if squared is None:
            squared = gaussians.squared_distance(columns, codes)
        ranks = gaussians.factor.rank
        rank: Ints | int = int(ranks[0]) if ranks.min() == ranks.max() else ranks[codes]
        if model.strata.small is not None and model.strata.small.any():
            notes[model.strata.small[codes]] = Note.small_group

        odd = np.flatnonzero(~np.isfinite(squared))
        if len(odd):
            values = stacked(select(columns, odd))
            gapped = ~complete_rows(values)
            squared[odd] = np.where(gapped, np.nan, np.inf)
            notes[odd[gapped]] = Note.missing
            if gaussians.constraints is not None:
                notes[odd[~gapped]] = Note.breaks_constraint
            if partial:
                usable = gapped & np.isfinite(values).any(axis=0)
                rows = odd[usable]
                found = partial_distance(gaussians, values.compress(usable, axis=1), codes[rows])
                squared[rows] = np.where(found.broken, np.inf, found.squared)
                notes[rows] = np.where(found.broken, Note.breaks_constraint, Note.partial)
                rank = np.full(n_rows, rank)
                rank[rows] = found.rank
    if groups is not None and n_rows and groups.min() < 0:
        squared[groups < 0] = np.nan
        notes[groups < 0] = Note.unknown_group
    return Scores(squared, rank, codes, notes, confidence, table)


def class_distances(model: FittedModel, columns: Columns, partial: bool) -> Floats:
    """(n_classes, n_rows): each row's distance from every class."""
    gaussians = model.gaussians
    n_rows = len(columns[0])
    every_class = Discriminant(gaussians, np.zeros(len(model.strata)))
    distances = np.hstack(
        [every_class.squared_distances(select(columns, rows)) for rows in tiles(columns)]
    )
    # Gaps and constraints need the slower way, class by class.
    special = np.full(n_rows, gaussians.constraints is not None)
    rows = np.flatnonzero(special | ~complete_rows(columns) if partial else special)
    values = stacked(select(columns, rows))
    for code in range(len(distances) if len(rows) else 0):
        found = partial_distance(gaussians, values, np.full(len(rows), code))
        distances[code, rows] = np.where(found.broken, np.inf, found.squared)
    return np.sqrt(distances, out=distances)


def euclidean_distance(model: FittedModel, columns: Columns, codes: Ints) -> Floats:
    """From the row's own mean, over the features that it has."""
    squared = np.zeros(len(codes))
    for column, means in zip(columns, model.gaussians.mean.T, strict=True):
        gap = column - (means[0] if len(means) == 1 else means[codes])
        with np.errstate(over="ignore"):
            squared += np.where(np.isfinite(gap), gap * gap, 0.0)
    return np.sqrt(squared)


class _Prediction(NamedTuple):
    """What a classifier gives for some rows."""

    codes: Ints
    confidence: Floats | None
    posteriors: Floats | None
    squared: Floats | None  # from the predicted class, where the classifier had to find it anyway


def _classify(model: FittedModel, columns: Columns, partial: bool, posteriors: bool) -> _Prediction:
    classifier = model.classifier
    n_rows = len(columns[0])
    n_classes = len(model.strata)
    gaussian = classifier if isinstance(classifier, GaussianClassifier) else None
    has_posterior = gaussian is not None and gaussian.has_posterior
    measures = not (model.gaussians.shared or model.pca or model.gaussians.constraints)
    codes = np.empty(n_rows, np.intp)
    confidence = np.empty(n_rows)
    squared = np.empty(n_rows)
    table = np.empty((n_classes, n_rows)) if posteriors else None
    for rows in spans(n_rows, int(np.clip((1 << 17) // n_classes, 2048, 8192))):
        inputs = select(columns, rows)
        if model.pca is not None:
            inputs = model.pca.project(inputs)
        if gaussian is None:
            assert isinstance(classifier, SvmClassifier)
            scores = classifier.decisions(inputs)
        elif measures:
            distances = gaussian.squared_distances(inputs)
            scores = distances * -0.5
            scores += gaussian.peaks
        else:
            scores = gaussian.log_joint(inputs)
        if gaussian and partial and len(gapped := np.flatnonzero(~complete_rows(inputs))):
            scores[:, gapped] = gaussian.log_joint_by_class(stacked(select(inputs, gapped)))

        best, codes[rows] = _highest(scores)
        if measures:
            squared[rows] = distances.take(codes[rows] * len(best) + np.arange(len(best)))
        if has_posterior:
            scores -= best
            best = 1 / np.exp(scores, out=scores).sum(axis=0)
            if table is not None:
                table[:, rows] = scores * best
        confidence[rows] = best
    confident = has_posterior or gaussian is None
    return _Prediction(
        codes, confidence if confident else None, table, squared if measures else None
    )


def _highest(scores: Floats) -> tuple[Floats, Ints]:
    """Each column's maximum, and the first row that has it. `argmax` would transpose the table."""
    best = scores.max(axis=0)
    n_classes = len(scores)
    places = np.arange(n_classes, 0, -1, dtype=np.min_scalar_type(n_classes))[:, None]
    return best, n_classes - np.maximum(((scores == best) * places).max(axis=0), 1)
