"""Distances and classes for rows given as arrays. Files and in-memory tables both come here."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mahalpipe.model.classifiers import GaussianClassifier, SvmClassifier
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.scores import Note, Scores
from mahalpipe.stats.arrays import (
    Columns,
    Floats,
    Ints,
    complete_rows,
    highest,
    masked,
    select,
    spans,
    stacked,
    tiles,
)
from mahalpipe.stats.gaussians import Gaussians
from mahalpipe.stats.marginal import partial_distance
from mahalpipe.stats.mixture import Mixture
from mahalpipe.stats.reasons import explained


def score_rows(
    model: FittedModel, columns: Columns, groups: Ints | None = None, posteriors: bool = False
) -> Scores:
    """`groups` holds each row's code under `group_by`, or -1 for a group that the model lacks."""
    n_rows = len(columns[0])
    partial = model.decision.missing == "partial"
    codes = np.zeros(n_rows, np.intp) if groups is None else np.maximum(groups, 0)
    confidence = table = squared = None
    with np.errstate(all="ignore"):
        if model.classifier is not None:
            codes, confidence, table, squared = _classify(model, columns, partial, posteriors)
    first_format = model.provenance.format_version == 1
    scores = measure(model.gaussians, columns, codes, partial, squared, first_format)
    scores = under_mixture(model.mixture, columns, scores)
    notes = scores.notes
    if (small := model.strata.small) is not None and small.any():
        np.maximum(notes, small[codes] * np.uint8(Note.small_group), out=notes)
        if model.law.calibrated and model.strata.single is not None:
            # It is its group's mean, so its distance says nothing.
            alone = (scores.reported < 1e-9) & model.strata.single[codes]
            scores.squared[alone] = np.nan
            notes[alone] = Note.single_row
    if groups is not None and n_rows and groups.min() < 0:
        scores.squared[groups < 0] = np.nan
        notes[groups < 0] = Note.unknown_group
    if scores.from_cluster is not None:
        scores.from_cluster[np.isnan(scores.squared)] = np.nan
    return replace(scores, confidence=confidence, posteriors=table)


