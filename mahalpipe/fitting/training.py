"""The training rows as an estimator sees them: their moments, a sample, and further passes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mahalpipe.engine.passes import Mergeable, Parts
from mahalpipe.errors import DataError, listed
from mahalpipe.fitting.rows import Passes, TrainingRows
from mahalpipe.fitting.sample import Sample
from mahalpipe.fitting.survey import Survey
from mahalpipe.formats.arrow import text_array
from mahalpipe.model.strata import Strata, Stratum, stratum_name
from mahalpipe.sources.selection import Selection
from mahalpipe.stats import gaps
from mahalpipe.stats.arrays import (
    Floats,
    Ints,
    Mask,
    complete_rows,
    diagonals,
    ratio,
    select,
    stacked,
    sums_by,
)
from mahalpipe.stats.moments import Moments
from mahalpipe.stats.rounding import reading_steps

_FEWEST_ROWS_OF_A_CLASS = 2
_FEWEST_READINGS = 30  # of a feature that nearly all rows lack


class Draw(NamedTuple):
    """Complete training rows, drawn at rates that may differ between strata."""

    values: Floats  # (n_features, n_rows)
    codes: Ints
    weights: Floats  # each row's own weight, over its chance of being drawn
    chances: Floats


@dataclass(frozen=True, eq=False, repr=False)
class Training:
    """The surveyed rows of a fit. If the sample is whole, nothing here reads a file again."""

    rows: TrainingRows
    passes: Passes
    strata: Strata  # those that have rows, in order
    survey: Survey  # of those strata
    uses_gaps: bool
    warnings: list[str]
    readings: Floats | None = None  # the sample's values as read, if they have been adjusted

    @classmethod
    def start(cls, rows: TrainingRows, passes: Passes, uses_gaps: bool = False) -> Training:
        survey = passes.survey(rows)
        warnings = []
        if rows.selector.quarantine and not survey.n_eligible:
            warnings.append(
                "The window has only rows that alerted or are new, and no earlier baseline is "
                "kept, so it was fitted on those."
            )
            rows = rows.selecting(quarantine={})
            survey = passes.survey(rows)
        if (
            rows.selector.holdout
            and (short := survey.moments.count < _FEWEST_ROWS_OF_A_CLASS).any()
        ):
            spared = (str(survey.strata[code][0]) for code in np.flatnonzero(short))
            rows = rows.selecting(never_held_out=tuple(sorted(spared)))
            survey = passes.survey(rows)
        return cls.of(rows, passes, survey, uses_gaps, warnings)

    @classmethod
    def of(
        cls,
        rows: TrainingRows,
        passes: Passes,
        survey: Survey,
        uses_gaps: bool,
        warnings: list[str],
    ) -> Training:
        if not uses_gaps:
            survey = replace(survey, sample=survey.sample.take(complete_rows(survey.sample.values)))
        sampled = np.bincount(survey.sample.codes, minlength=len(survey.strata))
        usable = (survey.moments.count > 0) | (sampled > 0)
        if not usable.any():
            raise _no_rows(rows, survey)
        division = rows.selector.division
        if not usable.all() and not rows.selector.quarantine:
            names = sorted(stratum_name(survey.strata[code]) for code in np.flatnonzero(~usable))
            warnings = [
                *warnings,
                f"These {division.kind} are not in the model, because each of their rows is "
                f"incomplete or weightless: {listed(names)}.",
            ]
        values = [
            survey.strata[code]
            for code in _in_order(survey.strata, rows.label_type)
            if usable[code]
        ]
        label_type = str(rows.label_type) if division.label else None
        strata = Strata(division.kind, division.columns, tuple(values), label_type)
        if values != survey.strata:
            survey = survey.placed(values, strata.codes_of(survey.strata))
        return cls(rows, passes, strata, survey, uses_gaps, warnings)

    def on_sample(self, sample: Sample) -> Training:
        """A fit of these rows alone. It keeps every stratum, even one that is left with none."""
        complete = complete_rows(sample.values)
        rows = sample.take(complete).selection(self.is_weighted)
        n_strata = len(self.strata)
        survey = replace(
            self.survey,
            moments=Moments.of(rows.columns, rows.codes, n_strata, rows.weights),
            n_gapped=sums_by(sample.codes, sample.weights * ~complete, n_strata),
            sample=replace(sample, rate=1.0),
            n_eligible=len(sample),
            n_complete=len(rows),
        )
        return replace(self, survey=survey, warnings=list(self.warnings))

    @property
    def sample(self) -> Sample:
        return self.survey.sample

    @property
    def moments(self) -> Moments:
        """Of all the rows, with the gaps allowed for."""
        return self._completed[0]

    @property
    def filled_sample(self) -> Sample:
        """With each gap's expected value in its place."""
        return self._completed[1]

    @cached_property
    def _completed(self) -> tuple[Moments, Sample]:
        sample = self.sample
        complete = self.survey.moments
        gapped = np.flatnonzero(~complete_rows(sample.values))
        if not len(gapped) or not np.isfinite(complete.scatter).all():
            return complete, sample
        rows = sample.take(gapped)
        weights = rows.weights
        if not sample.is_whole and not _gaps_look_random(complete, rows):
            sampled = np.bincount(rows.codes, weights, len(self.strata))
            weights = weights * ratio(self.survey.n_gapped, sampled)[rows.codes]
        given = rows.values
        if (unseen := self.unseen_features).any():  # as constants, so that rows can be complete
            given = np.where(unseen[:, None], 0.0, given)
            whole = complete_rows(given)
            complete = Moments.of(
                given[:, whole], rows.codes[whole], len(self.strata), weights[whole]
            )
            weights = np.where(whole, 1e-300, weights)
        moments, filled = gaps.completed(complete, given, rows.codes, weights)
        values = sample.values.copy()
        values[:, gapped] = filled
        return moments, replace(sample, values=values)

    @cached_property
    def unseen_features(self) -> Mask:
        """Those that no training row has, or too few to tell how they vary."""
        n_features, n_rows = self.sample.values.shape
        fewest = min(max(_FEWEST_READINGS, 3 * n_features), max(n_rows // 20, 1))
        if self.survey.n_complete >= fewest:
            return np.zeros(n_features, bool)
        rare = np.isfinite(self.sample.values).sum(axis=1) < fewest
        return np.asarray(rare & ~rare.all())

    @property
    @np.errstate(all="ignore")
    def survey_mean(self) -> Floats:
        """Of the complete rows. It tells them from other rows."""
        moments = self.survey.moments
        return np.nan_to_num(ratio(moments.count @ moments.mean, moments.count.sum()))

    @property
    def n_fitted(self) -> int:
        return self.survey.n_eligible if self.uses_gaps else self.survey.n_complete

    @property
    def share_present(self) -> float:
        """Of the values of the fitted rows."""
        seen = self.sample.values[~self.unseen_features] if self.survey.n_gapped.any() else None
        return 1.0 if seen is None or not seen.size else float(np.isfinite(seen).mean())

    @property
    def steps(self) -> Floats:
        """Of each feature's readings, where they are coarse."""
        return reading_steps(self.sample.values if self.readings is None else self.readings)

    @property
    def is_weighted(self) -> bool:
        return self.rows.selector.weights is not None

    @property
    def seed(self) -> int:
        return self.passes.seed

    @property
    def resolution(self) -> Floats:
        return self.rows.reader.resolution

    @property
    def title(self) -> str:
        return self.rows.dataset.title

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.rows.selector.feature_names

    def listed_features(self, chosen: Mask) -> str:
        """The features that a mask marks, for a message."""
        return listed(f"`{self.feature_names[place]}`" for place in np.flatnonzero(chosen))

    def sweep[S: Mergeable](self, title: str, summarise: Callable[[Selection], S]) -> S:
        """Another pass over the rows of the fit, with their codes into `moments`. `summarise`
        must pickle."""
        summary = None
        if not self.sample.is_whole:
            has_gaps = bool(self.survey.n_missing.any())
            summary = self.passes.sweep(self.rows, self.strata, title, summarise, has_gaps)
        if summary is None:
            with np.errstate(over="ignore", invalid="ignore"):
                summary = summarise(self.filled_sample.selection(self.is_weighted))
        return summary

    def draw(self, sizes: Floats) -> Draw:
        """About this many rows of each stratum. It takes a pass unless the sample has them."""
        count = self.moments.count
        n_rows = count * (self.n_fitted / count.sum())
        rates = np.where(sizes >= n_rows, np.inf, ratio(sizes, count))
        sample = self.sample
        if self.is_weighted or (np.minimum(rates, 1.0) > sample.rate).any():
            parts = self.sweep("Sampling", partial(_draw, rates, self.seed)).items
            return Draw(*(np.concatenate(each, axis=-1) for each in zip(*parts, strict=True)))
        chances = np.minimum(rates[sample.codes], 1.0)
        drawn = np.flatnonzero(sample.priorities < chances)
        values = self.filled_sample.values.take(drawn, axis=1)
        return Draw(values, sample.codes[drawn], 1 / chances[drawn], chances[drawn])


def _draw(rates: Floats, seed: int, rows: Selection) -> Parts[Draw]:
    chances = rates[rows.codes] if rows.weights is None else rates[rows.codes] * rows.weights
    drawn = np.flatnonzero(rows.draws("draw", seed) < chances)
    chances = np.minimum(chances[drawn], 1.0)
    weights = (1.0 if rows.weights is None else rows.weights[drawn]) / chances
    return Parts((Draw(stacked(select(rows.columns, drawn)), rows.codes[drawn], weights, chances),))


def _gaps_look_random(complete: Moments, gapped: Sample) -> bool:
    """Whether rows with gaps are like the complete ones in what they do have. If so, the complete
    rows are a fair sample, and the sampled gapped ones need not stand for others."""
    if complete.count.min() < 10 * len(gapped.values):
        return False
    sd = np.sqrt(diagonals(complete.covariance()))
    standard = ratio(gapped.values - complete.mean[gapped.codes].T, sd[gapped.codes].T)
    standard[~np.isfinite(standard)] = np.nan
    varies = sd.max(axis=0)[:, None] > 0
    for departure in (standard, (standard**2 - 1) * varies):
        total = np.abs(np.nansum(departure, axis=1))
        beyond_chance = total > 4 * np.sqrt(np.nansum(departure**2, axis=1))
        if (beyond_chance & (total > 0.02 * len(gapped))).any():
            return False
    return True


def _in_order(strata: list[Stratum], label_type: pa.DataType | None) -> list[int]:
    """Classes sort by value, and groups by their text, so the order of the files never matters."""
    if label_type is None:
        values = [[(value is None, value or "") for value in stratum] for stratum in strata]
    else:
        values = text_array([stratum[0] for stratum in strata]).cast(label_type).to_pylist()
    return sorted(range(len(strata)), key=values.__getitem__)


def _no_rows(rows: TrainingRows, survey: Survey) -> DataError:
    source = rows.dataset.title
    if not survey.n_read:
        cause = "that meet `where`" if rows.dataset.where else "to fit on"
        return DataError(f"{source} has no rows {cause}. Check the input.")
    if survey.n_missing.sum() < survey.n_read:
        return DataError(
            f"None of the {survey.n_read:,} rows of {source} can be fitted on: that needs "
            "features, any label, and a positive weight. Check those."
        )
    counts = zip(rows.selector.feature_names, survey.n_missing, strict=True)
    return DataError(
        f"None of the {survey.n_read:,} rows of {source} has every feature. Missing values per "
        f"column: {listed((f'`{name}`: {n:,}' for name, n in counts if n), 20)}. Remove the "
        "emptiest features."
    )
