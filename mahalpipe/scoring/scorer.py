"""Judging a batch: its distances, p-values and outliers, under one model and one job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from mahalpipe.engine import Engine, budget
from mahalpipe.engine.passes import run_pass
from mahalpipe.job import Settings
from mahalpipe.model.decision import Decision
from mahalpipe.model.distances import score_rows, without_no_data
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.scores import Note, Scores
from mahalpipe.model.strata import name_bytes
from mahalpipe.model.verdicts import Measured, Verdict
from mahalpipe.sources.batches import Batch, Reader
from mahalpipe.sources.dataset import Dataset
from mahalpipe.sources.selection import Selector, missing_value
from mahalpipe.sources.units import Unit
from mahalpipe.stats.arrays import Floats, Ints, Mask
from mahalpipe.stats.selection import PValueCounts, Top

if TYPE_CHECKING:
    from mahalpipe.sources.sql.expressions import Expression

NO_LABEL = -2
_CLASS_VALUES_PER_BATCH = 1 << 21


@dataclass(frozen=True, eq=False)
class Membership:
    """Recognises the rows of a large fit by their files. Its law treats them apart from new
    rows."""

    identities: frozenset[str]  # of the training files
    where: Expression | None
    selector: Selector
    with_gaps: bool

    @classmethod
    def make(cls, model: FittedModel, dataset: Dataset[Unit]) -> Membership | None:
        """None if the dataset has no such row."""
        identities = frozenset(model.provenance.identities)
        if not any(piece.identity in identities for unit in dataset.units for piece in unit.pieces):
            return None
        where = model.provenance.where
        if dataset.where and dataset.where.text == where:
            where = None
        selector = Selector.of(model.spec, model.feature_names, refuse_missing=False)
        return cls(
            identities,
            dataset.filtered_by(where, "train").where,
            selector,
            bool(model.spec.uses_gaps),
        )

    @property
    def columns(self) -> list[str]:
        """Those that it reads."""
        return [*(self.where.stored if self.where else ()), *filter(None, [self.selector.weights])]

    def fitted(self, batch: Batch, scores: Scores, labels: Ints | None) -> Mask:
        fitted = np.zeros(len(batch), bool)
        for piece, rows, _ in batch.by_piece():
            fitted[rows] = piece.identity in self.identities
        if not fitted.any():
            return fitted
        if self.where is not None:
            fitted &= batch.meets(self.where)
        if labels is not None:
            fitted &= labels == scores.codes
        if self.selector.weights or self.selector.holdout:
            eligible = self.selector.candidates(batch).eligible
            fitted &= True if eligible is None else eligible
        return fitted if self.with_gaps else fitted & (scores.notes != Note.partial)


@dataclass(frozen=True, eq=False)
class Cutoff:
    """What a pass over the whole input has found for `top` or `fdr`."""

    p_value: float = 0.0  # for fdr: the largest to flag
    positions: Ints | None = None  # for top: the rows to flag, by their places in the input


@dataclass(frozen=True, eq=False, repr=False)
class Scorer:
    """Judges the batches of one dataset under one model."""

    model: FittedModel
    reader: Reader
    posteriors: bool
    label: str | None  # the column of true classes, if the input has it
    membership: Membership | None
    offsets: Mapping[tuple[str, int], int] = field(default_factory=dict)  # where each unit starts
    cutoff: Cutoff | None = None

    @classmethod
    def make(
        cls, job: Settings, model: FittedModel, dataset: Dataset[Unit], carried: Sequence[str]
    ) -> Scorer:
        catalog = dataset.catalog
        strata = model.strata
        for name in strata.group_by:
            catalog.require_plain(name, "group_by")
        label = strata.label if strata.label in catalog else None
        if label:
            catalog.require_plain(label, "classify.label", everywhere=False)
        membership = Membership.make(model, dataset) if model.law.must_be_told else None
        reader = Reader.for_catalog(
            catalog,
            model.features,
            null_values=[model.spec.null_values, job.input.null_values],
            where=dataset.where,
            dividing=[label] if label else strata.group_by,
            others=membership.columns if membership else (),
            carried=carried,
            spec=model.spec,
        )
        if job.output.has_class_extras:
            fitting = max(_CLASS_VALUES_PER_BATCH // len(strata), 2048)
            reader = reader.with_request(batch_rows=min(reader.request.batch_rows, fitting))
        posteriors = "class_probabilities" in job.output.extra
        return cls(model.for_input(reader.resolution), reader, posteriors, label, membership)

    @property
    def shared_bytes(self) -> int:
        model = self.model
        names = name_bytes(model.strata.values)
        return shared_bytes(model.decision, len(model.strata), len(model.features), names)

    def with_cutoff(self, engine: Engine, dataset: Dataset[Unit]) -> Scorer:
        """Makes the pass that `top` and `fdr` need."""
        if not self.model.decision.spans_input:
            return self
        starts = accumulate((unit.n_rows for unit in dataset.units), initial=0)
        offsets = dict(zip(map(_unit_id, dataset.units), starts, strict=False))
        scorer = replace(self, offsets=offsets)
        reader = self.reader.without_carried()
        step: Any = scorer._top if self.model.decision.rule == "top" else scorer._small_p_values
        found = run_pass(engine, "Finding the cutoff", dataset, reader, step, self.shared_bytes)
        if isinstance(found, Top):
            return replace(scorer, cutoff=Cutoff(positions=found.positions))
        return replace(scorer, cutoff=Cutoff(found.cutoff() if found else 0.0))

    def _top(self, batch: Batch) -> Top:
        measured = self.measure(batch)
        scored = measured.scores.scored
        surprise = measured.surprise()[scored]
        return Top.from_scores(
            int(self.model.decision.limit), surprise, self._positions(batch)[scored]
        )

    def _small_p_values(self, batch: Batch) -> PValueCounts:
        measured = self.measure(batch)
        p_values = measured.p_values()[measured.scores.scored]
        return PValueCounts.from_p_values(self.model.decision.limit, p_values)

    def measure(self, batch: Batch, previous: Floats | None = None) -> Measured:
        """`previous` has the features and the context of the row before each."""
        model = self.model
        groups = labels = None
        if model.strata.group_by:
            strata, codes = batch.strata(model.strata.group_by)
            groups = model.strata.codes_of(strata)[codes]
        elif self.label:
            strata, codes = batch.strata([self.label])
            unlabelled = [stratum == (None,) for stratum in strata]
            labels = np.where(unlabelled, NO_LABEL, model.strata.codes_of(strata))[codes]
        columns = without_no_data(model, batch.features)
        readings = None
        if adjustment := model.adjustment:
            readings = columns
            context = batch.context
            own = np.zeros(len(batch), np.intp) if groups is None else np.maximum(groups, 0)
            columns = adjustment.applied(readings, context, previous, own)
        scores = score_rows(model, columns, groups, self.posteriors)
        if adjustment:
            outside = adjustment.is_outside(context, own) * np.uint8(Note.outside_context)
            np.maximum(scores.notes, outside, out=scores.notes)
        if model.decision.missing == "error" and (scores.notes == Note.missing).any():
            raise missing_value(batch, tuple(model.feature_names))
        told = self.membership.fitted(batch, scores, labels) if self.membership else None
        fitted = model.law.fitted_rows(scores, told)
        return Measured(model, columns, scores, fitted, labels, readings)

    def judge(self, batch: Batch) -> Verdict:
        if self.cutoff is None:
            return Verdict.of(self.measure(batch))
        return Verdict.of(self.measure(batch), partial(self._beyond_cutoff, self.cutoff, batch))

    def _beyond_cutoff(self, cutoff: Cutoff, batch: Batch, p_values: Floats) -> Mask:
        if (chosen := cutoff.positions) is None:
            return p_values <= cutoff.p_value
        positions = self._positions(batch)
        first, last = chosen.searchsorted([positions[0], positions[-1] + 1])
        flags = np.zeros(len(batch), bool)
        flags[positions.searchsorted(chosen[first:last])] = True
        return flags

    def _positions(self, batch: Batch) -> Ints:
        return self.offsets[_unit_id(batch.unit)] + batch.positions()


def shared_bytes(decision: Decision, n_strata: int, n_features: int, names: int = 0) -> int:
    """What each process holds while it scores."""
    ranked_bytes = budget.ranking_bytes(int(decision.limit)) if decision.rule == "top" else 0
    return budget.strata_bytes(n_strata, n_features, budget.SCORING_COPIES, names) + ranked_bytes


def _unit_id(unit: Unit) -> tuple[str, int]:
    return unit.pieces[0].name, unit.pieces[0].first_row