@np.errstate(all="ignore")
def measure(
    gaussians: Gaussians,
    columns: Columns,
    codes: Ints,
    partial: bool,
    squared: Floats | None = None,
    infinite_breaks: bool = False,
) -> Scores:
    """Each row's distance from the Gaussian with its code, unless that is `squared` already."""
    broken = None
    if squared is None:
        squared, broken = gaussians.measure(columns, codes)
    notes = np.zeros(len(codes), np.uint8)
    ranks = gaussians.factor.rank
    rank: Ints | int = int(ranks[0]) if ranks.min() == ranks.max() else ranks[codes]
    # Missing values are left to spread through the arithmetic, and found afterwards.
    if len(odd := np.flatnonzero(~np.isfinite(squared))):
        values = stacked(select(columns, odd))
        gapped = ~complete_rows(values)
        squared[odd] = np.where(gapped, np.nan, np.inf)
        notes[odd[gapped]] = Note.missing
        if broken is not None:
            broken[odd[gapped]] = False
        if partial:
            usable = gapped & np.isfinite(values).any(axis=0)
            rows = odd[usable]
            found = partial_distance(gaussians, values.compress(usable, axis=1), codes[rows])
            squared[rows] = found.squared
            notes[rows] = Note.partial
            rank = np.full(len(codes), rank)
            rank[rows] = found.rank
            if broken is not None:
                broken[rows] = found.broken
    if broken is not None and len(rows := np.flatnonzero(broken)):
        if infinite_breaks:
            squared[rows] = np.inf
        else:
            for run in spans(len(rows), (1 << 20) // len(columns) ** 2):
                at = rows[run]
                values = stacked(select(columns, at))
                broken[at] = gaussians.breaks_beyond_rounding(values, codes[at], squared[at])
        notes[broken] = Note.breaks_constraint
    return Scores(squared, rank, codes, notes, broken)


@np.errstate(all="ignore")
def under_mixture(mixture: Mixture | None, columns: Columns, scores: Scores) -> Scores:
    """The same rows and notes, judged by the mixture if there is one."""
    if mixture is None:
        return scores
    placed = mixture.place(columns, scores.codes, has_gaps=bool(scores.notes.any()))
    squared = np.where(np.isnan(scores.squared), np.nan, mixture.unusualness(placed, scores.codes))
    return replace(
        scores,
        squared=squared,
        rank=len(columns),
        cluster=placed.cluster,
        from_cluster=placed.squared,
    )


@np.errstate(all="ignore")
def explain_rows(
    model: FittedModel, values: Floats, scores: Scores, rows: Ints
) -> tuple[Floats, Floats]:
    """For the `values` of these rows, (n_rows, n_features): the root of each feature's share, and
    its expected value."""
    codes = scores.codes[rows]
    if (mixture := model.mixture) is None:
        return explained(model.gaussians, values, codes)
    clusters = mixture.explaining(mixture.place(values, codes), codes)
    root, expected = mixture.explain(values, codes, clusters)
    if scores.broken is not None and (broken := scores.broken[rows]).any():
        root[broken], expected[broken] = explained(
            model.gaussians, values[:, broken], codes[broken]
        )
    return root, expected


def without_no_data(model: FittedModel, columns: Columns) -> Columns:
    """With gaps for the no-data codes that the fit found, unless a gap would stop the run."""
    if not model.no_data or model.decision.missing == "error":
        return columns
    return masked(columns, [model.no_data.get(name, []) for name in model.feature_names])


def nearest_other_class(model: FittedModel, columns: Columns, scores: Scores) -> Scores:
    """The rows' distances from the class, besides their own, that they are least unusual for."""
    partial = model.decision.missing == "partial"
    with np.errstate(all="ignore"):
        if model.mixture:
            levels = -model.mixture.log_densities(columns)
        else:
            distances = class_distances(model, columns, partial)
            levels = 2 * np.log(distances) - model.class_levels[:, None]
    levels[scores.codes, np.arange(len(scores.codes))] = np.inf
    codes = np.nan_to_num(levels, nan=np.inf).argmin(axis=0)
    return under_mixture(model.mixture, columns, measure(model.gaussians, columns, codes, partial))


def class_distances(model: FittedModel, columns: Columns, partial: bool) -> Floats:
    """(n_classes, n_rows): each row's distance from every class."""
    gaussians = model.gaussians
    if mixture := model.mixture:
        codes = (np.full(len(columns[0]), code) for code in range(len(model.strata)))
        return np.sqrt([mixture.place(columns, each).squared for each in codes])
    distances = np.hstack(
        [model.every_class.squared_distances(select(columns, rows)) for rows in tiles(columns)]
    )
    rows = np.flatnonzero(~complete_rows(columns) & partial)  # gaps go class by class
    values = stacked(select(columns, rows))
    for code in range(len(distances) if len(rows) else 0):
        found = partial_distance(gaussians, values, np.full(len(rows), code))
        distances[code, rows] = found.squared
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
    mixture = model.mixture if model.spec.method == "maximum_likelihood" else None
    measures = not (mixture or model.gaussians.shared or model.pca or model.gaussians.constraints)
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
        elif mixture:
            scores = mixture.log_densities(inputs) + gaussian.log_prior[:, None]
        elif measures:
            distances = gaussian.squared_distances(inputs)
            scores = distances * -0.5
            scores += gaussian.peaks
        else:
            scores = gaussian.log_joint(inputs)
        by_class = partial and not mixture
        if gaussian and by_class and not np.isfinite(scores[0]).all():
            gapped = np.flatnonzero(~complete_rows(inputs))
            scores[:, gapped] = gaussian.log_joint_by_class(stacked(select(inputs, gapped)))

        best, codes[rows] = highest(scores)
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
