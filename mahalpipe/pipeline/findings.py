"""From a run's new scores to its alerts."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np

from mahalpipe.formats.files.partitions import partition_order, period_of
from mahalpipe.job.schema import Alerts, seconds_in
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.strata import stratum_name
from mahalpipe.output.alerts import Alert, new_alert
from mahalpipe.pipeline.plan import Due, RunPlan
from mahalpipe.scoring.units import Finished
from mahalpipe.scoring.watch import Watch
from mahalpipe.sources.clock import Clock
from mahalpipe.stats.arrays import Floats, Mask, ratio
from mahalpipe.stats.series import chance_of_count

_BY_CHANCE = 1e-3  # how often a partition may alert although nothing is wrong
_FEWEST_READINGS = 10  # to call a sensor dead or frozen
_DEAD_BELOW = 0.1  # share of rows with a reading


def alerts_on(plan: RunPlan, due: Due, fresh: Sequence[Finished]) -> list[Alert]:
    settings = plan.job.alerts
    if settings is None:
        return []
    scorer = due.scoring.scorer
    by_partition: dict[str, list[Finished]] = {}
    for unit in fresh:
        by_partition.setdefault(unit.entry.partition, []).append(unit)
    quiet = _own_days(plan, due)
    folders = [
        _Folder(scorer.model, scorer.reader.clock, partition, _versions(units), watch)
        for partition, units in by_partition.items()
        if partition not in quiet and (watch := _merged(units))
    ]
    found = [alert for folder in folders for alert in folder.alerts(settings)]
    if settings.sensors:
        # A period is judged only if all of it is new, and it is not a late one.
        unwatched = {e.partition for e in due.scoring.wanted} - (by_partition.keys() - quiet)
        known = (partition_order(period_of(e.partition)) for e in plan.contents.manifest.entries)
        newest = max(known, default=[])
        periods: dict[str, list[Finished]] = {}
        for unit in fresh:
            periods.setdefault(period_of(unit.entry.partition), []).append(unit)
        for period in sorted(periods.keys() - set(map(period_of, unwatched)) - {""}):
            if partition_order(period) >= newest:
                found += _silent_groups(scorer.model, period, periods[period])
        if "" in periods:
            found += _silent_groups(scorer.model, "", periods[""])
    return found


def _versions(units: list[Finished]) -> dict[str, str]:
    return {scope: version for unit in units for scope, version in unit.entry.scopes.items()}


def _merged(units: list[Finished]) -> Watch | None:
    watches = [unit.watch for unit in units if unit.watch]
    return reduce(Watch.merge, watches) if watches else None


def _own_days(plan: RunPlan, due: Due) -> set[str]:
    """The partitions that the baseline was fitted on, but for the newest and any that came late."""
    units = due.scoring.dataset.units
    if plan.job.train is None or not units:
        return set()
    trained = set(due.scoring.scorer.model.provenance.identities)
    known = {item for entry in plan.contents.manifest.entries for item in entry.scopes.items()}
    newest = max((period_of(unit.partition) for unit in units), key=partition_order)
    return {
        unit.partition
        for unit, entry in zip(units, due.scoring.wanted, strict=True)
        if unit.pieces[0].identity in trained
        and period_of(unit.partition) != newest
        and (not known or known.issuperset(entry.scopes.items()))
    }


@dataclass(frozen=True)
class _Folder:
    """The new scores of one partition."""

    model: FittedModel
    clock: Clock | None
    partition: str
    versions: dict[str, str]  # of its input, so that the same finding keeps its id
    watch: Watch

    def alerts(self, settings: Alerts) -> Iterator[Alert]:
        rates = () if settings.outlier_rate is None else self._rates(settings.outlier_rate)
        return chain(rates, self._events(), self._sensors() if settings.sensors else ())

    def _alert(self, kind: str, at: int | None, about: object = None, **figures: Any) -> Alert:
        """`at` is a group's place in the watch."""
        strata = self.model.strata
        if at is None or not strata.group_by:
            return new_alert(kind, [self.versions, about], self.partition, **figures)
        code = self.watch.codes[at]
        series = dict(zip(strata.group_by, strata.values[code], strict=True))
        about = [self.versions, about]
        return new_alert(kind, about, self.partition, strata.name(code), series=series, **figures)

    def _rates(self, limit: float) -> Iterator[Alert]:
        _, scored, outliers = self.watch.counts.T
        groups = np.zeros(0, int)
        if self.model.strata.group_by:
            groups = np.flatnonzero(self._is_high(outliers, scored, limit))
        if self._is_high(outliers.sum(keepdims=True), scored.sum(keepdims=True), limit):
            # Where groups alert too, only their rows stay out of the baseline.
            figures = {"by_groups": len(groups)} if len(groups) else self._outliers(slice(None))
            rate = outliers.sum() / scored.sum()
            yield self._alert("outlier_rate", None, outlier_rate=rate, limit=limit, **figures)
        for at in groups.tolist():
            figures = {"outlier_rate": outliers[at] / scored[at], "limit": limit}
            yield self._alert("outlier_rate", at, **figures, **self._outliers(slice(at, at + 1)))

    def _is_high(self, outliers: Floats, scored: Floats, limit: float) -> Mask:
        decision = self.model.decision
        usual = min(limit, decision.limit if decision.rule in ("alpha", "fdr") else 0.01)
        # A moving average flags rows in runs, each of which is one piece of evidence.
        clump = 1 / np.sqrt(self.model.spec.time.smoothing) if self.model.spec.time else 1.0
        chance = chance_of_count(outliers / clump, scored / clump, usual)
        return (ratio(outliers, scored) > limit) & (chance < _BY_CHANCE / max(len(scored), 1))

    def _outliers(self, groups: slice) -> dict[str, Any]:
        """When they were, and which features were too high or too low."""
        watch = self.watch
        pull = watch.pull[groups].sum(axis=0)
        leading = np.argsort(-np.abs(pull), kind="stable")[:3]
        figures: dict[str, Any] = {
            "features": {
                self.model.feature_names[at]: "high" if pull[at] > 0 else "low"
                for at in leading
                if 3 * abs(pull[at]) > np.abs(pull).max()
            }
        }
        if self.clock:
            figures["start"] = self.clock.text(float(np.nanmin(watch.low[groups, -1])))
            figures["end"] = self.clock.text(float(np.nanmax(watch.high[groups, -1])))
        return figures

    def _events(self) -> Iterator[Alert]:
        """Of an event that spans several units, the last account stands."""
        group_by = self.model.strata.group_by
        for event in {each["event"]: each for each in self.watch.events}.values():
            group = stratum_name(tuple(map(event["series"].get, group_by))) if group_by else None
            yield new_alert("event", event["event"], self.partition, group, **event)

    def _sensors(self) -> Iterator[Alert]:
        model = self.model
        watch = self.watch
        if model.strata.label:  # classes are not machines
            return
        names = model.feature_names
        places = watch.codes[:, None] * len(names) + np.arange(len(names))
        rows = watch.counts[:, :1]
        usable = ~np.isin(places, model.provenance.absent or ()) & np.isfinite(
            model.gaussians.slack
        )
        varied = model.gaussians.factor.sd[model.gaussians.entries(watch.codes)] > 0
        varied &= ~np.isin(places, model.provenance.steady or ())
        dead = (rows >= _FEWEST_READINGS) & (watch.present < _DEAD_BELOW * rows)
        dead[:, : len(names)] &= usable
        frozen = varied & (watch.present[:, : len(names)] >= _FEWEST_READINGS)
        frozen &= (watch.low == watch.high)[:, :-1] & ~dead[:, : len(names)]
        names = names + [feature.name for feature in model.spec.context_features]
        for kind, marks in (("dead_sensor", dead), ("frozen_sensor", frozen)):
            for at in np.flatnonzero(marks.any(axis=1)).tolist():
                hit = np.flatnonzero(marks[at])
                features: Any = [names[each] for each in hit]
                if marks is frozen:
                    features = dict(zip(features, watch.low[at, hit], strict=True))
                yield self._alert(kind, at, features=features)


