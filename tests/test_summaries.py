"""The merge laws, for every summary that a pass gives."""

import copy
import importlib
import inspect
import pkgutil
from dataclasses import fields, is_dataclass, replace
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import mahalpipe
from mahalpipe.api.reports import _Findings
from mahalpipe.encoding import digest, seal, unseal
from mahalpipe.engine.passes import Mergeable, Parts
from mahalpipe.fitting.estimators.shrinkage import _Sums
from mahalpipe.fitting.sample import Sample
from mahalpipe.fitting.survey import StrataLimit, Survey
from mahalpipe.model.verdicts import Verdict
from mahalpipe.scoring.tally import SAMPLE_ROWS, Tally, farthest
from mahalpipe.scoring.timeline import Timeline
from mahalpipe.scoring.traces import Trace, largest, traces_of
from mahalpipe.scoring.units import Finished, Outcome
from mahalpipe.scoring.watch import Watch
from mahalpipe.sources.clock import Clock
from mahalpipe.stats import svm
from mahalpipe.stats.counts import Counts
from mahalpipe.stats.moments import Moments
from mahalpipe.stats.selection import PValueCounts, Top

from support import gaussian

N_ROWS = 200
ROWS = gaussian(N_ROWS)
CODES = np.random.default_rng(1).integers(0, 4, N_ROWS)
DRAWS = np.random.default_rng(2).random(N_ROWS)


def sample(at):
    whole = Sample(1.0, ROWS[at].T, CODES[at], DRAWS[at], DRAWS[at], np.array([at, at]))
    return whole.thinned(0.5)


def survey(at):
    present = list(dict.fromkeys(CODES[at].tolist()))
    if not present:
        return Survey.empty(3)
    codes = np.array([present.index(code) for code in CODES[at]])
    return Survey(
        [(str(code),) for code in present],
        Moments.from_groups(ROWS[at].T, codes, len(present)),
        np.bincount(codes) * 1.0,
        replace(sample(at), codes=codes[DRAWS[at] < 0.5]),
        *[len(at)] * 3,
        np.full(3, len(at)),
        np.array([ROWS[at].min(axis=0), ROWS[at].max(axis=0)]),
    )


TIMES = np.cumsum(DRAWS**8) * 1e3 - 4e3  # uneven, and either side of zero
MODEL = SimpleNamespace(
    decision=SimpleNamespace(rule="alpha", limit=0.01),
    mixture=None,
    gaussians=mahalpipe.fit(ROWS).fitted.gaussians,
)


def over_time(at):
    """Every row is flagged, so that a trace's margins do not depend on the cuts."""
    if not len(at):
        return None, None
    clock = Clock("t", ("pump",), "float", None, None)
    series = ([(str(code),) for code in range(4)], CODES[at])
    batch = SimpleNamespace(reader=SimpleNamespace(clock=clock), times=TIMES[at], series=series)
    verdict = Verdict(
        MODEL,
        ROWS[at].T,
        SimpleNamespace(codes=0 * at),
        at >= 0,
        distance=ROWS[at, 0],
        p_value=DRAWS[at],
        is_outlier=at >= 0,
        scored=None,
        event=CODES[at],
    )
    flagged = np.arange(len(at))
    return Timeline.of(batch, verdict, flagged), largest(traces_of(batch, verdict, flagged, []))


def tally(at):
    counts = Counts.of(CODES[at])
    # Enough points that the sample overflows.
    priorities = (DRAWS[at, None] + np.arange(20)).ravel()
    priorities = np.sort(priorities)[:SAMPLE_ROWS]
    leaders = farthest([{"mahalanobis": ROWS[row, 0]} for row in at], 20)
    return Tally(
        *[counts] * 5,
        PValueCounts.from_p_values(0.3, DRAWS[at], 3),
        np.tile(priorities, (6, 1)),
        leaders,
        *over_time(at),
    )


def watch(at):
    codes = np.unique(CODES[at])
    own = [ROWS[at][CODES[at] == code] for code in codes]
    sums, low, high = (
        np.reshape([combine(rows, axis=0) for rows in own], (-1, 3))
        for combine in (np.sum, np.min, np.max)
    )
    return Watch(codes, sums, sums, sums, low, high, [{"event": row} for row in at])


