"""Judging a batch: its distances, p-values and outliers, under one model and one job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mahalpipe.engine import Engine
from mahalpipe.engine.passes import run_pass
from mahalpipe.fitting.rows import Selector, missing_value
from mahalpipe.fitting.survey import stack_bytes
from mahalpipe.job import Settings
from mahalpipe.model.distances import Note, Scores, score_rows
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.law import Law
from mahalpipe.sources.batches import Batch, NullValues, Reader, bind
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.units import Unit
from mahalpipe.stats.arrays import Columns, Floats, Ints, Mask
from mahalpipe.stats.selection import PValueCounts, Top

if TYPE_CHECKING:
    from mahalpipe.sources.expressions import Expression

NO_LABEL = -2


class Rule(NamedTuple):
    kind: str  # alpha, distance, fdr or top
    limit: float  # for fdr, once a pass has found it, the cutoff on p
    chosen: Ints | None = None  # for top, once a pass has found them, the rows' positions


@dataclass(frozen=True, eq=False)
class Verdict:
    columns: Columns
    scores: Scores
    distance: Floats
    p_values: Floats
    is_outlier: Mask  # False for a row that was not scored
    scored: Mask | None  # None when every row was
    fitted: Mask | None
    labels: Ints | None  # true class codes: -1 for one that the model lacks, or `NO_LABEL`

    @property
    def noteworthy(self) -> Mask:
        """The rows that `output.rows: outliers` keeps."""
        return self.is_outlier | ~self.scores.scored


@dataclass(frozen=True, eq=False)
class Membership:
    """Recognises the rows that the model was fitted on, which the exact law treats apart."""

    files: Mapping[str, str]  # identity to the name that the file had in training
    where: "Expression | None"
    selector: Selector

    def fitted(self, batch: Batch, scores: Scores, labels: Ints | None) -> Mask:
        fitted = np.zeros(len(batch), bool)
        for piece, rows, _ in batch.by_piece():
            fitted[rows] = piece.identity in self.files
        if not fitted.any():
            return fitted
        if self.where is not None:
            fitted &= batch.meets(self.where)
        if labels is not None:
            fitted &= labels == scores.codes
        fitted &= self.selector.eligible(batch, names=self.files)
        return fitted & (scores.notes != Note.partial)


@dataclass(frozen=True, eq=False, repr=False)
class Scorer:
    model: FittedModel
    reader: Reader
    law: Law
    rule: Rule
    missing: str
    reject: bool
    posteriors: bool
    label: str | None  # the column of true classes, if the input has it
    membership: Membership | None
    offsets: Mapping[tuple[str, int], int]  # for top: where each unit starts in the input

    @classmethod
    def make(
        cls,
        job: Settings,
        model: FittedModel,
        dataset: Dataset[Unit],
        carried: Sequence[str],
        trained: Mapping[str, str],
    ) -> "Scorer":
        """`trained` is the files that this job fitted on."""
        catalog, law = dataset.catalog, Law.choose(model, job.outliers.p_values)
        for name in model.group_by:
            catalog.require_key(name, "group_by")
        label = model.label if model.label in catalog else None
        if label:
            catalog.require_key(label, "classify.label", everywhere=False)

        membership, others = None, []
        pieces = (piece for unit in dataset.units for piece in unit.pieces)
        if law.exact.any() and any(piece.identity in trained for piece in pieces):
            text = job.train.where if job.train else None
            where = bind(text, "train.where", catalog, condition=True) if text else None
            membership = Membership(trained, where, Selector.for_job(job, model.feature_names))
            others = [*(where.stored if where else ()), *filter(None, [job.model.weights])]

        keys = [label] if label else model.group_by
        codes: list[NullValues] = [model.settings["null_values"], job.input.null_values]
        reader = Reader.for_catalog(
            catalog, model.features, codes, dataset.where, keys, others, carried
        )
        if job.output.has_class_extras:
            fitting = max((1 << 21) // len(model.keys), 2048)
            reader = reader.with_request(batch_rows=min(reader.request.batch_rows, fitting))
        [(kind, limit)] = job.outliers.rules.items()
        return cls(
            model.for_input(reader.resolution),
            reader,
            law,
            Rule(kind, limit),
            job.outliers.missing,
            bool(job.classify and job.classify.reject),
            "class_probabilities" in job.output.extra,
            label,
            membership,
            {},
        )

    @property
    def shared_bytes(self) -> int:
        return stack_bytes(*self.model.gaussians.mean.shape) // 3

    def with_cutoff(self, engine: Engine, dataset: Dataset[Unit]) -> "Scorer":
        """Makes the pass that `top` and `fdr` need."""
        kind, limit, _ = self.rule
        if kind not in ("top", "fdr"):
            return self
        starts = np.cumsum([0, *(unit.n_rows for unit in dataset.units)]).tolist()
        scorer = replace(
            self, offsets=dict(zip(map(_unit_id, dataset.units), starts, strict=False))
        )
        step = partial(_cutoff_summary, scorer)
        shared = self.shared_bytes + (160 * int(limit) if kind == "top" else 0)
        reader = self.reader.without_carried()
        found = run_pass(engine, "Finding the cutoff", dataset, reader, step, shared)
        if isinstance(found, Top):
            return replace(scorer, rule=Rule(kind, limit, found.positions))
        return replace(scorer, rule=Rule(kind, found.cutoff() if found else 0.0))

    def measure(self, batch: Batch) -> tuple[Scores, Mask | None, Ints | None]:
        """The scores, which rows were fitted on, and the true classes."""
        model, groups, labels = self.model, None, None
        if model.group_by:
            keys, codes = batch.keys(model.group_by)
            groups = model.codes_of(keys)[codes]
        elif self.label:
            keys, codes = batch.keys([self.label])
            labels = np.where([key == (None,) for key in keys], NO_LABEL, model.codes_of(keys))[
                codes
            ]
        scores = score_rows(
            model, batch.features, groups, self.missing == "partial", self.posteriors
        )
        if self.missing == "error" and (scores.notes == Note.missing).any():
            raise missing_value(batch, tuple(model.feature_names))
        fitted = self.membership.fitted(batch, scores, labels) if self.membership else None
        return scores, fitted, labels

    def judge(self, batch: Batch) -> Verdict:
        scores, fitted, labels = self.measure(batch)
        distance, p_values = np.sqrt(scores.squared), self.law.p_values(scores, fitted)
        kind, limit, chosen = self.rule
        if chosen is not None:
            positions, is_outlier = self.positions(batch), np.zeros(len(batch), bool)
            first, last = chosen.searchsorted([positions[0], positions[-1] + 1])
            is_outlier[positions.searchsorted(chosen[first:last])] = True
        elif kind == "distance":
            is_outlier = distance > limit
        else:
            is_outlier = p_values < limit if kind == "alpha" else p_values <= limit
        scored = None if scores.notes.max() < Note.missing else scores.scored
        if scored is not None:
            is_outlier &= scored
        if self.reject:
            notes = np.maximum(scores.notes, is_outlier * np.uint8(Note.rejected))
            scores = replace(scores, notes=notes)
        return Verdict(
            batch.features, scores, distance, p_values, is_outlier, scored, fitted, labels
        )

    def positions(self, batch: Batch) -> Ints:
        return self.offsets[_unit_id(batch.unit)] + batch.positions()


def _unit_id(unit: Unit) -> tuple[str, int]:
    return unit.pieces[0].name, unit.pieces[0].first_row


def _cutoff_summary(scorer: Scorer, batch: Batch) -> Top | PValueCounts:
    scores, fitted, _ = scorer.measure(batch)
    kind, limit, _ = scorer.rule
    if kind == "fdr":
        return PValueCounts.from_p_values(limit, scorer.law.p_values(scores, fitted)[scores.scored])
    surprise, scored = scorer.law.surprise(scores, fitted), scores.scored
    return Top.from_scores(int(limit), surprise[scored], scorer.positions(batch)[scored])
