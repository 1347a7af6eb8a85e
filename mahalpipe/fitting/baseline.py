"""A rolling baseline's memory: a group that keeps alerting keeps the rows that it last had."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from mahalpipe.cache import Cache
from mahalpipe.fitting.survey import Survey
from mahalpipe.model.strata import Stratum, stratum_name
from mahalpipe.sources.selection import Held


@dataclass(frozen=True)
class Exclusions:
    """What a rolling baseline leaves out of its window. A group of None stands for all."""

    rows: dict[str, list[Held]]  # by partition
    held_groups: frozenset[str | None]  # those with alerts that wait to be accepted
    starts: dict[str | None, str]  # by group: the period of its last accepted change


@dataclass(frozen=True, eq=False)
class _Memory:
    """Each group's last survey from before any of its rows were held."""

    survey: Survey
    starts: list[list[str | None]]  # each group and start that it was made under


@dataclass(frozen=True)
class Baseline:
    """Keeps the memory, and fills tonight's survey from it."""

    cache: Cache
    exclusions: Exclusions

    def completing(self, survey: Survey, key: str, remember: bool = True) -> Survey:
        """With the remembered rows of each held group that has lost most of its own."""
        held_groups = self.exclusions.held_groups
        starts = [[group, start] for group, start in self.exclusions.starts.items()]
        memory = self.cache.get(_Memory, key) if held_groups else None
        earlier = memory.survey if memory else None
        restarted = {each[0] for each in starts if memory and each not in memory.starts}
        held = {
            stratum: count
            for stratum, count in (_counts(earlier) if earlier else {}).items()
            if count
            and held_groups & (names := {None, stratum_name(stratum)})
            and not restarted & names
        }
        if remember:
            self.cache.put(key, _Memory(_spliced(survey, earlier, held), starts))
        counts = _counts(survey)
        starved = [each for each, count in held.items() if 2 * counts.get(each, 0) < count]
        return _spliced(survey, earlier, starved)


def _counts(survey: Survey) -> dict[Stratum, float]:
    return dict(zip(survey.strata, survey.moments.count + survey.n_gapped, strict=True))


def _spliced(survey: Survey, earlier: Survey | None, strata: Collection[Stratum]) -> Survey:
    """With these strata as they were in `earlier`."""
    if earlier is None or not strata:
        return survey
    chosen = set(strata)
    return _only(survey, set(survey.strata) - chosen).merge(_only(earlier, chosen))


def _only(survey: Survey, strata: set[Stratum]) -> Survey:
    kept = np.array([each in strata for each in survey.strata], bool)
    part = survey.placed(survey.strata, np.where(kept, np.arange(len(kept)), -1))
    share = sum(_counts(part).values()) / (sum(_counts(survey).values()) or 1)
    counts = ("n_read", "n_eligible", "n_complete")
    return replace(part, **{name: round(share * getattr(survey, name)) for name in counts})
