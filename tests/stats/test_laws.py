"""Every summary gives the same answer however the rows are split."""

from functools import reduce

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import false_discovery_control

import mahalpipe
from mahalpipe.stats.counts import Counts
from mahalpipe.stats.moments import Moments
from mahalpipe.stats.selection import PValueCounts, Top

from support import gaussian, oracle

CUTS = st.lists(st.integers(0, 200), max_size=6).map(sorted)
SEEDS = st.integers(0, 1000)


@given(CUTS, st.randoms(use_true_random=False), st.booleans())
def test_grouped_moments_merged_in_any_order_match_numpy(cuts, random, weighted):
    rng = np.random.default_rng(0)
    rows, codes = 1e8 + rng.normal(size=(200, 3)), rng.integers(0, 4, 200)
    weights = rng.integers(1, 5, 200) if weighted else np.ones(200, int)
    parts = [
        Moments.from_groups(rows[at].T, codes[at], 5, weights[at] * 1.0 if weighted else None)
        for at in np.split(np.arange(200), cuts)
    ]
    random.shuffle(parts)
    merged = reduce(Moments.merge, parts)
    for code in range(4):
        expected = np.cov(rows[codes == code].T, fweights=weights[codes == code])
        # Doubles near 1e8 lie 1.5e-8 apart; allow a few such steps.
        assert_allclose(merged.covariance()[code], expected, rtol=0, atol=1e-7)
    assert merged.count[4] == 0
    assert_allclose(merged.total().covariance()[0], np.cov(rows.T, fweights=weights), atol=1e-7)


@given(SEEDS)
def test_merging_is_associative_has_an_identity_and_changes_no_input(seed):
    a, b, c = (Moments.from_columns(gaussian(5 + k, seed=seed + k).T) for k in range(3))
    before = a.scatter.copy()
    assert_allclose(a.merge(b).merge(c).scatter, a.merge(b.merge(c)).scatter, atol=1e-12)
    for merged in (a.merge(Moments.empty(1, 3)), Moments.empty(1, 3).merge(a)):
        assert_array_equal(merged.mean, a.mean)
        assert_array_equal(merged.scatter, before)


@given(SEEDS, st.sampled_from([0, 3, 12]))
def test_a_long_drifting_batch_does_not_cancel_however_uneven_its_weights(seed, decades):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(2, 70_000)) + np.linspace(0, 1e6, 70_000)
    weights = np.where(np.arange(70_000) % 65_000 < 64_990, 1.0, 10.0**decades)
    found = Moments.from_columns(rows, weights if decades else None)
    expected = np.cov(rows, aweights=weights, ddof=0) * weights.sum()
    assert_allclose(found.scatter[0], expected, rtol=1e-10)


def test_billions_of_rows_do_not_overflow_the_merge():
    first, second = (
        Moments(np.array([4e9]), np.array([[m]]), np.zeros((1, 1, 1))) for m in (0.0, 2.0)
    )
    merged = first.merge(second)
    assert merged.mean.item() == 1
    assert_allclose(merged.scatter.item(), 8e9, rtol=1e-15)


@given(CUTS, SEEDS, st.integers(1, 250))
def test_top_keeps_the_earliest_of_tied_scores(cuts, seed, k):
    scores = np.random.default_rng(seed).integers(0, 20, 200).astype(float)
    parts = [Top.from_scores(k, scores[at], at) for at in np.split(np.arange(200), cuts)]
    expected = np.sort(np.argsort(-scores, kind="stable")[:k])
    assert_array_equal(reduce(Top.merge, parts).positions, expected)


@given(CUTS, SEEDS)
def test_counts_match_bincount(cuts, seed):
    values = np.random.default_rng(seed).integers(3, 40, 200)
    merged = reduce(Counts.merge, map(Counts.of, np.split(values, cuts)))
    assert_array_equal(merged.dense(40), np.bincount(values, minlength=40))


@given(CUTS, SEEDS)
def test_the_fdr_cutoff_matches_benjamini_hochberg(cuts, seed):
    p_values = np.random.default_rng(seed).random(200) ** 3
    parts = [PValueCounts.from_p_values(0.1, part) for part in np.split(p_values, cuts)]
    flagged = (p_values <= reduce(PValueCounts.merge, parts).cutoff()).sum()
    adjusted = false_discovery_control(p_values)
    assert (adjusted <= 0.1 * 0.999).sum() <= flagged <= (adjusted <= 0.1).sum()


@given(
    st.lists(st.integers(-100, 100), min_size=3, max_size=3),
    st.sampled_from(["auto", "sample", "oas", "ledoit_wolf", "diagonal", "mcd"]),
)
def test_units_origins_and_column_order_never_matter(powers, estimator):
    rows = gaussian(600)
    moved = ((rows - 500) * 10.0 ** np.array(powers))[:, ::-1]
    first, second = (
        mahalpipe.fit(each, model={"estimator": estimator}).score(each) for each in (rows, moved)
    )
    assert_allclose(first["mahalanobis"], second["mahalanobis"], rtol=1e-8)


@given(SEEDS, st.integers(1, 70))
def test_any_linear_map_keeps_the_distances(seed, n_features):
    rows = gaussian(300, n_features, seed)
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(n_features,) * 2)).Q
    mapped = rows @ rotation * np.arange(1, n_features + 1)
    assert_allclose(
        mahalpipe.fit(mapped).score(mapped)["mahalanobis"] ** 2, oracle(rows), rtol=1e-9, atol=1e-12
    )