def _silent_groups(model: FittedModel, period: str, units: list[Finished]) -> Iterator[Alert]:
    """A group may have its rows in any of the folders of a period."""
    strata = model.strata
    about = period or _versions(units)
    if not strata.group_by:
        if not any(unit.entry.rows for unit in units):
            yield new_alert("silent_group", about, period)
        return
    silent = model.gaussians.count >= _FEWEST_READINGS
    for watch in (unit.watch for unit in units if unit.watch):
        silent[watch.codes] = False
    for code in np.flatnonzero(silent).tolist():
        series = dict(zip(strata.group_by, strata.values[code], strict=True))
        yield new_alert("silent_group", about, period, strata.name(code), series=series)


def last_input(plan: RunPlan, noted: str | None) -> str:
    """When input last came. `noted` is the last run's answer."""
    assert plan.input is not None
    files = [piece.source.file for unit in plan.input.units for piece in unit.pieces]
    known = {scope for entry in plan.contents.manifest.entries for scope in entry.scopes}
    moments = [file.stat.modified for file in files]
    if noted:
        moments.append(datetime.fromisoformat(noted).timestamp())
    if not any(moments) or (known and any(file.scope not in known for file in files)):
        moments.append(time.time())  # a copy may keep its file's old time
    return datetime.fromtimestamp(max(moments), UTC).isoformat(timespec="milliseconds")


def silence_alerts(plan: RunPlan, since: str) -> list[Alert]:
    """One for each stretch of `alerts.silence` that has passed."""
    if not (plan.job.alerts and (limit := plan.job.alerts.silence)):
        return []
    stretches = (time.time() - datetime.fromisoformat(since).timestamp()) // seconds_in(limit)
    return [new_alert("silence", (since, stretches), since=since, limit=limit)] * (stretches >= 1)