def reading(at):
    examples = svm.Examples(np.vstack([ROWS[at].T - 10, np.ones(len(at))]), CODES[at], DRAWS[at])
    probes = svm.Probes(4, np.array([[0, 1], [1, 3]]), np.ones((2, 4)), np.full((2, 2), 0.5))
    return svm.read_probes(probes, examples, DRAWS[at])


SUMMARIES = {
    Moments: lambda at: Moments.from_groups(ROWS[at].T, CODES[at], 4),
    Counts: lambda at: Counts.of(CODES[at]),
    Top: lambda at: Top.from_scores(9, CODES[at] * 1.0, at),
    PValueCounts: lambda at: PValueCounts.from_p_values(0.3, DRAWS[at]),
    Parts: lambda at: Parts(tuple(at)),
    Sample: sample,
    Survey: survey,
    Tally: tally,
    Outcome: lambda at: Outcome([Finished(row, [], []) for row in at], tally(at)),
    _Findings: lambda at: _Findings(tally(at), Parts(tuple(at))),
    Watch: watch,
    svm.Reading: reading,
    _Sums: lambda at: _Sums(ROWS[at].sum(axis=0)),
}


def assert_same(first, second):
    if isinstance(first, svm.Reading):  # it holds its rows in as many parts as it was merged from
        assert_same(first.loss, second.loss)
        for pair in zip(first.problems(), second.problems(), strict=True):
            assert_same(*((p.pull, np.sort(p.rows * p.cost), np.sort(p.cost)) for p in pair))
    elif is_dataclass(first):
        for field in fields(first):
            assert_same(getattr(first, field.name), getattr(second, field.name))
    elif isinstance(first, list | tuple):
        assert len(first) == len(second)
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    elif isinstance(first, np.ndarray | float):
        assert_allclose(first, second, rtol=1e-9, atol=1e-9)
    else:
        assert first == second


def test_every_class_that_merges_is_under_these_laws():
    modules = pkgutil.walk_packages(mahalpipe.__path__, "mahalpipe.")
    names = [each.name for each in modules if not each.name.startswith("mahalpipe.flows")]
    members = (inspect.getmembers(importlib.import_module(name), inspect.isclass) for name in names)
    ours = {kind for found in members for _, kind in found if "mahalpipe" in kind.__module__}
    merging = {kind for kind in ours if "merge" in vars(kind) and "__call__" not in vars(kind)}
    within_tally = {Timeline, Trace}
    assert merging - {Mergeable, StrataLimit} == set(SUMMARIES) | within_tally


@pytest.mark.parametrize("kind", SUMMARIES, ids=lambda kind: kind.__name__)
@given(cuts=st.lists(st.integers(0, N_ROWS), min_size=1, max_size=6).map(sorted))
def test_any_split_merged_from_either_end_gives_the_whole_and_changes_no_part(kind, cuts):
    summarise = SUMMARIES[kind]
    parts = [summarise(at) for at in np.split(np.arange(N_ROWS), cuts)]
    before = copy.deepcopy(parts)
    whole = summarise(np.arange(N_ROWS))
    assert_same(reduce(kind.merge, parts), whole)
    assert_same(reduce(lambda later, earlier: earlier.merge(later), parts[::-1]), whole)
    assert_same(parts, before)


@pytest.mark.parametrize("kind", [Survey, Tally], ids=lambda kind: kind.__name__)
def test_a_cached_summary_comes_back_to_the_bit_or_not_at_all(kind):
    summary = SUMMARIES[kind](np.arange(N_ROWS))
    sealed = seal(summary, "this")
    assert digest(unseal(kind, sealed, "this")) == digest(summary)
    assert unseal(kind, sealed, "another") is None
    for place in range(0, len(sealed), len(sealed) // 50):
        damaged = sealed[:place] + bytes([sealed[place] ^ 1]) + sealed[place + 1 :]
        assert place < 11 or unseal(kind, damaged, "this") is None
        assert unseal(kind, sealed[:place], "this") is None
