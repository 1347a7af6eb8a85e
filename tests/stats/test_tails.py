import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from mahalpipe.stats.curves import Curves
from mahalpipe.stats.tails import Studentiser, chi2_tail, hotelling_tail, squared_at

RANKS = [1, 2, 3, 16, 17, 33, 255, 256, 600]


def exact_tail(squared, rank, count, dof, fitted, log=False):
    return hotelling_tail(
        Studentiser.of(count, dof)(squared, np.arange(len(count)), fitted), rank, dof - fitted, log
    )


@pytest.mark.parametrize("rank", [1, 2, 10, 300])
@pytest.mark.parametrize("spare", [10, 100, 1e9])
def test_the_approximate_one_percent_point_is_near_the_true_one(rank, spare):
    dof = np.array([rank + spare - 1.0])
    assert_allclose(
        hotelling_tail(squared_at(2.326, np.array([rank]), dof), rank, dof), 0.01, rtol=0.1
    )


@pytest.mark.parametrize("rank", RANKS)
def test_the_chi_square_tail_and_its_log_match_mpmath(rank):
    squared = np.array([0, 1e-9, 0.5, rank, 3 * rank, 1400, 2000, 5000, 1e7])
    tails = [
        mpmath.gammainc(rank / 2, value / 2, mpmath.inf, regularized=True) for value in squared
    ]
    assert_allclose(chi2_tail(squared, rank), np.array(tails, float), rtol=1e-11, atol=1e-300)
    logs = [float(mpmath.log(tail)) for tail in tails]
    assert_allclose(chi2_tail(squared, rank, log=True), logs, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("spare", [2, 30, 100_000])
def test_the_exact_laws_are_beta_and_f(rank, spare):
    n, squared = rank + spare, rank * np.array([0, 0.01, 0.5, 0.9, 1.2])
    count, fitted = np.full(5, float(n)), np.ones(5, bool)
    beta = stats.beta.sf(squared * n / (n - 1) ** 2, rank / 2, (n - rank - 1) / 2)
    assert_allclose(
        exact_tail(squared, rank, count, count - 1, fitted),
        beta,
        rtol=1e-9,
        atol=1e-6 * (spare == 2) + 1e-200,
    )
    f = stats.f.sf(squared * n * (n - rank) / ((n * n - 1) * rank), rank, n - rank)
    assert_allclose(exact_tail(squared, rank, count, count - 1, ~fitted), f, rtol=1e-9)


@pytest.mark.parametrize("rank", [2, 5, 40])
def test_the_exact_log_tail_is_finite_where_the_tail_underflows(rank):
    n, squared = np.array([500.0]), np.array([1e6])
    point = (n[0] - 1) / (n[0] - 1 + squared[0] * n[0] / (n[0] + 1))
    expected = mpmath.log(mpmath.betainc((500 - rank) / 2, rank / 2, 0, point, regularized=True))
    found = exact_tail(squared, rank, n, n - 1, np.zeros(1, bool), log=True)
    assert_allclose(found, float(expected), rtol=1e-10)


def test_each_row_may_have_its_own_rank():
    found = chi2_tail(np.array([4, 4, 0, np.inf, np.inf]), np.array([1, 2, 0, 0, 3]))
    assert_allclose(found, [stats.chi2.sf(4, 1), np.exp(-2), 1, 0, 0])


def test_the_tail_of_rank_one_is_erfc_to_rounding():
    squared = np.concatenate([np.geomspace(1e-12, 1300, 200), 8 * np.pi**2 + np.arange(-2, 3)])
    expected = [float(mpmath.erfc(mpmath.sqrt(mpmath.mpf(value) / 2))) for value in squared]
    assert_allclose(chi2_tail(squared, 1), expected, rtol=1e-13)


def test_a_curve_gives_the_same_bits_for_many_rows_as_for_few():
    rng = np.random.default_rng(0)
    curves = Curves.fitted_to(
        np.array([1, 0]), [rng.normal(size=500), rng.normal(size=900) / 9], False
    )
    levels = np.append(3 * rng.normal(size=20_000), [np.nan, np.inf, -np.inf])
    codes = rng.integers(0, 2, len(levels))
    together = curves.log_odds_at(levels, codes)
    apart = [
        curves.log_odds_at(levels[at : at + 99], codes[at : at + 99])
        for at in range(0, len(levels), 99)
    ]
    np.testing.assert_array_equal(together, np.concatenate(apart))
    along = np.clip(levels, -720, 720) + 2048 * (1 - codes)
    np.testing.assert_allclose(
        together, np.interp(along, curves.levels, curves.log_odds), 1e-9, 1e-9
    )
