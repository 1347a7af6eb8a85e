"""From a run's new scores to its alerts."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np

from mahalpipe.job.schema import Alerts, seconds_in
from mahalpipe.model.fitted import FittedModel
from mahalpipe.model.strata import stratum_name
from mahalpipe.output.alerts import Alert, new_alert
from mahalpipe.pipeline.plan import Due, RunPlan
from mahalpipe.scoring.units import Finished
from mahalpipe.scoring.watch import Watch
from mahalpipe.sources.clock import Clock
from mahalpipe.sources.files.partitions import partition_order, period_of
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
    if settings.sensors and scorer.model.strata.group_by:
        unwatched = {e.partition for e in due.scoring.wanted} - {f.partition for f in folders}
        found += _silent_groups(folders, set(map(period_of, unwatched)))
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
        dead = usable & (rows >= _FEWEST_READINGS) & (watch.present < _DEAD_BELOW * rows)
        frozen = varied & (watch.present >= _FEWEST_READINGS) & (watch.low == watch.high)[:, :-1]
        for kind, marks in (("dead_sensor", dead), ("frozen_sensor", frozen & ~dead)):
            for at in np.flatnonzero(marks.any(axis=1)).tolist():
                stuck = {names[each]: watch.low[at, each] for each in np.flatnonzero(marks[at])}
                yield self._alert(kind, at, features=stuck if kind == "frozen_sensor" else [*stuck])


def _silent_groups(folders: list[_Folder], incomplete: set[str]) -> Iterator[Alert]:
    """A group may have its rows in any of the folders of a period."""
    periods: dict[str, list[_Folder]] = {}
    for folder in folders:
        periods.setdefault(period_of(folder.partition), []).append(folder)
    for period, members in periods.items():
        strata = members[0].model.strata
        seen = np.concatenate([each.watch.codes for each in members])
        silent = np.setdiff1d(np.arange(len(strata)), seen) if period not in incomplete else ()
        for code in silent:
            series = dict(zip(strata.group_by, strata.values[code], strict=True))
            about = period or members[0].versions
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
