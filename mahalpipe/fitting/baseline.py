"""A rolling baseline's memory: a group that keeps alerting keeps the rows that it last had."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from mahalpipe.cache import Cache
from mahalpipe.fitting.survey import Survey
from mahalpipe.model.strata import Stratum, stratum_name


@dataclass(frozen=True)
class Baseline:
    """Each group's last survey from before any of its rows were kept out."""

    cache: Cache
    held_groups: frozenset[str | None]  # None stands for all

    def completing(self, survey: Survey, key: str, remember: bool = True) -> Survey:
        """With the remembered rows of each held group that has lost most of its own."""
        earlier = self.cache.get(Survey, key) if self.held_groups else None
        held = {
            stratum: count
            for stratum, count in (_counts(earlier) if earlier else {}).items()
            if count and self.held_groups & {None, stratum_name(stratum)}
        }
        if remember:
            self.cache.put(key, _spliced(survey, earlier, held))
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
